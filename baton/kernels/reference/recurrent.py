"""The recurrent mixers, one token at a time."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton.core.cache_spec import RecurrentSpec
from baton.kernels.recurrent import L2_NORM_EPS, DeltaNetWeights, Mamba2Weights, ShortConvWeights, StatePool

Rule = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a token's row, its convolved [key head, channel] and the state before it, to its result and the state after."""


def _scan(
    inputs: Tensor,
    taps: Tensor,
    rule: Rule,
    pool: StatePool,
    layer: int,
    starts: Tensor,
    positions: Tensor,
    blocks: Tensor,
    table_starts: Tensor,
) -> Tensor:
    """At position 0 a sequence starts from zeros. No sequence reads a block that another writes."""
    results, parts = [], [pool.conv, pool.state] if pool.state.numel() else [pool.conv]
    for sequence, (start, end) in enumerate(pairwise(starts.tolist())):
        source, *targets = blocks[table_starts[sequence] : table_starts[sequence + 1]].tolist()
        held = [part[source, layer].clone() if positions[start] else torch.zeros_like(part[0, 0]) for part in parts]
        past, state = held[0], held[-1]
        for token in range(start, end):
            window = torch.cat([past, inputs[token].view(len(past), 1, -1)], dim=1)
            past, (result, state) = window[:, 1:], rule(token, (window * taps).sum(1), state)
            results.append(result.flatten())
            for part, content in zip(parts, (past, state), strict=False) if end - token <= len(targets) else ():
                part[targets[token - end], layer] = content
    return torch.stack(results)


def _qkv(spec: RecurrentSpec, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each as [value head, 1, dim]."""
    q, k, v = functional.silu(mixed).tensor_split([spec.key_dim, 2 * spec.key_dim], dim=1)
    q, k = (x.repeat_interleave(spec.value_heads // spec.key_heads, dim=0)[:, None] for x in (q, k))
    return q, k, v.reshape(spec.value_heads, 1, spec.value_dim)


class ReferenceDeltaNet:
    def __init__(self, weights: DeltaNetWeights, device: torch.device | str) -> None:
        self._spec, self._eps = weights.spec, weights.eps
        self._conv, self._a_log, self._dt_bias, self._norm = (
            tensor.to(device, torch.float32) for tensor in (weights.conv, weights.a_log, weights.dt_bias, weights.norm)
        )

    def __call__(self, qkvz: Tensor, ba: Tensor, pool: StatePool, layer: int, *batch: Tensor) -> Tensor:
        spec = self._spec
        qkv, z = qkvz.float().tensor_split([spec.key_heads * spec.conv_channels], dim=1)
        b, a = ba.float().chunk(2, dim=1)
        beta, decay = b.sigmoid(), torch.exp(-self._a_log.exp() * functional.softplus(a + self._dt_bias))

        def rule(token: int, mixed: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            q, k, v = _qkv(spec, mixed)
            q, k = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + L2_NORM_EPS) for x in (q, k))
            state = state * decay[token, :, None, None]
            state = state + k.mT * (beta[token, :, None, None] * (v - k @ state))
            return q * spec.key_dim**-0.5 @ state, state

        results = _scan(qkv, self._conv, rule, pool, layer, *batch).view(len(z), -1, spec.value_dim)
        normed = functional.rms_norm(results, (spec.value_dim,), self._norm, self._eps)
        return (normed.flatten(1) * functional.silu(z)).to(qkvz.dtype)


class ReferenceMamba2:
    def __init__(self, weights: Mamba2Weights, device: torch.device | str) -> None:
        self._spec, self._eps, self._dt_limit = weights.spec, weights.eps, weights.dt_limit
        tensors = weights.conv, weights.conv_bias, weights.a_log, weights.dt_bias, weights.skip, weights.norm
        self._conv, self._conv_bias, self._a_log, self._dt_bias, self._skip, self._norm = (
            tensor.to(device, torch.float32) for tensor in tensors
        )

    def __call__(self, projected: Tensor, pool: StatePool, layer: int, *batch: Tensor) -> Tensor:
        spec = self._spec
        cbx, z, dt = projected.float().tensor_split([spec.key_heads * spec.conv_channels, -spec.value_heads], dim=1)
        dt = functional.softplus(dt + self._dt_bias).clamp(*self._dt_limit)
        decay = torch.exp(-self._a_log.exp() * dt)

        def rule(token: int, mixed: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            c, b, x = _qkv(spec, mixed + self._conv_bias)
            state = state * decay[token, :, None, None] + b.mT * (dt[token, :, None, None] * x)
            return c @ state + self._skip[:, None, None] * x, state

        gated = (_scan(cbx, self._conv, rule, pool, layer, *batch) * functional.silu(z)).view(
            len(z), spec.key_heads, -1
        )
        return (functional.rms_norm(gated, gated.shape[2:], eps=self._eps).flatten(1) * self._norm).to(projected.dtype)


class ReferenceShortConv:
    def __init__(self, weights: ShortConvWeights, device: torch.device | str) -> None:
        self._conv, self._bias = (tensor.to(device, torch.float32) for tensor in (weights.conv, weights.conv_bias))

    def __call__(self, projected: Tensor, pool: StatePool, layer: int, *batch: Tensor) -> Tensor:
        b, c, x = projected.float().chunk(3, dim=1)
        mixed = _scan(b * x, self._conv, lambda _, mixed, state: (mixed + self._bias, state), pool, layer, *batch)
        return (c * mixed).to(projected.dtype)
