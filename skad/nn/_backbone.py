"""A frozen network that turns images of any size into feature maps."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from skad.nn._maps import rescale

_OVERLAP = 0.2  # of a tile


@dataclass(frozen=True)
class BackboneSpec:
    """What rebuilds a backbone, its weights aside."""

    mean: tuple[float, ...]  # of each channel that the network takes, in the images' own units
    std: tuple[float, ...]
    size: tuple[int, ...]  # that images are resized to
    tile: tuple[int, ...]  # that the network sees at once
    stride: int = 1  # of its coarsest map; tiles start at multiples of it
    channels_last: bool = False  # in its outputs
    architecture: str | None = None  # timm's name for it, or "edges"; None for a user's own module
    is_transformer: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)  # that timm builds it with
    layers: tuple[int, ...] = ()

    @property
    def is_pretrained(self) -> bool:
        return self.architecture != "edges"

    @property
    def is_timm(self) -> bool:
        return bool(self.layers)


class Backbone(nn.Module):
    """Gives the maps of `network` as `(n, features, height, width)`, from the finest on."""

    def __init__(self, network: nn.Module, spec: BackboneSpec) -> None:
        super().__init__()
        self.network, self.spec = network.eval().requires_grad_(False), spec

    def forward(self, images: Tensor) -> list[Tensor]:
        images, spec = rescale(images, self.spec.size), self.spec
        if spec.tile == spec.size:
            return self._run(images)
        sums: list[Tensor] = []
        weights: list[Tensor] = []
        starts = (_starts(*sides, spec.stride) for sides in zip(spec.size, spec.tile, strict=True))
        for top, left in itertools.product(*starts):
            maps = self._run(images[..., top : top + spec.tile[0], left : left + spec.tile[1]])
            for at, part in enumerate(maps):
                stride, (height, width) = spec.tile[0] // part.shape[2], part.shape[2:]
                if at == len(sums):
                    grid = [side // stride for side in spec.size]
                    sums.append(part.new_zeros(part.shape[0], *grid, part.shape[1]).movedim(-1, 1))
                    weights.append(part.new_zeros(grid))
                rows = slice(top // stride, top // stride + height)
                columns = slice(left // stride, left // stride + width)
                # Tiles fade into each other, so that their borders leave no seam.
                window = torch.outer(_fade(height), _fade(width)).to(part)
                sums[at][..., rows, columns] += part * window
                weights[at][rows, columns] += window
        return [total.div_(weight) for total, weight in zip(sums, weights, strict=True)]

    def _run(self, images: Tensor) -> list[Tensor]:
        images = images.float()
        mean, std = (images.new_tensor(v)[:, None, None] for v in (self.spec.mean, self.spec.std))
        output = self.network((images - mean) / std)  # one grey channel broadcasts to three
        if isinstance(output, Mapping):
            output = list(output.values())
        return [self._as_map(m) for m in (output if isinstance(output, list | tuple) else [output])]

    def _as_map(self, output: Any) -> Tensor:
        if not isinstance(output, Tensor) or output.ndim not in (2, 4):
            raise ValueError(
                "A backbone must return tensors of shape (n, features, height, width) or "
                f"(n, features), not {getattr(output, 'shape', type(output))}."
            )
        if output.ndim == 2:
            return output[:, :, None, None]
        return output.movedim(-1, 1) if self.spec.channels_last else output


def _starts(size: int, tile: int, stride: int) -> list[int]:
    gaps = math.ceil((size - tile) / (tile * (1 - _OVERLAP)))
    return [round(at * (size - tile) / max(gaps, 1) / stride) * stride for at in range(gaps + 1)]


def _fade(length: int) -> Tensor:
    at = torch.arange(length, dtype=torch.float32, device="cpu") + 0.5
    return (at.minimum(length - at) / (_OVERLAP * length)).clamp(max=1) ** 4
