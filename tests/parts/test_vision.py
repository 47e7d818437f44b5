import asyncio
import io
import pickle
import runpy
import struct
import time
import zlib
from importlib.metadata import distribution

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT

from asynctriton import InvalidArgumentError, Server
from asynctriton.vision import IMAGENET_MEAN, IMAGENET_STD, preprocess

pytestmark = pytest.mark.one_loop
NOISE = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
# A portrait of Grace Hopper in naval uniform, which matplotlib ships.
PHOTO = distribution("matplotlib").locate_file("matplotlib/mpl-data/sample_data/grace_hopper.jpg")


def encode(picture, format="PNG", **keywords):
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(file := io.BytesIO(), format, **keywords)
    return file.getvalue()


def plain(file, size=(6, 8), **options):
    return preprocess(size, dtype="uint8", layout="NHWC", **options)(image=[file])["pixels"][0]


def png_claiming(width, height):
    file = encode(NOISE)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("channels", ["RGB", "BGR"])
async def test_files_and_arrays_are_normalised_and_laid_out(dtype, layout, channels):
    model = preprocess(
        (6, 8), dtype=dtype, layout=layout, channels=channels, mean=IMAGENET_MEAN, std=IMAGENET_STD
    )
    pictures = np.stack([NOISE, NOISE[::-1]])
    ordered = pictures[..., ::-1] if channels == "BGR" else pictures
    expected = ((ordered / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(dtype)
    expected = expected.transpose(0, 3, 1, 2) if layout == "NCHW" else expected
    async with Server(models=[pickle.loads(pickle.dumps(model))]) as server:
        for inputs in {"array": pictures}, {"image": [encode(each) for each in pictures]}:
            response = await server.infer("preprocess", inputs)
            np.testing.assert_array_equal(response["pixels"], expected, strict=True)


@given(st.integers(1, 90), st.integers(1, 90), st.integers(16, 40), st.sampled_from([2, 3, 1]))
def test_one_pass_equals_a_resize_and_then_a_centre_crop(height, width, shorter, resample):
    # Mid-range, since Pillow clips between its two passes, and chooses their order.
    array = np.random.default_rng(0).integers(80, 176, size=(height, width, 3), dtype=np.uint8)
    across, down = (int(shorter * side / min(height, width)) for side in (width, height))
    left, top = round((across - 16) / 2), round((down - 12) / 2)
    resized = np.asarray(Image.fromarray(array).resize((across, down), resample))
    name = Image.Resampling(resample).name.lower()
    got = plain(encode(array), (12, 16), resize=shorter, resample=name)
    np.testing.assert_allclose(got, resized[top : top + 12, left : left + 16].astype(int), atol=2)


def test_cover_crops_the_long_side_and_stretch_keeps_it():
    np.testing.assert_array_equal(plain(encode(NOISE), 6), NOISE[:, 1:7])
    np.testing.assert_array_equal(plain(encode(NOISE), (2, 8)), NOISE[2:4])
    stretched = Image.fromarray(NOISE).resize((6, 6), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(plain(encode(NOISE), 6, resize="stretch"), stretched)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize(
    ("orientation", "store"),
    {
        1: np.asarray,
        2: np.fliplr,
        3: lambda a: np.rot90(a, 2),
        4: np.flipud,
        5: lambda a: a.swapaxes(0, 1),
        6: np.rot90,
        7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
        8: lambda a: np.rot90(a, -1),
    }.items(),
)
def test_a_picture_is_turned_upright_once(format, orientation, store):
    exif = Image.Exif()
    exif[0x0112] = orientation
    finest = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
    file = encode(store(NOISE), format, exif=exif, **finest.get(format, {}))
    np.testing.assert_allclose(plain(file), NOISE.astype(int), atol=4 * (format == "JPEG"))


def test_broken_exif_does_not_spoil_a_picture():
    np.testing.assert_array_equal(plain(encode(NOISE, exif=b"Exif\0\0nonsense")), NOISE)


def palette_picture():
    picture = Image.new("P", (8, 6), 1)
    picture.putpalette([0, 0, 0, 200, 100, 50])
    return picture


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (encode(Image.new("L", (8, 6), 90)), (90, 90, 90)),
        (encode(Image.new("1", (8, 6), 1)), (255, 255, 255)),
        (encode(Image.new("I;16", (8, 6), 90 * 257)), (90, 90, 90)),
        (encode(palette_picture(), "GIF"), (200, 100, 50)),
        (encode(palette_picture(), transparency=1), (255, 255, 255)),
        (encode(palette_picture(), transparency=bytes([255, 51])), (244, 224, 214)),
        (encode(Image.new("CMYK", (8, 6), (255, 0, 255, 0)), "JPEG"), (0, 255, 0)),
        (encode(Image.new("CMYK", (8, 6), (0, 0, 0, 255)), "TIFF"), (0, 0, 0)),
        (encode(Image.new("RGBA", (8, 6), (0, 0, 0, 0))), (255, 255, 255)),
        (encode(Image.new("RGBA", (8, 6), (0, 255, 0, 204))), (51, 255, 51)),
        (encode(Image.new("LA", (8, 6), (0, 204))), (51, 51, 51)),
        (encode(Image.new("RGB", (8, 6), (90, 90, 90)), "AVIF"), (90, 90, 90)),
        (encode(Image.new("RGB", (8, 6), (1, 2, 3)), "BMP"), (1, 2, 3)),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
def test_every_colour_mode_looks_as_it_does_in_a_viewer(file, colour):
    np.testing.assert_allclose(plain(file), np.full((6, 8, 3), colour), atol=1)


def test_grey_output_and_another_background():
    clear = encode(Image.new("RGBA", (8, 6)))
    assert plain(clear, 1, background=(255, 0, 0), channels="L").tolist() == [[[76]]]


def test_arrays_may_be_grey_or_have_alpha():
    arrays = [np.full(shape, 51, np.uint8) for shape in [(2, 3), (2, 3, 1), (5, 1, 2), (2, 2, 4)]]
    pixels = preprocess(1, dtype="uint8")(array=arrays)["pixels"]
    assert pixels.reshape(4, 3).tolist() == [[51] * 3, [51] * 3, [214] * 3, [214] * 3]


def test_a_draft_is_close_to_the_full_decode():
    file = PHOTO.read_bytes()
    difference = plain(file, 64, draft=True).astype(int) - plain(file, 64)
    assert 0 < np.abs(difference).mean() < 2


def test_a_sliver_is_not_enlarged_before_it_is_cropped():
    started = time.process_time()
    assert (plain(encode(Image.new("L", (1, 60_000), 7)), 224) == 7).all()
    assert time.process_time() - started < 1  # In full, it would be 3 GB.


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"image": [b""]}, "image 0 is corrupt"),
        (
            {"image": [encode(NOISE), b"%!PS-Adobe-3.0 EPSF-3.0\n"]},
            "image 1 is corrupt, or is none",
        ),
        ({"image": [PHOTO.read_bytes()[:9000]]}, "truncated"),
        ({"image": [png_claiming(9000, 9000)]}, "9000 by 9000.*max_pixels"),
        ({"image": [png_claiming(60_000, 60_000)]}, "3600000000 pixels"),
        ({"image": [png_claiming(10**7, 1)]}, "65535 on a side"),
        ({"image": [encode(Image.new("F", (2, 2)), "TIFF")]}, "32 bits"),
        ({"array": np.zeros((1, 3, 8, 8), np.uint8)}, r"1 to 4 channels.*\(3, 8, 8\)"),
        ({"array": np.zeros((1, 0, 8, 3), np.uint8)}, "8 by 0"),
        ({"array": NOISE[None], "image": [encode(NOISE)]}, "either"),
    ],
)
async def test_a_bad_picture_fails_its_own_request(inputs, message):
    good = {"image": [encode(NOISE)]}
    async with Server(models=[preprocess((6, 8), dtype="uint8", layout="NHWC")]) as server:
        calls = (server.infer("preprocess", each) for each in (good, inputs, good, good))
        first, failed, *others = await asyncio.gather(*calls, return_exceptions=True)
    with pytest.raises(InvalidArgumentError, match=message):
        raise failed
    for response in first, *others:
        np.testing.assert_array_equal(response["pixels"][0], NOISE)


