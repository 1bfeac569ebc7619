"""Trials of the operations that keep a cache."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.core.cache_spec import BLOCK_SIZE, AttentionSpec, CacheSpec, RecurrentSpec
from baton.kernels.interface import AttentionOptions, LayerCache
from baton.kernels.latent import IndexerWeights, LatentWeights
from baton.kernels.recurrent import DeltaNetWeights, Mamba2Weights, ShortConvWeights
from baton.kernels.self_check.trial import Trial, make_batch, runs_through_transformers

_CONTEXT = 80


def attention(trial: Trial) -> Iterator[Tensor]:
    heads, backend, is_foreign = trial.heads, trial.ops.attention, runs_through_transformers(trial.model)
    sinks = trial.random(heads).float() if trial.model.family.model_type == "gpt_oss" or is_foreign else None
    for (kv_heads, dim), layer in trial.attention_kinds.items():
        cache, tables = _random_cache(trial, AttentionSpec(kv_heads, dim), _CONTEXT)
        rotary = _rotary(3 * trial.random(_CONTEXT, (layer.rope.width(dim) if layer.rope else dim) // 2).float())
        mixed, decode = (make_batch(tables, spans, trial.device) for spans in _steps(_CONTEXT))
        # As with an image, whose tokens see each other and turn by other angles.
        is_image = (mixed.positions >= 3) & (mixed.positions <= 33)
        image = replace(mixed, rope_rows=mixed.positions // 2, last_seen=mixed.positions.masked_fill(is_image, 33))
        for first, batch in [(0, mixed), (1, decode), (0, image)]:
            options = AttentionOptions(heads, dim**-0.5, 50, 2.0 * is_foreign, sinks, first)
            qkv = trial.random(len(batch.positions), (heads + 2 * kv_heads) * dim)
            if layer.rope and not is_foreign:
                yield backend.forward_with_rope(qkv, rotary, cache, batch, options)
            else:
                q, k, v = qkv.tensor_split([heads * dim, -kv_heads * dim], dim=1)
                yield backend.forward(q, k, v, cache, batch, options)
        yield from cache.pool.gather(tables.flatten().to(trial.device))


def long_prompts(trial: Trial) -> Iterator[Tensor]:
    """A prompt's second chunk beside a stream, in each kind of layer."""
    spans, layers = [(5, 6), (21, _CONTEXT - 1)], trial.model.attention.values()
    kinds = {(len(trial.split.kv_heads(e.num_kv_heads)), e.head_dim, e.window) for e in layers if not e.latent}
    for kv_heads, dim, window in sorted(kinds):
        cache, tables = _random_cache(trial, AttentionSpec(kv_heads, dim), _CONTEXT)
        batch, rotary = make_batch(tables, spans, trial.device), _rotary(trial.random(_CONTEXT, dim // 2).float())
        options = AttentionOptions(trial.heads, 2 * dim**-0.5, window if window == WHOLE_CONTEXT else 9)
        qkv = trial.random(len(batch.positions), (trial.heads + 2 * kv_heads) * dim)
        yield trial.ops.attention.forward_with_rope(qkv, rotary, cache, batch, options)
    if any(each.latent for each in layers):
        yield from latent_attention(trial, [spans])


def latent_attention(trial: Trial, steps: list[list[tuple[int, int]]] | None = None) -> Iterator[Tensor]:
    """With its indexer. A selection is a backend's own, so it shows only in what attention makes of it."""
    latent = next(each.latent for each in trial.model.attention.values() if each.latent)
    spec, heads, q_dim = latent.spec, trial.heads, latent.nope_dim + latent.spec.rope_dim
    cache, tables = _random_cache(trial, spec, context := max(_CONTEXT, 5 * latent.top_k))
    angles = 3 * trial.random(context, spec.rope_dim // 2).float()
    keys, values = (
        trial.on_host(heads, dim, spec.rank) / spec.rank**0.5 for dim in (latent.nope_dim, latent.value_dim)
    )
    # A few keys must outweigh the rest, or any selection would give nearly the same mean.
    weights = LatentWeights(spec, 1 + trial.on_host(spec.rank) / 4, keys, values, _rotary(angles), 2 * q_dim**-0.5)
    attend, select, dim = trial.ops.latent_attention(weights), None, spec.index_dim
    if latent.top_k:
        # Quarter turns leave a query nothing to round, which would tip a choice among so many close scores.
        exact, norm = _rotary(angles.round() * torch.pi / 2).round(), (trial.on_host(dim), trial.on_host(dim) / 4)
        select = trial.ops.indexer(IndexerWeights(spec, latent.index_heads, latent.top_k, *norm, exact))
    for spans in steps or _steps(context):
        tokens = len((batch := make_batch(tables, spans, trial.device)).positions)
        widths = latent.index_heads * dim, dim, latent.index_heads, heads * q_dim, spec.rank + spec.rope_dim
        index_q, index_k, head_weights, q, kv = (trial.random(tokens, width) for width in widths)
        yield attend(q, kv, cache, batch, select(index_q, index_k, head_weights, cache, batch) if select else None)
    yield from cache.pool.gather(tables.flatten().to(trial.device))


def delta_net(trial: Trial) -> Iterator[Tensor]:
    spec, conv, _ = _convolution(trial)
    a_log, dt_bias = trial.on_host(2, spec.value_heads) / 2
    net = trial.ops.delta_net(DeltaNetWeights(spec, conv, a_log, dt_bias, torch.ones(spec.value_dim), 1e-6))
    width = spec.key_heads * spec.conv_channels + spec.value_heads * spec.value_dim
    return _recur(trial, spec, net, width, 2 * spec.value_heads)


def mamba2(trial: Trial) -> Iterator[Tensor]:
    spec, conv, bias = _convolution(trial)
    (a_log, dt_bias, skip), inner = trial.on_host(3, spec.value_heads) / 2, spec.value_heads * spec.value_dim
    weights = Mamba2Weights(spec, conv, bias, a_log, dt_bias - 2, (0.01, 0.5), skip, 1 + trial.on_host(inner) / 4, 1e-5)
    return _recur(trial, spec, trial.ops.mamba2(weights), spec.key_heads * spec.conv_channels + inner + len(skip))


def short_conv(trial: Trial) -> Iterator[Tensor]:
    spec, conv, bias = _convolution(trial)
    return _recur(trial, spec, trial.ops.short_conv(ShortConvWeights(spec, conv, bias)), 3 * bias.numel())


def _random_cache(trial: Trial, spec: CacheSpec, context: int) -> tuple[LayerCache, Tensor]:
    """And two sequences' tables."""
    count = 2 * -(-context // BLOCK_SIZE)
    pool, tables = trial.ops.make_pool(spec, 2, count, trial.kv_dtype), trial.on_host(count).argsort().view(2, -1)
    parts = [trial.random(count, *part.shape(2)).to(trial.kv_dtype) for part in spec.parts("")]
    pool.scatter(tables.flatten().to(trial.device), parts)
    return LayerCache(pool, 1, 0), tables


def _steps(context: int) -> list[list[tuple[int, int]]]:
    """A prompt beside a sequence with a draft, and then a decode step."""
    return [[(0, 35), (context - 3, context - 1)], [(35, 36), (context - 1, context)]]


def _rotary(angles: Tensor) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _convolution(trial: Trial) -> tuple[RecurrentSpec, Tensor, Tensor]:
    spec = next(each.spec for each in trial.model.rank_groups(trial.split) if isinstance(each.spec, RecurrentSpec))
    taps = trial.on_host(spec.key_heads, spec.conv_width, spec.conv_channels) / 2
    return spec, taps, trial.on_host(spec.key_heads, spec.conv_channels) / 4


def _recur(trial: Trial, spec: RecurrentSpec, mixer: Callable[..., Tensor], *widths: int) -> Iterator[Tensor]:
    """A prompt beside a stream, a decode step in which the prompt's state stays as a checkpoint, and then a draft."""
    pool = trial.ops.make_pool(spec, 2, 4, trial.dtype)
    steps = [([[0, 0], [1, 1]], [(0, 70), (0, 1)]), ([[0, 2], [1, 1]], [(70, 71), (1, 2)]), ([[1, 1, 3]], [(2, 4)])]
    for tables, spans in steps:
        batch = make_batch(torch.tensor(tables), spans, trial.device)
        yield mixer(*(trial.random(len(batch.positions), each) for each in widths), LayerCache(pool, 1, 0), batch)
    yield from pool.gather(torch.arange(4, device=trial.device))
