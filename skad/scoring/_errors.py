"""From a network's reconstructions of images and feature maps to error maps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from skad._parts import Part
from skad.features import POSITIONS_AT_ONCE, Scaler, TrainingSet, as_precise_as, mean_square
from skad.nn import Autoencoder, fold, halve, pick


@dataclass(frozen=True, eq=False, kw_only=True)
class Error(Part):
    """How a view measures a reconstruction.

    This base class gives a vector's error by feature, and a feature map's by position.
    """

    def fold(self, network: Autoencoder) -> Autoencoder:
        """The frozen copy of a trained network that `maps` takes."""
        return fold(network)

    def fit(self, data: TrainingSet, scaler: Scaler, network: Autoencoder) -> Self:
        """Learn what it needs to know of the folded `network`'s errors on `data`."""
        return self

    def maps(self, features: Tensor, scaler: Scaler, network: Autoencoder) -> list[Tensor]:
        """For each decoder, `(n, height, width)`, or `(n, features)` for vectors."""
        maps = network.errors(scaler(features))
        return maps if features.ndim == 2 else [errors.mean(1) for errors in maps]

    def best(self, maps: list[Tensor], winner: Callable[[], Tensor]) -> Tensor:
        """One map from those of several decoders. `winner` gives each sample's best decoder."""
        return pick(maps, winner())

    def reconstructions(self, x: Tensor, network: Autoencoder) -> list[Tensor]:
        """Each decoder's reconstruction of a scaled batch."""
        return network.reconstruct(x)

    def code(self, x: Tensor, network: Autoencoder) -> Tensor:
        """The code of a scaled batch, with one row for each sample."""
        return network.code_of(x)


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageError(Error):
    """The squared error at each position of an image that is reconstructed as a whole.

    Parameters
    ----------
    halves : bool
        Average the residual over 2×2 blocks first, which drops noise and slight misplacement but
        keeps shapes.
    relative : float
        Divide by the image's variance to this power. Busy images are harder to reconstruct without
        being any less normal. Below 1, a stronger anomaly still gets a higher score.
    variance_floor : float
        Added to that variance.
    edge_relative, edge_floor : float
        The same for the mean square of the steps between neighbouring pixels. A plain object on a
        dark ground has a great variance, and yet is easy to reconstruct.
    """

    halves: bool = False
    relative: float = 0.0
    variance_floor: float = 0.0
    edge_relative: float = 0.0
    edge_floor: float = 0.0

    def fold(self, network: Autoencoder) -> Autoencoder:
        _, height, width = network.architecture.shape
        can_halve = height % 2 == width % 2 == 0 and not network.architecture.bounded
        return fold(network, halve=self.halves and can_halve)

    def maps(self, features: Tensor, scaler: Scaler, network: Autoencoder) -> list[Tensor]:
        x = scaler(features)
        candidates = network.reconstruct(x)
        if self.halves:
            is_folded_in = candidates[0].shape[2:] != x.shape[2:]
            candidates = candidates if is_folded_in else [halve(r) for r in candidates]
            x = halve(x)
        maps = [(x - r).square_().mean(1) for r in candidates]
        if not (self.relative or self.edge_relative):
            return maps
        variance = (x.square().mean((2, 3)) - x.mean((2, 3)).square()).mean(1)
        allowance = (variance.abs() + self.variance_floor) ** -self.relative
        if self.edge_relative:
            allowance = allowance * (_mean_squared_step(x) + self.edge_floor) ** -self.edge_relative
        return [errors * allowance.view(-1, 1, 1) for errors in maps]


def _mean_squared_step(images: Tensor) -> Tensor:
    steps = [images[..., 1:] - images[..., :-1], images[:, :, 1:] - images[:, :, :-1]]
    # By sums, since an image of one line has no steps down.
    total = steps[0].square().sum((1, 2, 3)) + steps[1].square().sum((1, 2, 3))
    return total / (2 * math.prod(images.shape[1:]))


@dataclass(frozen=True, eq=False, kw_only=True)
class PositionError(Error):
    """The squared error of each position's features, which are reconstructed on their own.

    Parameters
    ----------
    relative : float
        Divide by the position's mean square to this power. Busy places are harder to reconstruct
        without being any less normal.
    energy_floor : float
        Added to that mean square.
    """

    relative: float
    energy_floor: float

    def maps(self, features: Tensor, scaler: Scaler, network: Autoencoder) -> list[Tensor]:
        rows = features.movedim(1, -1).flatten(0, -2)
        if torch.compiler.is_exporting():
            errors = self._of_rows(scaler(rows), network)
        else:
            with as_precise_as(rows, rows.device):
                pieces = [self._of_rows(scaler(x), network) for x in rows.split(POSITIONS_AT_ONCE)]
            errors = torch.cat(pieces, dim=1)
        return list(errors.view(len(errors), -1, *features.shape[2:]))

    def _of_rows(self, x: Tensor, network: Autoencoder) -> Tensor:
        errors = torch.stack([mean_square(x - r) for r in network.reconstruct(x)])
        return errors * (mean_square(x) + self.energy_floor) ** -self.relative

    def best(self, maps: list[Tensor], winner: Callable[[], Tensor]) -> Tensor:
        return torch.stack(maps).amin(0)  # each position has a winner of its own

    def code(self, x: Tensor, network: Autoencoder) -> Tensor:
        n_positions = x.shape[2] * x.shape[3]
        code = network.code_of(x.movedim(1, -1).flatten(0, -2))
        return code.view(-1, n_positions, code.shape[1]).mT.flatten(1)
