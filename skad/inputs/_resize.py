"""The one way in which images change size, whether they came as arrays or as files."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_LARGE, _STRIP_VALUES = 2**17, 2**19


def resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize `(n, channels, height, width)` in float32, so that the dtype makes no difference."""
    if images.shape[2:] == size:
        return images
    # torch changes the width first, so a tall strip that is made wide would grow huge on the way.
    channels, height, width = images.shape[1:]
    if channels * height * max(width, size[1]) < _LARGE or size[0] >= height or not images.is_cpu:
        return F.interpolate(images.float(), size, mode="bilinear", antialias=True)
    # The same numbers, several times sooner: no full-size copy, and whole lines at a time.
    shrunk = [
        _resize_lines(_resize_lines(image, size[0]).transpose(0, 1), size[1]).transpose(0, 1)
        for image in images.movedim(1, -1)
    ]
    return torch.stack(shrunk).movedim(-1, 1)


def _resize_lines(image: Tensor, count: int) -> Tensor:
    """Resize the first axis: each new line is a weighted mean of the old ones under a triangle."""
    old, scale = len(image), len(image) / count
    reach = max(scale, 1)
    centres = (torch.arange(count, dtype=torch.float64, device="cpu")[:, None] + 0.5) * scale - 0.5
    lines = (centres - reach).floor() + 1 + torch.arange(math.ceil(2 * reach), device="cpu")
    weights = (1 - (lines - centres).abs() / reach).clamp(min=0) * (lines >= 0) * (lines < old)
    weights = (weights / weights.sum(1, keepdim=True)).float()
    lines = lines.clamp(0, old - 1).long()
    strips = [
        F.embedding_bag(lines, strip.float(), mode="sum", per_sample_weights=weights)
        for strip in image.flatten(1).split(max(1, _STRIP_VALUES // old), dim=1)
    ]
    return torch.cat(strips, dim=1).view(count, *image.shape[1:])
