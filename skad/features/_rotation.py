"""Augmentation for a few images of a part that may lie at any angle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Rotation:
    """Decides on rotated copies of the training images.

    Parameters
    ----------
    enough_images : int
        How many images it makes up, copies included, at the `usual_area`. Larger ones show more.
    usual_area : int
    most_copies : int
        Of each image.
    n_angles : int
        How many angles it tries, to tell whether the images lie at all of them.
    clearly_closer : float
        The share of two images' squared distance that rotating one must get below.
    least_oblique : float
        The share of those rotations that must be far from multiples of 90°, and of 180°. A part
        that only wobbles, or that lies in two or four ways, is wrong at other angles.
    """

    enough_images: int
    usual_area: int
    most_copies: int
    n_angles: int
    clearly_closer: float
    least_oblique: float

    def angles(self, thumbnails: Tensor, size: Sequence[int]) -> list[float]:
        """The angle of each copy, in radians, for images of `size` with these `thumbnails`."""
        wanted = self.enough_images * min(1, self.usual_area / math.prod(size))
        count = min(int(wanted / len(thumbnails)) - 1, self.most_copies)
        if count < 1 or len(thumbnails) < 2 or not self._lie_at_any_angle(thumbnails, size):
            return []
        return [2 * math.pi * at / (count + 1) for at in range(1, count + 1)]

    def _lie_at_any_angle(self, thumbnails: Tensor, size: Sequence[int]) -> bool:
        images = thumbnails.mean(1, keepdim=True)
        images = images - images.mean((2, 3), keepdim=True)
        angles = np.arange(self.n_angles) * 2 * math.pi / self.n_angles
        copies = [rotated(images, angle, size[0] / size[1]).flatten(1) for angle in angles]
        is_pair = ~np.eye(len(images), dtype=bool)
        distances = torch.cdist(torch.stack(copies), images.flatten(1)[None])
        squares = distances.square().numpy()[:, is_pair]
        if np.median(squares.min(0) / (squares[0] + 1e-30)) > self.clearly_closer:
            return False
        best = angles[squares.argmin(0)]
        shares = [np.mean(np.cos(symmetry * best) < -0.1) for symmetry in (2, 4)]
        return bool(min(shares) > self.least_oblique)


def rotated(images: Tensor, angle: float, aspect: float | None = None) -> Tensor:
    """About their centres, with mirrored corners. `aspect` is the true height over the width."""
    aspect = aspect or images.shape[2] / images.shape[3]
    cos, sin = math.cos(angle), math.sin(angle)
    images = images.float()
    matrix = images.new_tensor([[cos, -sin * aspect, 0], [sin / aspect, cos, 0]])
    grid = F.affine_grid(matrix.expand(len(images), 2, 3), list(images.shape), align_corners=False)
    images = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    return images.contiguous(memory_format=torch.channels_last)
