"""Turned copies of a few training images, where they show a part that may lie at any angle."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from skad.training._copies import THUMBNAIL_SIDE

_ENOUGH_IMAGES, _USUAL_AREA, _MOST_TURNS = 64, 384**2, 15
_ANGLES = 24
_CLEARLY_CLOSER = 0.45  # by chance alone, the best angle brings two textures to about 0.6


def count_turns(thumbnails: np.ndarray, size: tuple[int, ...]) -> int:
    """How many turned copies of each image to train on."""
    wanted = _ENOUGH_IMAGES * min(1, _USUAL_AREA / math.prod(size))  # large ones show more
    count = min(int(wanted / len(thumbnails)) - 1, _MOST_TURNS)
    return count if count > 0 and _lie_at_any_angle(thumbnails, size) else 0


def turned(images: Tensor, angle: float, aspect: float | None = None) -> Tensor:
    """About their centres, with mirrored corners. `aspect` is the true height over the width."""
    aspect = aspect or images.shape[2] / images.shape[3]
    cos, sin, images = math.cos(angle), math.sin(angle), images.float()
    matrix = images.new_tensor([[cos, -sin * aspect, 0], [sin / aspect, cos, 0]])
    grid = F.affine_grid(matrix.expand(len(images), 2, 3), list(images.shape), align_corners=False)
    images = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    return images.contiguous(memory_format=torch.channels_last)


def _lie_at_any_angle(thumbnails: np.ndarray, size: tuple[int, ...]) -> bool:
    """Whether turning one image makes it much like another, by angles from all round the circle."""
    images = torch.from_numpy(thumbnails).unflatten(1, (1, min(size[0], THUMBNAIL_SIDE), -1))
    images = images - images.mean((2, 3), keepdim=True)
    angles = np.arange(_ANGLES) * 2 * math.pi / _ANGLES
    turns = torch.stack([turned(images, angle, size[0] / size[1]).flatten(1) for angle in angles])
    is_pair = ~np.eye(len(images), dtype=bool)
    distances = torch.cdist(turns, images.flatten(1)[None]).square().numpy()[:, is_pair]
    if not is_pair.any() or np.median(distances.min(0) / (distances[0] + 1e-30)) > _CLEARLY_CLOSER:
        return False
    # A part that only wobbles, or that lies in two or four ways, is wrong at other angles.
    best = angles[distances.argmin(0)]
    return all(np.mean(np.cos(symmetry * best) < -0.1) > 0.15 for symmetry in (2, 4))
