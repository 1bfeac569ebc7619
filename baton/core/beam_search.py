"""Beam search, as Transformers does it. It only decides: its driver gets each beam's logprobs from an engine."""

import heapq
from collections.abc import Sequence, Set
from dataclasses import dataclass, fields
from numbers import Integral, Real

from baton.core.errors import InvalidRequest
from baton.core.request import Finish, Request, TokenLogprobs
from baton.core.sampling_params import MAX_LOGPROBS, SamplingParams, check_number

# Any context's length to this power is still a float.
MAX_LENGTH_PENALTY = 20

# Any other field of SamplingParams is refused unless it has its default, so that a new one is never passed over.
_HONOURED = {"n", "max_tokens", "min_tokens", "ignore_eos", "stop_token_ids", "logprobs", "truncate_prompt_tokens"}
_HONOURED |= {"skip_special_tokens", "include_stop_str_in_output"}
_ONLY_FOR_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "seed"}


@dataclass(frozen=True)
class BeamSearchParams:
    """The fields have vLLM's names and meanings; docs/api.md describes each."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        check_number("beam_width", self.beam_width, Integral, 1, MAX_LOGPROBS)
        check_number("max_tokens", self.max_tokens, Integral, 1, 2**63 - 1)
        check_length_penalty(self.length_penalty)


@dataclass(frozen=True)
class Beam:
    token_ids: tuple[int, ...] = ()
    """After the prompt's."""
    logprobs: tuple[TokenLogprobs, ...] = ()
    cum_logprob: float = 0.0
    finish: Finish | None = None


def check_length_penalty(length_penalty: float) -> None:
    check_number("length_penalty", length_penalty, Real, -MAX_LENGTH_PENALTY, MAX_LENGTH_PENALTY)


def check_beam_params(params: SamplingParams, eos_token_ids: Set[int], width_field: str = "n") -> None:
    """Beams are ranked by the model's own logprobs, so nothing that changes or masks the logits can apply."""
    for field in fields(params):
        value = params.stop_strings if field.name == "stop" else getattr(params, field.name)
        is_set = value != field.default and (value == 0 or bool(value))
        if is_set and field.name not in _HONOURED | _ONLY_FOR_SAMPLING:
            raise not_with_beam_search(field.name)
    if (widest := MAX_LOGPROBS - len(_stop_ids(params, eos_token_ids))) < params.n:
        reason = f"{MAX_LOGPROBS}, less one for each token that ends an answer"
        raise InvalidRequest(f"{width_field} must be at most {widest} in a beam search: {reason}.", width_field)


def not_with_beam_search(field: str, what: str = "") -> InvalidRequest:
    return InvalidRequest(f"{what or field} cannot be used in a beam search.", field, "unsupported_parameter")


class BeamSearch:
    """`params.n` beams for one prompt. While there are `running` ones, get the next logprobs of each, and `advance`."""

    def __init__(self, request: Request, eos_token_ids: Set[int], length_penalty: float, max_len: int) -> None:
        params, room = request.params, max_len - request.prompt_len
        self.running = [Beam()]
        self.finished: list[Beam] = []
        """Best first."""
        self.request, self._width, self._length_penalty = request, params.n, length_penalty
        self._stop_ids, self._max_tokens = _stop_ids(params, eos_token_ids), min(params.max_tokens or room, room)

    def step_params(self, beam: Beam) -> SamplingParams:
        """To go on from the prompt and the beam for one token, whose logprobs are what `advance` needs."""
        # All the next beams may come from this one, behind all the tokens that would end it.
        alternatives = max(self._width + len(self._stop_ids), self.request.params.logprobs or 0)
        return SamplingParams(temperature=0, seed=0, max_tokens=len(beam.token_ids) + 1, logprobs=alternatives)

    def advance(self, reports: Sequence[TokenLogprobs]) -> None:
        """Take one report for each running beam."""
        length = len(self.running[0].token_ids) + 1
        running: list[Beam] = []
        may_stop = length > self.request.params.min_tokens
        candidates = [
            (beam.cum_logprob + logprob, beam, report, rank)
            for beam, report in zip(self.running, reports, strict=True)
            for rank, (token_id, logprob) in enumerate(report.top)
            if may_stop or token_id not in self._stop_ids
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        for place, (cum_logprob, parent, report, rank) in enumerate(candidates):
            if len(running) == self._width:
                break
            token_id, logprob = report.top[rank]
            finish = Finish.STOP if token_id in self._stop_ids else None
            finish = finish or (Finish.LENGTH if length == self._max_tokens else None)
            if not finish or place < self._width:  # a beam can end only from among the best
                own = TokenLogprobs(logprob, rank + 1, report.top[: self.request.params.logprobs or 0])
                beam = Beam((*parent.token_ids, token_id), (*parent.logprobs, own), cum_logprob, finish)
                (self.finished if finish else running).append(beam)
        self.finished = heapq.nlargest(self._width, self.finished, key=self._score)
        # Transformers' default: it ends once the best running beam, as it stands, would not be among the results.
        is_settled = running and len(self.finished) == self._width
        self.running = [] if is_settled and self._score(running[0]) <= self._score(self.finished[-1]) else running

    def _score(self, beam: Beam) -> float:
        return beam.cum_logprob / float(len(beam.token_ids) ** float(self._length_penalty))


def _stop_ids(params: SamplingParams, eos_token_ids: Set[int]) -> set[int]:
    return {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_token_ids)}
