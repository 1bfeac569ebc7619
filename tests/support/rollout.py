"""A real router, and scripted workers that come and go."""

import json

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import ModelChoice
from tests.support.fleet import eventually, start_router
from tests.support.scripted import scripted_workers

LENGTH = 300


class Rollout:
    def __init__(self, stack, model, folder, *flags):
        self._stack, self._listing, self._workers = stack, folder / "workers", []
        self._publish()
        flags = "--served-model-name", "chat", *flags
        self.router = stack.enter_context(start_router(model, f"file:{self._listing}", flags=flags))

    def add(self, name, folder, weights, token, *, names=("chat",), announces=True, ready=True, adapters=None, **flags):
        checkpoint = open_checkpoint(ModelChoice(str(folder), served_model_name=names, **flags), weights=False)
        [worker] = self._stack.enter_context(scripted_workers(checkpoint, 1, announces=announces, adapters=adapters))
        worker.hello.id, worker.hello.model, worker.hello.weights, worker.script = (
            name,
            names[0],
            weights,
            [token] * (LENGTH + 1),
        )
        self._workers.append(worker)
        if ready:
            self.join(name)
        return worker

    def join(self, name, shown="ready"):
        self._publish()
        return eventually(lambda: self.router.workers().get(name, {}).get(shown))

    def send(self, path, body):
        self._stack.callback((connection := self.router.send(path, body)).close)
        return connection

    def begin(self, worker, path="/v1/completions", **body):
        """A stream that has a token from that worker, which is then paused."""
        worker.paused = True
        response = self.send(path, (body or {"prompt": "a"}) | {"max_tokens": LENGTH, "stream": True}).getresponse()
        worker.call(lambda: worker.service.publish([*map(worker._next, list(worker.requests.values()))], {}))
        first = response.readline()

        def rest():
            lines = [line[6:] for line in (first, *response) if line.startswith(b"data: {")]
            choices = [json.loads(line)["choices"][0] for line in lines]
            return "".join(each["delta"].get("content", "") if "delta" in each else each["text"] for each in choices)

        return rest

    def drain(self, worker):
        worker.call(worker.service.drain)
        eventually(lambda: self.router.workers()[worker.hello.id]["problem"])

    def unlist(self, *workers):
        self._workers = [each for each in self._workers if each not in workers]
        self._publish()

    def clear(self):
        self.unlist(*self._workers)
        eventually(lambda: not self.router.workers())

    def _publish(self):
        draft = self._listing.with_suffix(".new")
        draft.write_text("\n".join(worker.address for worker in self._workers))
        draft.replace(self._listing)
