"""A real router in front of one worker that says what a test tells it to."""

from contextlib import contextmanager

import anthropic

from baton.text.tokenizer import Tokenizer
from tests.support.fleet import eventually, start_router
from tests.support.scripted import scripted_workers


class Replay:
    def __init__(self, checkpoint, worker, router):
        self.worker, self.router, self._tokenizer = worker, router, Tokenizer(checkpoint)
        self.openai, self.anthropic = (
            router.client,
            anthropic.Anthropic(base_url=router.url, api_key="-", max_retries=0),
        )

    def say(self, text, tokens_a_step=1):
        self.worker.script, self.worker.tokens_a_step = self._script(text), tokens_a_step

    @contextmanager
    def answering(self, answer):
        """Each request gets `answer(prompt)`. Yields the prompts so far."""
        prompts, scripts, worker, step = [], {}, self.worker, self.worker._next

        def answer_step(request):
            if request.id not in scripts:
                prompts.append(self._tokenizer.decode(request.token_ids))
                scripts[request.id] = self._script(answer(prompts[-1]))
            worker.script = scripts[request.id]
            return step(request)

        worker._next = answer_step
        try:
            yield prompts
        finally:
            del worker._next

    @property
    def prompt(self):
        return self._tokenizer.decode(self.worker.submits[-1].token_ids)

    def _script(self, text):
        return [*self._tokenizer.encode(text, 9999, add_special_tokens=False), self._tokenizer.pretrained.eos_token_id]


@contextmanager
def replaying(checkpoint, *flags, name=None):
    with scripted_workers(checkpoint, 1, step_pause=0.0005) as [worker]:
        if name:
            worker.hello.model, flags = name, ("--served-model-name", name, *flags)
        with start_router(checkpoint.folder, worker.address, flags=flags) as router:
            eventually(lambda: router.call("/ready")[0] == 200)
            yield Replay(checkpoint, worker, router)
            assert "Traceback" not in router.log
