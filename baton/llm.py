"""Offline inference: an engine and a tokenizer in the caller's process."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Integral
from types import UnionType
from typing import Any, TypeVar

from tqdm.auto import tqdm

from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.generation_config import max_new_tokens, sampling_defaults
from baton.config.engine import ModelChoice
from baton.config.keywords import read_keywords
from baton.core.beam_search import Beam, BeamSearch, BeamSearchParams, check_beam_params
from baton.core.errors import BatonError, InvalidRequest
from baton.core.offline import LoRARequest, PoolingParams
from baton.core.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    ranked,
)
from baton.core.request import (
    GRAMMAR_MESSAGES,
    NOT_FINITE_MESSAGE,
    NOT_POOLING_MESSAGE,
    RULED_OUT_MESSAGE,
    Adapter,
    Finish,
    Request,
    TokenLogprobs,
    split_choices,
)
from baton.core.sampling_params import SamplingParams, check_number
from baton.core.seeds import Seeds
from baton.engine.profiler import Profiler
from baton.engine.start import start_engine
from baton.text.answer import Answer
from baton.text.chat import Chat, ChatPrompt, ChatTemplate
from baton.text.grammar import GrammarWriter
from baton.text.history import Message
from baton.text.images import Attachments, image_rules
from baton.text.pooling import Cut, PoolingInputs, embedding, scores
from baton.text.prompts import longest_text, truncate, truncate_chat, with_bad_words
from baton.text.tokenizer import Tokenizer
from baton.text.turn import Thinking, Turn

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a dict with `prompt` or `prompt_token_ids` and, optionally, `cache_salt`."""

Adapters = LoRARequest | Sequence[LoRARequest | None] | None
"""One for all prompts, or one for each."""

Item = TypeVar("Item")


_FAILURES = {Finish.NOT_FINITE: NOT_FINITE_MESSAGE} | GRAMMAR_MESSAGES


