"""Choosing the normal samples that set the threshold, and keeping them out of training."""

import math
from dataclasses import dataclass

import numpy as np
from skorch.callbacks import LoadInitState, LRScheduler, ParamMapper

from skad._parameters import Parameters, named_callbacks
from skad._warn import warn
from skad.training._copies import among, find_originals, linked
from skad.training._outliers import far_from_the_rest
from skad.training._reading import TrainingData

_CROSS_FIT_BELOW, _FOUR_FOLDS_BELOW = 100, 16
_FEWEST_NEW = 20  # samples that a warm start needs for its threshold
_USUAL, _MOST_HELD_OUT, _FEWEST = 20, 5000, 4


@dataclass(frozen=True)
class Split:
    """Masks over the rows of a fit."""

    usable: np.ndarray  # all but the gross outliers
    held_out: np.ndarray  # kept out of the detector's training
    folds: list[np.ndarray]  # if none is: each is scored by a fit on the other rows
    reference: np.ndarray  # whose errors set the threshold: one of each set of copies
    starts_over: bool = False  # in a warm start, the folds train from scratch

    @property
    def training(self) -> np.ndarray:
        return self.usable & ~self.held_out

    @property
    def is_unseen(self) -> bool:
        return bool(self.folds or self.held_out.any())


def split_rows(
    data: TrainingData,
    groups: np.ndarray | None,
    known: np.ndarray,
    n_reference: int,
    rng: np.random.Generator,
) -> Split:
    """Earlier fits have trained on the `known` fingerprints, and held out `n_reference` rows."""
    params, n = data.params, len(data.prints)
    usable, originals = np.ones(n, bool), np.arange(n)
    if not data.form.is_table:
        usable = ~far_from_the_rest(data.thumbnails)
    if not data.rows_recur:
        reach = data.scorer.views[0].copy_reach if groups is None else 0
        originals = find_originals(data.prints, data.thumbnails, reach)
    trained = among(data.prints, known)
    least = min(n_reference, _FEWEST_NEW) if params.validation_fraction == "auto" else 0
    # With all the earlier rows at hand, folds can start from scratch and need no new ones.
    starts_over = bool((~trained).sum() < least and trained.sum() == len(known))
    trained &= not starts_over
    return _choose(params, usable, originals, groups, trained, least, rng, starts_over)


