"""The gated delta net. A decode step is two launches. One with prompts takes three more, which skip its streams."""

import torch
import triton
from torch import Tensor

from baton.kernels.cuda.delta_net.chunks import delta_prepare, delta_scan
from baton.kernels.cuda.delta_net.elementwise import delta_norm
from baton.kernels.cuda.delta_net.step import delta_convolve, delta_step
from baton.kernels.device import Gpu
from baton.kernels.recurrent import DeltaNetWeights, StatePool

# A prompt's chunks run in turn, so its state is cut into strips to have enough programs for the GPU.
_SCAN_COLUMNS = 32
_CONV_SPAN, _NORM_HEADS = 128, 8


class TritonDeltaNet:
    def __init__(self, weights: DeltaNetWeights, gpu: Gpu) -> None:
        spec = self._spec = weights.spec
        rates = torch.stack([weights.a_log.float().exp(), weights.dt_bias.float()])
        self._taps, self._rates, self._norm = (
            tensor.float().contiguous().to(gpu.torch_device) for tensor in (weights.conv, rates, weights.norm)
        )
        self._eps, self._value_span = weights.eps, triton.next_power_of_2(spec.value_dim)
        self._sizes = {
            "KEY_HEADS": spec.key_heads,
            "GROUP": spec.value_heads // spec.key_heads,
            "KEY_DIM": spec.key_dim,
            "VALUE_DIM": spec.value_dim,
            "KEY_SPAN": max(16, triton.next_power_of_2(spec.key_dim)),
        }
        # Two chunks in shared memory. Before Hopper, the last stage is in registers.
        self._stages = 2 if gpu.info.capability >= (9, 0) else 3

    def __call__(
        self, qkvz: Tensor, ba: Tensor, pool: StatePool, layer: int, starts: Tensor, positions: Tensor, slots: Tensor
    ) -> Tensor:
        spec, qkvz, ba, sequences = self._spec, qkvz.contiguous(), ba.contiguous(), len(starts) - 1
        out = qkvz.new_empty(len(qkvz), spec.value_heads * spec.value_dim)
        batch = starts, positions, slots, layer, pool.state.shape[1]
        if len(qkvz) > sequences:
            self._run_prompts(qkvz, ba, pool, out, batch, sequences)
        mixed = qkvz.new_empty(sequences, spec.key_heads, spec.conv_channels, dtype=torch.float32)
        delta_convolve[sequences, spec.key_heads, triton.cdiv(spec.conv_channels, _CONV_SPAN)](
            *(qkvz, self._taps, pool.conv, mixed, *batch),
            ROW=qkvz.shape[1],
            KEY_HEADS=spec.key_heads,
            CHANNELS=spec.conv_channels,
            SPAN=_CONV_SPAN,
            TAPS=spec.conv_width,
            TAP_SPAN=triton.next_power_of_2(spec.conv_width),
            num_warps=1,
        )
        delta_step[spec.value_heads, sequences](
            *(mixed, qkvz, ba, self._rates, self._norm, self._eps, pool.state, out, *batch),
            **self._sizes,
            VALUE_SPAN=self._value_span,
            num_warps=8,
        )
        return out

    def _run_prompts(
        self, qkvz: Tensor, ba: Tensor, pool: StatePool, out: Tensor, batch: tuple[Tensor | int, ...], sequences: int
    ) -> None:
        """It leaves garbage in the streams' rows of `out`."""
        # float32 products do not use tensor cores, and need far more registers.
        spec, tokens, chunk = self._spec, len(qkvz), 16 if qkvz.itemsize == 4 else 64
        mixed = qkvz.new_empty(tokens, spec.key_heads, spec.conv_channels)
        matrices = qkvz.new_empty(tokens, spec.value_heads, 2, chunk)
        logs = qkvz.new_empty(tokens, spec.value_heads, dtype=torch.float32)
        # An upper bound: each sequence may end in a part-filled chunk.
        delta_prepare[tokens // chunk + sequences, spec.key_heads](
            *(qkvz, ba, self._taps, self._rates, pool.conv, mixed, matrices, logs, *batch, sequences),
            **self._sizes,
            VALUE_SPAN=self._value_span,
            TAPS=spec.conv_width,
            CHUNK=chunk,
            num_warps=8,
            num_stages=1,
        )
        delta_scan[triton.cdiv(spec.value_dim, _SCAN_COLUMNS), spec.value_heads, sequences](
            *(mixed, matrices, logs, pool.state, out, *batch),
            **self._sizes,
            COLUMNS=_SCAN_COLUMNS,
            CHUNK=chunk,
            num_stages=self._stages,
        )
        delta_norm[tokens, triton.cdiv(spec.value_heads, _NORM_HEADS)](
            *(out, qkvz, self._norm, self._eps),
            ROW=qkvz.shape[1],
            HEADS=spec.value_heads,
            HEAD_SPAN=_NORM_HEADS,
            DIM=spec.value_dim,
            SPAN=self._value_span,
        )
