"""From the views' error maps to the factors of a score, and to a heat map."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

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

    def __call__(self, maps: Mapping[str, Tensor]) -> Tensor:
        if self.powers == {self.grid_view: 1}:
            return maps[self.grid_view]
        grid = maps[self.grid_view].shape[1:]
        first, *others = (rescale(maps[name] ** power, grid) for name, power in self.powers.items())
        return math.prod(others, start=first)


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
    least_alignment : float, optional
        If given, its weight is multiplied by the square of the share of its features' variance
        that the position explains, or of this if that is less. Loose parts and textures have no
        layout.
    """

    reason: Reason
    maps: MapProduct
    weight: float = 1.0
    usual_spread: float | None = None
    least_alignment: float | None = None

    def __call__(
        self, maps: Mapping[str, Tensor], views: Mapping[str, View], inside: Tensor | None
    ) -> Tensor:
        return views[self.maps.grid_view].parts.pooling(self.maps(maps), inside)

    def relevance(self, data: TrainingSet) -> float:
        """The share of its weight that it deserves on the features of its `grid_view`."""
        if self.least_alignment is None:
            return 1.0
        grids = data.sample(128).float()
        unexplained = grids.var(0).mean() / (grids.var((0, 2, 3)).mean() + 1e-30)
        return float((1 - unexplained).nan_to_num().clamp(self.least_alignment, 1)) ** 2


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
