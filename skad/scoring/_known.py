"""The part of a score that tells how much a sample is like the known anomalies."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from skad._parts import Part
from skad.features import SUMMARY, Features, Scaler
from skad.nn import rescale


@dataclass(frozen=True, eq=False, kw_only=True)
class Clues(Part):
    """What a `Probe` looks at: `(n, candidates, features)`, from the likeliest candidate on."""

    def __call__(self, features: Mapping[str, Tensor], heat: Tensor) -> Tensor:
        """From the views' `features` and the `heat` map of a batch."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class PeakClues(Clues):
    """A `view`'s features at the `count` hottest positions, which stand in for a defect's mask."""

    view: str
    count: int

    def __call__(self, features: Mapping[str, Tensor], heat: Tensor) -> Tensor:
        maps = features[self.view]
        heat = rescale(heat, maps.shape[2:]).flatten(1)
        peaks = heat.topk(min(self.count, heat.shape[1])).indices
        return maps.flatten(2).gather(2, peaks[:, None].expand(-1, maps.shape[1], -1)).mT.float()


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeClues(Clues):
    """The features of some `views` of the whole image side by side, and any `summary` of it."""

    views: tuple[str, ...]
    summary: Features | None = None

    def __call__(self, features: Mapping[str, Tensor], heat: Tensor) -> Tensor:
        names = [*self.views, SUMMARY] if self.summary else self.views
        return torch.cat([features[name].float() for name in names], dim=1)[:, None]


@dataclass(frozen=True, eq=False, kw_only=True)
class RowClues(Clues):
    """A table's scaled row, with zeros for missing values."""

    view: str
    scaler: Scaler

    def __call__(self, features: Mapping[str, Tensor], heat: Tensor) -> Tensor:
        x = self.scaler(features[self.view])
        return torch.where(x.isnan(), 0, x)[:, None]


@dataclass(frozen=True, eq=False, kw_only=True)
class Probe(Part):
    """Evidence that a sample is like the known anomalies, in standard deviations of normal ones'.

    Parameters
    ----------
    mean, scale : Tensor of shape (features,)
        What standardises the clues.
    hidden : Tensor of shape (features + 1, units), optional
        The fixed weights and biases of a layer of random ReLUs, whose outputs join the clues.
    weight : Tensor
        Of a linear function of those.
    n_highest : int
        How many of the candidates' values are averaged.
    offset : float
        Subtracted from that mean.
    """

    mean: Tensor
    scale: Tensor
    hidden: Tensor | None
    weight: Tensor
    n_highest: int
    offset: float

    def expand(self, clues: Tensor) -> Tensor:
        """What the linear function takes."""
        x = (clues.to(self.mean.dtype) - self.mean) / self.scale
        if self.hidden is None:
            return x
        return torch.cat([x, (x @ self.hidden[:-1] + self.hidden[-1]).relu()], dim=-1)

    def __call__(self, clues: Tensor) -> Tensor:
        values = (self.expand(clues) * self.weight).sum(-1)
        return values.topk(min(self.n_highest, values.shape[1])).values.mean(1) - self.offset


@dataclass(frozen=True, eq=False, kw_only=True)
class KnownAnomalies(Part):
    """A factor that grows with the evidence of some probes.

    Parameters
    ----------
    clues : tuple of Clues
    probes : tuple of Probe
        One for each of those, once fitted.
    powers : tuple of float
        How far each probe is trusted.
    onset : float
        Evidence below about this counts for nothing, so that being unlike the known anomalies
        excuses no new kind.
    """

    clues: tuple[Clues, ...]
    probes: tuple[Probe, ...] = ()
    powers: tuple[float, ...] = ()
    onset: float

    def __call__(self, clues: tuple[Tensor, ...]) -> Tensor:
        return self.factor([probe(own) for probe, own in zip(self.probes, clues, strict=True)])

    def factor(self, evidence: list[Tensor]) -> Tensor:
        """From each probe's evidence."""
        terms = [power * self.counted(z) for power, z in zip(self.powers, evidence, strict=True)]
        return torch.stack(terms).sum(0).exp()

    def counted(self, evidence: Tensor) -> Tensor:
        """A smooth maximum of 0 and what lies beyond the onset."""
        beyond = 2 * (evidence.double() - self.onset)
        return (beyond.clamp(min=0) + (1 + (-beyond.abs()).exp()).log()) / 2
