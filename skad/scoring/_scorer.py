"""A fitted detector's way from a batch to its scores. Heat maps and ONNX come from it too."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from skad._parts import Part
from skad.features import QUALITY, SUMMARY, Extractor, Features
from skad.scoring._combination import Combination
from skad.scoring._factors import Factor, MapProduct, Reason, spread_over_positions
from skad.scoring._known import KnownAnomalies, WholeClues
from skad.scoring._products import Products
from skad.scoring._quality import ImageQuality
from skad.scoring._view import View

_LARGEST = torch.finfo(torch.float32).max


class Measurements(NamedTuple):
    """What is known of `n` samples before it is put on a common scale."""

    errors: Tensor  # (n, factors)
    energies: Tensor  # (n, features) of `ImageQuality`, if any
    products: Tensor  # (n,) indices
    novelty: Tensor  # (n,) the penalty for being of no known product
    likeness: Tensor  # (n,) the factor for being like the known anomalies
    heat: Tensor  # (n, ...) maps, or only their peaks, or nothing
    clues: tuple[Tensor, ...] = ()  # for `KnownAnomalies` that is yet to be fitted

    @classmethod
    def concatenate(cls, pieces: Iterable[Self]) -> Self:
        """All the samples of `pieces`, on the CPU."""
        # A few at a time, since many small tensors that outlive large ones fragment the heap.
        pieces, blocks = iter(pieces), []
        for first in pieces:
            blocks.append(cls._joined([first, *itertools.islice(pieces, 15)]))
        return cls._joined(blocks)

    @classmethod
    def _joined(cls, pieces: Sequence[Self]) -> Self:
        *fields, clues = zip(*pieces, strict=True)
        errors, energies, products, novelty, likeness, heat = (
            torch.cat(field).cpu() for field in fields
        )
        joined_clues = tuple(torch.cat(own).cpu() for own in zip(*clues, strict=True))
        return cls(errors, energies, products, novelty, likeness, heat, joined_clues)

    def take(self, rows: Tensor) -> Self:
        errors, energies, products, novelty, likeness, heat = (field[rows] for field in self[:-1])
        clues = tuple(own[rows] for own in self.clues)
        return type(self)(errors, energies, products, novelty, likeness, heat, clues)

    def with_peaks(self) -> Self:
        """The same, with only the highest value of each heat map."""
        return self._replace(heat=self.heat.flatten(1).amax(1, keepdim=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class Formula(Part):
    """How the views' error maps become a score and a heat map.

    Parameters
    ----------
    factors : tuple of Factor
    heat : MapProduct
        The heat map.
    main_view : str
        The view that `encode` and `reconstruct` show, and that sets the pace of training.
    heat_pools_to_score : bool
        Scale each heat map so that it pools to its sample's score.
    quality : ImageQuality, optional
    products : Products, optional
    combination : Combination, optional
        One factor of one product needs none.
    known : KnownAnomalies, optional
    """

    factors: tuple[Factor, ...]
    heat: MapProduct
    main_view: str
    heat_pools_to_score: bool = False
    quality: ImageQuality | None = None
    products: Products | None = None
    combination: Combination | None = None
    known: KnownAnomalies | None = None

    @property
    def features(self) -> dict[str, Features]:
        """What it needs beside the views' features."""
        parts = {QUALITY: self.quality, SUMMARY: self.products}
        features = {name: part.features for name, part in parts.items() if part}
        for clues in self.known.clues if self.known else ():
            if isinstance(clues, WholeClues) and clues.summary:
                features[SUMMARY] = clues.summary
        return features

    def scores(self, found: Measurements, stretch: Tensor | float = 1.0) -> Tensor:
        """The anomaly scores. The errors' deviations are multiplied by `stretch` first."""
        scores = found.errors[:, 0]
        if self.combination:
            deviations = self.combination.deviations(found.errors, found.products)
            scores = self.combination(deviations * stretch)
        for penalty in self._penalties(found).values():
            scores = scores * penalty
        # NaN comes from overflow on huge values, which are as anomalous as can be.
        return scores.nan_to_num(_LARGEST, _LARGEST, 0)

    def heat_maps(self, found: Measurements) -> Tensor:
        """The heat of `found`, with all products on one scale."""
        if self.heat_pools_to_score and (self.combination or self.known):
            shown = [factor.maps.grid_view for factor in self.factors].index(self.heat.grid_view)
            least = found.errors.new_tensor(1e-300)  # as a plain number, an export makes it zero
            scales = self.scores(found) / found.errors[:, shown].maximum(least)
        elif self.products and self.combination:
            powers = [self.heat.power_of(factor.maps) for factor in self.factors]
            scales = self.combination.heat_scales(powers)[found.products]
        else:
            return found.heat
        return found.heat * scales.to(found.heat.dtype).view(-1, *[1] * (found.heat.ndim - 1))

    def reasons(self, found: Measurements, usual_score: float) -> list[Reason]:
        """For each sample, what raised its score the most."""
        penalties = self._penalties(found)
        best = torch.zeros_like(found.products)
        if self.combination:
            deviations = self.combination.deviations(found.errors, found.products)
            # A local defect also shows in the views of the whole, but not the other way round.
            is_local = torch.tensor([factor.reason == "detail" for factor in self.factors])
            best = self.combination.terms(deviations * (1 + is_local)).argmax(1)
        rise = self.scores(found).double() / max(usual_score, 1e-30)
        for penalty in penalties.values():
            rise = rise / penalty
        winners = torch.stack([rise, *penalties.values()]).argmax(0).tolist()
        return [
            list(penalties)[winner - 1] if winner else self.factors[factor].reason
            for winner, factor in zip(winners, best.tolist(), strict=True)
        ]

    def product_names(self, found: Measurements) -> np.ndarray:
        """The product that each sample is judged as. The only one of a fit is number 0."""
        return np.array(self.products.names if self.products else [0])[found.products.numpy()]

    def signals(self, found: Measurements) -> dict[Reason, Tensor]:
        """For each reason, `(n, signals)` values that are higher for anomalies."""
        deviations = found.errors.double()
        if self.combination:
            deviations = self.combination.deviations(found.errors, found.products)
        signals: dict[Reason, Tensor] = {}
        for reason in dict.fromkeys(factor.reason for factor in self.factors):
            signals[reason] = deviations[:, [factor.reason == reason for factor in self.factors]]
        if self.quality:
            energies = self.quality.deviations(found.energies, found.products).double()
            signals["image quality"] = torch.cat([energies, -energies], dim=1)
        return signals

    def _penalties(self, found: Measurements) -> dict[Reason, Tensor]:
        penalties: dict[Reason, Tensor] = {}
        if self.quality:
            penalties["image quality"] = self.quality(found.energies, found.products)
        if self.products:
            penalties["whole"] = found.novelty
        if self.known:
            penalties["known anomaly"] = found.likeness
        return penalties


