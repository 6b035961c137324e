"""Recognising the samples that a detector has trained on."""

import math

import numpy as np
from torch import Tensor

_MOST_VALUES = 4096


def fingerprints(batch: Tensor) -> np.ndarray:
    """32 bits for each sample, by which it is known again in any order and dtype.

    Saved detectors hold these, so the function must never change.
    """
    flat = batch.movedim(1, -1).flatten(1)
    step = (flat.shape[1] // _MOST_VALUES) | 1
    step += 2 * (step % 3 == 0)  # odd and no multiple of 3, so that it meets every channel
    bits = flat[:, ::step].float().contiguous().numpy().view(np.uint32).astype(np.uint64)
    mixers = np.arange(1, bits.shape[1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixers = (mixers ^ mixers >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) | np.uint64(1)
    return (bits @ mixers >> np.uint64(32)).astype(np.uint32)


def were_trained_on(new: np.ndarray, trained: np.ndarray, may_recur: bool) -> np.ndarray:
    """Which of the `new` fingerprints are of the samples that have the `trained` ones.

    The rows of a table `may_recur` by chance, as often as the trained ones did among themselves.
    So they count as trained on only if clearly more of them match.
    """
    matches = np.isin(new, trained)
    if not may_recur or not matches.any():
        return matches
    counts = np.unique(trained, return_counts=True)[1]
    chance = counts[counts > 1].sum() / len(trained)
    margin = 3 * math.sqrt(chance * (1 / len(new) + 2 / len(trained)))
    return matches & (matches.mean() > chance + margin)
