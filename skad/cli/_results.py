"""The outcome of a scoring run, and the figures that sum it up."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from skad._display import deviation
from skad.detectors import AutoencoderDetector


@dataclass
class Results:
    detector: AutoencoderDetector
    X: Any
    names: Sequence[str]
    scores: np.ndarray  # NaN for unreadable files
    classes: Sequence[str]
    normal: str | None = None  # which of the classes
    unreadable: Mapping[str, str] = field(default_factory=dict)  # the reason for each name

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
        return f"{self.flags.sum():,} of {self.is_scored.sum():,} images flagged"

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


def share(flags: np.ndarray) -> str:
    return f"{flags.sum():,} of {len(flags):,} ({flags.mean():.1%})"
