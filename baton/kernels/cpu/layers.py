"""Consecutive layers of Llama's form as one call and one parallel region.

In a small model's decode step, a call for each operation would cost a quarter of the time, and one for each layer a
tenth. The call is given the first layer's arrays, and finds the others' in a table of addresses.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, cast

import numpy as np
from numba import prange, types
from numba.extending import overload

from baton.kernels.cpu.attention import Options, Tokens, attend_pieces, store_pieces
from baton.kernels.cpu.jit import allocating_helper, helper, kernel
from baton.kernels.cpu.linear import PackedLinear, multiply_pieces
from baton.kernels.cpu.lora import Adapters, LoraLinear, adapt_pieces
from baton.kernels.cpu.norm import FusedAddNorm, HeadNorm, add_norm_rows
from baton.kernels.cpu.packing import Packed
from baton.kernels.cpu.paged_kv import attending, plain_options
from baton.kernels.cpu.pieces import claim, count_row_pieces, make_tallies
from baton.kernels.cpu.quantized import PackedCodes, product
from baton.kernels.cpu.simd import empty_floats, empty_operand
from baton.kernels.cpu.simd.emit import I64, Emitter, instruction
from baton.kernels.cpu.target import Array
from baton.kernels.interface import Batch, DenseLayer, FusedLayers, LayerCache, Linear

Matrix = tuple[Any, ...]
"""The fields of a `Packed`, or the first three of a `PackedCodes`."""

_STAGES = 16
# Those of `Adapters`. A `Matrix` has fewer.
_MOST_FIELDS = 6


def fuse(layers: Sequence[DenseLayer | None], threads: int) -> list[tuple[range, FusedLayers]]:
    """One call for each stretch of layers that differ only in their weights."""
    stretches: list[tuple[range, FusedLayers]] = []
    for form, group in groupby(range(len(layers)), lambda index: _form(layers[index])):
        if form:
            indices = list(group)
            alike = [layer for index in indices if (layer := layers[index])]
            stretches.append((range(indices[0], indices[-1] + 1), _Stretch(alike, threads)))
    return stretches


class _Stretch:
    def __init__(self, layers: list[DenseLayer], threads: int) -> None:
        self._layers = layers  # which keeps what the addresses point to
        weights = [_weights(layer) for layer in layers]
        addresses = np.array([[*map(_addresses, each)] for each in weights], np.int64)
        qkv, _, up, _ = matrices = [cast(PackedLinear, _base(each)) for each in _linears(layers[0])]
        tile_bytes = max(each.packed.tile_bytes if isinstance(each.packed, PackedCodes) else 0 for each in matrices)
        sizes = qkv.width, up.width if isinstance(layers[0].up, LoraLinear) else 0, tile_bytes
        constants = addresses, layers[0].rotary, plain_options(layers[0].options), *sizes, threads
        self._run = partial(cast(Any, run_layers), *weights[0], *constants)

    def __call__(self, residual: Array, update: Array, batch: Batch, first: LayerCache) -> Array:
        # Layers with one form lie in one pool, in their order.
        pool, own, out = first.pool, slice(first.layer, first.layer + len(self._layers)), update.copy()
        self._run(residual, out, attending(batch, first.table), pool.keys[own], pool.values[own])
        return out


def _linears(layer: DenseLayer) -> tuple[Linear, ...]:
    return layer.qkv, layer.out, layer.up, layer.down


def _base(linear: Linear) -> Linear:
    return linear.base if isinstance(linear, LoraLinear) else linear


def _weights(layer: DenseLayer) -> list[tuple[Any, ...] | None]:
    """Its four matrices, its norms, and each matrix's adapters. Nothing, if one of them has another form."""
    linears = [each for each in _linears(layer) if isinstance(each, PackedLinear | LoraLinear) and not each.is_padded]
    matrices = [cast(PackedLinear, _base(each)).packed for each in linears]
    own = [norm for norm in (layer.attention_norm, layer.mlp_norm) if isinstance(norm, FusedAddNorm)]
    heads = [layer.head_norm] if isinstance(layer.head_norm, HeadNorm) else []
    if len(matrices) < 4 or len(own) < 2 or len({norm.eps for norm in own + heads}) > 1:
        return []
    # Each mix of quantized matrices and others would be compiled anew.
    codes = [each for each in matrices if isinstance(each, PackedCodes)]
    if codes and (len(codes) < 4 or any(each.order is not None or each.padding for each in codes)):
        return []
    head_weight = heads[0].weight if heads else np.empty((0, 0), np.float32)
    norms = own[0].weight, head_weight, own[1].weight, own[0].eps
    adapters = [each.adapters if isinstance(each, LoraLinear) else None for each in linears]
    return [*map(_flat, matrices), norms, *adapters]


