"""Scores by class, against the threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils import check_consistent_length, column_or_1d

from skad._display import axes_or_new, bin_edges, bounds, require_fitted
from skad.detectors import AutoencoderDetector


@dataclass(eq=False, repr=False)
class ScoreDistributionDisplay:
    """A histogram of the anomaly scores of each class, with the threshold.

    Parameters
    ----------
    scores : ndarray
        From `anomaly_score`.
    thresholds : sequence of float
        The threshold, or both bounds of a two-sided one.
    classes : ndarray, optional
        A label or name for each score.

    Attributes
    ----------
    figure_, ax_ : matplotlib Figure and Axes
    """

    scores: np.ndarray
    thresholds: Sequence[float]
    classes: np.ndarray | None = None

    @classmethod
    def from_estimator(
        cls, detector: AutoencoderDetector, X: Any, y: Any = None, *, ax: Any = None
    ) -> Self:
        """Score `X`, and draw a histogram for each value in `y`."""
        require_fitted(detector)
        scores = detector.anomaly_score(X)
        check_consistent_length(scores, y)
        return cls(scores, bounds(detector), None if y is None else column_or_1d(y)).plot(ax=ax)

    def plot(self, *, ax: Any = None) -> Self:
        """Draw on `ax`, or on a new figure."""
        ax = axes_or_new(ax)
        edges, is_logarithmic = bin_edges(self.scores, self.thresholds)
        classes = np.full(len(self.scores), "All") if self.classes is None else self.classes
        for name in np.unique(classes):
            # Shares, since counts would hide a rare class, which anomalies usually are.
            counts = np.histogram(self.scores[classes == name], edges)[0]
            label = f"{name} (n={counts.sum():,})".replace("$", r"\$")
            ax.stairs(counts / counts.sum(), edges, fill=True, alpha=0.55, label=label)
        lines = [ax.axvline(bound, color="black", linestyle="--") for bound in self.thresholds]
        lines[-1].set_label("Threshold")
        ax.set(xlabel="Anomaly score", ylabel="Share of the class")
        ax.set_xscale("log" if is_logarithmic else "linear")
        ax.legend()
        self.figure_, self.ax_ = ax.figure, ax
        return self
