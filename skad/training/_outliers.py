"""Samples that were given as normal, but are plainly not: a black frame, a wrong file."""

import os
from typing import Any

import numpy as np

from skad._warn import warn
from skad.inputs import Pictures, Rows

_NAMED = 10


def gross_outliers(errors: np.ndarray, share: float = 0.15, gap: float = 2.5) -> np.ndarray:
    """Those of the highest `share` of errors that lie `gap` times above the rest and far out."""
    ordered, n = np.sort(errors), len(errors)
    if n < 4 or not (median := ordered[(n - 1) // 2]) > 0:
        return np.zeros(n, bool)
    # In logarithms, as normal errors have a long tail. Few can seem closer than they are.
    spread = max(1.48 * np.median(np.abs(np.log(ordered / median + 1e-30))), 0.25 + 2.5 / n)
    top = np.arange(n - max(1 + (n >= 10), int(share * n)), n)
    is_far = np.log(ordered[top] / median) > 4 * spread
    beyond = top[is_far & (ordered[top] > gap * ordered[top - 1])]
    return errors >= ordered[beyond[0]] if len(beyond) else np.zeros(n, bool)


def far_from_the_rest(thumbnails: np.ndarray) -> np.ndarray:
    """The few images that are so unlike the others that they would upset the scaling."""
    distances = np.square(thumbnails - np.median(thumbnails, axis=0)).mean(1)
    return gross_outliers(distances, share=0.03, gap=10) & (len(thumbnails) >= 10)


def warn_of_outliers(source: Any, rows: Rows) -> None:
    if len(rows):
        items = [source.items[row] if _is_listed(source) else None for row in rows[:_NAMED]]
        names = [
            repr(os.fspath(item)) if isinstance(item, str | os.PathLike) else f"row {row}"
            for row, item in zip(rows, items, strict=False)
        ]
        warn(
            f"{len(rows)} of the normal samples are gross outliers, and have no say in the "
            f"threshold: {', '.join(names)}{', …' * (len(rows) > _NAMED)}."
        )


def _is_listed(source: Any) -> bool:
    return isinstance(source, Pictures) and isinstance(source.items, list)
