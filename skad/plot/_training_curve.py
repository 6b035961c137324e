"""The loss, epoch by epoch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from skad._display import axes_or_new, require_fitted
from skad.detectors import AutoencoderDetector

_CURVES = {"train_loss": "Training", "valid_loss": "Held out"}


@dataclass(eq=False, repr=False)
class TrainingCurveDisplay:
    """The loss on the training samples and on the held-out ones, for each epoch.

    Parameters
    ----------
    history : sequence of dict
        A detector's `history_`.

    Attributes
    ----------
    figure_, ax_ : matplotlib Figure and Axes
    """

    history: Sequence[Mapping[str, Any]]

    @classmethod
    def from_estimator(cls, detector: AutoencoderDetector, *, ax: Any = None) -> Self:
        """Draw the `history_` of a fitted detector."""
        require_fitted(detector)
        return cls(detector.history_).plot(ax=ax)

    def plot(self, *, ax: Any = None) -> Self:
        """Draw on `ax`, or on a new figure."""
        ax = axes_or_new(ax)
        for key, label in _CURVES.items():
            if points := [(row["epoch"], row[key]) for row in self.history if key in row]:
                ax.plot(*zip(*points, strict=True), marker=".", label=label)
        ax.set(xlabel="Epoch", ylabel="Loss", yscale="log")
        ax.locator_params(axis="x", integer=True)
        ax.legend()
        self.figure_, self.ax_ = ax.figure, ax
        return self
