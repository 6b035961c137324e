"""The features of images that keep their positions, and the few that compare whole images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from skad.features._extractor import Extracted, Features
from skad.nn import greyscale, halve, rescale, stack


@dataclass(frozen=True, eq=False, kw_only=True)
class Pixels(Features):
    """The image itself, at `size`."""

    size: tuple[int, ...]

    def __call__(self, batch: Extracted) -> Tensor:
        return rescale(batch.samples, self.size)


@dataclass(frozen=True, eq=False, kw_only=True)
class Positions(Features):
    """All the layers' features at each position.

    Parameters
    ----------
    largest_grid : int, optional
        Finer maps are halved until their longer side fits.
    neighbourhood : int
        The side of the square that each position is averaged over, to tolerate small shifts.
    """

    largest_grid: int | None
    neighbourhood: int

    def __call__(self, batch: Extracted) -> Tensor:
        return stack([self._smooth(layer) for layer in self.maps_of(batch)])

    def _smooth(self, layer: Tensor) -> Tensor:
        while self.largest_grid and max(layer.shape[2:]) > self.largest_grid:
            layer = F.avg_pool2d(layer, 2, ceil_mode=True)
        if self.neighbourhood == 1:
            return layer
        padding = self.neighbourhood // 2
        return F.avg_pool2d(layer, self.neighbourhood, 1, padding, count_include_pad=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class Tokens(Features):
    """A transformer's tokens, normalised and averaged over some blocks.

    Parameters
    ----------
    layers : tuple of int
        Which of the backbone's maps to take.
    centring : float
        The share of the image's mean token that is taken off each. Attention spreads an image's
        light and pose over all its tokens, and those are no defect.
    """

    layers: tuple[int, ...]
    centring: float

    def __call__(self, batch: Extracted) -> Tensor:
        maps = self.maps_of(batch)
        tokens = torch.stack([maps[layer].movedim(1, -1) for layer in self.layers])
        tokens = F.layer_norm(tokens, tokens.shape[-1:]).mean(0)
        if self.centring:
            tokens = tokens - self.centring * tokens.mean((1, 2), keepdim=True)
        return tokens.movedim(-1, 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Layout(Features):
    """All the layers on one coarse grid, with the area of a square of `side` at most."""

    side: int

    def __call__(self, batch: Extracted) -> Tensor:
        maps = self.maps_of(batch)
        height, width = maps[-1].shape[2:]
        shrink = min(1, self.side / math.sqrt(height * width))
        grid = max(1, round(height * shrink)), max(1, round(width * shrink))
        return torch.cat([shrink_to(layer, grid) for layer in maps], dim=1)


def shrink_to(layer: Tensor, grid: tuple[int, int]) -> Tensor:
    """Averaging whole blocks first is much faster than resizing at once."""
    block = [max(1, side // cells) for side, cells in zip(layer.shape[2:], grid, strict=True)]
    return rescale(F.avg_pool2d(layer, block, ceil_mode=True).float(), grid)


@dataclass(frozen=True, eq=False, kw_only=True)
class EdgeEnergy(Features):
    """How much detail an image has at each scale: the logarithm of its gradients' squared norm.

    Parameters
    ----------
    n_scales : int
        At most. Each has half the resolution of the last.
    norm : {1, 2}
        A small defect hardly moves the L1 norm. Files of format version 2 have the L2 norm.
    with_ratios : bool
        Add the differences between neighbouring scales. Blur moves them, and contrast does not.
    """

    n_scales: int
    norm: int
    with_ratios: bool

    def __call__(self, batch: Extracted) -> Tensor:
        grey = greyscale(batch.samples)
        totals = [self._total_gradient(grey)]
        while len(totals) < self.n_scales and max(grey.shape[1:]) > 6:
            grey = halve(grey)
            totals.append(self._total_gradient(grey))
        energies = (torch.stack(totals, dim=1) + 1e-30).log() * (2 / self.norm)
        if not self.with_ratios:
            return energies
        return torch.cat([energies, energies[:, :-1] - energies[:, 1:]], dim=1)

    def _total_gradient(self, grey: Tensor) -> Tensor:
        across = grey[..., 1:] - grey[..., :-1]
        down = grey[:, 1:] - grey[:, :-1]
        size = torch.abs if self.norm == 1 else torch.square
        return size(across).sum((1, 2)) + size(down).sum((1, 2))


@dataclass(frozen=True, eq=False, kw_only=True)
class Summary(Features):
    """A few numbers by which to compare whole images: a thumbnail, and then its `EdgeEnergy`.

    Parameters
    ----------
    side : int
        Of the thumbnail. Averaging takes most of the noise away.
    energy : EdgeEnergy
    energy_side : int
        Larger images are shrunk to about this side first, which is far quicker.
    """

    side: int
    energy: EdgeEnergy
    energy_side: int

    def __call__(self, batch: Extracted) -> Tensor:
        images = batch.samples.float()
        block = [max(1, side // self.energy_side) for side in images.shape[2:]]
        images = F.avg_pool2d(images, block, ceil_mode=True)
        thumbnail = shrink_to(images, self._grid(batch.samples.shape[1:]))
        energies = self.energy(replace(batch, samples=images))
        return torch.cat([thumbnail.flatten(1), energies], dim=1)

    def n_pixels(self, shape: Sequence[int]) -> int:
        """How many of its numbers are the thumbnail of an image of `shape`."""
        return shape[0] * math.prod(self._grid(shape))

    def thumbnails(self, summaries: Tensor, shape: Sequence[int]) -> Tensor:
        """Those in `summaries` of images of `shape`, as `(n, channels, height, width)`."""
        return summaries[:, : self.n_pixels(shape)].unflatten(1, (shape[0], *self._grid(shape)))

    def _grid(self, shape: Sequence[int]) -> tuple[int, int]:
        return min(self.side, shape[1]), min(self.side, shape[2])
