"""Drives engines by hand."""

import itertools
import json
import math
import operator
from dataclasses import replace

import numpy as np

from baton import SamplingParams
from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig
from baton.core.cache_spec import DTYPE_BYTES
from baton.core.request import Request
from baton.engine.start import start_engine
from baton.engine.transfer.connection import fleet_key
from baton.engine.transfer.messages import PeerConfig
from baton.stores.interface import NO_STORE

_ids = itertools.count()


def make_engine(checkpoint, store=NO_STORE, ops=None, on=None, transfer=None, secret="", store_url=None, **settings):
    """With a `transfer`, it serves its blocks to peers and pulls theirs."""
    peers = PeerConfig("127.0.0.1", 0, fleet_key(secret), transfer) if transfer else None
    settings = {"dtype": "float32", "num_gpu_blocks_override": 64} | settings
    return start_engine(checkpoint, EngineConfig(**settings), store, ops, on, peers=peers, store_url=store_url)


def shape_only_checkpoint(folder, **sizes):
    """For --load-format dummy."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
    }
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"} | sizes))
    return open_checkpoint(str(folder), weights=False)


def make_request(
    prompt, generated=(), *, hand_off=False, lease=False, source=None, priority=0, cache_salt="", **params
):
    return Request(
        id=next(_ids),
        token_ids=[*prompt, *generated],
        prompt_len=len(prompt),
        params=SamplingParams(**{"temperature": 0, "max_tokens": 8, "ignore_eos": True} | params),
        priority=priority,
        cache_salt=cache_salt,
        hand_off=hand_off,
        lease=lease,
        source=source,
    )


def run(engine, *requests):
    """Each request's tokens. Afterwards the engine must hold nothing, but for what it has leased."""
    tokens = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    engine.wakeup.set()
    while engine.has_requests:
        engine.wait_for_work()
        for output in engine.step():
            tokens[output.request_id] += output.token_ids
    assert bool(engine.stats().kv_blocks_used) <= bool(engine._handoffs.leases)
    return list(tokens.values())


def tokens_after(chunk, answer):
    """What right drafts would be, given all the sequence's tokens."""
    accepted = sum(itertools.takewhile(bool, map(operator.eq, chunk.unjudged, answer[chunk.start :])))
    return answer[chunk.end + accepted :]


def source_of(engine):
    return replace(engine.source, addresses=[f"127.0.0.1{address}" for address in engine.source.addresses])


def hand_off(prefill, decode, prompt, **options):
    """Directly if both can, and else through their store."""
    source = source_of(prefill) if prefill.source and decode.source else None
    [first] = run(prefill, leg := make_request(prompt, hand_off=True, lease=bool(source), **options))
    [rest] = run(decode, make_request(prompt, first, source=source, **options))
    prefill.abort(leg.id)
    assert prefill.stats().kv_blocks_used == 0
    return first + rest


def block_bytes(engine):
    return [tensors.block_bytes for tensors in engine._executor.runner.cache.groups]


def read_blocks(tensors, blocks, device=None):
    """Each part's bytes, as `GroupTensors.write` takes them."""
    shapes = [(len(blocks), *part.shape(len(tensors.layers))) for part in tensors.parts]
    sizes = [DTYPE_BYTES[part.dtype] for part in tensors.parts]
    parts = [np.zeros((*s[:4], size * math.prod(s[4:])), np.uint8) for s, size in zip(shapes, sizes, strict=True)]
    for part in parts if device else ():
        device.pin(part)
    tensors.read(blocks, [(slice(None),)] * len(parts), parts)
    return parts