def _flat(matrix: Packed | PackedCodes) -> Matrix:
    """Numba finds the types of named tuples slowly, and a parallel region takes no tuple inside a tuple."""
    return matrix[:3] if isinstance(matrix, PackedCodes) else (matrix.panels, matrix.scales, *matrix.sizes, matrix.bias)


def _form(layer: DenseLayer | None) -> list[object]:
    """All that the call takes from a stretch's first layer."""
    if not (layer and (fields := [field for each in _weights(layer) for field in each or [None]])):
        return []
    layouts = [(each.dtype, each.shape, each.strides) if isinstance(each, np.ndarray) else each for each in fields]
    return [
        *layouts,
        *(each[1].tolist() for each in _weights(layer)[:4] if each and each[0].dtype == np.uint8),  # the plans
        id(layer.rotary),
        layer.options.heads,
        *plain_options(layer.options)[:-1],
        id(layer.options.sinks),
    ]


def _addresses(fields: tuple[Any, ...] | None) -> list[int]:
    own = [field.ctypes.data if isinstance(field, np.ndarray) else 0 for field in fields or ()]
    return own + [0] * (_MOST_FIELDS - len(own))


@instruction(lambda fields, _: fields)
def _moved(emit: Emitter) -> Any:
    """_moved(fields, addresses): the tuple, with each array in it replaced by a like one at its address."""
    code, fields, addresses = emit.ir, emit.values[0], emit.array(1).data
    for index, kind in enumerate(() if emit.kinds[0] == types.none else emit.kinds[0]):
        if isinstance(kind, types.Array):
            array = emit.context.make_array(kind)(emit.context, code, code.extract_value(fields, index))
            array.data = code.inttoptr(code.load(code.gep(addresses, [I64(index)])), array.data.type)
            array.meminfo = array.meminfo.type(None)  # it owns nothing, so no reference is counted
            fields = code.insert_value(fields, array._getvalue(), index)
    return fields