class LLM:
    def __init__(
        self,
        model: str | os.PathLike[str] = ModelChoice.model,
        *,
        revision: str | None = None,
        chat_template: str | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are flags, spelled with underscores: `dtype="float32"`, `max_model_len=2048`."""
        if not isinstance(model, str | os.PathLike):
            raise BatonError(f"model must be a hub name or a folder, not {model!r}.")
        _check_kind("chat_template", chat_template, str | None, "text")
        choice, config, sampling = read_keywords(model, settings | {"revision": revision})
        checkpoint = open_checkpoint(choice, weights=not config.dummy_weights)
        self._tokenizer = Tokenizer(checkpoint)
        self._template = ChatTemplate(self._tokenizer, chat_template)
        self._images = image_rules(checkpoint, self._tokenizer)
        source, overrides = sampling.generation_config, sampling.override_generation_config
        max_tokens = max_new_tokens(source, overrides) or SamplingParams.max_tokens
        self._default_params = SamplingParams(**sampling_defaults(checkpoint, source, overrides), max_tokens=max_tokens)
        self._seeds = Seeds(sampling.seed)
        self._eos_token_ids = checkpoint.eos_token_ids
        self._engine = start_engine(checkpoint, config)
        pooling = checkpoint.config.pooling
        self._pooling = PoolingInputs(self._tokenizer, pooling, checkpoint.vocab_size) if pooling else None
        self._adapters: dict[LoRARequest, Adapter] = {}
        self._ids = itertools.count()
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Complete every prompt, as one batch. The results are in the prompts' order."""
        prompt_list = [_as_dict(prompt) for prompt in _as_list(prompts)]
        all_params = _for_each(sampling_params or self._default_params, len(prompt_list), "sampling_params")
        priorities = _for_each(0 if priority is None else priority, len(prompt_list), "priority")
        adapters = map(self._adapter, _for_each(lora_request, len(prompt_list), "lora_request"))
        groups = [
            [replace(request, id=next(self._ids), params=choice) for choice in split_choices(request.params)]
            for request in map(self._seeds.give, map(self._request, prompt_list, all_params, priorities, adapters))
        ]
        with self._lock, tqdm(total=sum(map(len, groups)), desc="Generating", unit="seq", disable=not use_tqdm) as bar:
            answers = self._run([request for group in groups for request in group], bar.update)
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
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        _check_kind("tools", tools, Iterable | None, "a list")
        is_batch = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if is_batch else [messages]
        chat = Chat(
            messages=(),
            tools=tools or (),
            variables=chat_template_kwargs or {},
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        all_params = _for_each(sampling_params or self._default_params, len(conversations), "sampling_params")
        prompts = []
        for turns, params in zip(conversations, all_params, strict=True):
            own = replace(chat, messages=turns, attachments=Attachments(self._images) if self._images else None)
            with self._longest_text(params) as longest:
                prompt = truncate_chat(self._template.encode(own, longest), params, self._engine.limits.max_len)
            prompts.append({"prompt_token_ids": prompt.token_ids, "chat": prompt})
        return self.generate(prompts, all_params, use_tqdm=use_tqdm, lora_request=lora_request)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequest | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt."""
        inputs, cut, params = self._pooling_of(pooling_params, truncate_prompt_tokens)
        prompt_list = [_as_dict(prompt) for prompt in _as_list(prompts)]
        given = [each["prompt"] if _is_text(each) else list(each["prompt_token_ids"]) for each in prompt_list]
        requests = inputs.to_embed(given, cut, params.dimensions)
        requests = [replace(each, cache_salt=_salt(own)) for each, own in zip(requests, prompt_list, strict=True)]
        config = inputs.config_with(params.use_activation)
        vectors = (embedding(each, config, params.dimensions) for each in self._pool(requests, use_tqdm, lora_request))
        return [
            EmbeddingRequestOutput(list(request.token_ids), EmbeddingOutput(vector.tolist()))
            for request, vector in zip(requests, vectors, strict=True)
        ]

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequest | None = None,
    ) -> list[ScoringRequestOutput]:
        """A score for each of the second texts: against the one first text, or against the one in the same place."""
        inputs, cut, params = self._pooling_of(pooling_params, truncate_prompt_tokens)
        firsts, seconds = (_as_texts(each) for each in (data_1, data_2))
        requests = inputs.to_score(firsts, seconds, cut)
        pooled = self._pool(requests, use_tqdm, lora_request)
        found = scores(pooled, inputs.config_with(params.use_activation), len(seconds))
        return [
            ScoringRequestOutput(list(request.token_ids), ScoringOutput(score))
            for request, score in zip(requests[-len(seconds) :], found, strict=True)
        ]

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
        lora_request: Adapters = None,
    ) -> list[BeamSearchOutput]:
        """The best `beam_width` continuations of each prompt. `concurrency_limit` prompts are searched at a time."""
        _check_kind("params", params, BeamSearchParams, "BeamSearchParams")
        prompt_list = [_as_dict(prompt) for prompt in _as_list(prompts)]
        at_once = max(1, len(prompt_list)) if concurrency_limit is None else concurrency_limit
        check_number("concurrency_limit", at_once, Integral, 1, 2**63 - 1)
        width, eos, max_len = params.beam_width, self._eos_token_ids, self._engine.limits.max_len
        sampling = SamplingParams(n=width, max_tokens=params.max_tokens, ignore_eos=params.ignore_eos, logprobs=width)
        check_beam_params(sampling, eos, "beam_width")
        priorities = _for_each(0 if priority is None else priority, len(prompt_list), "priority")
        adapters = map(self._adapter, _for_each(lora_request, len(prompt_list), "lora_request"))
        requests = map(self._request, prompt_list, itertools.repeat(sampling), priorities, adapters)
        searches = [BeamSearch(request, eos, params.length_penalty, max_len) for request in requests]
        with self._lock, tqdm(total=len(searches), desc="Searching", unit="prompt", disable=not use_tqdm) as bar:
            while batch := list(itertools.islice((search for search in searches if search.running), at_once)):
                self._advance(batch)
                bar.update(sum(not search.running for search in batch))
        return [
            BeamSearchOutput([self._sequence(search.request, beam, params) for beam in search.finished])
            for search in searches
        ]

    def start_profile(self) -> None:
        """Begin a torch profile of this thread's calls. It needs `profiler_config`."""
        self._profiler().start()

    def stop_profile(self) -> None:
        """End it, and write its trace."""
        self._profiler().stop()

    def _profiler(self) -> Profiler:
        if not self._engine.profiler:
            raise BatonError('profiles need a folder, as in LLM(profiler_config={"torch_profiler_dir": "traces"}).')
        return self._engine.profiler

    def _longest_text(self, params: SamplingParams) -> AbstractContextManager[int]:
        _check_kind("sampling_params", params, SamplingParams, "SamplingParams")
        return longest_text(self._engine.limits.max_len, must_fit=params.truncate_prompt_tokens is None)

    def _adapter(self, given: LoRARequest | None) -> Adapter | None:
        if given is None:
            return None
        if not (isinstance(given, LoRARequest) and self._engine.adapters):
            raise InvalidRequest("lora_request takes a LoRARequest, and needs LLM(enable_lora=True).", "lora_request")
        _check_kind("lora_name", given.lora_name, str, "text")
        _check_kind("lora_int_id", given.lora_int_id, Integral, "a whole number")
        _check_kind("lora_path", given.lora_path, str | os.PathLike, "a folder or a hub name")
        if given not in self._adapters:
            self._adapters[given] = self._engine.adapters.open(given.lora_name, os.fspath(given.lora_path))
        return self._adapters[given]

    def _pooling_of(self, params: PoolingParams | None, most: int | None) -> tuple[PoolingInputs, Cut, PoolingParams]:
        if not (self._pooling and self._engine.limits.pools):
            raise InvalidRequest(NOT_POOLING_MESSAGE, "model")
        params = params or PoolingParams()
        _check_kind("pooling_params", params, PoolingParams, "one PoolingParams")
        _check_kind("use_activation", params.use_activation, bool | None, "True or False")
        most = params.truncate_prompt_tokens if most is None else most
        return self._pooling, self._pooling.cut(self._engine.limits.max_len, most, "right"), params

    def _pool(self, requests: list[Request], use_tqdm: bool, lora_request: LoRARequest | None) -> list[bytes]:
        requests = [replace(each, id=next(self._ids), adapter=self._adapter(lora_request)) for each in requests]
        with self._lock, tqdm(total=len(requests), desc="Pooling", unit="seq", disable=not use_tqdm) as bar:
            return [answer.pooled for answer in self._run(requests, bar.update).values()]

    def _request(
        self, prompt: Mapping[str, Any], params: SamplingParams, priority: int, adapter: Adapter | None
    ) -> Request:
        """For all of a prompt's choices."""
        limits, is_text = self._engine.limits, _is_text(prompt)
        with self._longest_text(params) as longest:
            whole = self._tokenizer.encode(prompt["prompt"], longest) if is_text else list(prompt["prompt_token_ids"])
        token_ids = truncate(whole, params, limits.max_len, added_by=self._tokenizer if is_text else None)
        grammar = ""
        if params.structured_outputs:
            turn = Turn(thinking=Thinking.NEVER, shape=params.structured_outputs)
            grammar = turn.grammar(GrammarWriter(self._tokenizer, self._engine.grammars))
        request = Request(
            id=0,  # each choice gets its own
            token_ids=token_ids,
            prompt_len=len(token_ids),
            params=with_bad_words(params, self._tokenizer),
            priority=priority,
            cache_salt=_salt(prompt),
            grammar=grammar,
            adapter=adapter,
            images=chat.images if isinstance(chat := prompt.get("chat"), ChatPrompt) else (),
        )
        limits.check(request)
        return request

    def _advance(self, searches: list[BeamSearch]) -> None:
        groups = [[self._step(search, beam) for beam in search.running] for search in searches]
        answers = self._run([step for group in groups for step in group])
        for search, group in zip(searches, groups, strict=True):
            search.advance([answers[step.id].logprobs[0] for step in group])

    def _step(self, search: BeamSearch, beam: Beam) -> Request:
        token_ids = [*search.request.token_ids, *beam.token_ids]
        return replace(search.request, id=next(self._ids), token_ids=token_ids, params=search.step_params(beam))

    def _run(self, requests: list[Request], on_finish: Callable[[], object] = lambda: None) -> dict[int, Answer]:
        answers = {request.id: Answer(self._tokenizer, request.params) for request in requests}
        try:
            for request in requests:
                self._engine.add(request)
            while self._engine.has_requests:
                for output in self._engine.step():
                    if answers[output.request_id].finish:  # a stop string lay inside a run of drafts
                        continue
                    if output.finish in (Finish.RULED_OUT, Finish.REFUSED):
                        raise InvalidRequest(output.refusal or RULED_OUT_MESSAGE)
                    if output.finish in _FAILURES:
                        raise BatonError(_FAILURES[output.finish])
                    if answers[output.request_id].push(output).finish:
                        self._engine.abort(output.request_id)  # it knows nothing of stop strings
                        on_finish()
                if self._engine.has_requests:
                    self._engine.wait_for_work()
        except BaseException:
            self._engine.reset()  # Ctrl-C can land in the middle of a step
            raise
        return answers

    def _completion(self, index: int, answer: Answer) -> CompletionOutput:
        logprobs = [self._logprobs(*each) for each in zip(answer.token_ids, answer.logprobs, strict=False)]
        finish_reason = answer.finish and answer.finish.value
        return CompletionOutput(
            index, answer.text, answer.token_ids, finish_reason, logprobs or None, answer.stop_reason
        )

    def _prompt_logprobs(self, request: Request, answer: Answer) -> list[dict[int, Logprob] | None] | None:
        if request.params.prompt_logprobs is None:
            return None
        return [None, *map(self._logprobs, request.token_ids[1:], answer.prompt_logprobs)]

    def _sequence(self, request: Request, beam: Beam, params: BeamSearchParams) -> BeamSearchSequence:
        tokens = [*request.token_ids, *beam.token_ids]
        hidden = self._tokenizer.special_tokens if params.skip_special_tokens else {}
        return BeamSearchSequence(
            tokens=tokens,
            logprobs=list(map(self._logprobs, beam.token_ids, beam.logprobs)),
            cum_logprob=beam.cum_logprob,
            text=self._tokenizer.decode([token for token in tokens if token not in hidden]),
            finish_reason=beam.finish and beam.finish.value,
        )

    def _logprobs(self, token_id: int, logprobs: TokenLogprobs) -> dict[int, Logprob]:
        text = self._tokenizer.token_text
        return {token: Logprob(logprob, rank, text(token)) for token, logprob, rank in ranked(token_id, logprobs)}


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
    if isinstance(prompt, Mapping) and (not _is_text(prompt) or isinstance(prompt.get("prompt"), str)):
        if prompt.get("multi_modal_data"):
            raise InvalidRequest("multi_modal_data is not supported; give images to LLM.chat.", "multi_modal_data")
        return prompt
    raise InvalidRequest("A prompt is text, a list of token ids, or a dict with prompt or prompt_token_ids.", "prompt")


def _is_text(prompt: Mapping[str, Any]) -> bool:
    return not isinstance(prompt.get("prompt_token_ids"), Iterable)


def _salt(prompt: Mapping[str, Any]) -> str:
    return str(prompt.get("cache_salt") or "")


def _check_kind(name: str, value: object, kind: type | UnionType, noun: str) -> None:
    if not isinstance(value, kind):
        raise InvalidRequest(f"{name} must be {noun}, not {value!r:.40}.", name)


def _as_texts(given: Any) -> list[str]:
    texts = _as_list(given)
    if not (texts and all(isinstance(text, str) for text in texts)):
        raise InvalidRequest("score takes two texts, or lists of one or more.")
    return [*map(str, texts)]


def _for_each(value: Item | Sequence[Item], count: int, name: str) -> Sequence[Item]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise InvalidRequest(f"{name} has {len(value)} items for {count} prompts.", name)
    return value
