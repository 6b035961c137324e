"""From the views' error maps to the factors of a score, and to a heat map."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from skad._parts import Part
from skad.features import Affine, Extracted, Pooled, TrainingSet
from skad.nn import rescale, stack
from skad.scoring._view import View

Reason = Literal["detail", "layout", "whole", "image quality", "known anomaly"]


@dataclass(frozen=True, eq=False, kw_only=True)
class MapProduct(Part):
    """The product of some views' error maps.

    Parameters
    ----------
    powers : dict of float
        For each view's name, the power of its map.
    grid_view : str
        The view whose grid the product has, and whose pooling it takes.
    """

    powers: dict[str, float]
    grid_view: str

    @classmethod
    def of(cls, view: str) -> Self:
        """The map of one view as it is."""
        return cls(powers={view: 1.0}, grid_view=view)

    def blend(self, other: MapProduct, power: float) -> Self:
        """The geometric mean with `other`, which counts `power` times as much."""
        powers = Counter({name: own / (1 + power) for name, own in self.powers.items()})
        powers.update({name: own * power / (1 + power) for name, own in other.powers.items()})
        return replace(self, powers=dict(powers))

    def power_of(self, other: MapProduct) -> float:
        """The power to which this holds `other`."""
        return self.powers.get(other.grid_view, 0) / other.powers[other.grid_view]

    def __call__(self, maps: Mapping[str, Tensor]) -> Tensor:
        if self.powers == {self.grid_view: 1}:
            return maps[self.grid_view]
        grid = maps[self.grid_view].shape[1:]
        first, *others = (rescale(maps[name] ** power, grid) for name, power in self.powers.items())
        return math.prod(others, start=first)


@dataclass(frozen=True, eq=False, kw_only=True)
class Relevance(Part):
    """How much a factor counts on some training images, as a smooth function of them."""

    def __call__(self, features: TrainingSet, images: TrainingSet) -> float:
        """From the `features` of the factor's view, and from the `images` themselves."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class Alignment(Relevance):
    """The square of the share of the features' variance that the position explains, or of `least`.

    Loose parts and textures have no layout.
    """

    least: float
    n_images: int

    def __call__(self, features: TrainingSet, images: TrainingSet) -> float:
        grids = features.sample(self.n_images).float()
        unexplained = grids.var(0).mean() / (grids.var((0, 2, 3)).mean() + 1e-30)
        return float((1 - unexplained).nan_to_num().clamp(self.least, 1)) ** 2


@dataclass(frozen=True, eq=False, kw_only=True)
class ColourVariety(Relevance):
    """Rises from `least` to 1 as the images' colours differ, as those of living things do.

    New details are normal in such subjects, so the whole tells more. The variety is the squared
    distance from an image's mean colour to the nearest other's, over the variance within images.
    A few variants, or a change of brightness alone, therefore count for nothing.

    Parameters
    ----------
    least : float
    halved_at : float
        The variety at which it is halfway.
    n_images : int
    """

    least: float
    halved_at: float
    n_images: int

    def __call__(self, features: TrainingSet, images: TrainingSet) -> float:
        count = min(len(images), self.n_images)
        pixels = images.positions(1024 * count, count).double().unflatten(0, (count, -1))
        means = pixels.mean(1)
        nearest = torch.cdist(means, means).fill_diagonal_(math.inf).amin(1).median().square()
        within = pixels.var(1, correction=0).sum(1).mean() + 1e-30
        # Among few images, the nearest one is further away.
        variety = float((nearest / within).nan_to_num(0, 0)) * count / self.n_images
        share = variety**2 / (variety**2 + self.halved_at**2)
        return self.least + (1 - self.least) * share


@dataclass(frozen=True, eq=False, kw_only=True)
class Factor(Part):
    """One of the errors that a score combines.

    Parameters
    ----------
    reason : str
        What `Inspection.reasons` calls it.
    maps : MapProduct
        What is pooled to give it.
    weight : float
        Beside the other factors.
    usual_spread : float, optional
        The standard deviation of its logarithm on most data, which a few samples cannot overrule.
    relevance : Relevance, optional
        What its weight and its `heat_power` are multiplied by.
    heat_power : float
        The power with which its maps join the heat map.
    """

    reason: Reason
    maps: MapProduct
    weight: float = 1.0
    usual_spread: float | None = None
    relevance: Relevance | None = None
    heat_power: float = 0.0

    def __call__(
        self, maps: Mapping[str, Tensor], views: Mapping[str, View], inside: Tensor | None
    ) -> Tensor:
        return views[self.maps.grid_view].parts.pooling(self.maps(maps), inside)


def spread_over_positions(view: View, features: Tensor, batch: Extracted, errors: Tensor) -> Tensor:
    """A heat map for a view of pooled features, which peaks at its pooled `errors`.

    The features are a weighted sum over positions, so their error is one too.
    """
    pooled = view.parts.features
    assert isinstance(pooled, Pooled) and isinstance(view.scaler, Affine)
    grid = stack(pooled.normalised(batch))
    reconstruction = view.reconstruct(features, batch.inside)
    pull = (features - reconstruction) * view.scaler.weight.square()
    shares = ((grid - reconstruction[..., None, None]) * pull[..., None, None]).sum(1)
    shares = (shares * pooled.weights(grid, batch.inside)).clamp(min=1e-30)
    return errors.view(-1, 1, 1) * shares / shares.amax((1, 2), keepdim=True)
