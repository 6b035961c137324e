"""Choosing the normal samples that are kept out of training."""

import math

import numpy as np

from skad._warn import warn
from skad.detectors._parameters import Parameters
from skad.detectors._plan import holdout_fraction
from skad.detectors._threshold import require_samples, samples_needed

_MOST = 5000
_USABLE = 5


def holdout_size(n: int, params: Parameters) -> int:
    fraction, false_alarm_rate = holdout_fraction(params), params.false_alarm_rate
    if fraction == 0:
        if false_alarm_rate:
            raise ValueError("false_alarm_rate needs held-out samples: raise validation_fraction.")
        return 0
    if isinstance(fraction, str):
        size = min(max(round(0.1 * n), min(20, math.ceil(n / 4))), _MOST) if n >= 8 else 0
    else:
        size = min(max(round(fraction * n), 2), n - 2) if n >= 4 else 0
    if false_alarm_rate is not None:
        needed = samples_needed(false_alarm_rate)
        share = 0.5 if isinstance(fraction, str) else fraction
        if isinstance(fraction, str):
            # Only multiples of 1 / (size + 1) can be met, so the size is chosen to make it one.
            n_above = max(round((size + 1) * false_alarm_rate), 1)
            size = min(samples_needed(false_alarm_rate / n_above), max(n // 2, size))
        if size < needed:
            raise ValueError(
                f"false_alarm_rate={false_alarm_rate} needs at least {needed} held-out normal "
                f"samples, and so {math.ceil(needed / share)} in all, but there are {n}."
            )
    return size


def choose_holdout(
    size: int,
    trained: np.ndarray,
    groups: np.ndarray | None,
    params: Parameters,
    rng: np.random.Generator,
) -> np.ndarray:
    """A mask of about `size` rows, in whole groups, none of which has been `trained` on."""
    held_out = _draw(size, trained, groups, rng)
    size = int(held_out.sum())  # whole groups may have given fewer rows than were asked for
    if params.false_alarm_rate:
        require_samples(size, params.false_alarm_rate)
    if size < _USABLE and holdout_fraction(params) != 0:
        source = f"only {size} held-out samples" if size else "training errors, which run low"
        message = f"With {len(held_out)} normal samples, the threshold comes from {source}."
        warn(f"{message} Expect false alarms.")
    return held_out


def _draw(
    size: int, trained: np.ndarray, groups: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    n = len(trained)
    if size == 0:
        return np.zeros(n, bool)
    group_of = np.arange(n) if groups is None else np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(group_of)
    if len(sizes) < 2:
        raise ValueError("Holding out samples needs at least 2 groups, or validation_fraction=0.")
    order = rng.permutation(np.flatnonzero(np.bincount(group_of, trained) == 0))
    if sizes[order].sum() < 2:
        raise ValueError(
            "The detector has already trained on these rows, so they cannot set its threshold. "
            "Include its held-out rows or new ones, or set validation_fraction=0."
        )
    # A group that is most of the data is better trained on.
    order = order[np.argsort(sizes[order] > n / 2, kind="stable")]
    count = int(np.searchsorted(sizes[order].cumsum(), size)) + 1
    return np.isin(group_of, order[: min(count, len(sizes) - 1)])
