"""From the factors' errors to one score, with each product on its own scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skad._parts import Part

_TINY = 1e-30  # for the logarithm of an error of zero


@dataclass(frozen=True, eq=False, kw_only=True)
class Combination(Part):
    """A weighted power mean of the errors, each in units of its normal level and spread.

    Parameters
    ----------
    weights : Tensor of shape (factors,)
    order : float
        Of the mean. The greater it is, the less one high error is diluted by ordinary ones. With
        0, the errors are multiplied, each to the power of its weight.
    centres, gains : Tensor of shape (products, factors)
        The first is subtracted from an error's logarithm, and the second multiplies the rest.
    level : float
        The logarithm of an ordinary score.
    """

    weights: Tensor
    order: float
    centres: Tensor
    gains: Tensor
    level: float

    def __call__(self, deviations: Tensor) -> Tensor:
        """The scores that go with some `deviations`."""
        if not self.order:
            return ((deviations * self.weights).sum(1) + self.level).exp()
        terms = self.terms(deviations)
        highest = terms.amax(1)
        total = (terms - highest[:, None]).exp().sum(1).log() + highest
        return (total / self.order + self.level).exp()

    def deviations(self, errors: Tensor, products: Tensor) -> Tensor:
        """How far the logarithm of each of the `(n, factors)` errors lies above its usual one."""
        logarithms = errors.double().clamp(min=_TINY).log()
        return (logarithms - self.centres[products]) * self.gains[products]

    def terms(self, deviations: Tensor) -> Tensor:
        """The greatest of a sample's terms raises its score the most."""
        if not self.order:
            return deviations * self.weights
        return self.order * deviations + self.weights.log()

    def heat_scales(self, powers: Sequence[float]) -> Tensor:
        """For each product, what brings to a common scale a heat map of the factors to `powers`."""
        centres = self.centres @ self.centres.new_tensor(powers)
        return (centres.mean() - centres).exp()


@dataclass(frozen=True, eq=False, kw_only=True)
class Combining(Part):
    """Learns a `Combination` from out-of-fold errors.

    Parameters
    ----------
    order : float
        As in `Combination`.
    spread : float
        The standard deviation that the logarithm of each of several factors is brought to.
    prior_samples : float
        A spread is drawn towards the usual one as if by this many samples.
    most_gain : float
        A spread counts as at most this many times as narrow, or as wide, as the usual one.
    """

    order: float
    spread: float
    prior_samples: float
    most_gain: float

    def fit(
        self,
        errors: Sequence[np.ndarray],
        weights: Sequence[float],
        usual_spreads: Sequence[float | None],
    ) -> Combination:
        """Learn each product's level and spread of each factor.

        Parameters
        ----------
        errors : sequence of ndarray of shape (samples, factors)
            One for each product.
        weights, usual_spreads : sequence
            As in `Factor`, for each factor. A lone factor stays in its own units.
        """
        logarithms = [_winsorised(np.log(own.clip(min=_TINY))) for own in errors]
        centres = np.array([own.mean(0) for own in logarithms])
        degrees = np.array([[len(own) - 1] for own in logarithms])
        squares = np.array([own.var(0) * len(own) for own in logarithms])
        is_lone = len(weights) == 1
        if is_lone:
            usual = np.sqrt(squares.sum(0) / max(degrees.sum(), 1)) + 1e-6
        elif None in usual_spreads:
            raise ValueError("Where there are several factors, each needs a usual_spread.")
        else:
            usual = np.array(usual_spreads, float)
        ratios = np.sqrt(squares / degrees.clip(min=1)) / usual
        ratios = ratios.clip(1 / self.most_gain, self.most_gain)
        spreads = usual * ratios ** (degrees / (degrees + self.prior_samples))
        return Combination(
            weights=torch.from_numpy(np.array(weights, float) / sum(weights)),
            order=0.0 if is_lone else self.order,
            centres=torch.from_numpy(centres),
            gains=torch.from_numpy((usual if is_lone else self.spread) / spreads),
            level=float(centres.mean()) if is_lone else 0.0,
        )


def _winsorised(values: np.ndarray) -> np.ndarray:
    """Each column within three robust standard deviations of its median."""
    median = np.median(values, axis=0)
    reach = 3 * 1.48 * np.median(np.abs(values - median), axis=0) * (1 + 4 / len(values))
    return values.clip(median - reach, median + reach)
