"""Sends a generation to its client, whole or as server-sent events, and stops it if the client hangs up."""

import asyncio
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.text.answer import Delta
from baton_router import metrics
from baton_router.api import live_timeline
from baton_router.api.errors import EXPECTED, record_failure
from baton_router.api.pieces import PIECE_BYTES, json_pieces, next_piece
from baton_router.api.plan import Plan, StreamWriter, encode_json
from baton_router.model import ServedModel
from baton_router.serving.admission import Ticket
from baton_router.serving.beams import BeamGeneration
from baton_router.serving.dispatcher import Dispatcher
from baton_router.serving.generation import Generation
from baton_router.serving.pooling import PoolingGeneration
from baton_router.telemetry.record import Record

# A comment now and then keeps proxies from ending a stream that is waiting in a queue.
KEEP_ALIVE_SECONDS, _KEEP_ALIVE = 10.0, b": waiting\n\n"
# A client that has read nothing for this long is taken to have hung up.
LONGEST_PAUSE_SECONDS = 300
# What covers more tokens than this is written off the event loop. With logprobs, a token costs a hundred times more.
_MANY_TOKENS, _MANY_WITH_LOGPROBS = 4096, 32
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response):
    def __init__(self, generation: Generation, plan: Plan, record: Record) -> None:
        super().__init__()
        self._generation, self._writer, self._record, self._stream = generation, plan.writer, record, plan.stream
        self._repeats_prompt, self._has_logprobs = plan.repeats_prompt, plan.requests[0].params.logprobs is not None
        self._many_tokens = _MANY_WITH_LOGPROBS if self._has_logprobs else _MANY_TOKENS
        self._may_have_large_events = self._repeats_prompt or self._has_logprobs or bool(plan.beam_search)
        self._silent = self._sent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(
            self._send_events(self._stream, scope, send) if self._stream else self._send_whole(scope, receive, send)
        )
        hang_up = asyncio.create_task(self._wait_for_hang_up(receive))
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
            else:
                record_failure(self._record, ClientDisconnect())
        finally:
            work.cancel()
            hang_up.cancel()
            self._finish()

    def _finish(self) -> None:
        generation, record, slowest = self._generation, self._record, self._generation.slowest
        prompt, cached, completion = generation.prompt_tokens, generation.cached_tokens, generation.completion_tokens
        is_answered = completion or any(answer.finish for answer in generation.answers)
        record.timeline, record.finish_reason = slowest.timeline, slowest.answer.finish or ""
        record.tokens = {"prompt_tokens": prompt, "cached_tokens": cached, "completion_tokens": completion}
        record.response_id, generation.first_timeline.on_change = self._writer.id, None
        generation.close()
        if is_answered:
            metrics.PROMPT_TOKENS.labels(generation.model_name).inc(prompt)
            metrics.CACHED_TOKENS.labels(generation.model_name).inc(cached)
            metrics.GENERATION_TOKENS.labels(generation.model_name).inc(completion)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._generation.start()
        async for _ in self._generation.deltas():
            pass
        if not (self._repeats_prompt or self._generation.completion_tokens > self._many_tokens):
            body = encode_json(self._writer.whole(self._generation))
            await Response(body, media_type="application/json")(scope, receive, send)
            return
        pieces = json_pieces(await asyncio.to_thread(self._writer.whole, self._generation))
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        await self._send_pieces(pieces, send)
        await send({"type": "http.response.body", "body": b""})

    async def _send_events(self, writer: StreamWriter, scope: Scope, send: Send) -> None:
        await self._generation.start()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        send = scope["state"]["server_send"]  # for every token's sake, events skip the framework's wrappers
        if live_timeline.HEADER in Headers(scope=scope):
            send = live_timeline.with_timeline(send, self._generation.first_timeline, self._wake)
        answers, write = self._generation.answers, writer.events
        try:
            async for deltas in self._generation.deltas():
                if self._may_have_large_events and self._are_large(deltas):
                    await self._send_pieces((write(index, answers[index], delta) for index, delta in deltas), send)
                    continue
                events = b"".join([write(index, answers[index], delta) for index, delta in deltas])
                if events or self._silent:
                    body, self._silent, self._sent = events or _KEEP_ALIVE, False, True
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            is_large, end = self._generation.completion_tokens > self._many_tokens, writer.last_events
            last = await asyncio.to_thread(end, self._generation) if is_large else end(self._generation)
        except EXPECTED as error:  # the status has gone out
            record_failure(self._record, error)
            last = writer.failure_events(error)
        await send({"type": "http.response.body", "body": last})

    def _wake(self) -> None:
        self._silent = True
        self._generation.nudge()

    def _are_large(self, deltas: list[tuple[int, Delta]]) -> bool:
        has_prompt = self._repeats_prompt and any(not delta.tokens.start for _, delta in deltas)
        return has_prompt or sum(len(delta.tokens) for _, delta in deltas) > self._many_tokens

    async def _send_pieces(self, pieces: Iterator[bytes], send: Send) -> None:
        """Each is made only when the client has room for it."""
        while True:
            if piece := await asyncio.to_thread(next_piece, pieces):
                self._silent, self._sent = False, True
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            if len(piece) < PIECE_BYTES:
                return

    async def _wait_for_hang_up(self, receive: Receive) -> None:
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    if (await receive())["type"] == "http.disconnect":
                        return
            except TimeoutError:
                if time.monotonic() - (self._generation.paused_at or math.inf) > LONGEST_PAUSE_SECONDS:
                    return
                self._silent, self._sent = not self._sent, False
                self._generation.nudge()


def make_reply(
    plan: Plan, dispatcher: Dispatcher, model: ServedModel, max_len: int, ticket: Ticket, record: Record
) -> Reply:
    """It hashes the prompts, so it runs off the event loop."""
    requests = (replace(each, log_id=record.request_id) for each in plan.requests)
    plain = PoolingGeneration if plan.requests[0].pooling else Generation
    kind = partial(BeamGeneration, plan.beam_search) if plan.beam_search else plain
    generation = kind(dispatcher, model, requests, plan.turn, max_len, ticket, record.arrived)
    return Reply(generation, plan, record)
