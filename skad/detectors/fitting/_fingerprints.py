"""Knowing which rows an earlier fit has trained on."""

import numpy as np
from torch import Tensor

_FINGERPRINT_VALUES = 4096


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
