"""A frozen network that turns pixels into features."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CENTRE_RADIUS = 0.12
LARGEST_GRID = 64


@dataclass(frozen=True)
class BackboneSpec:
    """What rebuilds a backbone, its weights aside."""

    mean: tuple[float, ...]  # of each channel that the network takes, in the images' own units
    std: tuple[float, ...]
    pooled: bool  # one vector for the whole image, instead of one for each position
    architecture: str | None = None  # timm's name for it; None for a user's own module
    layers: tuple[int, ...] = ()
    size: tuple[int, int] | None = None  # of its input, which a transformer is built for


class Backbone(nn.Module):
    """Stacks the feature maps that `network` returns, on the grid of the finest."""

    def __init__(self, network: nn.Module, spec: BackboneSpec) -> None:
        super().__init__()
        self.network, self.spec = network.eval().requires_grad_(False), spec

    def forward(self, images: Tensor) -> Tensor:
        """`(n, features, height, width)`, or `(n, features)` if pooled."""
        maps = self.maps(images)
        return self.pool(maps) if self.spec.pooled else stack(maps)

    @staticmethod
    def pool(maps: list[Tensor]) -> Tensor:
        return torch.cat([(m * centre_weights(m)).sum((2, 3)) for m in maps], dim=1)

    def maps(self, images: Tensor) -> list[Tensor]:
        images = images.float()
        mean, std = (images.new_tensor(v)[:, None, None] for v in (self.spec.mean, self.spec.std))
        output = self.network((images - mean) / std)  # one grey channel broadcasts to three
        if isinstance(output, Mapping):
            output = list(output.values())
        maps = [_as_map(m) for m in (output if isinstance(output, list | tuple) else [output])]
        if self.spec.pooled:
            return [F.layer_norm(m.movedim(1, -1), m.shape[1:2]).movedim(-1, 1) for m in maps]
        # A position's neighbours make its features tolerate small shifts.
        return [F.avg_pool2d(_coarse(m), 3, 1, 1, count_include_pad=False) for m in maps]


def stack(maps: list[Tensor]) -> Tensor:
    grid = max(m.shape[2:] for m in maps)
    resized = [m if m.shape[2:] == grid else F.interpolate(m, grid, mode="bilinear") for m in maps]
    return torch.cat(resized, dim=1)


def _coarse(features: Tensor) -> Tensor:
    while max(features.shape[2:]) > LARGEST_GRID:
        features = F.avg_pool2d(features, 2, ceil_mode=True)
    return features


def centre_weights(features: Tensor) -> Tensor:
    """Weights over positions that sum to 1. The subject tends to be central, the clutter not."""
    rows, columns = (
        (torch.arange(size, dtype=torch.float32, device=features.device) + 0.5) / size - 0.5
        for size in features.shape[2:]
    )
    weights = (1 + (rows[:, None].square() + columns.square()) / CENTRE_RADIUS**2) ** -2
    return weights / weights.sum()


def _as_map(output: Any) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim not in (2, 4):
        raise ValueError(
            "A backbone must return tensors of shape (n, features, height, width) or "
            f"(n, features), not {getattr(output, 'shape', type(output))}."
        )
    return output.float() if output.ndim == 4 else output.float()[:, :, None, None]
