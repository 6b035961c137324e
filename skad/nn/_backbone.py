"""A frozen network that turns images of any size into feature maps."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from skad._parts import Part
from skad.nn._maps import rescale


@dataclass(frozen=True)
class BackboneSpec(Part):
    """What rebuilds a backbone, its weights aside.

    Parameters
    ----------
    mean, std : tuple of float
        Of each channel that the network takes, in the images' own units.
    size : (height, width)
        What images are resized to.
    tile : (height, width)
        What the network sees at once.
    stride : int
        Of its coarsest map. Tiles start at multiples of it.
    channels_last : bool
        Whether its outputs have their channels last.
    architecture : str, optional
        timm's name for it, or "edges". None stands for a user's own module.
    is_transformer : bool
    arguments : dict
        What timm, or `EdgeFilters`, builds it with.
    layers : tuple of int
        The layers of a timm model whose maps it gives.
    depth : int
        How many layers it had before it was cut.
    overlap : float
        The share of a tile that the next one covers too.
    fade_power : float
        How steeply a tile's weight falls to zero across the overlap.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: tuple[int, ...]
    tile: tuple[int, ...]
    stride: int = 1
    channels_last: bool = False
    architecture: str | None = None
    is_transformer: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)
    layers: tuple[int, ...] = ()
    depth: int = 0
    overlap: float = 0.2
    fade_power: float = 4.0

    @property
    def is_pretrained(self) -> bool:
        return self.architecture != "edges"

    @property
    def is_timm(self) -> bool:
        return bool(self.layers)

    def maps_of_blocks(self, blocks: Sequence[int]) -> tuple[int, ...] | None:
        """Which of its maps are of these blocks of a transformer. None stands for all of them."""
        if not self.is_transformer:
            return None
        return tuple(self.layers.index(layer) for layer in block_layers(blocks, self.depth))


def block_layers(blocks: Sequence[int], depth: int) -> tuple[int, ...]:
    """The indices of a transformer's `blocks`, which are counted in twelfths of its `depth`."""
    return tuple(sorted({max(round(depth * block / 12) - 1, 0) for block in blocks}))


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
        starts = [_tile_starts(spec, axis) for axis in (0, 1)]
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
                window = torch.outer(_fade(spec, height), _fade(spec, width)).to(part)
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

    def _as_map(self, output: object) -> Tensor:
        if not isinstance(output, Tensor) or output.ndim not in (2, 4):
            raise ValueError(
                "A backbone must return tensors of shape (n, features, height, width) or "
                f"(n, features), not {getattr(output, 'shape', type(output))}."
            )
        if output.ndim == 2:
            return output[:, :, None, None]
        return output.movedim(-1, 1) if self.spec.channels_last else output


def _tile_starts(spec: BackboneSpec, axis: int) -> list[int]:
    room = spec.size[axis] - spec.tile[axis]
    n_steps = math.ceil(room / (spec.tile[axis] * (1 - spec.overlap)))
    exact = [at * room / max(n_steps, 1) for at in range(n_steps + 1)]
    return [round(start / spec.stride) * spec.stride for start in exact]


def _fade(spec: BackboneSpec, length: int) -> Tensor:
    at = torch.arange(length, dtype=torch.float32, device="cpu") + 0.5
    to_border = at.minimum(length - at)
    return (to_border / (spec.overlap * length)).clamp(max=1) ** spec.fade_power
