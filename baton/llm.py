"""Offline inference: an engine and a tokenizer in the caller's process."""

import itertools
import logging
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, TypeVar

from tqdm.auto import tqdm

from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.generation_config import sampling_defaults
from baton.config.engine import EngineConfig, ModelChoice
from baton.core.errors import BatonError, InvalidRequest
from baton.core.outputs import CompletionOutput, Logprob, RequestOutput
from baton.core.request import GRAMMAR_FAILED_MESSAGE, NOT_FINITE_MESSAGE, Finish, Request, TokenLogprobs, split_choices
from baton.core.sampling_params import SamplingParams
from baton.engine.start import start_engine
from baton.text.answer import Answer
from baton.text.chat import Chat, ChatTemplate
from baton.text.grammar import GrammarWriter
from baton.text.history import Message
from baton.text.tokenizer import Tokenizer
from baton.text.turn import Thinking, Turn

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a dict with `prompt` or `prompt_token_ids` and, optionally, `cache_salt`."""

Item = TypeVar("Item")

log = logging.getLogger(__name__)

_FAILURES = {Finish.NOT_FINITE: NOT_FINITE_MESSAGE, Finish.GRAMMAR_FAILED: GRAMMAR_FAILED_MESSAGE}


class LLM:
    def __init__(
        self,
        model: str | os.PathLike[str] = ModelChoice.model,
        *,
        revision: str | None = None,
        chat_template: str | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are the engine's flags, spelled with underscores: `dtype="float32"`, `max_model_len=2048`."""
        if settings.pop("trust_remote_code", False):
            log.warning("trust_remote_code has no effect: Baton never runs a checkpoint's code")
        settings.pop("language_model_only", None)  # only the text model is ever loaded
        known = [field.name for field in fields(EngineConfig)]
        if unknown := settings.keys() - known:
            raise BatonError(f"LLM has no setting {min(unknown)!r}; it takes {', '.join(known)}.")
        if not isinstance(model, str | os.PathLike):
            raise BatonError(f"model must be a hub name or a folder, not {model!r}.")
        config = EngineConfig(**settings)
        checkpoint = open_checkpoint(os.fspath(model), weights=not config.dummy_weights, revision=revision)
        self._tokenizer = Tokenizer(checkpoint)
        self._template = ChatTemplate(self._tokenizer, chat_template)
        self._default_params = SamplingParams(**sampling_defaults(checkpoint))
        self._engine = start_engine(checkpoint, config)
        self._ids = itertools.count()
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Complete every prompt, as one batch. The results are in the prompts' order."""
        prompt_list = [_as_dict(prompt) for prompt in _as_list(prompts)]
        all_params = _for_each(sampling_params or self._default_params, len(prompt_list), "sampling_params")
        priorities = _for_each(0 if priority is None else priority, len(prompt_list), "priority")
        groups = [self._requests(*each) for each in zip(prompt_list, all_params, priorities, strict=True)]
        with self._lock, tqdm(total=sum(map(len, groups)), desc="Generating", unit="seq", disable=not use_tqdm) as bar:
            answers = self._run([request for group in groups for request in group], bar)
        return [
            RequestOutput(
                prompt=prompt.get("prompt"),
                prompt_token_ids=list(group[0].token_ids),
                outputs=[self._completion(index, answers[request.id]) for index, request in enumerate(group)],
                num_cached_tokens=answers[group[0].id].cached_tokens,
                prompt_logprobs=self._prompt_logprobs(group[0], answers[group[0].id]),
            )
            for prompt, group in zip(prompt_list, groups, strict=True)
        ]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        is_batch = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if is_batch else [messages]
        chat = Chat(
            messages=(),
            tools=tools or (),
            variables=chat_template_kwargs or {},
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        max_len = self._engine.limits.max_len
        prompts = [self._template.encode(replace(chat, messages=turns), max_len).token_ids for turns in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def _requests(self, prompt: Mapping[str, Any], params: SamplingParams, priority: int) -> list[Request]:
        if not isinstance(params, SamplingParams):
            raise InvalidRequest(f"sampling_params must be SamplingParams, not {params!r:.40}.", "sampling_params")
        limits, salt = self._engine.limits, str(prompt.get("cache_salt") or "")
        if isinstance(prompt.get("prompt_token_ids"), Iterable):
            token_ids = list(prompt["prompt_token_ids"])
        else:
            token_ids = self._tokenizer.encode(prompt["prompt"], limits.max_len)
        grammar = ""
        if params.structured_outputs:
            turn = Turn(thinking=Thinking.NEVER, shape=params.structured_outputs)
            grammar = turn.grammar(GrammarWriter(self._tokenizer, self._engine.grammars))
        requests = [
            Request(
                id=next(self._ids),
                token_ids=token_ids,
                prompt_len=len(token_ids),
                params=choice,
                priority=priority,
                cache_salt=salt,
                grammar=grammar,
            )
            for choice in split_choices(params)
        ]
        limits.check(requests[0])
        return requests

    def _run(self, requests: list[Request], bar: Any) -> dict[int, Answer]:
        answers = {request.id: Answer(self._tokenizer, request.params) for request in requests}
        try:
            for request in requests:
                self._engine.add(request)
            while self._engine.has_requests:
                for output in self._engine.step():
                    if answers[output.request_id].finish:  # a stop string lay inside a run of drafts
                        continue
                    if output.finish in _FAILURES:
                        raise BatonError(_FAILURES[output.finish])
                    if answers[output.request_id].push(output).finish:
                        self._engine.abort(output.request_id)  # it knows nothing of stop strings
                        bar.update()
                if self._engine.has_requests:
                    self._engine.wait_for_work()
        except BaseException:
            self._engine.reset()  # Ctrl-C can land in the middle of a step
            raise
        return answers

    def _completion(self, index: int, answer: Answer) -> CompletionOutput:
        logprobs = [self._logprobs(*each) for each in zip(answer.token_ids, answer.logprobs, strict=False)]
        finish_reason = answer.finish and answer.finish.value
        return CompletionOutput(index, answer.text, answer.token_ids, finish_reason, logprobs or None)

    def _prompt_logprobs(self, request: Request, answer: Answer) -> list[dict[int, Logprob] | None] | None:
        if request.params.prompt_logprobs is None:
            return None
        return [None, *map(self._logprobs, request.token_ids[1:], answer.prompt_logprobs)]

    def _logprobs(self, token_id: int, logprobs: TokenLogprobs) -> dict[int, Logprob]:
        ranked = [(token_id, logprobs.logprob, logprobs.rank)]
        ranked += [(top_id, logprob, rank) for rank, (top_id, logprob) in enumerate(logprobs.top, start=1)]
        return {token: Logprob(logprob, rank, self._tokenizer.token_text(token)) for token, logprob, rank in ranked}


def _as_list(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], Integral) else items


def _as_dict(prompt: Prompt) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list | tuple):
        return {"prompt_token_ids": prompt}
    if isinstance(prompt, Mapping) and (
        isinstance(prompt.get("prompt_token_ids"), Iterable) or isinstance(prompt.get("prompt"), str)
    ):
        return prompt
    raise InvalidRequest("A prompt is text, a list of token ids, or a dict with prompt or prompt_token_ids.", "prompt")


def _for_each(value: Item | Sequence[Item], count: int, name: str) -> Sequence[Item]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise InvalidRequest(f"{name} has {len(value)} items for {count} prompts.", name)
    return value
