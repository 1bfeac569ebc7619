"""Two engines on one GPU hand prompts off through files, while the second also streams."""

import time
from collections.abc import Iterator

from baton.checkpoint.parse import parse_model_config
from baton.core.cache_spec import BLOCK_SIZE
from baton.engine.engine import Engine
from baton.stores import open_store
from baton_bench.gpu_check.bench import Bench, Finding

# A smaller GPU cannot hold two of the model, and gets a quarter of the layers.
_ROOMY_BYTES = 60 * 2**30


def check_handoff(bench: Bench) -> Iterator[Finding]:
    sizes, model = bench.sizes, bench.sizes.dense
    if bench.gpu.memory().total < _ROOMY_BYTES:
        model = model | {"num_hidden_layers": model["num_hidden_layers"] // 4}
    folder, store = bench.save_config(model), open_store((bench.scratch / "store").as_uri())
    prompts = [bench.tokens(sizes.prompt + 1) for _ in range(sizes.repeats)]
    blocks, streams = len(prompts) * (sizes.prompt // BLOCK_SIZE), sizes.batches[len(sizes.batches) // 2]
    settings = {"num_gpu_blocks_override": sizes.blocks or 2 * blocks, "max_num_seqs": streams + len(prompts)}
    prefill, decode = (bench.start(folder, store, **settings) for _ in range(2))

    for _ in range(streams):
        bench.add(decode, bench.tokens(1), max_tokens=8 * sizes.steps)
    start = time.perf_counter()
    first_legs = {bench.add(prefill, prompt, hand_off=True): prompt for prompt in prompts}
    second_legs: dict[int, list[int]] = {}
    arrived = []
    while first_legs or second_legs:
        for output in prefill.step():
            if output.finish:
                prompt = first_legs.pop(output.request_id)
                second_legs[bench.add(decode, prompt, max_tokens=1)] = prompt
        for output in decode.step():
            if output.finish and output.request_id in second_legs:
                prompt = second_legs.pop(output.request_id)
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
