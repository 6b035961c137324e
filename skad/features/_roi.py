"""The region of interest: the part of each image that counts."""

import os
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from torch import Tensor

from skad.inputs import InputFormat
from skad.nn import rescale


def read_roi(roi: ArrayLike | str | os.PathLike[str] | None) -> np.ndarray | None:
    """The `roi` parameter as a boolean mask."""
    if roi is None:
        return None
    if isinstance(roi, str | os.PathLike):
        roi = _read_mask_file(roi)
    mask = np.nan_to_num(np.asarray(roi, float)) != 0
    if not mask.any():
        raise ValueError("roi is zero everywhere, so no part of the image would count.")
    return mask


def _read_mask_file(path: str | os.PathLike[str]) -> np.ndarray:
    with Image.open(path) as image:
        is_lossy = image.format == "JPEG"
        upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith(("I", "F")):
        return np.asarray(upright)
    pixels = np.asarray(upright.convert("RGBA"))
    is_opaque = pixels[..., 3] > 0
    brightness = pixels[..., :3].max(2) * is_opaque
    return brightness > brightness.max() / 2 if is_lossy else brightness


def roi_at(roi: np.ndarray, size: Sequence[int]) -> Tensor:
    """The region as zeros and ones, at another size."""
    mask = torch.from_numpy(roi.astype(np.float32))[None, None]
    return F.interpolate(mask, tuple(size), mode="nearest-exact")[0, 0]


def pixels_inside(roi: np.ndarray, form: InputFormat, margin: int = 1) -> Tensor:
    """Ones at the pixels, at the working size, into which resizing mixes nothing from outside.

    The `margin`, in pixels, allows for later images of another size than those of training.
    """
    assert form.size is not None
    outside = 1 - roi_at(roi, form.shape[1:])
    reached = rescale(outside[None], form.size)
    reached = F.max_pool2d(reached, 2 * margin + 1, stride=1, padding=margin)
    inside = reached[0] == 0
    if not inside.any():
        raise ValueError(f"roi is too thin for images of {form.size}. Raise image_size.")
    return inside.float()


def positions_inside(inside: Tensor, grid: Sequence[int]) -> Tensor:
    """Which positions of a feature map of size `grid` are at least half made of `inside` pixels."""
    share = rescale(inside[None], grid)[0]
    return share >= 0.4999 * share.max()  # so that rounding does not decide an exact half


def blank_outside(images: Tensor, inside: Tensor) -> Tensor:
    """`images` with their own mean colour in place of what lies outside."""
    colour = (images * inside).sum((2, 3), keepdim=True) / inside.sum()
    return torch.where(inside > 0, images, colour)
