"""A fitted detector as one torch module. Scores, heat maps and ONNX all come from it."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skad.nn import rescale
from skad.views._extractor import Extractor
from skad.views._view import TrainingSet, View

_LARGEST = torch.finfo(torch.float32).max


class Scorer(nn.Module):
    """Multiplies the errors of several views.

    A product needs no common scale, which a handful of samples could not give. The first view
    is the one that `encode` and `reconstruct` show.
    """

    def __init__(self, extractor: Extractor, views: Sequence[View]) -> None:
        super().__init__()
        self.extractor = extractor
        self.views: Any = nn.ModuleList(views)
        for view in views:
            view.inside = extractor.inside
        # The view whose grid and pooling the product of the maps takes.
        self.finest = next(at for at, view in enumerate(views) if view.in_map)

    def forward(self, x: Tensor) -> Tensor:
        """The scores of a batch of the input."""
        return self.judge(self.features(x))[0]

    def explain(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The scores and the heat maps of a batch of the input."""
        x, maps = self.extractor(x)
        features = _features(self.views, x, maps)
        scores, heat = self.judge(features, with_heat=True)
        view = self.views[self.finest]
        return scores, view.locate(heat, features[self.finest], _maps_of(view, maps))

    def features(self, x: Tensor, only: Sequence[int] | None = None) -> list[Tensor]:
        """What each view, or `only` some, reconstruct of a batch of the input."""
        views = self.views if only is None else [self.views[at] for at in only]
        return _features(views, *self.extractor(x, {view.backbone for view in views}))

    def judge(self, features: Sequence[Tensor], with_heat: bool = False) -> tuple[Tensor, Any]:
        """Scores from features; and with them, if wanted, heat maps."""
        finest = self.views[self.finest]
        maps = [(view, view(own)) for view, own in zip(self.views, features, strict=True)]
        errors = maps[self.finest][1]
        if len(maps) == 1:
            scores = finest.pool(errors)
        else:
            scores = finest.pool(_product([(v.weight, e) for v, e in maps if v.in_map], errors))
            for view, own in maps:
                scores = scores if view.in_map else scores * view.pool(own) ** view.weight
        # NaN comes from overflow on huge values, which are as anomalous as can be.
        scores = scores.nan_to_num(_LARGEST, _LARGEST, 0)
        if not with_heat:
            return scores, None
        shown = [(view.weight, own) for view, own in maps if own.ndim == errors.ndim]
        total = sum(weight for weight, _ in shown)
        return scores, finest.heat(_product([(w / total, own) for w, own in shown], errors))

    def weigh(self, data: Sequence[TrainingSet]) -> None:
        """Where each image shows another subject, new details are normal, and the whole counts."""
        for view, own in zip(self.views, data, strict=True):
            view.weight *= view.relevance(own)
        for view, own in zip(self.views, data, strict=True):
            if view.varied_at:
                share = float(np.interp(view.variety(own), view.varied_at, (0, 1)))
                for each in (v for v in self.views if v.weight_if_varied is not None):
                    each.weight += share * (each.weight_if_varied - each.weight)

    def measure(self, features: Sequence[Tensor]) -> Tensor:
        """Each sample's score, beside the highest value of its heat map."""
        scores, heat = self.judge(features, with_heat=True)
        return torch.stack([scores, heat.flatten(1).amax(1)], dim=1)

    def for_export(self) -> "Scorer":
        """A copy on the CPU, in float32 and without a cache."""
        return Scorer(self.extractor.copy(), copy.deepcopy(self.views)).cpu()


def _features(views: Sequence[View], x: Tensor, maps: list[list[Tensor]]) -> list[Tensor]:
    return [view.features(x, _maps_of(view, maps)) for view in views]


def _maps_of(view: View, maps: list[list[Tensor]]) -> list[Tensor]:
    return [] if view.backbone is None else maps[view.backbone]


def _product(terms: list[tuple[float, Tensor]], like: Tensor) -> Tensor:
    """Of error maps, each to its power, on the grid of `like`."""
    if len(terms) == 1 and terms[0][0] == 1:
        return terms[0][1]
    return math.prod(rescale(errors**power, like.shape[1:]) for power, errors in terms)  # type: ignore[return-value]
