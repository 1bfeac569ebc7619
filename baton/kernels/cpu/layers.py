"""Consecutive layers of Llama's form as one call and one parallel region.

In a small model's decode step, a call for each operation would cost a quarter of the time, and one for each layer a
tenth. The call is given the first layer's arrays, and finds the others' in a table of addresses.
"""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any, cast

import numpy as np
from numba import prange, types

from baton.kernels.cpu.arrays import tokens_of
from baton.kernels.cpu.attention import Options, Tokens, attend_pieces, rotate_and_store
from baton.kernels.cpu.jit import allocating_helper, helper, kernel
from baton.kernels.cpu.linear import PackedLinear, multiply_pieces
from baton.kernels.cpu.norm import FusedAddNorm, HeadNorm, add_norm_rows, head_norm_rows
from baton.kernels.cpu.paged_kv import plain_options
from baton.kernels.cpu.pieces import claim, make_tallies
from baton.kernels.cpu.simd import empty_floats, empty_operand, terms_of
from baton.kernels.cpu.simd.emit import I64, Emitter, instruction
from baton.kernels.cpu.target import WIDTH, Array
from baton.kernels.interface import Batch, DenseLayer, FusedLayers, LayerCache

Matrix = tuple[Array, Array | None, int, Array]
"""The fields of a `Packed`."""

_ROWS_PER_PIECE, _STAGES = 16, 8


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
        addresses = np.array([[[*map(_address, fields)] for fields in each] for each in weights], np.int64)
        constants = addresses, layers[0].rotary, plain_options(layers[0].options), threads
        self._run = partial(cast(Any, run_layers), *weights[0], *constants)

    def __call__(self, residual: Array, update: Array, batch: Batch, first: LayerCache) -> Array:
        # Layers with one form lie in one pool, in their order.
        pool, own, out = first.pool, slice(first.layer, first.layer + len(self._layers)), update.copy()
        self._run(residual, out, tokens_of(batch)[first.table], pool.keys[own], pool.values[own])
        return out


def _weights(layer: DenseLayer) -> list[tuple[Any, ...]]:
    """Its four matrices, then its norms. Nothing, if one of them has another form."""
    linears = layer.qkv, layer.out, layer.up, layer.down
    matrices = [each.packed for each in linears if isinstance(each, PackedLinear) and not each.is_padded]
    own = [norm for norm in (layer.attention_norm, layer.mlp_norm) if isinstance(norm, FusedAddNorm)]
    heads = [layer.head_norm] if isinstance(layer.head_norm, HeadNorm) else []
    if len(matrices) < 4 or len(own) < 2 or len({norm.eps for norm in own + heads}) > 1:
        return []
    head_weight = heads[0].weight if heads else np.empty((0, 0), np.float32)
    # Numba finds the types of plain tuples in C, but those of named ones in Python.
    return [*map(tuple, matrices), (own[0].weight, head_weight, own[1].weight, own[0].eps)]


def _form(layer: DenseLayer | None) -> list[object]:
    """All that the call takes from a stretch's first layer."""
    if not (layer and (fields := [field for each in _weights(layer) for field in each])):
        return []
    layouts = [(each.dtype, each.shape, each.strides) if isinstance(each, np.ndarray) else each for each in fields]
    return [
        *layouts,
        id(layer.rotary),
        layer.options.heads,
        *plain_options(layer.options)[:-1],
        id(layer.options.sinks),
    ]


def _address(field: object) -> int:
    return field.ctypes.data if isinstance(field, np.ndarray) else 0


@instruction(lambda fields, _: fields)
def _moved(emit: Emitter) -> Any:
    """_moved(fields, addresses): the tuple, with each array in it replaced by a like one at its address."""
    code, fields, addresses = emit.ir, emit.values[0], emit.array(1).data
    for index, kind in enumerate(emit.kinds[0]):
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
    addresses: Array,
    rotary: Array,
    options: Options,
    threads: int,
    residual: Array,
    update: Array,
    batch: tuple[Array, ...],
    keys: Array,
    values: Array,
) -> None:
    """`update` ends as the last layer's."""
    rows, all_tallies = len(residual), make_tallies(_STAGES * len(addresses))
    attention_in, mixed = _input_of(to_qkv[0], rows), _input_of(from_heads[0], rows)
    mlp_in, inner = _input_of(up[0], rows), _input_of(down[0], rows)
    qkv = empty_floats(rows, len(to_qkv[0]) * WIDTH)
    for _ in prange(threads):
        tokens = _as_tokens(batch)
        for layer in range(len(addresses)):
            at, tallies = addresses[layer], all_tallies[_STAGES * layer :]
            attention_norm, head_norm, mlp_norm, eps = _moved(norms, at[4])
            _norm_pieces(residual, update, attention_norm, eps, attention_in, tallies[0])
            _product_pieces(attention_in, _moved(to_qkv, at[0]), qkv, threads, tallies[1])
            _store_pieces(qkv, mixed.shape[1], head_norm, eps, rotary, tokens, keys[layer], values[layer], tallies[2])
            attend_pieces(qkv, tokens, keys[layer], values[layer], mixed, options, tallies[3])
            _product_pieces(mixed, _moved(from_heads, at[1]), update, threads, tallies[4])
            _norm_pieces(residual, update, mlp_norm, eps, mlp_in, tallies[5])
            _product_pieces(mlp_in, _moved(up, at[2]), inner, threads, tallies[6])
            _product_pieces(inner, _moved(down, at[3]), update, threads, tallies[7])


@allocating_helper
def _input_of(panels: Array, rows: int) -> Array:
    return empty_operand(panels, rows, panels.shape[2] * terms_of(panels))


@allocating_helper
def _as_tokens(batch: tuple[Array, ...]) -> Tokens:
    return Tokens(*batch)


@helper
def _product_pieces(x: Array, matrix: Matrix, out: Array, threads: int, tally: Array) -> None:
    multiply_pieces(x, matrix[0], matrix[1], matrix[2], matrix[3], out, threads, tally)


@helper
def _norm_pieces(residual: Array, update: Array, weight: Array, eps: float, out: Array, tally: Array) -> None:
    count = (len(out) + _ROWS_PER_PIECE - 1) // _ROWS_PER_PIECE
    for piece in claim(tally, count):
        first = piece * _ROWS_PER_PIECE
        add_norm_rows(residual, update, weight, eps, out, first, min(first + _ROWS_PER_PIECE, len(out)))


@helper
def _store_pieces(
    qkv: Array,
    first_key: int,
    head_weight: Array,
    eps: float,
    rotary: Array,
    tokens: Tokens,
    keys: Array,
    values: Array,
    tally: Array,
) -> None:
    count = (len(qkv) + _ROWS_PER_PIECE - 1) // _ROWS_PER_PIECE
    for piece in claim(tally, count):
        first, end = piece * _ROWS_PER_PIECE, min((piece + 1) * _ROWS_PER_PIECE, len(qkv))
        head_norm_rows(qkv, head_weight, eps, first, end)
        rotate_and_store(qkv, first_key, rotary, tokens, keys, values, first, end)
