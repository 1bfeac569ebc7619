"""Finds out what a server takes, with a few short requests before the run."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import aiohttp

from baton.core.errors import BatonError
from baton_bench.client.server import Server, locate
from baton_bench.client.stream import Reply, error_message
from baton_bench.config import ServerConfig
from baton_bench.prompts import Lexicon, Prompts, load_tokenizer
from baton_bench.workload import Item

_PROBE = Item(0.0, prompt_tokens=8, output_tokens=2)
_LIST_SECONDS = 30
_WITHOUT = {
    "ignore_eos": "The server refuses ignore_eos, so answers may end early.",
    "cache_salt": "The server refuses cache_salt, so it may have these prompts cached from an earlier run.",
    "temperature": "The server refuses temperature 0, so it samples as it likes.",
}


async def discover(config: ServerConfig, *, has_text: bool) -> Server:
    server = locate(config)
    async with server.session() as session:
        model = config.served_model_name or config.model or await _listed_model(server, session)
        server = _with_lexicon(replace(server, model=model))
        fields: dict[str, Any] = {"stream_options": {"include_usage": True}, "temperature": 0}
        if config.ignore_eos:
            fields |= {"ignore_eos": True, "skip_special_tokens": False}  # or tokens past EOS may come with no chunk
        if has_text:
            fields["cache_salt"] = "probe"
        return await _negotiate(server, session, fields)


async def _listed_model(server: Server, session: aiohttp.ClientSession) -> str:
    names = []
    try:
        timeout = aiohttp.ClientTimeout(min(_LIST_SECONDS, server.config.request_timeout))
        async with session.get(server.models_url, allow_redirects=False, timeout=timeout) as response:
            _check_key(response.status)
            with suppress(ValueError, KeyError, TypeError):
                names = [str(model["id"]) for model in (await response.json(content_type=None))["data"]]
    except (aiohttp.ClientError, OSError) as error:
        raise _unreachable(server, "timed out" if isinstance(error, TimeoutError) else server.cause(error)) from error
    if not names:
        raise BatonError(f"{server.models_url} lists no model (HTTP {response.status}); check --url, or give --model.")
    if len(names) > 1:
        listed = error_message(", ".join(names).encode(errors="replace"))
        raise BatonError(f"the server has {len(names)} models; choose one with --model: {listed}.")
    return names[0]


def _with_lexicon(server: Server) -> Server:
    if name := server.config.tokenizer:
        return replace(server, lexicon=Lexicon(load_tokenizer(name, download=True)))
    with suppress(BatonError):  # a name that a server gave is no reason to download anything
        return replace(server, lexicon=Lexicon(load_tokenizer(server.config.model or server.model, download=False)))
    note = "The model's tokenizer is not on this machine, so lengths are approximate; name it with --tokenizer."
    return replace(server, notes=(note,))


async def _negotiate(plain: Server, session: aiohttp.ClientSession, fields: dict[str, Any]) -> Server:
    could_take_ids = not plain.chat and bool(plain.lexicon.ids_by_word)
    full = replace(plain, takes_ids=could_take_ids, fields=fields)
    if _works(full, reply := await _try(full, session)):
        return full
    _check_key(reply.status)
    if reply.status is None:
        raise _unreachable(plain, reply.error)
    if (reply := await _try(plain, session)).error:
        if reply.status in (404, 405, 501) and plain.config.backend == "auto" and not plain.chat:
            with suppress(BatonError):
                chat = locate(replace(plain.config, backend="openai-chat"))
                return await _negotiate(replace(plain, url=chat.url, chat=True), session, fields)
        raise BatonError(f"{plain.url} fails a request of {_PROBE.prompt_tokens} words: {reply.error}")
    server = plain
    for name, value in fields.items():
        if _works(more := replace(server, fields=server.fields | {name: value}), await _try(more, session)):
            server = more
        elif name in _WITHOUT:
            server = replace(server, notes=(*server.notes, _WITHOUT[name]))
    if could_take_ids and _works(more := replace(server, takes_ids=True), await _try(more, session)):
        return more
    return server


async def _try(server: Server, session: aiohttp.ClientSession) -> Reply:
    prompts, lexicon, reply = Prompts(1), server.lexicon, Reply(_PROBE)
    ids = list(lexicon.ids_by_word.values())
    prompt = prompts.ids(_PROBE, ids) if server.takes_ids else prompts.text(_PROBE, lexicon.words)
    await server.send(session, server.body(prompt, _PROBE.output_tokens), reply, time.perf_counter)
    return reply


def _works(server: Server, reply: Reply) -> bool:
    """Some servers take a list of ids for text, or for a batch. Then they count other tokens than were sent."""
    extra = reply.usage.get("prompt_tokens", _PROBE.prompt_tokens) - _PROBE.prompt_tokens
    return reply.error is None and (not server.takes_ids or 0 <= extra <= 1)


def _check_key(status: int | None) -> None:
    if status in (401, 403):
        raise BatonError(f"the server wants another API key (HTTP {status}); give it with --api-key.")


def _unreachable(server: Server, cause: str | None) -> BatonError:
    return BatonError(f"no server answers at {server.config.url}; start one, or give its address with --url ({cause}).")
