"""Dealing the normal samples into folds, or holding some out, so that they score as unseen."""

import math
from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import GroupKFold
from skorch.callbacks import LoadInitState, LRScheduler, ParamMapper

from skad._parameters import Parameters, named_callbacks
from skad._warn import warn
from skad.scoring import Rule

_FEWEST = 4  # samples that can be split


@dataclass(frozen=True)
class Split:
    """Masks over the rows of a fit. With neither folds nor held-out rows, training errors count.

    Attributes
    ----------
    folds : list of ndarray
        Each is scored by a throwaway fit on the other rows.
    held_out : ndarray
        Kept out of the detector's own training, in place of folds.
    """

    folds: list[np.ndarray]
    held_out: np.ndarray

    @property
    def is_unseen(self) -> bool:
        """Whether the reference rows are scored by networks that did not train on them."""
        return bool(self.folds or self.held_out.any())

    @property
    def reference(self) -> np.ndarray:
        """The rows whose scores set the threshold."""
        return np.any([self.held_out, *self.folds], axis=0) | (not self.is_unseen)


@dataclass(frozen=True, kw_only=True)
class Splitting:
    """Chooses a `Split`.

    Parameters
    ----------
    n_folds : int
    one_more_below : int
        Fewer samples get one more fold, so that each fit has enough of them.
    n_held_out : float
        From this many held-out scores on, more hardly steady a threshold. So once they are no more
        than `most_share` of the samples, one fit without them takes the place of the folds.
    most_share, least_share : float
        Of the samples that are held out.
    most_held_out : int
    """

    n_folds: int
    one_more_below: int
    n_held_out: float
    most_share: float
    least_share: float
    most_held_out: int

    def split(
        self,
        params: Parameters,
        groups: np.ndarray,
        products: np.ndarray,
        can_set_threshold: np.ndarray,
        seed: int,
        must_cross_fit: bool,
    ) -> Split:
        """Split the rows, with each group on one side and each product on both.

        Parameters
        ----------
        params : Parameters
        groups, products : ndarray
            For each row, numbers from 0.
        can_set_threshold : ndarray
            The rows that no earlier fit has trained on, and that were not picked as false alarms.
            Only groups of those can set the threshold.
        seed : int
        must_cross_fit : bool
            Make folds, whatever the size.
        """
        n, rule, fraction = len(groups), Rule.of(params), _validation_fraction(params)
        nothing = np.zeros(n, bool)
        if fraction == 0 or n < _FEWEST:
            _check_training_errors(params, n, fraction)
            return Split([], nothing)
        order = _shuffled_groups(groups, products, can_set_threshold, np.random.default_rng(seed))
        n_new = int(np.isin(groups, order).sum())
        if not groups.any():
            raise ValueError(
                "Holding out samples needs at least 2 groups, or validation_fraction=0."
            )
        if n_new < 2:
            raise ValueError(
                f"The detector has already trained on {n - n_new} of these {n} samples, or they "
                "are reviewed, and its threshold needs some others."
            )
        n_wanted = max(self.n_held_out, self.least_share * n, 5 * rule.n_needed)
        can_cross_fit = fraction == "auto" and not _is_steered(params)
        if must_cross_fit or (can_cross_fit and n_wanted > self.most_share * n):
            rule.require(n_new)
            n_folds = min(len(order), self.n_folds + (n < self.one_more_below))
            return Split(_deal(groups, products, order, n_folds), nothing)

        if isinstance(fraction, str):
            count = self._n_to_hold_out(min(n_wanted, self.most_share * n), n, rule)
        else:
            count = min(max(round(fraction * n), 2), n - 2)
        held_out = _hold_out(groups, order, count)
        rule.require(int(held_out.sum()), n)
        if held_out.sum() < 5:
            warn(
                f"The threshold comes from only {held_out.sum()} held-out samples. Expect false "
                "alarms."
            )
        return Split([], held_out)

    def _n_to_hold_out(self, wanted: float, n: int, rule: Rule) -> int:
        count = max(min(math.ceil(wanted), self.most_held_out), 2)
        rate = rule.false_alarm_rate
        if rate and not rule.confidence:
            # Only multiples of 1 / (count + 1) can be met, so the count makes the rate one.
            count = Rule(false_alarm_rate=rate / max(round((count + 1) * rate), 1)).n_needed
        return min(max(count, rule.n_needed), max(n // 2, 2))


def _shuffled_groups(
    groups: np.ndarray,
    products: np.ndarray,
    can_set_threshold: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The groups that can set the threshold, ordered so that any start has some of each product."""
    order = rng.permutation(np.flatnonzero(np.bincount(groups, ~can_set_threshold) == 0))
    product_of = np.zeros(groups.max() + 1, int)
    product_of[groups] = products
    places = np.empty(len(order))
    for product in np.unique(product_of[order]):
        is_own = product_of[order] == product
        count = is_own.sum()
        head_start = min(3, count // 3)  # so that a rare product has a few
        places[is_own] = (np.arange(count) + 0.5 - head_start) / count
    return order[np.argsort(places, kind="stable")]


def _deal(
    groups: np.ndarray, products: np.ndarray, order: np.ndarray, n_folds: int
) -> list[np.ndarray]:
    """Folds of about equal size within each product."""
    rank_of = np.full(groups.max() + 1, -1)
    rank_of[order] = np.arange(len(order))
    ranks, fold_of = rank_of[groups], np.full(len(groups), -1)
    for product in np.unique(products):
        rows = np.flatnonzero((products == product) & (ranks >= 0) & (fold_of < 0))
        n_groups = len(np.unique(ranks[rows]))
        if n_groups == len(rows) or n_groups < 2:  # GroupKFold takes seconds over 100,000 groups
            folds = np.unique(ranks[rows], return_inverse=True)[1]
        else:
            folds = np.empty(len(rows), int)
            splits = GroupKFold(min(n_folds, n_groups)).split(rows, groups=ranks[rows])
            for fold, (_, test) in enumerate(splits):
                folds[test] = fold
        # By group, since one may span several products.
        fold_of_group = np.full(len(rank_of), -1)
        fold_of_group[groups[rows]] = (folds + product) % n_folds
        fold_of = np.maximum(fold_of, fold_of_group[groups])
    return [fold_of == fold for fold in np.unique(fold_of[fold_of >= 0])]


def _hold_out(groups: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """The first groups in `order` that make up `count` rows, but never all."""
    sizes = np.bincount(groups)
    # A group that is most of the data is better trained on.
    order = order[np.argsort(sizes[order] > len(groups) / 2, kind="stable")]
    n_groups = int(np.searchsorted(sizes[order].cumsum(), count)) + 1
    return np.isin(groups, order[: min(n_groups, len(sizes) - 1)])


def _check_training_errors(params: Parameters, n: int, fraction: float | str) -> None:
    """Raise if the parameters need held-out samples."""
    if params.false_alarm_rate and n >= _FEWEST:
        raise ValueError("false_alarm_rate needs held-out samples: raise validation_fraction.")
    if params.false_alarm_rate:
        raise ValueError(f"false_alarm_rate needs at least {_FEWEST} normal samples, not {n}.")
    if _watches_validation(params):
        raise ValueError(
            "A callback monitors the held-out loss, but no samples are held out. Raise "
            "validation_fraction, or give it monitor='train_loss'."
        )
    if fraction != 0:
        warn(f"With {n} normal samples, the threshold comes from training errors, which run low.")


def _validation_fraction(params: Parameters) -> float | str:
    """The thesis takes its threshold from training errors."""
    if params.preset and params.validation_fraction == "auto" and not _watches_validation(params):
        return 0
    return params.validation_fraction


def _watches_validation(params: Parameters) -> bool:
    monitors = [getattr(each, "monitor", "") for _, each in named_callbacks(params.callbacks)]
    return any(str(monitor).startswith("valid") for monitor in monitors)


def _is_steered(params: Parameters) -> bool:
    """Whether callbacks change the training, so that fits without them cannot stand in for it."""
    return any(
        isinstance(callback, LRScheduler | ParamMapper | LoadInitState)
        or hasattr(callback, "monitor")
        for _, callback in named_callbacks(params.callbacks)
    )