@dataclass(frozen=True, eq=False)
class Scorer:
    """Runs the extractor, the views and the formula in turn."""

    extractor: Extractor
    views: dict[str, View]
    formula: Formula

    @functools.cached_property
    def features(self) -> dict[str, Features]:
        """All that has to be extracted, by name."""
        own = {name: view.parts.features for name, view in self.views.items()}
        return {**own, **self.formula.features}

    @property
    def main_view(self) -> View:
        return self.views[self.formula.main_view]

    def __call__(self, x: Tensor) -> Tensor:
        """The scores of a batch of the input."""
        features = self.extractor.extract(x, self.features)
        return self.formula.scores(self.measure(features, with_heat=False))

    def examine(self, x: Tensor) -> Measurements:
        """The measurements of a batch of the input, with its heat maps."""
        batch = self.extractor(x, self.extractor.backbones)
        features = {name: part(batch) for name, part in self.features.items()}
        found = self.measure(features, with_heat=True)
        if x.ndim == 2 or found.heat.ndim == 3:
            return found
        name = self.formula.heat.grid_view
        heat = spread_over_positions(self.views[name], features[name], batch, found.heat[:, 0])
        return found._replace(heat=heat)

    def measure(self, features: Mapping[str, Tensor], with_heat: bool) -> Measurements:
        """The measurements of samples whose features are known."""
        formula, inside = self.formula, self.extractor.inside
        maps = {name: view.errors(features[name], inside) for name, view in self.views.items()}
        errors = torch.stack([factor(maps, self.views, inside) for factor in formula.factors], 1)
        nothing, ones = errors[:, :0], torch.ones_like(errors[:, 0])
        products, novelty, likeness = torch.zeros_like(ones, dtype=torch.long), ones, ones
        if formula.products:
            products, novelty = formula.products(features[SUMMARY])
        heat = self._heat(maps) if with_heat or formula.known else nothing
        clues: tuple[Tensor, ...] = ()
        if formula.known:
            clues = tuple(part(features, heat) for part in formula.known.clues)
        if formula.known and formula.known.probes:
            likeness, clues = formula.known(clues), ()
        energies = features[QUALITY] if formula.quality else nothing
        return Measurements(errors, energies, products, novelty, likeness, heat, clues)

    def _heat(self, maps: Mapping[str, Tensor]) -> Tensor:
        """Pooled features have no positions, so they give their error as `(n, 1)`."""
        view, inside = self.views[self.formula.heat.grid_view], self.extractor.inside
        errors = self.formula.heat(maps)
        if errors.ndim == 2 and view.parts.features.backbone is not None:
            return view.parts.pooling(errors, inside)[:, None]
        return view.parts.pooling.smooth(errors, inside)

    def on_cpu(self) -> Scorer:
        """A copy in float32 and without a cache, for export."""
        cpu = torch.device("cpu")
        views = {name: View(view.parts, view.network, cpu) for name, view in self.views.items()}
        return Scorer(self.extractor.copy().cpu(), views, self.formula.to(cpu))
