"""16-bit colour, of which Pillow keeps only the high byte. Told the other order, it keeps the low.

Without the low byte, 12-bit camera data would have 16 levels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image

_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B"}


def is_deep_colour(image: Any) -> bool:
    """Whether an image that is not yet loaded has 16-bit colour."""
    if image.mode not in ("RGB", "RGBA") or not getattr(image, "tile", None):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return image.format == "PNG" and image.tile[0].args.endswith(";16B")


def read_deep_colour(image: Any, read: Callable[[Image.Image], np.ndarray]) -> np.ndarray:
    """`read` both bytes of `image`, and lay what is transparent over white."""
    if image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
        raise ValueError("its 16-bit colours are in separate planes; save it with them interleaved")

    def unpack(raw_mode: str) -> np.ndarray:
        with Image.open(image.fp) as copy:
            copy.tile = [
                tile._replace(args=raw_mode if copy.format == "PNG" else (raw_mode, *tile[3][1:]))
                for tile in image.tile
            ]
            return read(copy).astype(np.uint16)

    stored = image.tile[0].args if image.format == "PNG" else image.tile[0].args[0]
    bands, order = stored.split(";")
    if bands == "LA":  # its four bytes fit into one reading
        both = unpack("RGBA")
        pixels = both[..., ::2] << 8 | both[..., 1::2]
    else:
        plain = bands.upper()  # "RGBa" has been multiplied by its opacity
        pixels = unpack(f"{plain};{order}") << 8 | unpack(f"{plain};{_OTHER_BYTE[order]}")
    if image.mode == "RGB":
        return pixels
    opacity = pixels[..., -1:] / np.float32(65535)
    return pixels[..., :-1] * (1 if bands == "RGBa" else opacity) + 65535 * (1 - opacity)
