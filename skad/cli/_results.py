"""The outcome of a scoring run, and the figures that sum it up."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from skad._display import deviation
from skad.cli._files import Item
from skad.cli._wording import noun
from skad.detectors import AutoencoderDetector, Drift
from skad.inputs import Frame
from skad.scoring import Measurements, ProductName

# Why each file, or each frame of a video, could not be read.
Unreadable = Mapping[tuple[str, int | None], str]


@dataclass
class Results:
    detector: AutoencoderDetector
    X: Sequence[Item] | np.ndarray
    names: Sequence[str]
    scores: np.ndarray  # NaN for unreadable files
    classes: Sequence[str] = ()
    normal: str | None = None  # which of the classes
    unreadable: Unreadable = field(default_factory=dict)
    reasons: Sequence[str] = ()  # also of those that passed
    products: Sequence[ProductName] = ()  # if the detector has any
    drift: Drift | None = None

    @classmethod
    def of(
        cls,
        detector: AutoencoderDetector,
        X: Sequence[Item] | np.ndarray,
        names: Sequence[str],
        found: Measurements,
        is_read: np.ndarray | bool = True,
    ) -> Self:
        formula = detector._fitted().formula
        scores = np.where(is_read, formula.scores(found).double().numpy(), np.nan)
        reasons = formula.reasons(found, detector.error_mean_)
        products = formula.product_names(found).tolist() if formula.products else []
        return cls(detector, X, names, scores, reasons=reasons, products=products)

    def drift_in(self, found: Measurements) -> Drift | None:
        """That of the normal class if it is known, since anomalies are no drift."""
        among = self.is_scored if self.normal is None else self.is_normal
        reference = self.detector._reference
        if not (reference.unseen and among.any()):
            return None
        return reference.drift(self.detector._fitted().formula, found.take(torch.tensor(among)))

    def reason(self, row: int) -> str:
        """Why an image was flagged; empty if it was not."""
        return self.reasons[row] if self.reasons and self.flags[row] else ""

    @cached_property
    def frames(self) -> dict[int, Frame]:
        """The rows that come from videos."""
        return {row: item for row, item in enumerate(self.X) if isinstance(item, Frame)}

    @cached_property
    def flags(self) -> np.ndarray:
        return self.detector.is_anomalous(self.scores) & self.is_scored

    @cached_property
    def is_scored(self) -> np.ndarray:
        return ~np.isnan(self.scores)

    @cached_property
    def is_normal(self) -> np.ndarray:
        return self.in_class(self.normal)

    @cached_property
    def is_anomaly(self) -> np.ndarray:
        return self.is_scored & ~self.is_normal

    def in_class(self, name: str | None) -> np.ndarray:
        """A mask of the class's scored samples."""
        return np.array([own == name for own in self.classes]) & self.is_scored

    @property
    def headline(self) -> str:
        return f"{self.flags.sum():,} of {self.is_scored.sum():,} {noun(self.X)} flagged"

    @cached_property
    def auc(self) -> float:
        return self.auc_of(self.is_scored)

    def auc_of(self, among: np.ndarray) -> float:
        """How well the masked samples are told from the normal ones; NaN if either is missing."""
        anomalies = among & ~self.is_normal
        if not (anomalies.any() and self.is_normal.any()):
            return math.nan
        rows = anomalies | self.is_normal
        return float(roc_auc_score(anomalies[rows], deviation(self.detector, self.scores[rows])))
