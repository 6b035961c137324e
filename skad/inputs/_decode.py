"""From a file, a frame or a PIL image to upright, opaque pixels."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from skad.inputs._codecs import SIDEWAYS, Opened, open_file, open_pil
from skad.inputs._video import Frame, open_frame

MAX_PIXELS = 80_000_000
# The axes to flip for each EXIF orientation, after a sideways image has been transposed.
_FLIPS: dict[int | None, tuple[int, ...]] = {
    2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (1,), 7: (0, 1), 8: (0,)
}  # fmt: skip


class UnreadableImageError(ValueError):
    """An image file that cannot be decoded. `path` names it and `reason` says why.

    In a video, `frame` is the index of the frame. It is None for a still image.
    """

    def __init__(self, path: str, reason: str, frame: int | None = None) -> None:
        super().__init__(path, reason, frame)
        self.path, self.reason, self.frame = path, reason, frame

    def __str__(self) -> str:
        if self.frame is not None:
            return f"Cannot read the video {self.path!r} at frame {self.frame}: {self.reason}"
        return f"Cannot read the image {self.path!r}: {self.reason}"


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    white: int | None  # the value of full brightness, if the image states one
    is_white_cutout: bool | None = None  # None if nothing is transparent, or it was not examined


class Encoded(NamedTuple):
    """The file behind a PIL image that is not yet loaded."""

    name: str
    data: bytes


Picture = str | os.PathLike[str] | Image.Image | Encoded | Frame


def unreadable(picture: Picture, reason: str) -> UnreadableImageError:
    if isinstance(picture, Frame):
        return UnreadableImageError(picture.path, reason, picture.index)
    return UnreadableImageError(name_of(picture), reason)


def name_of(picture: str | os.PathLike[str] | Image.Image | Encoded) -> str:
    if isinstance(picture, Image.Image):
        return os.fsdecode(getattr(picture, "filename", "") or repr(picture))
    return picture.name if isinstance(picture, Encoded) else str(os.fspath(picture))


def detach(image: Any) -> Any:
    """The file of a user's unloaded PIL image, which would stay in memory once it was loaded."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile:  # nothing is left to load
        return image
    if image.fp is None or getattr(image.fp, "closed", False):
        raise UnreadableImageError(name_of(image), "it was closed before it was loaded")
    if image.tell() or getattr(image, "is_animated", False):
        return image  # the user has chosen a frame, which the file does not record
    image.fp.seek(0)
    data = image.fp.read()
    if image.format == "JPEG":
        stored = Image.open(io.BytesIO(data))
        if (stored.size, stored.mode) != (image.size, image.mode):
            return image  # the user has chosen a draft
    return Encoded(name_of(image), data)


def read_header(picture: Picture, examine_alpha: bool = False) -> Header:
    """With `examine_alpha`, an image that may be transparent is decoded."""
    with _opened(picture) as image:
        is_white = None
        if examine_alpha and image.has_alpha and image.white:
            pixels = image.read()
            visible = pixels[pixels[..., -1] > 0, :-1]
            if len(visible) and pixels[..., -1].min() < image.white:
                is_white = bool(np.median(visible.min(axis=1)) > 0.9 * image.white)
        height, width = image.size[::-1] if image.orientation(False) in SIDEWAYS else image.size
        return Header(height, width, image.channels, image.white, is_white)


def decode(
    picture: Picture, at_least: tuple[int, int], background: float
) -> tuple[np.ndarray, Header]:
    """`(height, width, channels)` pixels, and the full image's header.

    A JPEG given by its path may come out reduced, but not below `at_least`.
    """
    with _opened(picture, at_least if isinstance(picture, str | os.PathLike) else None) as image:
        pixels, size = np.atleast_3d(image.read()), image.size
        if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            raise ValueError("it contains NaN or infinity")
        if pixels.shape[2] > image.channels:
            pixels = _composite(pixels, image, background)
        orientation = image.orientation(True)
        if orientation in SIDEWAYS:
            pixels, size = pixels.swapaxes(0, 1), size[::-1]
        if orientation in _FLIPS:
            pixels = np.flip(pixels, _FLIPS[orientation]).copy()
    return pixels, Header(*size, image.channels, image.white)


def _composite(pixels: np.ndarray, image: Opened, background: float) -> np.ndarray:
    """Lay `pixels`, whose last channel is alpha, over a `background` of 0 (black) or 1 (white)."""
    colours, alpha = pixels[..., :-1], pixels[..., -1:]
    opaque, white = image.white or alpha.max() or 1, image.white or 0
    if alpha.min() == opaque:
        return colours
    opacity = alpha / np.float32(opaque)
    colours = colours if image.is_premultiplied else colours * opacity
    if alpha.any() and np.abs(colours - background * white * opacity).max() < 0.02 * white:
        background = 1 - background  # or the image would come out blank
    seen = colours + background * white * (1 - opacity)
    return seen.round().clip(max=255).astype(np.uint8) if white == 255 else seen


@contextmanager
def _opened(picture: Picture, at_least: tuple[int, int] | None = None) -> Iterator[Opened]:
    """Whatever goes wrong in the block is raised as an `UnreadableImageError`."""
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        if isinstance(picture, Image.Image):
            yield open_pil(picture)
            return
        with ExitStack() as stack:
            if isinstance(picture, Frame):
                image = open_frame(picture)
            elif isinstance(picture, Encoded):
                image = open_file(io.BytesIO(picture.data), at_least)
            else:
                image = open_file(stack.enter_context(open(picture, "rb")), at_least)
            if image.size[0] * image.size[1] > MAX_PIXELS:
                raise ValueError(too_large)
            yield image
    except UnidentifiedImageError as error:
        reason = "it is empty, damaged or in a format that skad cannot read (HEIC, DICOM, raw)"
        raise unreadable(picture, reason) from error
    except Image.DecompressionBombError as error:
        raise unreadable(picture, too_large) from error
    except Exception as error:  # a damaged file makes decoders raise exceptions of any type
        reason = getattr(error, "strerror", None) or str(error) or "it is damaged"
        raise unreadable(picture, reason) from error
