"""The recurrent mixers. A step with prompts takes more launches than a decode step, and those skip its streams."""

from typing import Any

import torch
import triton
from torch import Tensor

from baton.kernels.cuda.recurrent.chunks import delta_prepare, scan_prompts
from baton.kernels.cuda.recurrent.conv import conv_prompts, conv_streams
from baton.kernels.cuda.recurrent.elementwise import gated_norm
from baton.kernels.cuda.recurrent.step import scan_streams
from baton.kernels.device import Gpu
from baton.kernels.recurrent import DeltaNetWeights, Mamba2Weights, ShortConvWeights, StatePool

# A prompt's chunks run in turn, so its state is cut into strips to have enough programs for the GPU.
_SCAN_COLUMNS = 32
_CONV_SPAN, _CONV_TOKENS, _NORM_SPAN = 128, 32, 1024


class _Step:
    def __init__(self, tokens: int, pool: StatePool, layer: int, tensors: tuple[Tensor, ...]) -> None:
        self.pool, self.tokens, self.sequences = pool, tokens, len(tensors[0]) - 1
        self.batch = *tensors, layer, pool.conv.shape[1]
        self.is_mixed = tokens > self.sequences

    def most_chunks(self, size: int) -> int:
        """Each sequence may end in a part-filled one."""
        return self.tokens // size + self.sequences


class _Convolution:
    def __init__(self, weights: DeltaNetWeights | Mamba2Weights | ShortConvWeights, gpu: Gpu) -> None:
        spec, self.taps = weights.spec, _place(weights.conv, gpu)
        self._bias = None if isinstance(weights, DeltaNetWeights) else _place(weights.conv_bias, gpu)
        self.width, span = spec.key_heads * spec.conv_channels, triton.next_power_of_2(spec.conv_channels)
        self._strips = spec.key_heads, triton.cdiv(spec.conv_channels, _CONV_SPAN)
        self._sizes = {
            "KEY_HEADS": spec.key_heads,
            "CHANNELS": spec.conv_channels,
            "SPAN": min(_CONV_SPAN, span),
            "TAPS": spec.conv_width,
            "GATED": isinstance(weights, ShortConvWeights),
        }

    def __call__(self, inputs: Tensor, step: _Step) -> Tensor:
        mixed = inputs.new_empty(step.tokens, self.width)
        if step.is_mixed:
            conv_prompts[step.most_chunks(_CONV_TOKENS), *self._strips](
                *(inputs, self.taps, self._bias, step.pool.conv, mixed, *step.batch, step.sequences),
                **self._sizes,
                ROW=inputs.stride(0),
                TOKENS=_CONV_TOKENS,
            )
        self.finish(inputs, mixed, step)
        return mixed

    def finish(self, inputs: Tensor, mixed: Tensor, step: _Step) -> None:
        """The streams' rows, and every sequence's past."""
        conv_streams[step.sequences, *self._strips](
            *(inputs, self.taps, self._bias, step.pool.conv, mixed, *step.batch),
            **self._sizes,
            ROW=inputs.stride(0),
            TAP_SPAN=triton.next_power_of_2(self._sizes["TAPS"]),
            num_warps=1,
        )


class TritonShortConv:
    def __init__(self, weights: ShortConvWeights, gpu: Gpu) -> None:
        self._conv = _Convolution(weights, gpu)

    def __call__(self, projected: Tensor, pool: StatePool, layer: int, *batch: Tensor) -> Tensor:
        return self._conv(projected, _Step(len(projected), pool, layer, batch))


