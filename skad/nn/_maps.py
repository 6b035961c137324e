"""Resizing and blurring images, feature maps and error maps."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from skad.inputs import resize


def rescale(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize the last two axes of images or maps, as input images are resized."""
    old, size = tuple(x.shape[-2:]), tuple(size)
    if old == size:
        return x
    if x.ndim == 3:
        return rescale(x[:, None], size)[:, 0]
    if size[0] >= old[0] and size[1] >= old[1]:
        return F.interpolate(x.float(), size, mode="bilinear")
    if torch.compiler.is_exporting():  # ONNX antialiases differently
        return _apply(_triangle(old[0], size[0]), x, _triangle(old[1], size[1]))
    return resize(x, size)


def halve(x: Tensor) -> Tensor:
    """The mean of each 2×2 block. With few channels, this is far faster than `avg_pool2d`."""
    for axis in (-2, -1):
        if x.shape[axis] % 2:  # the last line is its own partner
            x = torch.cat([x, x.narrow(axis, -1, 1)], dim=axis)
        even, odd = x.unflatten(axis, (-1, 2)).unbind(axis)
        x = even + odd
    return x.mul_(0.25)


def greyscale(images: Tensor) -> Tensor:
    """The mean of the channels. `mean` is slow across a few that lie last in memory."""
    return functools.reduce(torch.add, images.float().unbind(1)) / images.shape[1]


def stack(maps: Sequence[Tensor]) -> Tensor:
    """Join feature maps, on the grid of the finest."""
    grid = max(m.shape[2:] for m in maps)
    resized = [m if m.shape[2:] == grid else F.interpolate(m, grid, mode="bilinear") for m in maps]
    return torch.cat(resized, dim=1)


def blur(maps: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur of the last two axes that keeps the mean."""
    if not sigma:
        return maps
    return _apply(_gaussian(maps.shape[-2], sigma), maps, _gaussian(maps.shape[-1], sigma))


def _apply(rows: np.ndarray, x: Tensor, columns: np.ndarray) -> Tensor:
    return torch.from_numpy(rows).to(x) @ x @ torch.from_numpy(columns).to(x).T


@functools.lru_cache(32)
def _gaussian(size: int, sigma: float) -> np.ndarray:
    gaps = np.abs(np.subtract.outer(*[np.arange(size, dtype=np.float32)] * 2)) / sigma
    matrix = np.exp(-0.5 * gaps**2) * (gaps < 6)
    matrix /= matrix.sum(1).max()
    matrix[np.diag_indices(size)] += 1 - matrix.sum(1)  # what would spill over the border stays
    return matrix


def _triangle(old: int, new: int) -> np.ndarray:
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    matrix = (1 - np.abs(np.arange(old) - centres) / max(old / new, 1)).clip(min=0)
    return (matrix / matrix.sum(1, keepdims=True)).astype(np.float32)
