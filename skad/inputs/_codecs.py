"""Opening image files at their full depth.

Pillow cuts colour to 8 bits and misreads signed and floating-point TIFFs, so tifffile and
imagecodecs decode those.
"""

import operator
import re
from collections.abc import Callable
from typing import IO, NamedTuple

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffFrame, TiffPage, TiffPageSeries

SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width

_SEVERAL_FRAMES = "it has several frames; save each as a file of its own"
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY_MODES = {"1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"}
# Four fields, each followed by white space or comments. The last is the value of white.
_PPM_HEADER = re.compile(rb"(?:\w+(?:\s|#[^\r\n]*[\r\n])+){3}(\d+)\s")


class Opened(NamedTuple):
    """An image that is not yet decoded."""

    size: tuple[int, int]  # height and width, before the orientation is applied
    channels: int  # without alpha
    white: int | None  # the value of full brightness, if the image states one
    has_alpha: bool
    read: Callable[[], np.ndarray]  # (height, width[, channels]), with alpha last
    # Given whether the image has been read: a PNG's orientation may come after its pixels.
    orientation: Callable[[bool], int | None]
    is_premultiplied: bool = False


def open_file(file: IO[bytes], at_least: tuple[int, int] | None = None) -> Opened:
    """A JPEG may be read at a reduced size, but not below `at_least`."""
    start = file.read(26)
    file.seek(0)
    if start.startswith(_TIFF_STARTS):
        return _open_tiff(file)
    image = Image.open(file)
    if image.format == "EPS":
        raise UnidentifiedImageError  # Pillow would run it, through Ghostscript
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise ValueError(_SEVERAL_FRAMES)
    opened = open_pil(image)
    if at_least and image.format in ("JPEG", "MPO"):
        image.draft(None, at_least if opened.orientation(False) in SIDEWAYS else at_least[::-1])
    # In a PNG, bytes 24 and 25 are the bit depth and the colour type.
    if image.format == "PNG" and start[24] == 16 and image.mode in ("RGB", "RGBA"):
        channels = 3 if start[25] & 2 else 1  # Pillow calls 16-bit grey with alpha RGBA
        return opened._replace(
            channels=channels, white=65535, read=lambda: imagecodecs.png_decode(_contents(file))
        )
    if image.format == "JPEG2000" and image.mode != "CMYK":
        return _deepen_jpeg2000(opened, _contents(file))
    if image.format == "PPM" and image.mode in ("I", "RGB"):
        return _deepen_ppm(opened, _contents(file))
    return opened


def open_pil(image: Image.Image) -> Opened:
    is_deep = image.mode.startswith(("I", "F"))  # `convert` would clip these at 255
    is_16_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    has_alpha = image.has_transparency_data and not is_deep
    mode = "L" if image.mode in _GREY_MODES else "RGB"

    def read() -> np.ndarray:
        if has_alpha:
            rgba = np.asarray(image.convert("RGBA"))
            return rgba[..., 2:] if mode == "L" else rgba
        pixels = np.asarray(image if is_deep or image.mode == mode else image.convert(mode))
        is_negative = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
        return 65535 - pixels if is_16_bit and is_negative else pixels  # Pillow inverts only 8 bits

    def orientation(is_read: bool) -> int | None:
        if image.format == "TIFF":  # Pillow turns it by itself
            return None
        exif = image.getexif() if is_read else Image.Image.getexif(image)
        return exif.get(ExifTags.Base.Orientation)

    white = 65535 if is_16_bit else None if is_deep else 255
    return Opened(image.size[::-1], len(mode), white, has_alpha, read, orientation)