@kernel(parallel=True)
def run_layers(
    to_qkv: Matrix,
    from_heads: Matrix,
    up: Matrix,
    down: Matrix,
    norms: tuple[Array, Array, Array, float],
    qkv_adapters: Adapters | None,
    out_adapters: Adapters | None,
    up_adapters: Adapters | None,
    down_adapters: Adapters | None,
    addresses: Array,
    rotary: Array,
    options: Options,
    qkv_width: int,
    ungated_width: int,
    tile_bytes: int,
    threads: int,
    residual: Array,
    update: Array,
    batch: tuple[Array, ...],
    keys: Array,
    values: Array,
) -> None:
    """`update` ends as the last layer's."""
    rows, all_tallies = len(residual), make_tallies(_STAGES * len(addresses))
    attention_in, mixed = _input_of(to_qkv, rows), _input_of(from_heads, rows)
    mlp_in, inner = _input_of(up, rows), _input_of(down, rows)
    qkv, before_gate = empty_floats(rows, qkv_width), _result_of(up_adapters, inner, ungated_width)
    starts, records = product.make_scratch(rows, tile_bytes)
    for _ in prange(threads):
        tokens = _as_tokens(batch)
        for layer in range(len(addresses)):
            at, tallies, k, v = addresses[layer], all_tallies[_STAGES * layer :], keys[layer], values[layer]
            attention_norm, head_norm, mlp_norm, eps = _moved(norms, at[4])
            _norm_pieces(residual, update, attention_norm, eps, attention_in, threads, tallies[0])
            _product_pieces(_moved(to_qkv, at[0]), attention_in, starts, records, qkv, threads, tallies[1:])
            _adapt_pieces(_moved(qkv_adapters, at[5]), attention_in, qkv, qkv, tallies[3])
            store_pieces(qkv, mixed.shape[1], head_norm, eps, rotary, tokens, k, v, threads, tallies[4])
            attend_pieces(qkv, tokens, k, v, mixed, options, threads, tallies[5])
            _product_pieces(_moved(from_heads, at[1]), mixed, starts, records, update, threads, tallies[6:])
            _adapt_pieces(_moved(out_adapters, at[6]), mixed, update, update, tallies[8])
            _norm_pieces(residual, update, mlp_norm, eps, mlp_in, threads, tallies[9])
            _product_pieces(_moved(up, at[2]), mlp_in, starts, records, before_gate, threads, tallies[10:])
            _adapt_pieces(_moved(up_adapters, at[7]), mlp_in, before_gate, inner, tallies[12])
            _product_pieces(_moved(down, at[3]), inner, starts, records, update, threads, tallies[13:])
            _adapt_pieces(_moved(down_adapters, at[8]), inner, update, update, tallies[15])


@allocating_helper
def _as_tokens(batch: tuple[Array, ...]) -> Tokens:
    return Tokens(*batch)


def _by_form(plain: Callable[..., Any], other: Callable[..., Any]) -> Any:
    """A function for kernels that is one of these, by its first argument: `other` for adapters or quantized weights."""

    def either(*arguments: Any) -> Any:
        raise NotImplementedError

    @overload(either, strict=False)  # type: ignore[untyped-decorator]
    def choose(first: Any, *others: Any) -> Any:
        is_plain = first == types.none or (len(first) < _MOST_FIELDS and first[0].dtype != types.uint8)
        chosen = plain if is_plain else other
        return lambda first, *others: chosen(first, *others)

    return either


@allocating_helper
def _plain_input(matrix: Matrix, rows: int) -> Array:
    return empty_operand(matrix[0], rows, matrix[2])


@allocating_helper
def _float_input(matrix: Matrix, rows: int) -> Array:
    return empty_floats(rows, matrix[2])


@helper
def _plain_product(matrix: Matrix, x: Array, _: Array, __: Array, out: Array, threads: int, tallies: Array) -> None:
    multiply_pieces(x, matrix[0], matrix[1], (matrix[2], matrix[3]), matrix[4], out, threads, tallies[0])


@allocating_helper
def _quantized_product(
    matrix: Matrix, x: Array, starts: Array, records: Array, out: Array, threads: int, tallies: Array
) -> None:
    product.multiply_pieces(x, starts, matrix[0], matrix[1], records, out, threads, tallies)


@allocating_helper
def _gated_result(_: None, inner: Array, width: int) -> Array:
    return inner


@allocating_helper
def _ungated_result(_: Adapters, inner: Array, width: int) -> Array:
    return empty_floats(len(inner), width)


@helper
def _unadapted(_: None, x: Array, result: Array, out: Array, tally: Array) -> None:
    pass


_result_of, _adapt_pieces = _by_form(_gated_result, _ungated_result), _by_form(_unadapted, adapt_pieces)
_input_of, _product_pieces = _by_form(_plain_input, _float_input), _by_form(_plain_product, _quantized_product)


@helper
def _norm_pieces(
    residual: Array, update: Array, weight: Array, eps: float, out: Array, threads: int, tally: Array
) -> None:
    count = count_row_pieces(len(out), threads)
    for piece in claim(tally, count):
        add_norm_rows(residual, update, weight, eps, out, len(out) * piece // count, len(out) * (piece + 1) // count)
