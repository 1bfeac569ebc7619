"""From an image's file to its pixels: each kind of file gives those of a clean copy."""

import random

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from baton.checkpoint.vision.pictures import BadImage, decode, measure, to_file
from tests.support.images import file_of, picture, png_of_size

CLEAN = picture(0, 80, 48)


def distance(data, clean=CLEAN):
    found = decode(data)
    assert (found.mode, found.size, measure(data)) == ("RGB", clean.size, clean.size[::-1])
    return np.abs(np.asarray(found, float) - np.asarray(clean.convert("RGB"), float)).mean()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_by_its_exif(format, orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    (marked := CLEAN.copy()).info["exif"] = exif.tobytes()
    upright, data = (
        ImageOps.exif_transpose(marked),
        file_of(CLEAN, format, exif=exif, lossless=True, quality=100, subsampling=0),
    )
    assert distance(data, upright) < (1 if format == "JPEG" else 1e-9)
    assert distance(to_file(marked), upright) == 0


@pytest.mark.parametrize("exif", [b"Exif\0\0II*\0\xff\xff\xff\xff", b"Exif\0\0nonsense"])
def test_a_broken_exif_is_ignored(exif):
    assert distance(file_of(CLEAN, exif=exif)) == 0


def test_other_colour_models_and_formats():
    assert distance(file_of(CLEAN.convert("CMYK"), "JPEG", quality=100, subsampling=0)) < 1
    assert distance(file_of(CLEAN, "WEBP", lossless=True)) == distance(file_of(CLEAN, "BMP")) == 0
    assert distance(file_of(CLEAN.quantize())) == 0
    assert distance(file_of(CLEAN.quantize(), "GIF", save_all=True, append_images=[picture(1, 80, 48)])) == 0
    grey = CLEAN.convert("L")
    assert distance(file_of(grey), grey) == 0
    assert distance(file_of(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey) == 0


def test_what_is_transparent_is_white_whatever_colour_it_hides():
    hole, clean = (10, 10, 40, 30), CLEAN.copy()
    clean.paste("white", hole)
    alpha, keyed, indexed = CLEAN.convert("RGBA"), CLEAN.copy(), CLEAN.quantize(200)
    alpha.paste((9, 9, 9, 0), hole)
    keyed.paste((1, 2, 3), hole)
    indexed.paste(24 + 1, hole)
    indexed.putpalette([*indexed.getpalette()[:75], 0, 0, 0])
    assert distance(file_of(alpha), clean) == distance(file_of(alpha, "WEBP", lossless=True), clean) == 0
    assert distance(file_of(keyed, transparency=(1, 2, 3)), clean) == 0
    assert distance(file_of(indexed, transparency=25), clean) == 0
    assert distance(file_of(alpha.convert("LA")), clean.convert("L")) == 0
    assert decode(file_of(Image.new("RGBA", (1, 1), (0, 0, 0, 128)))).getpixel((0, 0)) == (127, 127, 127)


@pytest.mark.parametrize("side", [7100, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(monkeypatch, side):
    data = png_of_size(side, side)
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    assert measure(png_of_size(7000, 7100)) == (7100, 7000)
    for read in (measure, decode):
        with pytest.raises(BadImage, match="over 50000000 pixels"):
            read(data)


@pytest.mark.parametrize("data", [b"", b"<svg/>", b"%!PS-Adobe-3.0 EPSF-3.0\n", file_of(CLEAN, "TIFF")], ids=len)
def test_other_files_are_refused(data):
    with pytest.raises(BadImage, match="not a JPEG, PNG, WebP, GIF or BMP"):
        measure(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_damaged_file_is_refused_or_has_the_size_that_was_measured(format):
    rng, sound, refused = random.Random(0), file_of(CLEAN, format), 0
    for _ in range(40):
        data = bytearray(sound[: rng.choice([len(sound), rng.randrange(1, len(sound))])])
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            assert decode(bytes(data)).size[::-1] == measure(bytes(data))
        except BadImage:
            refused += 1
    assert refused > 5
