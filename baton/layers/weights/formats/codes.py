"""Codes of 4 or 8 bits, in the bytes that hold them."""

import torch
from torch import Tensor

from baton.checkpoint.quantization import Scheme
from baton.core.errors import BatonError
from baton.kernels.weight import QuantizedWeight


def unpack(packed: Tensor, bits: int) -> Tensor:
    """A byte for each code of the last dimension's integers, from their lowest bits up."""
    values = packed.reshape(-1).view(torch.uint8).view(*packed.shape[:-1], -1)
    return values if bits == 8 else torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)


def pack(codes: Tensor, bits: int) -> Tensor:
    return (codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4).contiguous()


def bytes_of(packed: Tensor, bits: int, columns: range) -> Tensor:
    """Those that hold these columns' codes."""
    return unpack(packed, 8)[:, columns.start * bits // 8 : columns.stop * bits // 8]


def words(count: int, bits: int) -> int:
    """Of 32 bits, for this many codes."""
    return -(-count * bits // 32)


def count_groups(scheme: Scheme, columns: int) -> int:
    return -(-columns // scheme.group) if scheme.group else 1


def own_groups(name: str, scheme: Scheme, width: int, columns: range) -> slice:
    """Those of a rank's columns, of a matrix that has `width`. A scale for the whole row is every rank's."""
    is_one = count_groups(scheme, width) == 1
    step = 8 // scheme.bits if is_one else scheme.group
    if columns.start % step or columns.stop % step:
        advice = "a checkpoint with smaller groups"
        raise BatonError(
            f"the tensor {name} has groups of {step} columns, which do not divide columns {columns.start} to "
            f"{columns.stop}; choose {advice if len(columns) == width else 'another --tensor-parallel-size'}."
        )
    return slice(0, 1) if is_one else slice(columns.start // step, columns.stop // step)


def quantized_weight(
    scheme: Scheme, values: Tensor, scales: Tensor, zeros: Tensor | None, row_scales: Tensor | None
) -> QuantizedWeight:
    """With copies, so that a rank does not keep the whole of what it has a slice of."""

    def own(tensor: Tensor) -> Tensor:
        is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        return tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)

    return QuantizedWeight(
        "int4" if scheme.kind == "int4" else "int8" if scheme.kind == "int8" else "fp4",
        own(values),
        own(scales),
        values.shape[1] * 8 // scheme.bits // scales.shape[1],
        None if zeros is None else own(zeros),
        row_scales,
    )
