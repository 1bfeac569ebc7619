"""Reads tensors from safetensors files with plain large reads, since a network disk serves mmap a page at a time."""

import json
import math
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.core.errors import BatonError, first_line

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}
_DTYPES |= {"F64": torch.float64}
FLOATS = tuple(_DTYPES)
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8}
# By the end of a tensor's name: an EAGLE head's map of tokens, and MXFP4 experts.
_INTEGER_DTYPES = {("d2t",): ("I64", "I32"), ("_blocks", "_scales"): ("U8",)}
READ_BYTES = 32 * 2**20
_READERS = 8


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    num_bytes: int
    dtype: str
    shape: tuple[int, ...]
    place: tuple[int, int] = (0, 1)
    """Which of how many equal runs of rows it is, in a fused matrix whose scales cover them all."""

    def check(self, shape: tuple[int, ...], dtypes: Collection[str] = ()) -> "StoredTensor":
        """Without `dtypes` it must hold plain numbers, so that codes are never taken for weights."""
        integers = next((own for ends, own in _INTEGER_DTYPES.items() if self.name.endswith(ends)), ())
        if dtypes and self.dtype not in dtypes:
            raise BatonError(f"the tensor {self.name} is {self.dtype}, but its format has {' or '.join(dtypes)}.")
        if not dtypes and self.dtype not in FLOATS + integers:
            raise BatonError(
                f"the tensor {self.name} is {self.dtype}; Baton reads {', '.join(FLOATS)}, and what the "
                "quantization_config in config.json describes."
            )
        if self.shape != shape:
            raise BatonError(f"the tensor {self.name} is {list(self.shape)}, but config.json implies {list(shape)}.")
        return self

    def read(self, rows: slice = slice(None), dtypes: Collection[str] = ()) -> Tensor:
        """Only the bytes of these rows are read."""
        self.check(self.shape, dtypes)
        dtype, (start, end, _) = _DTYPES[self.dtype], rows.indices(self.shape[0] if self.shape else 1)
        row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        content = torch.empty((end - start) * row_bytes, dtype=torch.uint8)
        buffer, first = content.numpy().data, self.offset + start * row_bytes

        def fill(at: int) -> None:
            piece = buffer[at : at + READ_BYTES]
            with _reading(self.path), self.path.open("rb") as file:
                file.seek(first + at)
                if file.readinto(piece) != len(piece):
                    raise OSError(f"it ends inside {self.name}")

        if len(buffer) <= READ_BYTES:
            fill(0)
        else:
            with ThreadPoolExecutor(_READERS, "read") as pool:
                list(pool.map(fill, range(0, len(buffer), READ_BYTES)))
        values = content.view(dtype).view(end - start, *self.shape[1:])
        return values.float() if dtype == torch.float64 else values


def list_tensors(files: list[Path]) -> dict[str, StoredTensor]:
    """Every file's header is checked first, so a truncated shard is found before any tensor is read."""
    with ThreadPoolExecutor(_READERS, "read") as pool:
        return {tensor.name: tensor for tensors in pool.map(_read_header, files) for tensor in tensors}


def _read_header(path: Path) -> list[StoredTensor]:
    # The library checks the header against the file, but does not tell where a tensor lies.
    with _reading(path), safe_open(path, framework="numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    return [
        StoredTensor(name, path, start + first, end - first, entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
        if name != "__metadata__"
        for first, end in [entry["data_offsets"]]
    ]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise BatonError(f"{path} is truncated or damaged; download it again ({first_line(error)})") from error
