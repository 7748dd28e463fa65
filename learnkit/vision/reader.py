"""The one place where files, bytes, PIL images and arrays become pixels."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from learnkit.vision import tiff

ImageLike: TypeAlias = "str | os.PathLike[str] | bytes | Image.Image | np.ndarray[Any, Any] | Tensor"
Size = tuple[int, int]

MAX_PIXELS = 80_000_000

with suppress(ImportError):
    import_module("pillow_heif").register_heif_opener()


class ImageError(ValueError):
    """An image or a mask cannot be used; the message names the file."""


def load_image(image: ImageLike, channels: int | None = None) -> Tensor:
    """Read a path, bytes, a PIL image, an array or a tensor as a float tensor of 3×H×W in 0..1.

    Photos are turned upright by their EXIF tag, grey is repeated over the three channels, transparent parts are white,
    and 16-bit files keep their depth. A file of more than 80 million pixels is refused before it is decoded.
    `channels` is 1 for grey, or the number of bands to take as they are stored.
    """
    return as_float(read_pixels(image, channels=channels)[0]).contiguous()


def as_float(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def name_of(image: object) -> str:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else "the given image"


def read_pixels(image: ImageLike, shrink_to: int | None = None, channels: int | None = None) -> tuple[Tensor, Size]:
    """The pixels as `load_image` reads them, but uint8 if they have 8 bits, and the image's height and width.

    With `shrink_to`, a JPEG may be decoded smaller than that, with no side below `shrink_to`, which is much quicker.
    """
    size, takes_all = None, channels not in (None, 1, 3)
    with _errors_naming(image):
        bands = tiff.read_bands(image, 4 * MAX_PIXELS, channels) if tiff.is_tiff(image) else None
    if takes_all or bands is not None:
        with _errors_naming(image):
            pixels = _bands(_stored_pixels(image) if bands is None else bands, channels)
    elif isinstance(image, np.ndarray | Tensor):
        pixels = _from_array(image)
    elif isinstance(image, Image.Image):
        with _errors_naming(image):
            if image.format == "TIFF" and image.mode == "RGBA":
                return read_pixels(_bands(np.asarray(image), channels), channels=channels)
            pixels = _rgb_pixels(ImageOps.exif_transpose(image))
    else:
        with _opened(image) as opened:
            if shrink_to and min(opened.size) >= 2 * shrink_to and opened.format in ("JPEG", "MPO"):
                size = _upright_size(opened)
                opened.draft(None, (shrink_to, shrink_to))
            pixels = _rgb_pixels(_upright(opened))
    return _grey(pixels) if channels == 1 else pixels, size or (pixels.shape[1], pixels.shape[2])


def read_mask(source: Any, name: str) -> Tensor:
    """Read a file or an array as the H×W integers that it stores: a palette file gives its indices, not colours."""
    with _errors_naming(name):
        values = _stored_values(source)
        if values.ndim == 3:
            values = np.moveaxis(values, 0, -1) if len(values) == 1 else values
            colours = values[..., : 3 if values.shape[-1] > 2 else 1]
            if (colours != colours[..., :1]).any():
                raise ValueError("it holds colours, not class numbers. Save it as a grey or a palette PNG")
            values = values[..., 0]
        if values.ndim != 2:
            raise ValueError(f"a mask has a class number for each pixel, but its shape is {values.shape}")
        if values.dtype.kind == "f" and (values != values.round()).any():
            raise ValueError("it holds fractions, not class numbers. Save it as a grey or a palette PNG")
        return torch.from_numpy(values.astype(np.uint8 if values.dtype in (np.uint8, bool) else np.int32))


def _stored_values(mask: Any) -> Any:
    if not isinstance(mask, str | os.PathLike):
        return np.asarray(mask)
    if os.fspath(mask).lower().endswith(".npy"):
        return np.load(mask, allow_pickle=False)
    with _opened(mask) as opened:
        if opened.format in ("JPEG", "MPO"):
            raise ValueError("JPEG compression changes a mask's values along every edge. Export the masks as PNG")
        has_pages = opened.format == "TIFF" and getattr(opened, "n_frames", 1) > 1
        if has_pages and (bands := tiff.read_bands(mask, 4 * MAX_PIXELS, None)) is not None:
            return bands
        return np.array(_upright(opened))


def _stored_pixels(image: Any) -> Any:
    if isinstance(image, Image.Image | np.ndarray | Tensor):
        return np.asarray(image) if isinstance(image, Image.Image) else image
    with _opened(image) as opened:
        return np.array(_upright(opened))


def _bands(values: Any, channels: int | None) -> Tensor:
    """As they are stored, with none taken for transparency. For colour or grey, the first three."""
    if channels is None and (count := values.shape[-1]) > 3:
        raise ValueError(
            f"it has {count} bands, and the last could be transparency or data, such as infrared. Pass "
            f"channels={count} to train on all of them, or channels=3 for the first three"
        )
    if isinstance(values, np.ndarray) and values.dtype == np.int16 and values.min() >= 0:
        values = values.astype(np.uint16)
    if channels is None or channels in (1, 3):
        return _in_range(torch.from_numpy(values[..., :3].copy()).movedim(-1, 0))
    return _in_range(_channels_first(values, (channels,)))


def _grey(pixels: Tensor) -> Tensor:
    grey: Tensor = torch.tensordot(torch.tensor([0.299, 0.587, 0.114], device="cpu"), pixels.float(), 1)[None]
    return grey.round_().byte() if pixels.dtype == torch.uint8 else grey.clamp_(0, 1)


@contextmanager
def _opened(source: str | os.PathLike[str] | bytes) -> Iterator[Image.Image]:
    if not isinstance(source, str | os.PathLike | bytes) and not hasattr(source, "read"):
        raise TypeError(
            f"An image is a path, bytes, a file, a PIL image, an array or a tensor; got {type(source).__name__}."
        )
    with _errors_naming(source), Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as opened:
        if opened.width * opened.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if opened.format == "EPS":  # Pillow would run it as a program, through Ghostscript.
            raise UnidentifiedImageError
        yield opened


@contextmanager
def _errors_naming(source: object) -> Iterator[None]:
    """Pillow's decoders raise many kinds of error, and few of them say which file was at fault."""
    try:
        yield
    except Exception as error:
        name = name_of(source)
        if isinstance(error, ImageError) and error.__cause__ is not None:  # An inner block has named the file.
            raise
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(f"The image {name} does not exist.") from None
        raise ImageError(f"Cannot read {name}: {_cause(error, name)}.") from error


