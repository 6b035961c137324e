"""Cross-validation that trains on normal rows only."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import check_consistent_length, check_random_state

from skad._labels import read_labels
from skad._warn import warn


class NoveltySplit(BaseCrossValidator):
    """K folds of the normal rows; each validates beside all the anomalies.

    No group is ever on both sides. Groups that hold anomalies are never trained on, unless that
    would cost most of the normal rows, as when every driver has both kinds. Each fold then
    validates on its own groups' anomalies, and on those of groups without normal rows.

    Parameters
    ----------
    n_splits : int, default 5
    normal_label : label or "auto"
        As for the detectors.
    random_state : int, default 0
        Shuffles the rows, or the groups.

    Examples
    --------
    >>> from skad.model_selection import NoveltySplit
    >>> y = [1, 1, 1, 1, -1]
    >>> [(len(train), test[-1].item()) for train, test in NoveltySplit(2).split(y, y)]
    [(2, 4), (2, 4)]
    """

    __metadata_request__split = {"groups": True}  # noqa: RUF012 (scikit-learn's own convention)

    def __init__(self, n_splits: int = 5, *, normal_label: Any = "auto", random_state: Any = 0):
        self.n_splits, self.normal_label, self.random_state = n_splits, normal_label, random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def split(
        self, X: Any, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the training and the validation rows of each fold."""
        if not isinstance(self.n_splits, Integral) or self.n_splits < 2:
            raise ValueError(f"n_splits must be an integer of at least 2, not {self.n_splits!r}.")
        check_consistent_length(X, y, groups)
        n = X.shape[0] if hasattr(X, "shape") else len(X)  # a sparse matrix has no length
        is_normal = self._normal_rows(y, n)
        group_of = np.arange(n) if groups is None else np.unique(groups, return_inverse=True)[1]
        n_normal = np.bincount(group_of, is_normal)
        clean = n_normal * (np.bincount(group_of, ~is_normal) == 0)
        if np.count_nonzero(clean) >= self.n_splits and 2 * clean.sum() >= n_normal.sum():
            n_normal = clean
        fold_of = self._deal(n_normal)[group_of]
        for fold in range(self.n_splits):
            validates = (fold_of == fold) | (fold_of < 0)
            yield np.flatnonzero(is_normal & ~validates), np.flatnonzero(validates)

    def _normal_rows(self, y: Any, n: int) -> np.ndarray:
        try:
            is_normal, coding = read_labels(y, n, self.normal_label, training=True)
        except ValueError as error:
            raise ValueError(f"{error} NoveltySplit has a normal_label of its own.") from None
        if y is None:
            return np.ones(n, bool)
        if is_normal is None:
            raise ValueError("y has many classes: give NoveltySplit a normal_label.")
        if coding.sign != read_labels([coding.normal], 1, coding.normal)[1].sign:
            warn(
                f"A detector that sees only {coding.normal!r} answers in +1/-1. If you score with "
                "scikit-learn's 'roc_auc' or the like, it reads these labels backwards: recode y "
                "as +1/-1. The default scoring and skad's scorers are right."
            )
        return is_normal

    def _deal(self, sizes: np.ndarray) -> np.ndarray:
        """Each group's fold, or -1 for a group that always validates."""
        order = check_random_state(self.random_state).permutation(np.flatnonzero(sizes))
        if len(order) < self.n_splits:
            raise ValueError(
                f"n_splits={self.n_splits} is more than the {len(order)} normal rows or groups."
            )
        # Dealt from the largest down, so that the folds come out about even.
        order = order[np.argsort(-sizes[order], kind="stable")]
        fold_of = np.full(len(sizes), -1)
        fold_of[order] = np.arange(len(order)) % self.n_splits
        return fold_of
