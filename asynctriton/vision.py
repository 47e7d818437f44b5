"""`preprocess`: pictures to the batch that a vision model takes, on Pillow."""

import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from asynctriton import InvalidArgumentError, Model, Spec, model, usable_cores
from asynctriton.errors import check_number, shorten, suggest
from asynctriton.extras import needs_extra

with needs_extra("vision"):
    from PIL import ExifTags, Image, UnidentifiedImageError

__all__ = ["IMAGENET_MEAN", "IMAGENET_STD", "preprocess"]

IMAGENET_MEAN = 0.485, 0.456, 0.406
IMAGENET_STD = 0.229, 0.224, 0.225

# Pillow reads many more, some by starting another program.
_FORMATS = "JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"
_LONGEST_SIDE = 65535  # Resampling needs memory for a side's length, however thin the picture.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def preprocess(
    size: int | tuple[int, int] = 224,
    name: str = "preprocess",
    *,
    resize: int | Literal["cover", "stretch"] = "cover",
    resample: str = "bilinear",
    channels: Literal["RGB", "BGR", "L"] = "RGB",
    layout: Literal["NCHW", "NHWC"] = "NCHW",
    dtype: DTypeLike = "float32",
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    background: tuple[int, int, int] = (255, 255, 255),
    max_pixels: int = 2**26,
    draft: bool = False,
    max_batch_size: int = 256,
    config: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """A model from "image" (encoded files) or "array" (uint8 pixels) to "pixels".

    `size` is a side, or (height, width). A number for `resize` is the shorter side's length before
    the centre is cropped. Floats are `(value / 255 - mean) / std`. Other options are `@model`'s.
    """
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2:
        raise InvalidArgumentError(f"size: expected a side or (height, width), got {shorten(size)}")
    for side in sides:
        check_number("size", side, least=1)
    if isinstance(resize, str):
        _check_choice("resize", resize, ["cover", "stretch"])
    else:
        check_number("resize", resize, least=max(sides))
    _check_choice("resample", resample, [each.name.lower() for each in Image.Resampling])
    _check_choice("channels", channels, ["RGB", "BGR", "L"])
    _check_choice("layout", layout, ["NCHW", "NHWC"])
    check_number("max_pixels", max_pixels, least=1)
    check_number("max_batch_size", max_batch_size, least=1)

    steps = Preprocessor(
        height=sides[0],
        width=sides[1],
        resize=resize,
        resample=Image.Resampling[resample.upper()],
        channels=channels,
        layout=layout,
        table=_value_table(np.dtype(Spec(dtype).dtype), len(channels), mean, std),
        background=background,
        max_pixels=max_pixels,
        draft=draft,
    )
    options.setdefault("instances", usable_cores())
    # In a batch, pictures would wait for one instance while the others stood idle.
    alone = {"dynamic_batching": {"preferred_batch_size": [1]}} if max_batch_size > 1 else {}
    return model(
        name=name,
        inputs={
            "image": Spec(bytes, (), optional=True),
            "array": Spec("uint8", (-1, -1, -1), optional=True),
        },
        outputs={"pixels": Spec(dtype, steps.shape)},
        max_batch_size=max_batch_size,
        config=alone | dict(config or {}),
        **options,
    )(steps)