def _cause(error: Exception, name: str) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it is past the limit of {MAX_PIXELS:,} pixels. Shrink it, or cut it into tiles"
    if isinstance(error, UnidentifiedImageError):
        if name.lower().endswith((".heic", ".heif")):
            return "HEIC photos need a decoder. Run `pip install pillow-heif` and restart Python"
        return "it is corrupt, or not an image. Replace or remove it"
    return str(error).rstrip(".") if isinstance(error, ValueError) else f"{error}. Replace or remove it"


def _upright_size(image: Image.Image) -> Size:
    sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if sideways else (image.height, image.width)


def _upright(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _rgb_pixels(image: Image.Image) -> Tensor:
    if image.mode == "F":
        return _from_array(np.array(image))
    if image.mode.startswith("I"):  # convert("RGB") would clip these at 255.
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("its values do not fit 16 bits. Rescale them to 0..65535")
        return _from_array(values.astype(np.uint16))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return torch.from_numpy(np.array(image if image.mode == "RGB" else image.convert("RGB")).transpose(2, 0, 1))


def _channels_first(array: np.ndarray[Any, Any] | Tensor, counts: tuple[int, ...]) -> Tensor:
    is_tensor = isinstance(array, Tensor)
    pixels = array.as_subclass(Tensor).detach().cpu() if isinstance(array, Tensor) else torch.from_numpy(array.copy())
    if pixels.ndim == 2:
        pixels, is_tensor = pixels[None], True
    # Where both ends could be the channels, a tensor has them first and an array last.
    axes = [axis for axis in ((0, 2) if is_tensor else (2, 0)) if pixels.ndim == 3 and pixels.shape[axis] in counts]
    if not axes or not pixels.numel():
        wanted = " or ".join(", ".join(map(str, counts)).rsplit(", ", 1))
        raise ImageError(
            f"An image has the shape H×W, C×H×W or H×W×C with {wanted} channels; got {tuple(array.shape)}."
        )
    return pixels.movedim(axes[0], 0)


def _from_array(array: np.ndarray[Any, Any] | Tensor) -> Tensor:
    pixels = _in_range(_channels_first(array, (1, 3, 4)))
    if len(pixels) == 4:
        colour, alpha = as_float(pixels[:3]), as_float(pixels[3:])
        blended = colour * alpha + (1 - alpha)
        return (blended * 255).round().byte() if pixels.dtype == torch.uint8 else blended
    return pixels.expand(3, -1, -1)


def _in_range(pixels: Tensor) -> Tensor:
    if pixels.dtype == torch.uint8:
        return pixels
    if pixels.dtype == torch.uint16:
        return pixels.float() / 65535
    whole = not pixels.is_floating_point() and pixels.dtype != torch.bool
    pixels = pixels.float()
    low, high = float(pixels.min()), float(pixels.max())
    if not (low >= -0.01 and high <= (255 if whole else 1.01)):
        raise ImageError(
            f"Pixels are floats in 0..1 or integers in 0..255, but these run from {low:g} to {high:g}. "
            "Pass the image itself, not a normalized copy, and divide floats in 0..255 by 255"
        )
    return pixels.byte() if whole else pixels.clamp(0, 1)
