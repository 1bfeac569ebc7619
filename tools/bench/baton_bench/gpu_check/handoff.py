"""Two engines on one GPU hand prompts off, while the second also streams."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import replace

from baton.checkpoint.parse import parse_model_config
from baton.core.cache_spec import BLOCK_SIZE
from baton.engine.engine import Engine
from baton.engine.transfer.messages import PeerConfig
from baton.stores import open_store
from baton.stores.interface import NO_STORE
from baton_bench.gpu_check.bench import Bench, Finding

# A smaller GPU cannot hold two of the model, and gets a quarter of the layers.
_ROOMY_BYTES = 60 * 2**30
_HOST = "127.0.0.1"


def check_handoff(bench: Bench, *, is_direct: bool) -> Iterator[Finding]:
    """The second engine pulls the blocks from the first if it `is_direct`, and otherwise they pass through files."""
    sizes, model = bench.sizes, bench.sizes.dense
    if bench.gpu.memory().total < _ROOMY_BYTES:
        model = model | {"num_hidden_layers": model["num_hidden_layers"] // 4}
    folder, store = bench.save_config(model), NO_STORE if is_direct else open_store((bench.scratch / "store").as_uri())
    peers = PeerConfig(_HOST, 0, secrets.token_bytes(), "auto") if is_direct else None
    prompts = [bench.tokens(sizes.prompt + 1) for _ in range(sizes.repeats)]
    blocks, streams = len(prompts) * (sizes.prompt // BLOCK_SIZE), sizes.batches[len(sizes.batches) // 2]
    settings = {"num_gpu_blocks_override": sizes.blocks or 2 * blocks, "max_num_seqs": streams + len(prompts)}
    prefill, decode = (bench.start(folder, store, peers, **settings) for _ in range(2))
    source = prefill.source and replace(prefill.source, addresses=[_HOST + each for each in prefill.source.addresses])

    for _ in range(streams):
        bench.add(decode, bench.tokens(1), max_tokens=8 * sizes.steps)
    start = time.perf_counter()
    first_legs = {bench.add(prefill, prompt, {"hand_off": True, "lease": is_direct}): prompt for prompt in prompts}
    second_legs: dict[int, tuple[int, list[int]]] = {}
    arrived = []
    while first_legs or second_legs:
        for output in prefill.step():
            if output.finish:
                prompt = first_legs.pop(output.request_id)
                second_legs[bench.add(decode, prompt, {"source": source}, max_tokens=1)] = output.request_id, prompt
        for output in decode.step():
            if output.finish and output.request_id in second_legs:
                first_leg, prompt = second_legs.pop(output.request_id)
                prefill.abort(first_leg)  # which ends its lease
                arrived += [prompt] * (output.cached_tokens == sizes.prompt)
        decode.wait_for_work()
    seconds, loaded = time.perf_counter() - start, decode.stats().prompt_tokens_loaded // BLOCK_SIZE
    rate = loaded * parse_model_config(model).cache_groups[0].block_bytes(model["dtype"]) / seconds
    yield Finding(
        f"{len(prompts)} prompts of {sizes.prompt} tokens at once, beside {streams} streams: {loaded} of {blocks} "
        f"blocks arrived, at {rate / 1e9:.2f} GB/s",
        {"blocks": blocks, "blocks_arrived": loaded, "bytes_per_second": rate},
    )
    while decode.has_requests:
        decode.step()
    # Alone and from its own cache, each engine does the very same arithmetic if the blocks are the same.
    same = sum(_answer(bench, prefill, prompt) == _answer(bench, decode, prompt) for prompt in arrived)
    text = f"{same} of the {len(arrived)} prompts that arrived whole go on with the same tokens on both sides"
    yield Finding(text, {}, 0 < same == len(arrived))


def _answer(bench: Bench, engine: Engine, prompt: list[int]) -> list[tuple[int, float]]:
    bench.add(engine, prompt, max_tokens=min(8, bench.sizes.steps), logprobs=0)
    answer = []
    while engine.has_requests:
        answer += [(output.token_ids[0], output.logprobs[0].logprob) for output in engine.step() if output.token_ids]
    return answer
