"""Each kernel's tile sizes against their neighbours. They are reasoned, not tuned, so others may be faster."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
from triton.runtime.errors import OutOfResources

from baton.checkpoint.parse import parse_model_config
from baton.core.cache_spec import BLOCK_SIZE
from baton.kernels.cuda.attention import choose_launches, paged_attention
from baton.kernels.cuda.attention_plan import Plans
from baton.kernels.cuda.common import Tiling
from baton.kernels.cuda.experts import TritonExperts
from baton.kernels.cuda.experts.routing import top_k
from baton.kernels.cuda.linear import place
from baton.kernels.cuda.matmul import Matrix, choose_tiling, multiply
from baton.kernels.interface import AttentionOptions
from baton.kernels.self_check import make_batch
from baton.kernels.weight import FP8, Expert, Fp8Weight
from baton_bench.gpu_check.bench import Bench, Finding

# Calls take turns at this many copies of their data, or the GPU's cache would serve them.
_COPIES = 4


def sweep_tiles(bench: Bench) -> Iterator[Finding]:
    sizes = bench.sizes
    rows = sizes.batches[len(sizes.batches) // 2]
    yield _attention(bench, f"attention, {rows} streams of {sizes.prompt}", [(sizes.prompt - 1, sizes.prompt)] * rows)
    yield _attention(bench, f"attention, a prompt of {sizes.long_prompt}", [(0, sizes.long_prompt)])
    for is_fp8 in (False, True):
        yield _one_row(bench, is_fp8)
    for tokens in (rows, sizes.long_prompt):
        yield _experts(bench, tokens)


def neighbours(tiling: Tiling, fields: tuple[str, ...]) -> list[Tiling]:
    near = [tiling._replace(stages=max(2, tiling.stages + step)) for step in (-2, 2)]
    for name in ("warps", *fields):
        least, most = (2, 8) if name == "warps" else (32, 1024)
        size = getattr(tiling, name)
        near += [tiling._replace(**{name: each}) for each in (size // 2, 2 * size) if least <= each <= most]
    return [each for each in dict.fromkeys(near) if each != tiling]


def _sweep(
    bench: Bench, what: str, own: Tiling, fields: tuple[str, ...], call: Callable[[Tiling, int], object], floor: float
) -> Finding:
    seconds = {own: bench.seconds(partial(call, own))}
    for tiling in neighbours(own, fields):
        with suppress(OutOfResources):
            seconds[tiling] = bench.seconds(partial(call, tiling))
    best = min(seconds, key=seconds.__getitem__)
    verdict = "no neighbour is faster" if best == own else f"{tuple(best)} takes {1e6 * seconds[best]:.1f}"
    text = (
        f"{what}: {tuple(own)} takes {1e6 * seconds[own]:.1f} µs, {floor / seconds[own]:.0%} of the roofline; {verdict}"
    )
    return Finding(text, {str(tuple(tiling)): each for tiling, each in seconds.items()})


def _attention(bench: Bench, what: str, spans: list[tuple[int, int]]) -> Finding:
    model, gpu, (start, end) = parse_model_config(bench.sizes.dense), bench.gpu, spans[0]
    kv_heads, dim = model.attention[0].num_kv_heads, model.attention[0].head_dim
    tables = torch.randperm(len(spans) * end // BLOCK_SIZE).view(len(spans), -1)
    pools, batch = (
        bench.randn(_COPIES, 2, tables.numel(), kv_heads, BLOCK_SIZE, dim),
        make_batch(tables, spans, gpu.torch_device),
    )
    queries, options = (
        bench.randn(len(batch.positions), model.num_heads * dim),
        AttentionOptions(model.num_heads, dim**-0.5),
    )
    *_, launch = choose_launches(model.num_heads // kv_heads, dim, pools.itemsize, gpu.info, decode=end - start == 1)
    plan = Plans().planner(batch, batch.tables[0])

    def attend(tiling: Tiling, number: int) -> None:
        (keys, values), launches = pools[number % _COPIES], [launch._replace(tiling=tiling)]
        paged_attention(
            queries, keys, values, batch.tables[0].blocks, batch.positions, options, launches, plan, gpu.info
        )

    flops = 2 * queries.numel() * (start + end)
    floor = max(pools[0].nbytes / bench.ceilings.bandwidth, flops / bench.ceilings.flops)
    return _sweep(bench, what, launch.tiling, ("depth",), attend, floor)


def _one_row(bench: Bench, is_fp8: bool) -> Finding:
    gpu, outputs, inputs = bench.gpu, bench.sizes.dense["hidden_size"], bench.sizes.dense["intermediate_size"]
    weights: list[Matrix] = []
    for values in bench.randn(_COPIES, outputs, inputs):
        weight = Fp8Weight(values.to(FP8), torch.ones(outputs, 1), inputs) if is_fp8 else values
        weights.append(place(weight, gpu.torch_device, bench.dtype))
    x, size = bench.randn(1, inputs), 1 if is_fp8 else bench.dtype.itemsize
    return _sweep(
        bench,
        f"a down projection of one row{', FP8' * is_fp8}",
        choose_tiling(1, x.itemsize, size, routed=False),
        ("columns", "depth"),
        lambda tiling, number: multiply(x, weights[number % _COPIES], x.dtype, gpu.info, tiling=tiling),
        outputs * inputs * size / bench.ceilings.bandwidth,
    )


def _experts(bench: Bench, tokens: int) -> Finding:
    model = bench.sizes.sparse
    count, active, hidden = model["num_experts"], model["num_experts_per_tok"], model["hidden_size"]
    pair = bench.randn(2 * model["moe_intermediate_size"], hidden), bench.randn(hidden, model["moe_intermediate_size"])
    experts, x = (
        TritonExperts([Expert(*pair)] * count, count, "silu", bench.gpu, bench.dtype),
        bench.randn(tokens, hidden),
    )
    chosen, shares = top_k(bench.randn(tokens, count), active, True, bench.gpu.info)
    size, (bandwidth, flops) = sum(each.numel() for each in pair), bench.ceilings
    return _sweep(
        bench,
        f"{count} experts, {tokens} tokens",
        choose_tiling(-(-tokens * active // count), x.itemsize, x.itemsize, routed=True),
        ("columns", "depth"),
        lambda tiling, _: experts(x, chosen, shares, tiling),
        max(len(torch.unique(chosen)) * size * x.itemsize / bandwidth, 2 * tokens * active * size / flops),
    )