def _open_tiff(file: IO[bytes]) -> Opened:
    tiff = TiffFile(file, is_ome=False, is_mmstack=False)  # their series reach into other files
    pages = [page.aspage() for page in tiff.pages]
    if not pages:
        raise UnidentifiedImageError
    if tiff.is_imagej and _lacks_pages(tiff):  # or the first channel would pass for the image
        raise ValueError("it is truncated")
    # ImageJ gives each channel a page, and may list only the first page of a stack.
    if tiff.is_imagej and tiff.series[0].size > pages[0].size:
        return _open_channels(tiff.series[0])
    pages += [child.aspage() for child in pages[0].pages or ()]
    page, *others = sorted(pages, key=lambda page: -page.imagelength * page.imagewidth)
    size = page.imagelength, page.imagewidth
    # Thumbnails and the levels of a pyramid are not frames, and not every writer marks them.
    if page.imagedepth > 1 or not all(
        other.is_reduced
        or other.is_mask
        or (2 * other.imagelength <= size[0] + 1 and 2 * other.imagewidth <= size[1] + 1)
        for other in others
    ):
        raise ValueError(_SEVERAL_FRAMES)
    is_plain = page.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    if not is_plain or page.bitspersample < 8:  # a palette, CMYK, YCbCr or one bit
        if page.is_subifd:  # a camera's raw data, of which Pillow would read the preview
            raise UnidentifiedImageError
        image = Image.open(file)
        image.seek(page.index)
        return open_pil(image)
    if page.dtype is None or page.dtype.kind == "c":
        raise ValueError("its pixels are not real numbers")

    white = 2**page.bitspersample - 1 if page.dtype in (np.uint8, np.uint16) else None
    is_rgb = page.photometric == PHOTOMETRIC.RGB
    extra = page.extrasamples[:1]  # if it is not declared, a fourth sample is alpha by custom
    has_alpha = any(extra) or (not extra and is_rgb and page.samplesperpixel == 4)
    channels = 3 if is_rgb else 1 if has_alpha else page.samplesperpixel

    def read() -> np.ndarray:
        _check_whole(page)
        planes = page.asarray(squeeze=False, maxworkers=1)  # samples come first or last
        pixels = np.moveaxis(planes, 0, -1).reshape(*size, -1)[..., : channels + has_alpha]
        if white and page.photometric == PHOTOMETRIC.MINISWHITE:
            pixels[..., 0] = white - pixels[..., 0]
        return pixels

    turn = page.tags.valueof("Orientation")
    is_premultiplied = EXTRASAMPLE.ASSOCALPHA in extra
    return Opened(size, channels, white, has_alpha, read, lambda _: turn, is_premultiplied)


def _open_channels(series: TiffPageSeries) -> Opened:
    if series.axes != "CYX":
        raise ValueError(_SEVERAL_FRAMES)
    channels, height, width = series.shape
    white = np.iinfo(series.dtype).max if series.dtype in (np.uint8, np.uint16) else None

    def read() -> np.ndarray:
        for page in filter(None, series):
            _check_whole(page)
        return np.moveaxis(series.asarray(maxworkers=1), 0, -1)

    return Opened((height, width), channels, white, False, read, lambda _: None)


def _lacks_pages(tiff: TiffFile) -> bool:
    """Whether the last page that could be read points to another."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    return any(tiff.filehandle.read(tiff.tiff.offsetsize))


def _check_whole(page: TiffPage | TiffFrame) -> None:
    """tifffile would fill a truncated tile up with black."""
    ends = map(operator.add, page.dataoffsets, page.databytecounts, strict=True)
    if max(ends, default=0) > page.parent.filehandle.size:
        raise ValueError("it is truncated")


def _deepen_jpeg2000(opened: Opened, data: bytes) -> Opened:
    # The first component's entry in the SIZ segment: a sign bit, then the depth minus one.
    is_signed, top_bit = divmod(data[data.index(b"\xff\x4f\xff\x51") + 42], 128)
    if top_bit < 8 and not is_signed:
        return opened
    white = None if is_signed or top_bit > 15 else 2 ** (top_bit + 1) - 1
    return opened._replace(white=white, read=lambda: imagecodecs.jpeg2k_decode(data))


def _deepen_ppm(opened: Opened, data: bytes) -> Opened:
    """Beyond 8 bits, a PPM or PGM file holds big-endian pairs of bytes, or numbers as text."""
    header = _PPM_HEADER.match(data)
    if header is None or int(header[1]) < 256:
        return opened

    def read() -> np.ndarray:
        body, count = data[header.end() :], opened.size[0] * opened.size[1] * opened.channels
        if data.startswith((b"P2", b"P3")):
            values = np.array(re.sub(rb"#.*", b"", body).split(), np.uint16)
        else:
            values = np.frombuffer(body, ">u2", len(body) // 2)
        if len(values) < count:
            raise ValueError("it is truncated")
        return values[:count].reshape(*opened.size, -1)

    return opened._replace(white=int(header[1]), read=read)


def _contents(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()
