"""Copies KV blocks between the CPU's pool and their plain form, [planes, layers, heads, token, head_dim]."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from baton.core.cache_spec import BLOCK_SIZE
from baton.kernels.cpu.jit import helper, kernel
from baton.kernels.cpu.simd.emit import I64, Emitter, instruction
from baton.kernels.cpu.target import Array


@instruction(types.void)
def _transpose(emit: Emitter) -> None:
    """_transpose(source, index, target, index): a square of BLOCK_SIZE rows. The rows are each array's last axis."""
    code, size = emit.ir, BLOCK_SIZE
    row = ir.VectorType(ir.IntType(emit.kinds[0].dtype.bitwidth), size)

    def rows(array: int) -> list[Any]:
        first, width = emit.pointer(array, array + 1), code.extract_value(emit.array(array).shape, 1)
        return [code.bitcast(code.gep(first, [code.mul(width, I64(i))]), row.as_pointer()) for i in range(size)]

    square = emit.transposed([code.load(pointer, align=1) for pointer in rows(0)])
    for vector, pointer in zip(square, rows(2), strict=True):
        code.store(vector, pointer, align=1)


@helper
def _copy_keys(own: Array, plain: Array, to_pool: bool) -> None:
    whole = len(own) // BLOCK_SIZE * BLOCK_SIZE
    for start in range(0, whole, BLOCK_SIZE):
        if to_pool:
            _transpose(plain, (0, start), own, (start, 0))
        else:
            _transpose(own, (start, 0), plain, (0, start))
    for column in range(whole, len(own)):
        for token in range(BLOCK_SIZE):
            if to_pool:
                own[column, token] = plain[token, column]
            else:
                plain[token, column] = own[column, token]


@helper
def _copy_values(own: Array, plain: Array, to_pool: bool) -> None:
    width = plain.shape[1]
    for row in range(len(own)):
        words = own[row]
        if len(own) == BLOCK_SIZE:
            token = plain[row]
            if to_pool:
                for column in range(width):
                    words[column] = token[column]
            else:
                for column in range(width):
                    token[column] = words[column]
            continue
        first, second = plain[2 * row], plain[2 * row + 1]  # a word holds two tokens' values
        if to_pool:
            for column in range(width):
                words[column] = np.uint32(np.uint16(first[column])) | np.uint32(np.uint16(second[column])) << 16
        else:
            for column in range(width):
                first[column], second[column] = words[column], words[column] >> 16


@kernel(parallel=False)
def copy_blocks(keys: Array, values: Array, blocks: Array, as_keys: Array, as_values: Array, to_pool: bool) -> None:
    """The last two arrays are the plain blocks, as integers of the keys' size and of one value's."""
    for place in range(len(blocks)):
        for layer in range(len(keys)):
            for head in range(keys.shape[2]):
                _copy_keys(keys[layer, blocks[place], head], as_keys[place, 0, layer, head], to_pool)
            for head in range(keys.shape[2]):
                _copy_values(values[layer, blocks[place], head], as_values[place, 1, layer, head], to_pool)
