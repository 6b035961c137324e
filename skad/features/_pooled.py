"""The features that sum an image up in one vector, wherever things lie in it."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from skad.features._extractor import Extracted, Features
from skad.features._images import shrink_to
from skad.features._roi import positions_inside


@dataclass(frozen=True, eq=False, kw_only=True)
class Pooled(Features):
    """One vector for each image: its normalised features, averaged with most weight at the centre.

    Parameters
    ----------
    radius : float
        The distance from the centre at which the weight has fallen to a quarter, as a share of
        the image's side. The subject tends to be central, and the clutter not.
    layers : tuple of int, optional
        Which of the backbone's maps to take. By default, all.
    """

    radius: float
    layers: tuple[int, ...] | None = None

    def __call__(self, batch: Extracted) -> Tensor:
        means = [(m * self.weights(m, batch.inside)).sum((2, 3)) for m in self.normalised(batch)]
        return torch.cat(means, dim=1)

    def normalised(self, batch: Extracted) -> list[Tensor]:
        """The maps that are averaged."""
        maps = self.maps_of(batch)
        if self.layers is not None:
            maps = [maps[layer] for layer in self.layers]
        return [F.layer_norm(m.float().movedim(1, -1), m.shape[1:2]).movedim(-1, 1) for m in maps]

    def weights(self, layer: Tensor, inside: Tensor | None) -> Tensor:
        """The weight of each position of `layer`. They sum to 1."""
        rows, columns = (
            (torch.arange(size, dtype=torch.float32, device=layer.device) + 0.5) / size - 0.5
            for size in layer.shape[2:]
        )
        squared_distances = rows[:, None].square() + columns.square()
        weights = (1 + squared_distances / self.radius**2) ** -2
        if inside is not None:
            weights = weights * positions_inside(inside, weights.shape)
        return weights / weights.sum()


@dataclass(frozen=True, eq=False, kw_only=True)
class Texture(Pooled):
    """One vector for each image: the logarithm of its features' covariance matrix.

    It says which features occur together, wherever they lie (Tuzel et al., ECCV 2006). In the
    logarithm, a change in a faint pattern counts as much as one in a strong pattern.

    Parameters
    ----------
    n_cells : int
        The map's channels are the same features of this many cells, side by side.
    n_octaves : int
        Variances count down to 2 to the power of minus this.
    """

    n_cells: int
    n_octaves: int

    def __call__(self, batch: Extracted) -> Tensor:
        layer = self.maps_of(batch)[-1].float()
        cells = layer.movedim(1, -1).unflatten(-1, (self.n_cells, -1)).flatten(1, 3)
        weights = self.weights(layer, batch.inside).reshape(-1, 1).expand(-1, self.n_cells)
        weights = weights.reshape(-1, 1) / self.n_cells
        centred = cells - (cells * weights).sum(1, keepdim=True)
        covariance = (centred * weights).mT @ centred
        logarithm = _matrix_logarithm(covariance, self.n_octaves)
        rows, columns = np.triu_indices(cells.shape[2])
        return logarithm.flatten(1)[:, torch.from_numpy(rows * cells.shape[2] + columns)]


def _matrix_logarithm(covariance: Tensor, n_octaves: int) -> Tensor:
    """About log₂(1 + 2ⁿ C) of each matrix, by products alone, since ONNX has no eigenvalues.

    Each step doubles the small eigenvalues, and leaves those that have reached 1. So their sum
    counts the steps that an eigenvalue has to spare.
    """
    bound = 1 + covariance.square().sum((1, 2), keepdim=True).sqrt()  # on the eigenvalues
    step = covariance / bound
    total = step
    for _ in range(n_octaves):
        step = torch.baddbmm(step, step, step, beta=2, alpha=-1)
        total = total + step
    return total


@dataclass(frozen=True, eq=False, kw_only=True)
class Colours(Pooled):
    """One vector for each RGB image: the square roots of a histogram of brightness and tint.

    A small patch of a new colour hardly moves a mean, but it fills an empty bin.

    Parameters
    ----------
    black, white : float
        In the images' units.
    side : int
        Images are shrunk to at most this, which averages their noise away.
    n_levels, n_tints : int
        The bins of brightness, and those along each of the two opponent colours.
    dark_floor : float
        Tints are relative to the brightness plus this, since those of dark pixels are noise.
    """

    black: float
    white: float
    side: int
    n_levels: int
    n_tints: int
    dark_floor: float

    def __call__(self, batch: Extracted) -> Tensor:
        height, width = (min(side, self.side) for side in batch.samples.shape[2:])
        images = shrink_to(batch.samples.float(), (height, width))
        pixels = ((images - self.black) / (self.white - self.black)).clamp(0, 1)
        red, green, blue = pixels.flatten(2).unbind(1)
        brightness = (red + green + blue) / 3
        unit = brightness + self.dark_floor
        redness = _soft_bins((red - green) / unit + 0.5, self.n_tints)
        yellowness = _soft_bins(((red + green) / 2 - blue) / unit + 0.5, self.n_tints)
        tints = (redness[..., None] * yellowness[..., None, :]).flatten(2)
        weights = self.weights(images, batch.inside).reshape(-1, 1)
        counts = (_soft_bins(brightness, self.n_levels) * weights).mT @ tints
        return (counts.flatten(1) + 1e-6).sqrt()  # the root of nearly 0 would magnify rounding


def _soft_bins(values: Tensor, n_bins: int) -> Tensor:
    """Shares each of `values`, from 0 to 1, between its two nearest bins on a new last axis."""
    centres = torch.arange(n_bins, dtype=values.dtype, device=values.device)
    return (1 - (values.clamp(0, 1)[..., None] * (n_bins - 1) - centres).abs()).relu()
