"""Choosing the normal samples that are kept out of training."""

import math
import warnings

import numpy as np
from torch import Tensor

from skad.detectors._threshold import require_samples, samples_needed

_MOST = 5000
_USABLE = 5
_FINGERPRINT_VALUES = 4096


def holdout_size(n: int, fraction: float | str, false_alarm_rate: float | None) -> int:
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


def check_holdout(held_out: np.ndarray, false_alarm_rate: float | None) -> None:
    """Whole groups may have given fewer rows than were asked for."""
    size = int(held_out.sum())
    if false_alarm_rate:
        require_samples(size, false_alarm_rate)
    if size < _USABLE:
        source = f"only {size} held-out samples" if size else "training errors, which run low"
        message = f"With {len(held_out)} normal samples, the threshold comes from {source}."
        warnings.warn(f"{message} Expect false alarms.", UserWarning, stacklevel=5)


def choose_holdout(
    size: int, trained: np.ndarray, groups: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """A mask of about `size` rows, in whole groups, none of which has been `trained` on."""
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


def fingerprints(batch: Tensor) -> np.ndarray:
    """32 bits for each sample, by which a warm start knows it again in any order and dtype."""
    flat = batch.movedim(1, -1).flatten(1)
    step = (flat.shape[1] // _FINGERPRINT_VALUES) | 1
    step += 2 * (step % 3 == 0)  # odd and no multiple of 3, so that it meets every channel
    bits = flat[:, ::step].float().contiguous().numpy().view(np.uint32).astype(np.uint64)
    mixers = np.arange(1, bits.shape[1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixers = (mixers ^ mixers >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) | np.uint64(1)
    return (bits @ mixers >> np.uint64(32)).astype(np.uint32)


def among(prints: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which `prints` are in the sorted `known`. One known twice covers two copies, not three."""
    order = np.argsort(prints, kind="stable")
    ordered = prints[order]
    copy_number = np.arange(len(prints)) - np.searchsorted(ordered, ordered)
    n_known = np.searchsorted(known, ordered, "right") - np.searchsorted(known, ordered)
    return (copy_number < n_known)[np.argsort(order)]
