"""Between Baton's own types and their messages."""

import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from baton.core.errors import InvalidRequest
from baton.core.host.network import join_address
from baton.core.parallel import Split
from baton.core.request import Adapter, EngineStats, Finish, Image, Output, Request, Source, Start, TokenLogprobs
from baton.core.sampling_params import PACKED_FIELDS, WORKER_FIELDS, SamplingParams
from baton.rpc import worker_pb2 as pb

_SAMPLING_FIELDS = [pb.Sampling.DESCRIPTOR.fields_by_name[field.name] for field in WORKER_FIELDS]
_FINISH_BY_NUMBER = {pb.Finish.Value(finish.name): finish for finish in Finish}
# A router takes a reason that it does not know for none, and would wait for ever.
_OLDER_FINISH = {Finish.RULED_OUT: Finish.GRAMMAR_FAILED, Finish.GRAMMAR_TOO_COSTLY: Finish.GRAMMAR_FAILED}


def request_to_wire(request: Request, *, may_refuse: bool = False) -> pb.Submit:
    return pb.Submit(
        id=request.id,
        token_ids=request.token_ids,
        prompt_len=request.prompt_len,
        params=_sampling_to_wire(request.params),
        priority=request.priority,
        cache_salt=request.cache_salt,
        grammar=request.grammar,
        hand_off=request.hand_off,
        log_id=request.log_id,
        may_refuse=may_refuse,
        lease=request.lease,
        source=source_to_wire(request.source),
        load_only=request.load_only,
        adapter=adapter_to_wire(request.adapter) if request.adapter else None,
        images=map(_image_to_wire, request.images),
        pooling=request.pooling,
        second_text=request.second_text,
    )


def request_from_wire(submit: pb.Submit) -> Request:
    return Request(
        id=submit.id,
        token_ids=list(submit.token_ids),
        prompt_len=submit.prompt_len,
        params=_sampling_from_wire(submit.params),
        priority=submit.priority,
        cache_salt=submit.cache_salt,
        grammar=submit.grammar,
        hand_off=submit.hand_off,
        log_id=submit.log_id,
        lease=submit.lease,
        source=source_from_wire(submit.source),
        load_only=submit.load_only,
        adapter=adapter_from_wire(submit.adapter) if submit.HasField("adapter") else None,
        images=tuple(map(_image_from_wire, submit.images)),
        pooling=submit.pooling,
        second_text=submit.second_text,
    )


def adapter_to_wire(adapter: Adapter) -> pb.Adapter:
    return pb.Adapter(**vars(adapter))


def adapter_from_wire(adapter: pb.Adapter) -> Adapter:
    return Adapter(adapter.name, adapter.digest, adapter.path)


def source_to_wire(source: Source | None) -> pb.Source | None:
    if not source:
        return None
    return pb.Source(
        addresses=source.addresses, tensor_parallel_size=source.split.tensor, certificate=source.certificate
    )


