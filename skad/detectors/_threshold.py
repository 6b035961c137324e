"""From errors on normal samples to a threshold."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skad.training import gross_outliers, require_samples

# Scores repeat to about this share. Below it, a spread is rounding and not a σ.
_LEAST_SPREAD = 1e-4


@dataclass(frozen=True)
class Rule:
    """The threshold parameters of a detector."""

    n_sigma: float
    tail: str
    false_alarm_rate: float | None
    contamination: float | None

    @classmethod
    def of(cls, detector: Any) -> "Rule":
        return cls(
            detector.n_sigma, detector.tail, detector.false_alarm_rate, detector.contamination
        )


@dataclass(frozen=True)
class Reference:
    """The errors that thresholds come from."""

    errors: np.ndarray  # of normal samples
    peaks: np.ndarray  # the maxima of their heat maps
    unseen: bool  # False if they were trained on
    all_errors: np.ndarray | None = None  # of all rows given to `fit`, for `contamination`

    @classmethod
    def of(
        cls, measures: np.ndarray, rule: Rule, unseen: bool, all_errors: np.ndarray | None = None
    ) -> tuple["Reference", np.ndarray]:
        """From errors and peaks, without the gross outliers; and a mask of those."""
        outliers = gross_outliers(measures[:, 0])
        kept = measures[~outliers]
        if rule.false_alarm_rate:  # they keep their rank, which is all that the rate goes by
            kept = np.where(outliers[:, None], kept.max(0), measures)
        errors, peaks = np.array(kept.T, float)
        return cls(errors, peaks, unseen, all_errors), outliers

    def thresholds(self, rule: Rule) -> tuple["Threshold", float]:
        """The threshold on scores, and the one on heat maps."""
        if rule.false_alarm_rate:
            self.require_unseen("false_alarm_rate")
        on_maps = Threshold.fit(self.peaks, replace(rule, tail="upper")).upper
        return Threshold.fit(self.errors, rule, self.all_errors), on_maps

    def require_unseen(self, user: str) -> None:
        if not self.unseen:
            raise ValueError(
                f"{user} needs held-out samples, but this detector has only training errors. "
                "Calibrate it on new normal samples, or fit with a validation_fraction above 0."
            )


@dataclass(frozen=True)
class Threshold:
    """A sample is an anomaly if its `deviation` is above `limit`."""

    upper: float
    mean: float
    std: float
    two_sided: bool

    @classmethod
    def fit(
        cls, errors: np.ndarray, rule: Rule, everything: np.ndarray | None = None
    ) -> "Threshold":
        mean = float(errors.mean())
        std = max(float(errors.std()), _LEAST_SPREAD * mean)
        sigma_rule = cls(mean + rule.n_sigma * std, mean, std, rule.tail == "both")
        if rule.false_alarm_rate is not None:
            limit = _conformal_limit(sigma_rule.deviation(errors), rule.false_alarm_rate)
        elif rule.contamination is not None:
            deviation = sigma_rule.deviation(errors if everything is None else everything)
            limit = float(np.quantile(deviation, 1 - rule.contamination))
        else:
            return sigma_rule
        return cls(limit + mean * sigma_rule.two_sided, mean, std, sigma_rule.two_sided)

    @property
    def limit(self) -> float:
        return self.upper - self.mean if self.two_sided else self.upper

    def deviation(self, errors: Any) -> Any:
        """What the threshold judges, of an array or a tensor of errors."""
        return abs(errors - self.mean) if self.two_sided else errors

    def flags(self, errors: Any) -> Any:
        return ~(self.deviation(errors) <= self.limit)  # so that NaN is never normal

    def p_values(self, errors: np.ndarray, reference: np.ndarray) -> np.ndarray:
        below = np.searchsorted(np.sort(self.deviation(reference)), self.deviation(errors))
        return (1 + len(reference) - below) / (1 + len(reference))

    def best_f1(self, errors: np.ndarray, is_anomaly: np.ndarray) -> float:
        """The `upper` with the best F1, halfway between two neighbouring samples."""
        levels, level_of = np.unique(-self.deviation(errors), return_inverse=True)
        found = np.bincount(level_of, is_anomaly).cumsum()
        best = int((found / (np.bincount(level_of).cumsum() + is_anomaly.sum())).argmax())
        below = -levels[best + 1] if best + 1 < len(levels) else 0.0
        return float(below - levels[best]) / 2 + self.mean * self.two_sided


def _conformal_limit(deviation: np.ndarray, rate: float) -> float:
    require_samples(len(deviation), rate)
    n_above = math.floor((len(deviation) + 1) * rate + 1e-9)
    return float(np.sort(deviation)[-min(max(n_above, 1), len(deviation))])