async def test_requests_are_spread_over_the_instances_one_by_one():
    async with Server(models=[preprocess()]) as server:
        inputs = {"image": [PHOTO.read_bytes()]}
        await asyncio.gather(*(server.infer("preprocess", inputs) for _ in range(16)))
        [statistics] = await server.statistics("preprocess")
    assert statistics.to_json()["execution_count"] == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (1, 2, 3)}, "size"),
        ({"size": 0}, "size"),
        ({"resize": 200}, "resize: expected an integer from 224"),
        ({"resample": "bicubik"}, "did you mean 'bicubic'"),
        ({"layout": "CHWN"}, "layout"),
        ({"channels": "RGBA"}, "channels"),
        ({"dtype": "int32"}, "dtype"),
        ({"dtype": "uint8", "mean": 0.5}, "uint8 can't be normalised"),
        ({"mean": (0.5, 0.5)}, "1 or 3 numbers"),
        ({"std": 0}, "positive"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        preprocess(**options)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
async def test_resnet18_classifies_a_photo_through_the_ensemble(dtype, tmp_path, capsys):
    (corrupt := tmp_path / "corrupt.jpg").write_bytes(PHOTO.read_bytes()[:9000])
    example = runpy.run_path(ROOT / "examples/classify_image.py")
    assert not await example["main"]([corrupt, PHOTO], dtype)
    printed = capsys.readouterr()
    assert "military uniform" in printed.out
    assert "corrupt.jpg" in printed.err
    assert "truncated" in printed.err