def source_from_wire(source: pb.Source, host: str = "") -> Source | None:
    """`host` is for the addresses that have none."""
    if not (source.addresses and source.tensor_parallel_size):
        return None
    addresses = [
        join_address(host, int(each[1:])) if re.fullmatch(r":\d+", each) else each for each in source.addresses
    ]
    split = Split(source.tensor_parallel_size, max(1, len(addresses) // source.tensor_parallel_size))
    return Source(tuple(addresses), split, source.certificate)


def output_to_wire(output: Output, request_id: int) -> pb.Output:
    message = pb.Output(
        id=request_id,
        token_ids=output.token_ids,
        logprobs=[_logprobs_to_wire(logprobs) for logprobs in output.logprobs],
        finish=output.finish.name if output.finish else None,
        cached_tokens=output.cached_tokens,
        computed_tokens=output.computed_tokens,
        prompt_logprobs=list(map(_logprobs_to_wire, output.prompt_logprobs)) if output.prompt_logprobs else None,
    )
    if output.finish:
        message.pooled, message.refusal = output.pooled, output.refusal
    if output.finish in _OLDER_FINISH:
        message.exact_finish, message.finish = message.finish, getattr(pb, _OLDER_FINISH[output.finish].name)
    return message


def output_from_wire(output: pb.Output) -> Output:
    result = Output(output.id, output.token_ids[:], (), None, output.cached_tokens, (), output.computed_tokens)
    if output.finish:
        result.finish = _FINISH_BY_NUMBER.get(output.exact_finish) or _FINISH_BY_NUMBER.get(output.finish)
        result.pooled, result.refusal = output.pooled, output.refusal
    if output.logprobs:
        result.logprobs = list(map(_logprobs_from_wire, output.logprobs))
    if output.prompt_logprobs:
        result.prompt_logprobs = _LazyLogprobs(output.prompt_logprobs)
    return result


def start_to_wire(start: Start, request_id: int) -> pb.Start:
    return pb.Start(id=request_id, queue_seconds=start.queue_seconds, load_seconds=start.load_seconds)


def stats_to_wire(stats: EngineStats) -> pb.Status:
    return pb.Status(**vars(stats))


def stats_from_wire(status: pb.Status) -> EngineStats:
    values = {field.name: getattr(status, field.name) for field in fields(EngineStats)}
    values |= {"unreachable": tuple(status.unreachable), "adapters": tuple(status.adapters)}
    return EngineStats(**values)


def refusal_to_wire(error: InvalidRequest) -> pb.Refusal:
    return pb.Refusal(message=str(error), param=error.param, code=error.code)


def refusal_from_wire(refusal: pb.Refusal) -> InvalidRequest:
    return InvalidRequest(refusal.message, refusal.param or None, refusal.code or None)


def _image_to_wire(image: Image) -> pb.Image:
    borders, (rows, columns) = [border for span in image.spans for border in span], image.grid
    return pb.Image(data=image.data, digest=image.digest, borders=borders, rows=rows, columns=columns)


def _image_from_wire(image: pb.Image) -> Image:
    spans = tuple(zip(image.borders[::2], image.borders[1::2], strict=False))
    return Image(image.data, image.digest, spans, (image.rows, image.columns))


def _sampling_to_wire(params: SamplingParams) -> pb.Sampling:
    values = {field.name: getattr(params, field.name) for field in _SAMPLING_FIELDS}
    return pb.Sampling(**values | {name: values[name].packed for name in PACKED_FIELDS if values[name]})


def _sampling_from_wire(sampling: pb.Sampling) -> SamplingParams:
    values: dict[str, Any] = {}
    for field in _SAMPLING_FIELDS:
        value = getattr(sampling, field.name)
        if field.is_repeated:
            value = (dict if field.message_type else list)(value) or None
        elif field.has_presence and not sampling.HasField(field.name):
            value = None
        elif field.name in PACKED_FIELDS:
            value = PACKED_FIELDS[field.name](value)
        values[field.name] = value
    return SamplingParams(**values)


def _logprobs_to_wire(logprobs: TokenLogprobs) -> pb.Logprobs:
    return pb.Logprobs(
        logprob=logprobs.logprob,
        rank=logprobs.rank,
        top_token_ids=[token_id for token_id, _ in logprobs.top],
        top_logprobs=[logprob for _, logprob in logprobs.top],
    )


class _LazyLogprobs(Sequence[TokenLogprobs]):
    """Converting a long prompt's all at once would hold up a router's event loop."""

    def __init__(self, messages: Sequence[pb.Logprobs]) -> None:
        self._messages = messages

    def __len__(self) -> int:
        return len(self._messages)

    def __getitem__(self, index: Any) -> Any:
        found = self._messages[index]
        return _LazyLogprobs(found) if isinstance(index, slice) else _logprobs_from_wire(found)


def _logprobs_from_wire(each: pb.Logprobs) -> TokenLogprobs:
    return TokenLogprobs(each.logprob, each.rank, list(zip(each.top_token_ids, each.top_logprobs, strict=True)))