class _MatrixMixer:
    """Mamba2 is the delta rule with no L2 norms and no correction, so the two share their kernels."""

    def __init__(self, weights: DeltaNetWeights | Mamba2Weights, more_rates: list[Tensor], gpu: Gpu) -> None:
        self._spec, self._eps, self._conv = weights.spec, weights.eps, _Convolution(weights, gpu)
        rates = torch.stack([weights.a_log.float().exp(), weights.dt_bias.float(), *more_rates])
        self._rates, self._norm = _place(rates, gpu), _place(weights.norm, gpu)
        self._is_delta = isinstance(weights, DeltaNetWeights)
        self._key_span = max(16, triton.next_power_of_2(weights.spec.key_dim))
        self._value_span = triton.next_power_of_2(weights.spec.value_dim)
        # Two chunks in shared memory. Before Hopper, the last stage is in registers.
        self._stages = 2 if gpu.info.capability >= (9, 0) else 3

    def _sizes(self, gates: Tensor) -> dict[str, Any]:
        spec = self._spec
        return {
            "KEY_HEADS": spec.key_heads,
            "GROUP": spec.value_heads // spec.key_heads,
            "KEY_DIM": spec.key_dim,
            "VALUE_DIM": spec.value_dim,
            "KEY_SPAN": self._key_span,
            "GATE_ROW": gates.stride(0),
            "DELTA": self._is_delta,
        }

    def _scan_prompts(self, mixed: Tensor, gates: Tensor, prepared: tuple[Any, Any], out: Tensor, step: _Step) -> None:
        scan_prompts[triton.cdiv(self._spec.value_dim, _SCAN_COLUMNS), self._spec.value_heads, step.sequences](
            *(mixed, gates, self._rates, *prepared, step.pool.state, out, *step.batch),
            **self._sizes(gates),
            COLUMNS=_SCAN_COLUMNS,
            CHUNK=_chunk_size(mixed),
            num_stages=self._stages,
        )

    def _scan_streams(self, mixed: Tensor, gates: Tensor, z: Tensor, out: Tensor, step: _Step) -> None:
        scan_streams[self._spec.value_heads, step.sequences](
            *(mixed, gates, self._rates, z, self._norm, self._eps, step.pool.state, out, *step.batch),
            **self._sizes(gates),
            VALUE_SPAN=self._value_span,
            ROW=z.stride(0),
            DRAFTS=step.is_mixed,
            num_warps=8 if self._key_span * self._value_span > 8192 else 4,
        )

    def _apply_norm(self, out: Tensor, z: Tensor, heads: int) -> None:
        span = triton.next_power_of_2(dim := out.shape[1] // heads)
        head_span = min(max(1, _NORM_SPAN // span), triton.next_power_of_2(heads))
        gated_norm[len(out), triton.cdiv(heads, head_span)](
            *(out, z, self._norm, self._eps),
            ROW=z.stride(0),
            HEADS=heads,
            HEAD_SPAN=head_span,
            DIM=dim,
            SPAN=span,
            DELTA=self._is_delta,
            num_warps=4 if span <= 2048 else 16,
        )


class TritonDeltaNet(_MatrixMixer):
    def __init__(self, weights: DeltaNetWeights, gpu: Gpu) -> None:
        super().__init__(weights, [], gpu)

    def __call__(self, qkvz: Tensor, ba: Tensor, pool: StatePool, layer: int, *batch: Tensor) -> Tensor:
        spec, step, z = self._spec, _Step(len(qkvz), pool, layer, batch), qkvz[:, self._conv.width :]
        mixed, out = qkvz.new_empty(step.tokens, self._conv.width), z.new_empty(z.shape)
        if step.is_mixed:
            matrices = qkvz.new_empty(step.tokens, spec.value_heads, 2, chunk := _chunk_size(qkvz))
            logs = qkvz.new_empty(step.tokens, spec.value_heads, dtype=torch.float32)
            delta_prepare[step.most_chunks(chunk), spec.key_heads](
                *(qkvz, ba, self._conv.taps, self._rates, pool.conv, mixed, matrices, logs),
                *(*step.batch, step.sequences),
                **self._sizes(ba),
                VALUE_SPAN=self._value_span,
                ROW=qkvz.stride(0),
                TAPS=spec.conv_width,
                CHUNK=chunk,
                num_warps=8,
                num_stages=1,
            )
            self._scan_prompts(mixed, ba, (matrices, logs), out, step)
            self._apply_norm(out, z, spec.value_heads)  # the streams' rows are garbage until they are written below
        self._conv.finish(qkvz, mixed, step)
        self._scan_streams(mixed, ba, z, out, step)
        return out


class TritonMamba2(_MatrixMixer):
    def __init__(self, weights: Mamba2Weights, gpu: Gpu) -> None:
        skip = weights.skip.float()
        super().__init__(weights, [skip, *(torch.full_like(skip, limit) for limit in weights.dt_limit)], gpu)

    def __call__(self, projected: Tensor, pool: StatePool, layer: int, *batch: Tensor) -> Tensor:
        step = _Step(len(projected), pool, layer, batch)
        _, z, dt = projected.tensor_split([self._conv.width, -self._spec.value_heads], dim=1)
        mixed, out = self._conv(projected, step), z.new_empty(z.shape)
        if step.is_mixed:
            self._scan_prompts(mixed, dt, (None, None), out, step)
        self._scan_streams(mixed, dt, z, out, step)
        self._apply_norm(out, z, self._spec.key_heads)
        return out


def _place(weight: Tensor, gpu: Gpu) -> Tensor:
    return weight.float().contiguous().to(gpu.torch_device)


def _chunk_size(x: Tensor) -> int:
    return 16 if x.itemsize == 4 else 64  # float32 products do not use tensor cores, and need far more registers
