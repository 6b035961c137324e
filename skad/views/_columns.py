"""What the training rows say of each column: its scale, its valleys and its wild cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from skad._warn import warn
from skad.inputs import Rows, Samples, read_chunks
from skad.nn import Scaler

_WILD = 10  # times further from the median than all the other cells
_FEWEST_TAME = 8
_NAMED = 10


def column_scaler(rows: np.ndarray, bounded: bool) -> Scaler:
    """Centres each column, and divides it by its spread; if `bounded`, by half its range.

    A column without any value gets the mean NaN, which makes all its later cells gaps too.
    """
    columns = np.ascontiguousarray(rows.T)
    median, reach = _tame_range(columns)
    columns = columns - median
    is_tame = np.abs(columns) <= reach
    columns, count = np.where(is_tame, columns, 0), is_tame.sum(1, keepdims=True)
    low, high = columns.min(1, keepdims=True), columns.max(1, keepdims=True)
    mean, span = columns.sum(1, keepdims=True) / count.clip(min=1), high - low
    # The mean absolute deviation, which a heavy tail inflates less. It is σ for a Gaussian.
    spread = 1.25 * (np.abs(columns - mean) * is_tame).sum(1, keepdims=True) / count.clip(min=1)
    # By its spread alone, a category of one row in a thousand would lie 400 units out.
    has_two_values = (np.minimum(columns - low, high - columns) <= 1e-4 * span).all(1)[:, None]
    spread = np.where(has_two_values, span**0.75 * spread**0.25 / 0.6, spread)
    if bounded:
        mean, spread = (low + high) / 2, span / 2
    spread = np.where(_is_constant(columns, span, median), _unit(median), spread)
    return Scaler(torch.from_numpy((median + mean)[:, 0]), torch.from_numpy(1 / spread[:, 0]))


def find_valleys(rows: np.ndarray) -> tuple[tuple[int, float, float, float], ...]:
    """The empty stretches between a column's modes: column, middle, half width and unit.

    The unit is the width of the modes' flanks, and a valley begins that far from them.
    """
    valleys = []
    columns = np.sort(rows.T)
    has_third_value = (np.diff(columns) > 0).sum(1) > 1
    for at in np.flatnonzero(has_third_value).tolist():
        values = columns[at][~np.isnan(columns[at])]
        marks = values[:: max(3, len(values) // 64)]
        low, high = marks[3:-4], marks[4:-3]
        units = (low - marks[:-7] + marks[7:] - high) / 2
        is_spread = units > 1e-6 * np.maximum(np.abs(low), np.abs(high))  # and not rounding
        for edge in np.flatnonzero(is_spread & (high - low > 6 * units)):
            middle, unit = (low[edge] + high[edge]) / 2, units[edge]
            half = high[edge] - middle - 1.5 * unit
            if (np.abs(values - middle) < half - unit).mean() < 0.002:
                valleys.append((at, float(middle), float(half), float(unit)))
    return tuple(valleys)


def screen(samples: Samples, sample: np.ndarray, rows: Rows, names: Any) -> Samples:
    """`samples` with gaps for their rare wild cells. It names those, and the counters.

    `sample` holds some of them in their order, and `rows` are the numbers that the user knows.
    """
    if np.isnan(sample).all():
        raise ValueError("X holds nothing but NaN.")
    names = range(sample.shape[1]) if names is None else names
    columns = np.ascontiguousarray(sample.T)
    steps = np.diff(columns)
    ups, downs = (steps > 0).sum(1), (steps < 0).sum(1)
    if counters := [names[at] for at in np.flatnonzero((ups * downs == 0) & (ups + downs >= 15))]:
        warn(
            f"These columns only count up or down: {counters[:_NAMED]}. If one is an index or a "
            "time, drop it, or all later rows will be flagged."
        )
    median, reach = (torch.from_numpy(part[:, 0]) for part in _tame_range(columns))
    chunks = read_chunks(samples, np.arange(len(samples)))
    cells, start = [], 0
    for chunk in chunks:
        cells.append(np.argwhere(((chunk - median).abs_() > reach).numpy()) + np.array([start, 0]))
        start += len(chunk)
    wild = np.concatenate(cells)
    if not len(wild):
        return samples
    # What is common is one of the normal states, and has to be learned.
    is_common = np.bincount(wild[:, 1], minlength=len(reach)) > max(3, len(samples) / 50)
    _warn_of_cells(samples, wild, rows, names)
    return _WithGaps(samples, median, reach.masked_fill(torch.from_numpy(is_common), np.inf))


class _WithGaps:
    def __init__(self, samples: Samples, median: torch.Tensor, reach: torch.Tensor) -> None:
        self.samples, self.median, self.reach = samples, median, reach
        self.shape, self.is_costly = samples.shape, samples.is_costly

    def __len__(self) -> int:
        return len(self.samples)

    def read(self, rows: Rows) -> torch.Tensor:
        batch = self.samples.read(rows).double()
        return batch.masked_fill((batch - self.median).abs_() > self.reach, np.nan)


def _warn_of_cells(samples: Samples, cells: np.ndarray, rows: Rows, names: Sequence) -> None:
    named = [
        f"{samples.read(np.array([row]))[0, at]:g} in row {rows[row]} of column {names[at]!r}"
        for row, at in cells[:_NAMED]
    ]
    warn(
        f"{len(cells)} cells lie far from the rest of their columns, and have no say in the "
        f"scale: {', '.join(named)}{', …' * (len(cells) > _NAMED)}. If they stand for missing "
        "values, make them NaN."
    )


def _tame_range(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and how far from it a cell may lie without being wild."""
    count = (~np.isnan(columns)).sum(1, keepdims=True)
    median = np.take_along_axis(np.sort(columns), (count - 1).clip(min=0) // 2, axis=1)
    distances = np.abs(columns - median)
    distances = np.sort(np.where(distances > 1e-6 * np.abs(median), distances, 0))
    # The wild cells are those above the lowest wide gap that has most of the others below it.
    n_moved = np.count_nonzero(distances, axis=1)[:, None]
    n_above = np.arange(columns.shape[1])[::-1]
    is_edge = n_moved - n_above >= np.maximum(_FEWEST_TAME, 2 * n_moved / 3)
    is_edge[:, :-1] &= distances[:, 1:] / _WILD > distances[:, :-1]
    edge = np.take_along_axis(distances, is_edge.argmax(1)[:, None], axis=1)
    return median, np.where(is_edge[:, -1:], _WILD * edge, np.inf)


def _is_constant(columns: np.ndarray, span: np.ndarray, median: np.ndarray) -> np.ndarray:
    """Rounding leaves a few values close together, where timestamps have many."""
    is_constant = span <= 1e-14 * np.abs(median)
    for at in np.flatnonzero(~is_constant & ~(span > 1e-6 * np.abs(median) + 1e-15)):
        is_constant[at] = len(np.unique(columns[at])) <= 6
    return is_constant


def _unit(constant: np.ndarray) -> np.ndarray:
    """What stands for the spread of a constant, so that a change shows however small the units.

    Zero says nothing of the units. Nor does a negative value: it is mostly a rare category that an
    earlier scaler has centred. Rounding to float32 stays far below one unit.
    """
    unit = np.where(constant > 1e-6, (constant / 10).clip(max=1), 1)
    return np.fmax(unit, 1e-5 * np.abs(constant))
