"""From the input's units to the network's, and back."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Moments:
    """Statistics of each channel or column, in float64. `+` merges those of two batches."""

    count: int
    mean: Tensor
    scatter: Tensor  # summed products of deviations: the matrix, or only its diagonal
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, rows: Tensor, covariance: bool = False) -> "Moments":
        values = rows.float() if rows.dtype == torch.bfloat16 else rows.double()
        mean = values.mean(0)
        centred = values - mean
        scatter = centred.T @ centred if covariance else centred.square().sum(0)
        parts = mean, scatter, values.amin(0), values.amax(0)
        return cls(len(values), *(part.double() for part in parts))

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        between = gap.outer(gap) if self.scatter.ndim == 2 else gap.square()
        return Moments(
            count,
            self.mean + gap * other.count / count,
            self.scatter + other.scatter + between * self.count * other.count / count,
            self.low.minimum(other.low),
            self.high.maximum(other.high),
        )


class Scaler(nn.Module):
    """An affine map of the channel axis: `weight` is a matrix, or one factor for each channel.

    `mean` has one value for each channel, or for each channel at each position.
    """

    mean: Tensor
    weight: Tensor

    def __init__(self, mean: Tensor, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("weight", weight)
        # A product with only 3 columns is slow, so several pixels go through at once.
        self.width = 4 if weight.ndim == 2 and mean.ndim == 1 and len(mean) <= 4 else 0
        if self.width:
            self.matrix = nn.Buffer(torch.block_diag(*[weight] * self.width), persistent=False)
            self.shift = nn.Buffer(-(mean @ weight).repeat(self.width), persistent=False)

    @classmethod
    def standardising(cls, moments: Moments) -> "Scaler":
        std = (moments.scatter / moments.count).sqrt()
        return cls(moments.mean, 1 / torch.where(_varies(moments), std, 1))

    @classmethod
    def bounding(cls, low: Tensor, high: Tensor) -> "Scaler":
        return cls((low + high) / 2, 2 / torch.where(high > low, high - low, 2))

    @classmethod
    def whitening(cls, moments: Moments, floor: float) -> "Scaler":
        """Decorrelate, to a mean variance of 1. `floor` keeps empty directions from blowing up."""
        covariance = moments.scatter / moments.count
        if not _varies(moments).any():
            return cls(moments.mean, torch.eye(len(covariance)).to(covariance))
        variances, axes = torch.linalg.eigh(covariance)
        variances = variances.clamp(min=0)
        factors = (variances + floor * variances.mean()).rsqrt()
        factors /= (variances * factors.square()).mean().sqrt()
        weight = (axes * factors) @ axes.T
        return cls(moments.mean, weight if len(weight) > 1 else weight[0])

    def forward(self, x: Tensor) -> Tensor:
        values = x.movedim(1, -1)  # as they lie in memory
        if self.weight.ndim == 1:
            scaled = values.to(self.mean.dtype, copy=True).sub_(self.mean).mul_(self.weight)
        elif values.dtype == torch.bfloat16 and torch.is_autocast_enabled(x.device.type):
            scaled = (values - self.mean.bfloat16()) @ self.weight
        elif not self.width or math.prod(x.shape[2:]) % self.width:
            scaled = (values.to(self.mean.dtype) - self.mean) @ self.weight
        else:
            rows = values.to(self.mean.dtype).reshape(-1, len(self.matrix))
            scaled = torch.addmm(self.shift, rows, self.matrix).view(values.shape)
        return scaled.movedim(-1, 1)

    def in_float32(self) -> "Scaler":
        return Scaler(self.mean.float(), self.weight.float())

    def inverse(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1).to(self.mean.dtype)
        unscaled = x @ self.weight.inverse() if self.weight.ndim == 2 else x / self.weight
        return (unscaled + self.mean).movedim(-1, 1)


def _varies(moments: Moments) -> Tensor:
    """False where the values differ by no more than rounding."""
    return moments.high - moments.low > 1e-14 * moments.mean.abs()
