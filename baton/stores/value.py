"""The bytes of one stored block. docs/kv-stores.md describes the layout."""

import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass

import xxhash

from baton.core.cache_spec import DTYPE_BYTES

FORMAT_VERSION = 1
# The most that a value holds besides its parts' elements: enough for some fifty parts.
MAX_HEADER_BYTES = 4088
_MAGIC = b"BTKV"
_ALIGNMENT = 64
# The magic, the version, the checksum of all that follows it, and the header's length.
_PREFIX = struct.Struct("<4sIQ")
_HEADER_LENGTH = struct.Struct("<I")


class CorruptValue(Exception):
    pass


@dataclass(frozen=True)
class TensorPart:
    dtype: str
    shape: tuple[int, ...]
    data: memoryview


def encode_value(key: str, parts: Mapping[str, TensorPart]) -> bytes:
    described = [{"name": name, "dtype": part.dtype, "shape": part.shape} for name, part in parts.items()]
    header = json.dumps({"key": key, "parts": described}).encode()
    header += b" " * (-(_PREFIX.size + _HEADER_LENGTH.size + len(header)) % _ALIGNMENT)
    body: list[bytes | memoryview] = [_HEADER_LENGTH.pack(len(header)), header, *(part.data for part in parts.values())]
    checksum = xxhash.xxh3_64()
    for piece in body:
        checksum.update(piece)
    return b"".join([_PREFIX.pack(_MAGIC, FORMAT_VERSION, checksum.intdigest()), *body])


def decode_value(key: str, value: bytes | bytearray) -> dict[str, TensorPart]:
    """The parts, as views into `value`."""
    body = memoryview(value)[_PREFIX.size :]
    if value[: _PREFIX.size] != _PREFIX.pack(_MAGIC, FORMAT_VERSION, xxhash.xxh3_64_intdigest(body)):
        raise CorruptValue("its version or checksum is wrong")
    try:
        end = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(body)[0]
        header = json.loads(bytes(body[_HEADER_LENGTH.size : end]))
        parts = {}
        for part in header["parts"]:
            start, end = end, end + math.prod(part["shape"]) * DTYPE_BYTES[part["dtype"]]
            parts[part["name"]] = TensorPart(part["dtype"], tuple(part["shape"]), body[start:end])
        if header["key"] != key or end != len(body):
            raise CorruptValue("it has another key or length")
    except (struct.error, ValueError, KeyError, TypeError) as error:
        raise CorruptValue("its header is malformed") from error
    return parts
