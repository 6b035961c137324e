"""Decoding one picture with Pillow."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from skad.inputs._deep_colour import is_deep_colour, read_deep_colour

MAX_PIXELS = 80_000_000
_GREY = {"1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"}
# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the tags, and fails on odd ones.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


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


class Decoded(NamedTuple):
    pixels: np.ndarray  # upright, (height, width, 1 or 3)
    white: int | None
    is_reduced: bool


class Encoded(NamedTuple):
    """The file behind a PIL image that is not yet loaded."""

    name: str
    data: bytes


Picture = str | os.PathLike[str] | Image.Image | Encoded


def name_of(picture: Picture) -> str:
    if isinstance(picture, Image.Image):
        return os.fsdecode(getattr(picture, "filename", "") or repr(picture))
    return picture.name if isinstance(picture, Encoded) else str(os.fspath(picture))


def detach(image: Image.Image) -> Picture:
    """What to decode in place of a user's image, which would stay in memory once loaded."""
    file = getattr(image, "fp", None)
    if not getattr(image, "tile", None):
        return image
    if file is None or getattr(file, "closed", False):
        raise UnreadableImageError(name_of(image), "it was closed before it was loaded")
    if image.tell() or getattr(image, "is_animated", False) or getattr(image, "decoderconfig", ()):
        return image  # the user has chosen a frame or a draft, which the file does not record
    file.seek(0)
    return Encoded(name_of(image), file.read())


def read_header(picture: Picture, thorough: bool = False) -> Header:
    """With `thorough`, a PNG is decoded, since its orientation may come after its pixels."""
    with _opened(picture) as image:
        if thorough:
            image.getexif()
        height, width = image.height, image.width
        if image.format != "TIFF" and _is_sideways(image):  # Pillow turns a TIFF by itself
            height, width = width, height
        return Header(height, width, 1 if image.mode in _GREY else 3, _white(image))


def decode(picture: Picture, at_least: tuple[int, int] | None) -> Decoded:
    """A JPEG given by its path may come out reduced, but not below `at_least`."""
    with _opened(picture) as image:
        white, area = _white(image), image.width * image.height
        if at_least and isinstance(picture, str | os.PathLike) and image.format in ("JPEG", "MPO"):
            image.draft(None, at_least if _is_sideways(image) else at_least[::-1])
        if is_deep_colour(image):
            pixels = read_deep_colour(image, lambda copy: np.asarray(_upright(copy)))
        else:
            pixels = _pixels(image)
        if white is None and not np.isfinite(pixels).all():
            raise ValueError("it contains NaN or infinity")
    return Decoded(np.atleast_3d(pixels), white, pixels.shape[0] * pixels.shape[1] < area)


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        if isinstance(picture, Image.Image):
            yield picture
            return
        # Given a path, Pillow maps an uncompressed file into memory, and garbles a turned TIFF.
        with (
            io.BytesIO(picture.data)
            if isinstance(picture, Encoded)
            else open(picture, "rb") as file,
            Image.open(file) as image,
        ):
            if image.format == "EPS":
                raise UnidentifiedImageError  # Pillow would run it, through Ghostscript
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(too_large)
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise ValueError("it has several frames; save each as a file of its own")
            yield image
    except UnidentifiedImageError as error:
        reason = "it is empty, damaged or in a format that Pillow cannot read (HEIC, DICOM, raw)"
        raise UnreadableImageError(name_of(picture), reason) from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(name_of(picture), too_large) from error
    except Exception as error:  # a damaged file makes Pillow's decoders raise all sorts
        reason = getattr(error, "strerror", None) or str(error) or "it is damaged"
        raise UnreadableImageError(name_of(picture), reason) from error


def _is_sideways(image: Image.Image) -> bool:
    # A PNG's own `getexif` would decode all of it, to look for tags after the pixels.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def _white(image: Image.Image) -> int | None:
    if image.mode == "F":
        return None
    return 65535 if image.mode.startswith("I") or is_deep_colour(image) else 255


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # which turns a TIFF and drops its tag
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _pixels(image: Image.Image) -> np.ndarray:
    is_negative = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    image = _upright(image)
    if is_negative and image.mode.startswith("I;16"):
        return 65535 - np.asarray(image)  # Pillow inverts a white-is-zero TIFF only up to 8 bits
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(image)  # `convert` would clip these at 255
    mode = "L" if image.mode in _GREY else "RGB"
    if image.has_transparency_data:
        # As a viewer shows it: whatever lies under transparent pixels is not in the picture.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == mode else image.convert(mode))