@dataclass(frozen=True, kw_only=True, eq=False)
class Preprocessor:
    """Turns encoded files, or arrays of shape (height, width, channels), into a batch."""

    height: int
    width: int
    resize: int | str
    resample: Image.Resampling
    channels: str
    layout: str
    table: NDArray[Any]  # For each channel, what each of the 256 values becomes.
    background: tuple[int, int, int]
    max_pixels: int
    draft: bool

    @cached_property
    def shape(self) -> tuple[int, ...]:
        sides, count = (self.height, self.width), len(self.channels)
        return (count, *sides) if self.layout == "NCHW" else (*sides, count)

    def __call__(self, image: Any = None, array: Any = None) -> dict[str, NDArray[Any]]:
        if (image is None) == (array is None):
            raise InvalidArgumentError("expected either the input 'image' or the input 'array'")
        read, sources = (self._decode, image) if array is None else (self._wrap, array)
        batch = np.empty((len(sources), *self.shape), self.table.dtype)
        planes = batch if self.layout == "NCHW" else batch.transpose(0, 3, 1, 2)
        for row, source in enumerate(sources):
            try:
                picture = self._fit(self._flatten(read(source)))
            except UnidentifiedImageError:
                raise InvalidArgumentError(
                    f"image {row} is corrupt, or is none of {', '.join(_FORMATS)}"
                ) from None
            except Exception as error:  # Pillow's decoders raise many kinds.
                raise InvalidArgumentError(f"image {row} can't be used: {error}") from error
            for plane, channel, values in zip(planes[row], self.channels, self.table, strict=True):
                band = picture.getchannel(channel) if picture.mode == "RGB" else picture
                values.take(np.asarray(band), out=plane, mode="wrap")  # Unbuffered; none can wrap.
        return {"pixels": batch}

    def _decode(self, file: bytes) -> Image.Image:
        picture = Image.open(io.BytesIO(file), formats=_FORMATS)
        self._check_size(*picture.size)
        if self.draft:
            side = 2 * (
                self.resize if isinstance(self.resize, int) else max(self.height, self.width)
            )
            picture.draft(None, (side, side))
        picture.load()
        orientation = None
        with suppress(Exception):  # As in a viewer, broken metadata does not spoil a picture.
            orientation = picture.getexif().get(ExifTags.Base.Orientation)
        return picture.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else picture

    def _wrap(self, array: NDArray[Any]) -> Image.Image:
        array = np.atleast_3d(array)
        if array.dtype != np.uint8 or array.ndim != 3 or not 1 <= array.shape[2] <= 4:
            raise ValueError(
                "expected uint8 of shape (height, width, 1 to 4 channels), "
                f"got {array.dtype} of shape {array.shape}"
            )
        self._check_size(array.shape[1], array.shape[0])
        return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)

    def _check_size(self, width: int, height: int) -> None:
        if not 0 < width * height <= self.max_pixels or max(width, height) > _LONGEST_SIDE:
            raise ValueError(
                f"it is {width} by {height}; expected 1 to {self.max_pixels} pixels (max_pixels), "
                f"and at most {_LONGEST_SIDE} on a side"
            )

    def _flatten(self, picture: Image.Image) -> Image.Image:
        """The picture as opaque 8-bit colour or grey."""
        if picture.mode.startswith("I;16"):  # Pillow would clip these values, not scale them.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        elif picture.mode in {"I", "F"}:
            raise ValueError("its values have 32 bits, and nothing says which of them is white")
        if picture.has_transparency_data:
            layer = picture.convert("RGBA")
            picture = Image.new("RGB", layer.size, self.background)
            picture.paste(layer, mask=layer)
        if picture.mode not in {"L", "RGB"}:
            picture = picture.convert("RGB")
        return picture.convert("L") if self.channels == "L" else picture

    def _fit(self, picture: Image.Image) -> Image.Image:
        """Resizes and crops the centre, computing only the pixels that stay."""
        width, height = picture.size
        if self.resize == "stretch":
            return picture.resize((self.width, self.height), self.resample)
        if isinstance(self.resize, int):
            wanted, actual = self.resize, min(width, height)
        elif self.width * height > self.height * width:
            wanted, actual = self.width, width
        else:
            wanted, actual = self.height, height
        # Rounded as in torchvision, which most models were evaluated with.
        across, down = width * wanted // actual, height * wanted // actual
        left, top = round((across - self.width) / 2), round((down - self.height) / 2)
        box = (
            left * width / across,
            top * height / down,
            (left + self.width) * width / across,
            (top + self.height) * height / down,
        )
        return picture.resize((self.width, self.height), self.resample, box)


def _check_choice(name: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise InvalidArgumentError(f"{name} can't be {shorten(value)}: {suggest(value, choices)}")


def _value_table(dtype: np.dtype[Any], count: int, mean: Any, std: Any) -> NDArray[Any]:
    _check_choice("dtype", dtype.name, ["uint8", "float16", "float32"])
    mean, std = (np.asarray(each, np.float64).reshape(-1, 1) for each in (mean, std))
    if not {len(mean), len(std)} <= {1, count} or not (std > 0).all():
        raise InvalidArgumentError(f"expected 1 or {count} numbers for mean, and positive for std")
    values = np.tile(np.arange(256), (count, 1))
    if dtype.kind == "f":
        values = (values / 255 - mean) / std
    elif mean.any() or (std != 1).any():
        raise InvalidArgumentError("uint8 can't be normalised: leave out mean and std")
    return values.astype(dtype)
