"""Recognising samples: those that were trained on, and copies of one another."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

_FINGERPRINT_VALUES = 4096
THUMBNAIL_SIDE = 12
_MOST_NEAR_COPIES, _FEWEST_ORIGINALS = 24, 8
_MOST_COMPARED, _PROBES = 20_000, 200


def fingerprints(batch: Tensor) -> np.ndarray:
    """32 bits for each sample, by which it is known again in any order and dtype."""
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


def thumbnails(batch: Tensor) -> np.ndarray:
    """At most 144 numbers for each sample. Averaging takes away most of a copy's noise."""
    side = THUMBNAIL_SIDE if batch.ndim == 4 else THUMBNAIL_SIDE**2
    size = [min(side, length) for length in batch.shape[-batch.ndim // 2 :]]
    if batch.ndim == 4:
        return F.interpolate(batch.float(), size, mode="area").mean(1).flatten(1).numpy()
    return (
        F.interpolate(batch[:, None].float(), size, mode="area")[:, 0].nan_to_num(0, 0, 0).numpy()
    )


def recur_by_chance(sketches: np.ndarray) -> bool:
    """Whether the columns have so few values that two samples may be equal without being copies."""
    columns = sketches[:: max(1, len(sketches) // 500)].T
    counts = (np.unique(column, return_counts=True)[1] for column in columns)
    log_chance = sum(math.log(np.square(count / count.sum()).sum()) for count in counts)
    return math.log(len(sketches)) + log_chance > math.log(1e-3)


def find_originals(prints: np.ndarray, sketches: np.ndarray, reach: float) -> np.ndarray:
    """A number for each sample, which it shares with its copies.

    With a `reach`, noisy ones count too. They differ by less than that many standard deviations
    in every value, or else about evenly in all.
    """
    _, first, original = np.unique(prints, return_index=True, return_inverse=True)
    # Numbered in the rows' order, so that a seed gives the same split whatever their values.
    first, original = np.unique(first[original], return_inverse=True)
    alone = len(first) + np.arange(len(prints))
    if reach and len(first) <= _MOST_COMPARED:
        original = _near_copies(sketches[first], reach)[original]
    # What makes up much of the data is the normal state itself.
    return np.where(np.bincount(original)[original] > max(len(prints) / 4, 2), alone, original)


def linked(rows: np.ndarray, others: np.ndarray, n: int) -> np.ndarray:
    """Numbers the sets that `n` items form, once each of `rows` is tied to one of `others`."""
    ties = coo_array((np.ones(len(rows), bool), (rows, others)), (n, n))
    return connected_components(ties, directed=False)[1]


def _near_copies(sketches: np.ndarray, reach: float) -> np.ndarray:
    """Copies lie within a gap: a sample's next neighbour is much further than its last copy."""
    n, alone = len(sketches), np.arange(len(sketches))
    if (most := min(_MOST_NEAR_COPIES, n // _FEWEST_ORIGINALS)) < 2:
        return alone
    points = torch.from_numpy(
        (sketches - sketches.mean(0, float)) / (sketches.std(0, float) + 1e-30)
    )

    def ties(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = [
            torch.cdist(part, points).topk(most + 1, largest=False)
            for part in points[rows].split(256)
        ]
        distances, neighbours = (torch.cat(column).numpy() for column in zip(*parts, strict=True))
        jumps, ranks = np.diff(np.log(distances[:, 1:] + 1e-6)), np.arange(1, most)
        # Among independent samples, rank × jump is exponential, and larger in fewer dimensions.
        chance = 7 * np.median(ranks * jumps) / ranks
        jumps = jumps * (jumps > np.maximum(chance, math.log(1.6)))
        n_copies = (jumps.argmax(1) + 1) * jumps.any(1)
        last = points[neighbours[np.arange(len(rows)), n_copies]]
        changes = (points[rows] - last).abs().numpy()
        n_copies *= changes.max(1) < np.maximum(reach, 5 * changes.mean(1))
        return np.repeat(rows, n_copies + 1), neighbours[np.arange(most + 1) <= n_copies[:, None]]

    probes = np.random.default_rng(0).permutation(n)[:_PROBES]
    if (np.bincount(ties(probes)[0]) > 1).sum() < 0.15 * len(probes):
        return alone
    original = linked(*ties(alone), n)
    return np.where(np.bincount(original)[original] > most, n + alone, original)
