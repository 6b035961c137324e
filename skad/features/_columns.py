"""One monotone map for each numeric column of a table, learned from its quantiles."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from skad._parts import Part

_MANY_ROWS = 512  # from which a call of NumPy for each column is faster than one of torch
_FAR = 1e4  # beyond what any number becomes, once it grows like a logarithm


@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnMap(Part):
    """Standardises each column, and bends it along a line through some knots. All is in float64.

    Parameters
    ----------
    mean, weight : Tensor of shape (columns,)
        A mean of NaN makes all of a column's cells missing.
    linear_range : float, optional
        Beyond this many units, a standardised value grows like a logarithm, so that one heavy tail
        does not drown the other columns.
    knots, heights : Tensor of shape (columns, knots), optional
        Standardised values in rising order, and what they become. The end segments go on.
    """

    mean: Tensor
    weight: Tensor
    linear_range: float | None = None
    knots: Tensor | None = None
    heights: Tensor | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        x = self.standardise(rows)
        if self.knots is None:
            return x
        if torch.compiler.is_exporting() or not x.is_cpu or len(x) < _MANY_ROWS:
            return _along(x, *self.segments)
        lines = zip(x.numpy().T, *self._long_lines, strict=True)
        return torch.from_numpy(np.array([np.interp(*line) for line in lines]).T)

    def standardise(self, rows: Tensor) -> Tensor:
        """The map without its knots."""
        if self.linear_range is None:
            return (rows - self.mean).mul_(self.weight)
        x = (rows - self.mean).mul_(self.weight / self.linear_range)
        if torch.compiler.is_exporting():  # ONNX Runtime has no asinh in float64
            size = (x.abs() + (x.square() + 1).sqrt()).log()
            return torch.where(x < 0, -size, size) * self.linear_range
        return x.asinh_().mul_(self.linear_range)

    def inverse(self, x: Tensor) -> Tensor:
        """From mapped values to the columns' own units."""
        x = x.double()
        if self.knots is not None and self.heights is not None:
            x = _along(x, *_segments(self.heights, self.knots))
        if self.linear_range is not None:
            x = (x / self.linear_range).sinh() * self.linear_range
        return x / self.weight + self.mean

    @functools.cached_property
    def segments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Where the segments meet, and their slopes and intercepts."""
        assert self.knots is not None and self.heights is not None
        return _segments(self.knots, self.heights)

    @functools.cached_property
    def _long_lines(self) -> tuple[np.ndarray, np.ndarray]:
        """The knots and their heights, with a far one at each end, where `np.interp` stops."""
        assert self.knots is not None and self.heights is not None
        ends = torch.stack([self.knots[:, 0] - _FAR, self.knots[:, -1] + _FAR])
        low, high = _along(ends, *self.segments)
        knots = torch.column_stack([ends[0], self.knots, ends[1]])
        return knots.numpy(), torch.column_stack([low, self.heights, high]).numpy()


def _segments(knots: Tensor, heights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    widths = knots[:, 1:] - knots[:, :-1]
    slopes = (heights[:, 1:] - heights[:, :-1]) / torch.where(widths > 0, widths, 1)
    return knots[:, 1:-1].contiguous(), slopes, heights[:, :-1] - slopes * knots[:, :-1]


def _along(x: Tensor, joints: Tensor, slopes: Tensor, intercepts: Tensor) -> Tensor:
    columns = x.T.contiguous()
    if torch.compiler.is_exporting():  # ONNX has no binary search
        segment = (columns[:, :, None] >= joints[:, None]).long().sum(2)
    else:
        segment = torch.searchsorted(joints, columns, right=True)
    return torch.addcmul(intercepts.gather(1, segment), slopes.gather(1, segment), columns).T


@dataclass(frozen=True, eq=False, kw_only=True)
class Blending(Part):
    """Learns a `ColumnMap` that blends each value's normal score with its standardised value.

    The normal score is the Gaussian quantile of the value's rank. It evens out skew, modes and
    common fillers, while the standardised value keeps distances.

    Parameters
    ----------
    rank_share : float
        The weight of the normal score.
    trimmed : float
        The share of a column, at either end, that has no say in its map. Beyond the rest, the
        normal score goes on like a logarithm, so that a few cells of -9999 blind no column.
    n_knots : int
        How many quantiles it keeps.
    cells_per_knot : int
        Each is the mean of this many neighbouring cells, so that the map gives no cell away.
    linear_range : float, optional
        As in `ColumnMap`.
    """

    rank_share: float
    trimmed: float
    n_knots: int
    cells_per_knot: int
    linear_range: float | None

    def fit(self, rows: np.ndarray, bounded: bool) -> ColumnMap:
        """Learn from `rows`, with NaN for missing values. If `bounded`, map them onto [-1, 1]."""
        columns = _SortedColumns(rows)
        n_trimmed = np.rint(self.trimmed * columns.n_off_median).astype(int)
        low = columns.at(n_trimmed)
        high = columns.at(columns.count - 1 - n_trimmed)
        is_constant = columns.are_constant(low, high)
        if bounded:
            mean, spread = (low + high) / 2, (high - low) / 2
        else:
            mean = columns.mean_within(low, high)
            # The standardised value spans as much as the normal score, which bounds the step to
            # a rare value of a column that has only two.
            score_span = columns.normal_scores(high) - columns.normal_scores(low)
            spread = (high - low) / np.where(is_constant, 1, score_span)
        spread = np.where(is_constant, _unit_of(low), spread)
        standard = ColumnMap(
            mean=torch.from_numpy(mean[:, 0]),
            weight=torch.from_numpy(1 / spread[:, 0]),
            linear_range=None if bounded else self.linear_range,
        )
        if bounded or not self.rank_share:
            return standard
        values, scores = self._quantiles(columns, n_trimmed, spread)
        knots = standard.standardise(torch.from_numpy(values.T)).T.contiguous().nan_to_num()
        share = torch.from_numpy(np.where(is_constant, 0, self.rank_share))
        heights = torch.lerp(knots, torch.from_numpy(scores), share)
        # A change between two values is the least that a column can show, however rare it is.
        coarseness = np.where(is_constant, 0, 1 / columns.n_distinct)
        heights *= torch.from_numpy(1 - coarseness)
        return ColumnMap(**{**vars(standard), "knots": knots, "heights": heights})

    def _quantiles(
        self, columns: _SortedColumns, n_trimmed: np.ndarray, spread: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Values in rising order, from far below each column to far above; and their scores."""
        count = columns.count.clip(min=1)
        lowest = ndtri((n_trimmed + 0.5) / count)
        ranks = ndtr(lowest * np.linspace(1, -1, self.n_knots)) * count - n_trimmed
        size = np.minimum(self.cells_per_knot, count)
        n_blocks = np.maximum((count - 2 * n_trimmed) // size, 1)
        starts = n_trimmed + size * np.minimum(ranks // size, n_blocks - 1).astype(int)
        cells = [columns.at(starts + np.minimum(at, size - 1)) for at in range(self.cells_per_knot)]
        values = cells[0] + np.mean([cell - cells[0] for cell in cells], axis=0)
        scores = columns.normal_scores(values)

        steps = 4.0 ** np.arange(6)
        inner = self.n_knots // 8
        below = _units_per_score(values, scores, 0, inner, spread) * steps[::-1]
        above = _units_per_score(values, scores, -1 - inner, -1, spread) * steps
        values = np.hstack([values[:, :1] - below, values, values[:, -1:] + above])
        rise = np.arcsinh(steps)
        scores = np.hstack([scores[:, :1] - rise[::-1], scores, scores[:, -1:] + rise])
        return values, scores


def _units_per_score(
    values: np.ndarray, scores: np.ndarray, first: int, last: int, default: np.ndarray
) -> np.ndarray:
    """Between two of the knots, or `default` where they are tied."""
    rise = scores[:, [last]] - scores[:, [first]]
    run = values[:, [last]] - values[:, [first]]
    return np.where(rise > 0, run / np.where(rise > 0, rise, 1), default)


class _SortedColumns:
    """The columns of some rows, each in rising order. Its arrays have a row for each column."""

    def __init__(self, rows: np.ndarray) -> None:
        self.cells = np.sort(np.ascontiguousarray(rows.T, float))  # with NaN last
        self.count = (~np.isnan(self.cells)).sum(1, keepdims=True)
        span = self.at(self.count * 9 // 10) - self.at(self.count // 10)
        # Values that differ only as float32 rounds them are tied.
        median = self.at((self.count - 1) // 2)
        self.tolerance = np.minimum(1e-6 * span, 1e-6 * np.abs(median))
        self.n_off_median = (np.abs(self.cells - median) > self.tolerance).sum(1, keepdims=True)
        self.n_distinct = 1 + (np.diff(self.cells) > self.tolerance).sum(1, keepdims=True)

    def at(self, ranks: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.cells, ranks.clip(0, self.cells.shape[1] - 1), axis=1)

    def mean_within(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        offsets = np.nansum(self.cells.clip(low, high) - low, axis=1, keepdims=True)
        return low + offsets / self.count.clip(min=1)

    def normal_scores(self, values: np.ndarray) -> np.ndarray:
        """The Gaussian quantiles of the mid-ranks of `values`."""
        cells = torch.from_numpy(np.where(np.isnan(self.cells), np.inf, self.cells))
        below = torch.searchsorted(cells, torch.from_numpy(values - self.tolerance))
        up_to = torch.searchsorted(cells, torch.from_numpy(values + self.tolerance), right=True)
        ranks = (below + up_to).numpy() / 2
        count = self.count.clip(min=1)
        return ndtri(ranks.clip(0.5, count - 0.5) / count)

    def are_constant(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Rounding leaves a few values close together, where timestamps have many."""
        is_close = ~(high - low > 1e-6 * np.abs(low) + 1e-15)
        return ~(high - low > 1e-14 * np.abs(low)) | (is_close & (self.n_distinct <= 6))


def _unit_of(constant: np.ndarray) -> np.ndarray:
    """What stands for the spread of a constant, so that a change shows however small the units.

    Zero says nothing of the units. Nor does a negative value: it is mostly a rare category that an
    earlier scaler has centred. Rounding to float32 stays far below one unit.
    """
    unit = np.where(constant > 1e-6, (constant / 10).clip(max=1), 1)
    return np.fmax(unit, 1e-5 * np.abs(constant))
