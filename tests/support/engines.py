"""Drives engines by hand."""

import itertools
import json

from baton import SamplingParams
from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig
from baton.core.request import Request
from baton.engine.start import start_engine
from baton.stores.interface import NO_STORE

_ids = itertools.count()


def make_engine(checkpoint, store=NO_STORE, ops=None, on=None, **settings):
    settings = {"dtype": "float32", "num_gpu_blocks_override": 64} | settings
    return start_engine(checkpoint, EngineConfig(**settings), store, ops, on)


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


def make_request(prompt, generated=(), *, hand_off=False, priority=0, cache_salt="", **params):
    return Request(
        id=next(_ids),
        token_ids=[*prompt, *generated],
        prompt_len=len(prompt),
        params=SamplingParams(**{"temperature": 0, "max_tokens": 8, "ignore_eos": True} | params),
        priority=priority,
        cache_salt=cache_salt,
        hand_off=hand_off,
    )


def run(engine, *requests):
    """Each request's tokens. Afterwards the engine must hold nothing."""
    tokens = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    engine.wakeup.set()
    while engine.has_requests:
        engine.wait_for_work()
        for output in engine.step():
            tokens[output.request_id] += output.token_ids
    assert engine.stats().kv_blocks_used == 0
    return list(tokens.values())


def hand_off(prefill, decode, prompt, **options):
    [first] = run(prefill, make_request(prompt, hand_off=True, **options))
    [rest] = run(decode, make_request(prompt, first, **options))
    return first + rest
