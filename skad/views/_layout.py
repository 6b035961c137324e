"""A backbone's whole feature map, on a coarse grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from skad.nn import Architecture, Objective, Scaler, rescale
from skad.views._view import Plan, TrainingSet, View

_SIDE, _COMPONENTS = 12, 64
_MOST_IMAGES = 256


@dataclass(kw_only=True, eq=False, repr=False)
class LayoutView(View):
    """The papers' convolutional autoencoder, on features. It finds missing and misplaced parts."""

    pooling: Literal["mean", "peak"] = "peak"
    evening: float = 0.5
    sigma: float | None = 0
    peak_share: float = 0.02

    name = "a feature map"

    def features(self, x: Tensor, maps: Sequence[Tensor]) -> Tensor:
        height, width = maps[-1].shape[2:]
        shrink = min(1, _SIDE / math.sqrt(height * width))
        grid = max(1, round(height * shrink)), max(1, round(width * shrink))
        return torch.cat([rescale(_roughly(m, grid).float(), grid) for m in maps], dim=1)

    def default_plan(self, sparse: bool) -> Plan:
        shape = (min(self.shape[0], _COMPONENTS), *self.shape[1:])
        network = Architecture(shape, (128,), 32)
        if sparse:
            network = Architecture(shape, (128,), 256, n_active=32)
        return Plan(network, Objective(), 1.0, 32, 3e-3, steps=384, blotches=max(shape[1:]))

    def fit_scaler(self, data: TrainingSet, plan: Plan | None) -> Scaler:
        """From each place's own mean, along the directions in which places vary most."""
        assert plan is not None
        grids = data.gathered(_MOST_IMAGES).movedim(1, -1)
        rows = (grids - (mean := grids.mean(0))).flatten(0, -2)
        variances, axes = torch.linalg.eigh((rows.T @ rows).double() / len(rows))
        floor, count = 0.05 * variances.mean() + 1e-9, plan.architecture.shape[0]
        weight = (axes * (variances.clamp(min=0) + floor).rsqrt()).flip(1)[:, :count]
        return Scaler(mean, weight.float() / (4 if plan.architecture.bounded else 1))

    def error_maps(self, features: Tensor) -> list[Tensor]:
        return [errors.mean(1) for errors in super().error_maps(features)]


def _roughly(features: Tensor, grid: tuple[int, int]) -> Tensor:
    """Averaging whole blocks first is much faster than resizing at once."""
    block = [max(1, side // cells) for side, cells in zip(features.shape[2:], grid, strict=True)]
    return F.avg_pool2d(features, block, ceil_mode=True)
