"""Decoding one picture with Pillow."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

Picture = str | os.PathLike[str] | Image.Image

MAX_PIXELS = 80_000_000
_GREY = {"1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"}
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}


class UnreadableImageError(ValueError):
    """An image file that cannot be decoded. `path` names it and `reason` says why."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot read the image {self.path!r}: {self.reason}"


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    white: int | None  # the value of full brightness; floating-point pictures have none


def name_of(picture: Picture) -> str:
    if isinstance(picture, Image.Image):
        return os.fspath(getattr(picture, "filename", "") or repr(picture))
    return os.fspath(picture)


def read_header(picture: Picture) -> Header:
    with _opened(picture) as image:
        height, width = image.height, image.width
        # Pillow turns a TIFF by itself, and would decode a whole PNG to look for late EXIF data.
        if image.format != "TIFF" and "exif" in image.info and _is_sideways(image):
            height, width = width, height
        return Header(height, width, 1 if image.mode in _GREY else 3, _white(image))


def decode(picture: Picture, at_least: tuple[int, int] | None) -> tuple[np.ndarray, int | None]:
    """The upright `(height, width, 1 or 3)` pixels, and their value for full brightness.

    A JPEG file may come out reduced, but not below `at_least`.
    """
    is_file = not isinstance(picture, Image.Image)
    with _opened(picture) as image:
        white = _white(image)
        if is_file and at_least and image.format in ("JPEG", "MPO"):
            image.draft(None, at_least if _is_sideways(image) else at_least[::-1])
        if white == 65535 and image.mode in ("RGB", "RGBA"):
            pixels = _deep_colour(name_of(picture))
        else:
            pixels = _pixels(image)
    return np.atleast_3d(pixels), white


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    try:
        if isinstance(picture, Image.Image):
            yield picture
            return
        with Image.open(picture) as image:
            if image.format == "EPS":
                raise UnidentifiedImageError  # Pillow would run it, through Ghostscript
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise ValueError("it has several frames; save each as a file of its own")
            yield image
    except UnidentifiedImageError as error:
        reason = "it is empty, damaged or in a format that Pillow cannot read (HEIC, DICOM, raw)"
        raise UnreadableImageError(name_of(picture), reason) from error
    except Exception as error:  # a damaged file makes Pillow's decoders raise all sorts
        reason = getattr(error, "strerror", None) or str(error)
        raise UnreadableImageError(name_of(picture), reason) from error


def _is_sideways(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def _white(image: Image.Image) -> int | None:
    if image.mode == "F":
        return None
    tiles = getattr(image, "tile", None)
    deep_colour = (
        image.mode in ("RGB", "RGBA") and tiles and _raw_mode(tiles[0])[-4:] in _OTHER_BYTE
    )
    return 65535 if image.mode.startswith("I") or deep_colour else 255


def _raw_mode(tile: tuple) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) else tile[3])


def _upright(image: Image.Image) -> Image.Image:
    turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return ImageOps.exif_transpose(image) if turned else image


def _pixels(image: Image.Image) -> np.ndarray:
    image = _upright(image)
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(image)  # `convert` would clip these at 255
    mode = "L" if image.mode in _GREY else "RGB"
    if image.has_transparency_data:
        # As a viewer shows it: whatever lies under transparent pixels is not in the picture.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _deep_colour(path: str) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    with Image.open(path) as high, Image.open(path) as low:
        tiles = []
        for tile in low.tile:  # type: ignore[attr-defined]
            mode = _raw_mode(tile)[:-4] + _OTHER_BYTE[_raw_mode(tile)[-4:]]
            tiles.append(
                tile._replace(args=mode if low.format == "PNG" else (mode, *tile.args[1:]))
            )
        low.tile = tiles  # type: ignore[attr-defined]
        pixels = np.asarray(_upright(high)).astype(np.uint16) << 8 | np.asarray(_upright(low))
    if pixels.shape[2] == 3:
        return pixels
    opacity = pixels[..., 3:] / np.float32(65535)
    return pixels[..., :3] * opacity + 65535 * (1 - opacity)
