"""The scores of normal samples, which thresholds, p-values and drift are measured against."""

import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.stats import mannwhitneyu

from skad.scoring._factors import Reason
from skad.scoring._scorer import Formula, Measurements
from skad.scoring._thresholds import Rule, Threshold

_MOST_SIGNAL_ROWS = 1000
_SET_ASIDE = 0.1  # the highest share of a batch, so that a few anomalies are no drift
_SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class Drift:
    """Whether a batch as a whole has moved away from the normal samples.

    Attributes
    ----------
    p_value : float
        At most the chance of so great a move in a batch of normal samples. Act below about 0.01.
    ratio : float
        The batch's median score over theirs.
    reason : str
        What has moved the most, as in `Inspection.reasons`. Empty unless `p_value` is below 0.01.
    """

    p_value: float
    ratio: float
    reason: str


@dataclass(frozen=True)
class Reference:
    """The scores that thresholds come from.

    Attributes
    ----------
    errors : ndarray
        The scores of normal samples.
    peaks : ndarray
        The maxima of their heat maps.
    unseen : bool
        False if the networks that gave them had trained on those samples.
    all_errors : ndarray, optional
        The final scores of all the rows of the fit, of which `contamination` flags its share.
    signals : dict of ndarray
        `Formula.signals` of some of the samples.
    """

    errors: np.ndarray
    peaks: np.ndarray
    unseen: bool
    all_errors: np.ndarray | None = None
    signals: dict[Reason, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, formula: Formula, found: Measurements, scores: np.ndarray, unseen: bool) -> Self:
        """From the measurements of normal samples, with the peaks of their heat maps."""
        peaks = formula.heat_maps(found)[:, 0].double().numpy()
        step = math.ceil(len(scores) / _MOST_SIGNAL_ROWS)
        signals = {
            reason: values[::step].float().numpy()
            for reason, values in formula.signals(found).items()
        }
        return cls(scores, peaks, unseen, signals=signals)

    def thresholds(self, rule: Rule) -> tuple[Threshold, float]:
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

    def drift(self, formula: Formula, found: Measurements) -> Drift:
        """Test the score and each signal of a batch for a rise, with Bonferroni's correction."""
        scores = formula.scores(found).double().numpy()
        usual = float(np.median(self.errors))
        tests: list[tuple[float, float, str]] = []  # each one's p-value, rise and reason
        for reason, values in formula.signals(found).items():
            if reason in self.signals:
                pairs = zip(values.numpy().T, self.signals[reason].T, strict=True)
                tests += [(*_test_for_rise(new, old), reason) for new, old in pairs]
        commonest = statistics.mode(formula.reasons(found, usual))
        tests.append((_test_for_rise(scores, self.errors)[0], 0.0, commonest))
        p_value = min(min(tests)[0] * len(tests), 1.0)
        significant = [test for test in tests if test[0] * len(tests) < _SIGNIFICANCE]
        cause = max(significant, key=lambda test: test[1])[2] if significant else ""
        return Drift(p_value, float(np.median(scores)) / max(usual, 1e-30), cause)


def _test_for_rise(new: np.ndarray, old: np.ndarray) -> tuple[float, float]:
    """The p-value of a rank test, and the rise of the median in interquartile ranges."""
    kept = np.sort(new)[: len(new) - math.floor(_SET_ASIDE * len(new))]
    p_value = mannwhitneyu(kept, old, alternative="greater", method="asymptotic").pvalue
    lower, median, upper = np.quantile(old, [0.25, 0.5, 0.75])
    rise = (np.median(new) - median) / (upper - lower + 1e-12)
    return float(np.nan_to_num(p_value, nan=1)), float(rise)
