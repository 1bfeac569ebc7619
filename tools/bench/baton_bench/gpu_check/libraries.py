"""Our kernels beside the libraries that may stand in for them, and what adapters add to a product."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import torch

from baton.checkpoint.parse import parse_model_config
from baton.core.cache_spec import BLOCK_SIZE, AttentionSpec
from baton.core.parallel import Split
from baton.kernels.cuda import TritonOps
from baton.kernels.cuda.choice import open_library
from baton.kernels.cuda.prompts.libraries import LIBRARIES
from baton.kernels.interface import AttentionOptions, LayerCache, Lora
from baton.kernels.latent import LatentWeights
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import Share, make_batch
from baton.kernels.weight import Expert
from baton_bench.gpu_check.bench import Bench, Finding

_ADAPTERS, _RANK = 8, 16


def time_libraries(bench: Bench) -> Iterator[Finding]:
    names = [name for name in LIBRARIES if name != "FLASHINFER" or importlib.util.find_spec("flashinfer")]
    for kind, config in (("attention", bench.sizes.dense), ("latent attention", bench.sizes.latent)):
        share, reference = (
            Share(parse_model_config(config), Split(), 0),
            ReferenceOps(bench.gpu.torch_device, bench.dtype),
        )
        seconds = {"Baton's": _prompt_seconds(bench, TritonOps(bench.gpu, bench.dtype), share)}
        for name in names:
            if long := open_library(name, bench.gpu, reference, [share]):
                seconds[name] = _prompt_seconds(bench, TritonOps(bench.gpu, bench.dtype, long_prompts=long), share)
            else:
                yield Finding(f"{kind}: {name} failed its check", {}, passed=False)
        yield _compare(f"{kind}, a prompt of {bench.sizes.long_prompt}", seconds)
    yield _experts(bench)


def time_lora(bench: Bench) -> Iterator[Finding]:
    ops, width, device = TritonOps(bench.gpu, bench.dtype), bench.sizes.dense["hidden_size"], bench.gpu.torch_device
    inner = bench.sizes.dense["intermediate_size"]
    weight, ranks = bench.randn(2 * inner, width), torch.full((_ADAPTERS, 2), _RANK, dtype=torch.int32, device=device)
    matrices = bench.randn(_ADAPTERS, 2, _RANK, width), bench.randn(_ADAPTERS, _RANK, 2 * inner)
    for tokens in (1, max(bench.sizes.batches), bench.sizes.long_prompt):
        slots, x = torch.arange(tokens, device=device) * _ADAPTERS // tokens, bench.randn(tokens, width)
        adapted = ops.lora_linear(weight, None, Lora(*matrices, ranks, (inner, 2 * inner), slots), "silu")
        layers = {"plain": ops.gated_linear(weight), f"with {min(tokens, _ADAPTERS)} of rank {_RANK}": adapted}
        seconds = {name: bench.seconds(lambda _: layer(x)) for name, layer in layers.items()}  # noqa: B023 - called at once
        yield _compare(f"a gate and up projection of {tokens} tokens", seconds)


def _compare(what: str, seconds: dict[str, float]) -> Finding:
    return Finding(f"{what}, in µs: {', '.join(f'{name} {1e6 * each:.0f}' for name, each in seconds.items())}", seconds)


def _prompt_seconds(bench: Bench, ops: TritonOps, share: Share) -> float:
    layer, heads, tokens = share.model.attention[0], share.model.num_heads, bench.sizes.long_prompt
    blocks, rotary = -(-tokens // BLOCK_SIZE), bench.randn(tokens, layer.head_dim).float()
    batch = make_batch(torch.randperm(blocks)[None], [(0, tokens)], bench.gpu.torch_device)
    spec = layer.latent.spec if layer.latent else AttentionSpec(layer.num_kv_heads, layer.head_dim)
    cache = LayerCache(ops.make_pool(spec, 1, blocks, bench.dtype), 0, 0)
    call: Callable[[], object]
    if latent := layer.latent:
        rank, rope_dim = latent.spec.rank, latent.spec.rope_dim
        keys, values = (bench.randn(heads, dim, rank) / rank**0.5 for dim in (latent.nope_dim, latent.value_dim))
        attend = ops.latent_attention(LatentWeights(latent.spec, torch.ones(rank), keys, values, rotary, 0.1))
        q, kv = bench.randn(tokens, heads * (latent.nope_dim + rope_dim)), bench.randn(tokens, rank + rope_dim)
        call = partial(attend, q, kv, cache, batch, None)
    else:
        q, k, v = (bench.randn(tokens, each * layer.head_dim) for each in (heads, *[layer.num_kv_heads] * 2))
        call = partial(ops.attention.forward, q, k, v, cache, batch, AttentionOptions(heads, 0.1))
    return bench.eager_seconds(call)


def _experts(bench: Bench) -> Finding:
    model, tokens, seconds = bench.sizes.sparse, bench.sizes.long_prompt, {}
    count, hidden, inner = model["num_experts"], model["hidden_size"], model["moe_intermediate_size"]
    expert, x = Expert(bench.randn(2 * inner, hidden), bench.randn(hidden, inner)), bench.randn(tokens, hidden)
    for name, is_grouped in (("Baton's", False), ("with grouped_mm where it suits", True)):
        ops = TritonOps(bench.gpu, bench.dtype, grouped=is_grouped)
        routes = ops.top_k(bench.randn(tokens, count), model["num_experts_per_tok"], True)
        seconds[name] = bench.eager_seconds(partial(ops.experts([expert] * count, count), x, *routes))
    return _compare(f"{count} experts, {tokens} tokens", seconds)
