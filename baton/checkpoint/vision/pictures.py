"""From an image's file to upright RGB pixels. The router and the workers read a file with these same functions."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from baton.core.errors import InvalidRequest, first_line

# A phone's largest photos fit, and decoding one stays within the memory of a router's preprocessing.
MAX_PIXELS = 50_000_000
# Pillow has dozens more, and for some it would run another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_TOO_LARGE = f"it has over {MAX_PIXELS} pixels"
# By EXIF's orientation. From 5 on, the sides change places.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImage(InvalidRequest):
    """Its message is a clause about the image, which the caller names."""


def measure(data: bytes) -> tuple[int, int]:
    """The height and width that `decode` will give, from the header alone."""
    with _reading():
        picture = _open(data)
        return picture.size if _orientation(picture) >= 5 else (picture.height, picture.width)


def decode(data: bytes) -> Image.Image:
    """Of an animation, the first frame."""
    with _reading():
        return _upright_rgb(_open(data))


def to_file(picture: Image.Image) -> bytes:
    """For a caller who has pixels. Compressing them would take longer than all the rest."""
    with _reading():
        _check_size(picture)
        picture.load()  # which turns a TIFF
        _upright_rgb(picture).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def _open(data: bytes) -> Image.Image:
    _check_size(picture := Image.open(io.BytesIO(data), formats=_FORMATS))
    return picture


def _check_size(picture: Image.Image) -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise BadImage(_TOO_LARGE)


def _orientation(picture: Image.Image) -> int:
    with suppress(Exception):  # as in a viewer, a broken EXIF does not spoil the picture
        # A PNG's own method would decode the pixels, to look behind them.
        found = Image.Image.getexif(picture).get(ExifTags.Base.Orientation)
        return int(found) if found in _TURNS else 1
    return 1


def _upright_rgb(picture: Image.Image) -> Image.Image:
    turn = _TURNS.get(_orientation(picture))
    if picture.mode.startswith("I"):  # Pillow would clip 16 bits, where it should scale them
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:  # as on a white page
        colors = picture if picture.mode == "RGBA" else picture.convert("RGBA")
        picture = Image.new("RGB", picture.size, "white")
        picture.paste(colors, mask=colors)
        del colors
    picture = picture if picture.mode == "RGB" else picture.convert("RGB")
    picture.load()
    return picture if turn is None else picture.transpose(turn)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (BadImage, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise BadImage(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise BadImage("it is not a JPEG, PNG, WebP, GIF or BMP file") from error
    except Exception as error:  # each decoder raises what it likes
        raise BadImage(f"its file is damaged ({first_line(error):.100})") from error
