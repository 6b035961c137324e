"""How well heat maps locate defects, judged against the true masks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import ndimage

__all__ = ["aupro_score", "pixel_auc_score"]


def pixel_auc_score(masks: Any, maps: Any) -> float:
    """ROC AUC over the pixels of all images together. Large defects weigh the most.

    Parameters
    ----------
    masks : array of shape (n, height, width), or a list of 2-D arrays of any sizes
        Non-zero where there is a defect. Those of normal images are all zero.
    maps : array or list
        A heat map of the same size for each mask, higher for anomalies.

    Examples
    --------
    >>> from skad.metrics import pixel_auc_score
    >>> pixel_auc_score([[[0, 0], [1, 1]]], [[[0.1, 0.4], [0.35, 0.8]]])
    0.75
    """
    defects, background = zip(
        *((heat[mask], heat[~mask]) for mask, heat in _pairs(masks, maps)), strict=True
    )
    return float(_areas(np.concatenate(defects), np.concatenate(background), 1).mean())


def aupro_score(masks: Any, maps: Any, *, max_fpr: float = 0.3) -> float:
    """Area under the per-region overlap curve, in which small defects count as much as large ones.

    The curve is the mean share of each defect that a threshold marks, against the share of the
    other pixels that it marks. A defect is an 8-connected part of a mask.

    Parameters
    ----------
    masks, maps : array or list
        As in `pixel_auc_score`.
    max_fpr : float, default 0.3
        The false-positive rate at which the curve ends. The area is divided by it, so perfect maps
        score 1, and random ones `max_fpr / 2`.
    """
    if not 0 < max_fpr <= 1:
        raise ValueError(f"max_fpr must be above 0 and at most 1, not {max_fpr!r}.")
    parts = []
    for mask, heat in _pairs(masks, maps):
        regions = ndimage.label(mask, np.ones((3, 3)))[0][mask]
        parts.append((heat[mask], heat[~mask], 1 / np.bincount(regions)[regions]))
    defects, background, weights = map(np.concatenate, zip(*parts, strict=True))
    return float(np.average(_areas(defects, background, max_fpr), weights=weights))


def _areas(defects: np.ndarray, background: np.ndarray, max_fpr: float) -> np.ndarray:
    """The area under each defective pixel's own ROC curve. Both scores are means of these."""
    if not len(defects) or not len(background):
        missing = "normal" if len(defects) else "defective"
        raise ValueError(f"The masks have no {missing} pixel, so there is no score.")
    background.sort()
    values, value_of = np.unique(defects, return_inverse=True)
    # The curve climbs from 0 to 1 between these two rates, which differ only if there are ties.
    start, end = (
        1 - np.searchsorted(background, values, side) / len(background)
        for side in ("right", "left")
    )
    climbed = np.minimum(end, max_fpr) - np.minimum(start, max_fpr)
    areas = np.maximum(max_fpr - end, 0) + climbed**2 / np.where(climbed, 2 * (end - start), 1)
    return areas[value_of] / max_fpr


def _pairs(masks: Any, maps: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if len(masks) != len(maps) or not len(masks):
        raise ValueError(f"Expected a map for each mask, but got {len(maps)} for {len(masks)}.")
    if np.ndim(masks[0]) == np.ndim(maps[0]) == 1:  # the rows of one image
        masks, maps = [masks], [maps]
    for at, pair in enumerate(zip(masks, maps, strict=True)):
        mask, heat = map(np.asarray, pair)
        if mask.ndim != 2 or mask.shape != heat.shape:
            raise ValueError(
                f"Mask {at} has shape {mask.shape} and its map {heat.shape}, but both must have "
                "the same (height, width). anomaly_map takes a size."
            )
        if mask.dtype.kind == "f" and (mask != mask.round()).any():
            raise ValueError(f"Mask {at} holds fractions or NaN. The masks come first, then maps.")
        if np.isnan(heat).any():
            raise ValueError(f"Map {at} contains NaN.")
        yield mask != 0, heat
