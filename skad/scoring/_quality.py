"""Blank and blurred images are easy to reconstruct, so they get a penalty of their own."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from skad._parts import Part
from skad.features import EdgeEnergy


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageQuality(Part):
    """A penalty of 1, until the energy of an image's edges is far from that of its product.

    Parameters
    ----------
    features : EdgeEnergy
    tolerance : float
        In standard deviations. The square of what lies beyond is added to the penalty.
    least_spread, least_ratio_spread : float
        The least standard deviation of an energy's logarithm, and of a ratio's.
    doubled_at : float
        The number of images at which the spread is taken twice as wide, since a few tell little.
    medians, weights : Tensor of shape (products, features), optional
        What standardises the features, once fitted.
    """

    features: EdgeEnergy
    tolerance: float
    least_spread: float
    least_ratio_spread: float
    doubled_at: float
    medians: Tensor | None = None
    weights: Tensor | None = None

    def fit(self, energies: list[np.ndarray]) -> Self:
        """From the features of each product's images."""
        n_features = energies[0].shape[1]
        least = np.full(n_features, self.least_spread)
        if self.features.with_ratios:
            least[n_features // 2 + 1 :] = self.least_ratio_spread
        medians, spreads = [], []
        for own in energies:
            low, median, high = np.quantile(own, [0.05, 0.5, 0.95], axis=0)
            spread = np.maximum(high - median, median - low) / 1.64  # σ, if they are Gaussian
            medians.append(median)
            spreads.append(np.maximum(spread, least) * (1 + self.doubled_at / len(own)))
        return replace(
            self,
            medians=torch.from_numpy(np.array(medians)).float(),
            weights=torch.from_numpy(1 / np.array(spreads)).float(),
        )

    def deviations(self, energies: Tensor, products: Tensor) -> Tensor:
        """Of each feature from its product's median, in standard deviations."""
        assert self.medians is not None and self.weights is not None
        return (energies - self.medians[products]) * self.weights[products]

    def __call__(self, energies: Tensor, products: Tensor) -> Tensor:
        excess = self.deviations(energies, products).abs().amax(1) - self.tolerance
        return 1 + excess.relu().square()
