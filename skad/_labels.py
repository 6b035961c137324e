"""A detector trains on the normal rows only, and answers in the labels it was given."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils import assert_all_finite, column_or_1d

from skad._warn import warn

_USUAL_PAIRS = ({0, 1}, {1, -1})
_LEAST_NORMAL = 0.4  # with a smaller share of y, the usual normal label may well be the anomaly


@dataclass(frozen=True)
class Coding:
    """The two labels that a detector answers in."""

    normal: Any = 1
    anomaly: Any = -1
    lone: Any = None  # the only label that `fit` saw, if that did not tell the other

    @property
    def sign(self) -> int:
        """scikit-learn takes `decision_function` to be positive for the greater label."""
        return 1 if self.normal > self.anomaly else -1

    def labels(self, is_anomaly: np.ndarray) -> np.ndarray:
        return np.array([self.normal, self.anomaly])[is_anomaly.astype(int)]


def read_labels(
    y: Any,
    n_samples: int,
    normal_label: Any = "auto",
    *,
    known: Coding | None = None,
    training: bool = False,
) -> tuple[np.ndarray | None, Coding]:
    """Which rows are normal (None if `y` does not say), and the labels to answer in.

    `known` is the coding of an earlier fit. It holds if `y` has no other labels.
    """
    if y is None:
        return None, Coding()
    y = column_or_1d(y, warn=True)
    y = np.array(y.tolist()) if y.dtype == object and len(set(map(type, y))) == 1 else y
    if len(y) != n_samples:
        raise ValueError(f"X and y have inconsistent numbers of samples: {n_samples} and {len(y)}.")
    if y.dtype == object:
        raise ValueError("Unknown label type: y has missing values, or labels of mixed types.")
    assert_all_finite(y, input_name="y")
    values, counts = np.unique(y, return_counts=True)
    labels = values.tolist()

    if normal_label != "auto":
        normal = normal_label
    elif known and set(labels) <= {known.normal, known.anomaly}:
        normal = known.normal
    elif known and known.lone in labels and len(labels) == 2 and set(labels) not in _USUAL_PAIRS:
        normal = known.lone
    else:
        normal = _guess_normal(labels, counts, training)
    if normal is None:
        return None, Coding()
    if normal not in labels:
        if training or (len(labels) > 1 and isinstance(normal, str) != isinstance(labels[0], str)):
            raise ValueError(
                f"y has no normal samples: normal_label is {normal!r}, and y holds {labels[:10]}."
            )
        return np.zeros(len(y), bool), Coding()
    normal = labels[labels.index(normal)]  # in y's own type
    return y == normal, _coding(normal, labels)


def _guess_normal(labels: list[Any], counts: np.ndarray, training: bool) -> Any:
    if isinstance(labels[0], str | bytes):
        raise ValueError(
            f"y holds strings: say with normal_label which of {labels[:10]} is normal."
        )
    if set(labels) <= {1, -1} and not isinstance(labels[0], bool):
        if training and len(labels) == 2 and counts[1] < _LEAST_NORMAL * counts.sum():
            warn(
                f"Only {counts[1]} of {counts.sum()} labels are +1, which means normal, so only "
                "those samples are trained on. If +1 marks the anomalies, set normal_label=-1; "
                "otherwise normal_label=1 silences this."
            )
        return 1
    if set(labels) <= {0, 1}:
        if training and len(labels) == 2 and counts[0] < _LEAST_NORMAL * counts.sum():
            raise ValueError(
                f"Only {counts[0] / counts.sum():.0%} of y is {labels[0]}, which usually means "
                "normal. Say with normal_label which label is normal."
            )
        return 0
    majority = labels[int(counts.argmax())]
    if len(labels) > 2:
        warn(f"y was ignored: it has {len(labels)} classes. Set normal_label to use it.")
        return None
    if len(labels) == 2:
        warn(f"Taking the majority of y, {majority}, as normal. Set normal_label to be sure.")
    return majority


def _coding(normal: Any, labels: list[Any]) -> Coding:
    if len(labels) == 2:
        return Coding(normal, labels[1 - labels.index(normal)])
    if len(labels) == 1 and (isinstance(normal, bool) or normal in (0, -1)):
        return Coding(normal, type(normal)(normal != 1))  # the other label is plain to see
    return Coding(lone=normal if len(labels) == 1 else None)
