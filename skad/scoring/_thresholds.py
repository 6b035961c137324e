"""From the scores of normal samples to a threshold."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from scipy.special import bdtrc, betaincinv
from sklearn.metrics import precision_recall_curve

from skad._parameters import Parameters

# Scores repeat to about this share. Below it, a spread is rounding and not a σ.
_LEAST_SPREAD = 1e-4
# Tukey's fences, in interquartile ranges above the upper quartile.
_OUTLYING, _FAR_OUT = 1.5, 3.0


@dataclass(frozen=True)
class Rule:
    """The threshold parameters of a detector."""

    n_sigma: float = Parameters.n_sigma
    tail: str = Parameters.tail
    false_alarm_rate: float | None = None
    contamination: float | Literal["auto"] | None = None
    confidence: float | None = None

    @classmethod
    def of(cls, params: Parameters) -> Self:
        return cls(
            params.n_sigma,
            params.tail,
            params.false_alarm_rate,
            params.contamination,
            params.confidence,
        )

    @property
    def n_needed(self) -> int:
        """The fewest reference scores with which `false_alarm_rate` can be met."""
        if self.false_alarm_rate is None:
            return 0
        if self.confidence is None:  # the least p-value is 1 / (n + 1)
            return math.ceil(1 / self.false_alarm_rate - 1e-9) - 1
        return math.ceil(math.log1p(-self.confidence) / math.log1p(-self.false_alarm_rate))

    def require(self, n_samples: int, n_given: int | None = None) -> None:
        """Raise unless `n_samples` reference scores will do, of `n_given` normal samples."""
        if n_samples >= self.n_needed:
            return
        wish = f"false_alarm_rate={self.false_alarm_rate}"
        wish += f" with confidence={self.confidence}" if self.confidence else ""
        among = f" of {n_given}" if n_given else ""
        raise ValueError(
            f"{wish} needs at least {self.n_needed} normal samples to set the threshold, but has "
            f"{n_samples}{among}. That is {self.n_needed - n_samples} more."
        )

    def rank(self, n_samples: int) -> int:
        """Which of `n_samples` reference scores, from the highest as 1, meets the rate."""
        assert self.false_alarm_rate is not None
        self.require(n_samples)
        rank = min(math.floor((n_samples + 1) * self.false_alarm_rate + 1e-9), n_samples)
        if self.confidence is None:
            return max(rank, 1)
        # The rate is met if at least that many reference scores lie in its top share.
        chances = bdtrc(np.arange(n_samples), n_samples, self.false_alarm_rate)
        return max(int((chances >= self.confidence).sum()), 1)


@dataclass(frozen=True)
class Threshold:
    """A sample is an anomaly if its `deviation` is above `limit`."""

    upper: float
    mean: float
    std: float
    two_sided: bool

    @classmethod
    def fit(cls, scores: np.ndarray, rule: Rule, everything: np.ndarray | None = None) -> Self:
        """From reference `scores`; a share of `contamination` is of `everything`, if given."""
        ordinary = inlier_weights(scores, _OUTLYING if rule.contamination == "auto" else _FAR_OUT)
        mean = float(np.average(scores, weights=ordinary))
        variance = float(np.average((scores - mean) ** 2, weights=ordinary))
        std = max(math.sqrt(variance), _LEAST_SPREAD * mean)
        sigma_rule = cls(mean + rule.n_sigma * std, mean, std, rule.tail == "both")
        if rule.false_alarm_rate is not None:
            limit = np.sort(sigma_rule.deviation(scores))[-rule.rank(len(scores))]
        elif rule.contamination not in (None, "auto"):
            deviations = sigma_rule.deviation(scores if everything is None else everything)
            limit = np.quantile(deviations, 1 - float(rule.contamination or 0))
        else:
            return sigma_rule
        return sigma_rule.with_limit(float(limit))

    @property
    def limit(self) -> float:
        return self.upper - self.mean if self.two_sided else self.upper

    def with_limit(self, limit: float) -> Self:
        return replace(self, upper=limit + self.mean if self.two_sided else limit)

    def deviation(self, scores: np.ndarray) -> np.ndarray:
        """What the threshold judges."""
        return np.abs(scores - self.mean) if self.two_sided else scores

    def flags(self, scores: np.ndarray) -> np.ndarray:
        return ~(self.deviation(scores) <= self.limit)  # so that NaN is never normal

    def p_values(self, scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
        n_below = np.searchsorted(np.sort(self.deviation(reference)), self.deviation(scores))
        return (1 + len(reference) - n_below) / (1 + len(reference))

    def with_best_f1(self, scores: np.ndarray, is_anomaly: np.ndarray) -> Self:
        """The limit with the best F1, halfway between two neighbouring samples."""
        precision, recall, levels = precision_recall_curve(is_anomaly, self.deviation(scores))
        f1 = (precision * recall / (precision + recall + 1e-30))[:-1]
        best = np.flatnonzero(f1 == f1.max())[-1]
        below = levels[best - 1] if best else 0.0
        return self.with_limit(float(below + levels[best]) / 2)

    def false_alarm_rate(self, reference: np.ndarray) -> tuple[float, float, float]:
        """The share of new normal samples that it will flag, and the ends of its 95% interval.

        Whatever the distribution, the share above the k-th highest of n is Beta(k, n + 1 - k).
        """
        deviations, n = self.deviation(reference), len(reference)
        is_at_limit = np.isclose(deviations, self.limit, rtol=1e-12, atol=0)
        n_above = int(((deviations > self.limit) & ~is_at_limit).sum())
        # The ranks that enclose the limit.
        first, last = n_above + int(is_at_limit.any()), n_above + 1
        low = betaincinv(first, n + 1 - first, 0.025) if first else 0
        high = betaincinv(last, n + 1 - last, 0.975) if last <= n else 1
        return (first + last) / 2 / (n + 1), float(low), float(high)


def inlier_weights(scores: np.ndarray, fence: float = _FAR_OUT) -> np.ndarray:
    """Weights of 1 for ordinary scores, which fall to 0 for those beyond Tukey's `fence`.

    One black frame would otherwise lift μ + 1.5σ above every defect. It goes by logarithms, since
    normal scores have a long tail.
    """
    logarithms = np.log(scores.clip(min=1e-30))
    lower, upper = np.quantile(logarithms, [0.25, 0.75], method="lower")
    # Scores that span orders of magnitude would put the fence beyond any outlier.
    spread = float(np.clip(upper - lower, 0.1, 1))
    spread += 1 / len(scores)  # a few can seem closer than they are
    excess = (logarithms - upper) / spread - fence
    return (1 - excess).clip(0, 1)
