"""From a reconstruction to an error map, and from the map to a score."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

PEAK_SHARE = 0.005


@dataclass(frozen=True)
class ErrorRule:
    """How errors are measured. Tables have `(n, features)` maps, images `(n, height, width)`."""

    # What the squared error is divided by: the image's contrast, or each position's energy.
    relative_to: Literal["contrast", "energy"] | None = None
    halve: bool = False  # residuals are averaged over 2×2 blocks before they are squared
    twice: bool = False  # the reconstruction is reconstructed, which takes it nearer to normal
    pooling: Literal["mean", "peak"] = "mean"

    def coarsen(self, x: Tensor) -> Tensor:
        """Halve the size, which drops noise and slight misplacement but keeps shapes."""
        if not self.halve:
            return x
        for axis in (2, 3):  # with few channels, far faster than `avg_pool2d`
            if x.shape[axis] % 2:  # the last line is its own partner
                x = torch.cat([x, x.narrow(axis, -1, 1)], dim=axis)
            even, odd = x.unflatten(axis, (-1, 2)).unbind(axis + 1)
            x = even + odd
        return x.mul_(0.25)

    def map(self, x: Tensor, reconstruction: Tensor) -> Tensor:
        """The errors of a coarsened input and reconstruction."""
        if x.ndim == 2:
            return (x - reconstruction).square()
        errors = (x - reconstruction).square_().mean(1)
        # Busy samples are harder to reconstruct without being any less normal. The powers stay
        # below 1, so that a stronger anomaly still gets a higher score.
        if self.relative_to == "contrast":
            variance = (x.square().mean((2, 3)) - x.mean((2, 3)).square()).mean(1)
            return errors * (variance.abs() + 0.05).rsqrt().view(-1, 1, 1)
        if self.relative_to == "energy":
            return errors * (x.square().mean(1) + 0.3) ** -0.4
        return errors

    def score(self, errors: Tensor) -> Tensor:
        if self.pooling == "mean":
            return errors.flatten(1).mean(1)
        flat = smooth(errors).flatten(1)
        return flat.topk(max(1, round(PEAK_SHARE * flat.shape[1]))).values.mean(1)


def smooth(errors: Tensor) -> Tensor:
    """Blur an image's error map slightly, keeping its mean."""
    if errors.ndim == 2:
        return errors
    _, height, width = errors.shape
    sigma = max(height, width) / 80
    return _blur(height, sigma).to(errors) @ errors @ _blur(width, sigma).to(errors)


def _blur(size: int, sigma: float) -> Tensor:
    at = torch.arange(size, dtype=torch.float32, device="cpu")
    gaps = at[:, None] - at
    matrix = torch.exp(-0.5 * (gaps / sigma).square().clamp(max=100))
    matrix = matrix / matrix.sum(1).max()
    # What would spill over the border stays where it is.
    return matrix + (gaps == 0) * (1 - matrix.sum(1))