def _choose(
    params: Parameters,
    usable: np.ndarray,
    originals: np.ndarray,
    groups: np.ndarray | None,
    trained: np.ndarray,
    least: int,
    rng: np.random.Generator,
    starts_over: bool,
) -> Split:
    """Copies, which share a number in `originals`, and `groups` each stay on one side.

    Rows that an earlier fit has `trained` on cannot set the threshold; `least` others must.
    """
    group_of = _joined(originals, groups)
    distinct = np.zeros_like(usable)
    distinct[np.flatnonzero(usable)[np.unique(originals[usable], return_index=True)[1]]] = True
    nothing, n, rate = np.zeros_like(usable), int(distinct.sum()), params.false_alarm_rate
    if _fraction(params) == 0 or n < _FEWEST:
        if rate and n >= _FEWEST:
            raise ValueError("false_alarm_rate needs held-out samples: raise validation_fraction.")
        require_samples(0, rate, n)
        if _watches_validation(params):
            raise ValueError(
                "A callback monitors the held-out loss, but no samples are held out. Raise "
                "validation_fraction, or give it monitor='train_loss'."
            )
        if _fraction(params) != 0:
            warn(
                f"With {n} normal samples, the threshold comes from training errors, which run low."
            )
        return Split(usable, nothing, [], distinct)

    sizes = np.bincount(group_of, distinct)
    if np.count_nonzero(sizes) < 2:
        raise ValueError("Holding out samples needs at least 2 groups, or validation_fraction=0.")
    order = rng.permutation(np.flatnonzero((np.bincount(group_of, trained) == 0) & (sizes > 0)))
    if (n_new := int(sizes[order].sum())) < max(least, 2):
        raise ValueError(
            f"The detector has already trained on all but {n_new} of these samples, and its "
            f"threshold needs {max(least, 2)} that it has not. Add new ones, or pass all of its "
            "earlier samples too."
        )
    wanted = max(_n_held_out(params, n), least)
    is_small = n < _CROSS_FIT_BELOW or wanted > n / 4
    if starts_over or (is_small and _fraction(params) == "auto" and not _is_steered(params)):
        # Dealt from the largest down, so that the folds come out about even.
        order = order[np.argsort(-sizes[order], kind="stable")]
        count = min(len(order), 4 if n < _FOUR_FOLDS_BELOW else 3)
        folds = [np.isin(group_of, order[at::count]) & usable for at in range(count)]
        require_samples(n_new, rate)
        return Split(usable, nothing, folds, distinct & np.isin(group_of, order), starts_over)

    if _fraction(params) == "auto":
        wanted = min(wanted, max(n // 2, least))
    # A group that is most of the data is better trained on.
    order = order[np.argsort(sizes[order] > n / 2, kind="stable")]
    count = int(np.searchsorted(sizes[order].cumsum(), wanted)) + 1
    held_out = np.isin(group_of, order[: min(count, np.count_nonzero(sizes) - 1)]) & usable
    require_samples(size := int((held_out & distinct).sum()), rate, n)
    if size < 5:
        warn(f"The threshold comes from only {size} held-out samples. Expect false alarms.")
    return Split(usable, held_out, [], held_out & distinct)


def require_samples(n: int, false_alarm_rate: float | None, given: int | None = None) -> None:
    if false_alarm_rate and n < (needed := _samples_needed(false_alarm_rate)):
        raise ValueError(
            f"false_alarm_rate={false_alarm_rate} needs at least {needed} normal samples to set "
            f"the threshold, copies aside, but has {n}{f' of {given}' if given else ''}."
        )


def _samples_needed(false_alarm_rate: float) -> int:
    """The fewest samples whose least p-value, 1 / (n + 1), reaches the rate."""
    return math.ceil(1 / false_alarm_rate - 1e-9) - 1


def _n_held_out(params: Parameters, n: int) -> int:
    fraction, rate = _fraction(params), params.false_alarm_rate
    if not isinstance(fraction, str):
        return min(max(round(fraction * n), 2), n - 2)
    size = min(max(round(0.1 * n), min(_USUAL, math.ceil(n / 4)), 2), _MOST_HELD_OUT)
    # Only multiples of 1 / (size + 1) can be met, so the size is chosen to make the rate one.
    return _samples_needed(rate / max(round((size + 1) * rate), 1)) if rate else size


def _fraction(params: Parameters) -> float | str:
    is_thesis = params.preset and params.validation_fraction == "auto"
    return 0 if is_thesis and not _watches_validation(params) else params.validation_fraction


def _callbacks(params: Parameters) -> list[object]:
    return [callback for _, callback in named_callbacks(params.callbacks)]


def _watches_validation(params: Parameters) -> bool:
    return any(str(getattr(cb, "monitor", "")).startswith("valid") for cb in _callbacks(params))


def _is_steered(params: Parameters) -> bool:
    """Whether callbacks change the training, so that fits without them cannot stand in for it."""
    steering = LRScheduler | ParamMapper | LoadInitState
    return any(isinstance(cb, steering) or hasattr(cb, "monitor") for cb in _callbacks(params))


def _joined(originals: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    originals = np.unique(originals, return_inverse=True)[1]
    if groups is None:
        return originals
    group_of, n = np.unique(groups, return_inverse=True)[1], len(originals)
    joined = linked(group_of, n + originals, 2 * n)[group_of]
    # A frame that every video has, such as a black one, must not make them all one group.
    return (
        joined if np.bincount(joined).max() <= max(n / 2, np.bincount(group_of).max()) else group_of
    )
