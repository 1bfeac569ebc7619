"""The gated delta net, one token at a time."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.recurrent import L2_NORM_EPS, DeltaNetWeights, StatePool


class ReferenceDeltaNet:
    def __init__(self, weights: DeltaNetWeights, device: torch.device | str) -> None:
        self._spec, self._eps = weights.spec, weights.eps
        self._conv, self._a_log, self._dt_bias, self._norm = (
            tensor.to(device, torch.float32) for tensor in (weights.conv, weights.a_log, weights.dt_bias, weights.norm)
        )

    def __call__(
        self, qkvz: Tensor, ba: Tensor, pool: StatePool, layer: int, starts: Tensor, positions: Tensor, slots: Tensor
    ) -> Tensor:
        """Everything between the input projections and the output projection. Any backend may overwrite its inputs.

        A row of `qkvz` is [q | k | the values of its value heads] for each key head, then z. One of `ba` is [b | a].
        Sequence s reads its state from block slots[2s], or starts from zeros at position 0, and writes all of block
        slots[2s + 1]. No sequence reads a block that another writes.
        """
        spec = self._spec
        qkv, z = qkvz.float().tensor_split([spec.key_heads * spec.conv_channels], dim=1)
        qkv, (b, a) = qkv.view(len(qkv), spec.key_heads, -1), ba.float().chunk(2, dim=1)
        beta, decay = b.sigmoid(), torch.exp(-self._a_log.exp() * functional.softplus(a + self._dt_bias))

        results = []
        for sequence, (start, end) in enumerate(pairwise(starts.tolist())):
            source, target = slots[2 * sequence : 2 * sequence + 2].tolist()
            past, state = pool.conv[source, layer], pool.state[source, layer]
            if positions[start] == 0:
                past, state = torch.zeros_like(past), torch.zeros_like(state)
            inputs = torch.cat([past, qkv[start:end].transpose(0, 1)], dim=1)
            for token, (q, k, v) in enumerate(zip(*self._convolve(inputs), strict=True), start):
                state = state * decay[token, :, None, None]
                state = state + k.mT * (beta[token, :, None, None] * (v - k @ state))
                results.append(q @ state)
            pool.conv[target, layer], pool.state[target, layer] = inputs[:, end - start :], state

        normed = functional.rms_norm(torch.stack(results), (spec.value_dim,), self._norm, self._eps)
        return (normed.flatten(1) * functional.silu(z)).to(qkvz.dtype)

    def _convolve(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values as [token, value head, 1, dim], from [key head, past and new tokens, channel]."""
        spec = self._spec
        mixed = functional.silu(torch.einsum("htcw,hwc->thc", inputs.unfold(1, spec.conv_width, 1), self._conv))
        q, k, v = mixed.tensor_split([spec.key_dim, 2 * spec.key_dim], dim=2)
        q, k = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + L2_NORM_EPS) for x in (q, k))
        q, k = (x.repeat_interleave(spec.value_heads // spec.key_heads, dim=1)[:, :, None] for x in (q, k))
        return q * spec.key_dim**-0.5, k, v.reshape(len(v), spec.value_heads, 1, spec.value_dim)
