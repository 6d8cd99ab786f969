"""Decoding and resizing give the same bytes as Pillow."""

import io
import random
import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.pictures import picture, saved
from support.server import STOKER

ORIENTATION = 0x0112


def probe(file: bytes, *arguments: object) -> subprocess.CompletedProcess:
    command = [STOKER.with_name("image_probe"), *map(str, arguments)]
    return subprocess.run(command, input=file, capture_output=True, timeout=60, check=False)


def decoded(file: bytes, *arguments: object) -> np.ndarray:
    result = probe(file, *arguments)
    assert result.returncode == 0, result.stderr
    return np.array(Image.open(io.BytesIO(result.stdout)), int)


def as_seen(file: bytes) -> np.ndarray:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"), int)


def assert_as_pillow(file: bytes, tolerance: int = 0) -> None:
    np.testing.assert_allclose(decoded(file), as_seen(file), atol=tolerance)


def png_chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def turned(orientation: int) -> Image.Exif:
    exif = Image.Exif()
    exif[0x010F], exif[ORIENTATION] = "A maker", orientation
    return exif


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *((mode, "PNG", {}) for mode in ("RGB", "RGBA", "L", "LA", "1", "P")),
        ("P", "PNG", {"transparency": 3}),
        ("L", "PNG", {"transparency": 100}),
        *((mode, "JPEG", {}) for mode in ("RGB", "L", "CMYK")),
        ("RGB", "JPEG", {"progressive": True, "subsampling": 0}),
        ("RGB", "WEBP", {}),
        ("RGBA", "WEBP", {}),
        ("RGBA", "WEBP", {"lossless": True}),
        *(
            ("RGB", kind, {"save_all": True, "append_images": [picture(53, 37, 1)]})
            for kind in ("PNG", "WEBP", "MPO")
        ),
    ],
    ids=str,
)
def test_each_kind_of_file_decodes(mode, kind, options):
    # Versions of the lossy codecs may round differently.
    assert_as_pillow(saved(picture(53, 37, mode=mode), kind, **options), 0 if kind == "PNG" else 1)


def test_sixteen_bits_keep_their_range():
    levels = np.arange(0, 65536, 257, np.uint16).reshape(16, 16)
    assert (decoded(saved(Image.fromarray(levels)))[:, :, 1] == levels // 257).all()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_photo_comes_out_upright(kind):
    for orientation in range(10):
        assert_as_pillow(saved(picture(21, 13), kind, exif=turned(orientation)), 1)


def test_exif_may_be_little_endian_and_follow_the_pixels():
    exif = b"II*\0" + struct.pack("<IHHHIHHI", 8, 1, ORIENTATION, 3, 1, 6, 0, 0)
    file = saved(picture(21, 13))
    assert decoded(file[:-12] + png_chunk(b"eXIf", exif) + file[-12:]).shape == (21, 13, 3)


def test_stray_bytes_in_a_jpeg_do_no_harm():
    file = saved(picture(40, 40), "JPEG")
    for marker in (b"\xff\xdb", b"\xff\xd9"):
        assert (decoded(file.replace(marker, bytes(20) + marker, 1)) == decoded(file)).all()


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos"])
def test_resizing_gives_pillows_bytes(name):
    rng = random.Random(name)
    for _ in range(12):
        old, new = [(rng.randint(1, 150), rng.randint(1, 150)) for _ in range(2)]
        image = picture(*old)
        expected = np.array(image.resize(new, Image.Resampling[name.upper()]))
        np.testing.assert_array_equal(decoded(saved(image), *new, name), expected, f"{old} to {new}")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_file_that_is_cut_short_is_refused(kind):
    file = saved(picture(64, 64), kind)
    for length in (12, 30, len(file) // 2):
        result = probe(file[:length])
        assert result.returncode == 1 and b"is a damaged" in result.stderr, length


@pytest.mark.parametrize("size", [(8001, 8000), (65536, 1), (100000, 100000)])
def test_too_many_pixels_are_refused_by_the_header(size):
    header = b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", struct.pack(">IIBBBBB", *size, 8, 2, 0, 0, 0))
    assert f"has {size[0]} by {size[1]} pixels".encode() in probe(header).stderr
