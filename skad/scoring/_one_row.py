"""A shortcut for one row of a table, where calling torch takes far longer than the arithmetic."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from skad.features import TableScaler
from skad.scoring._pooling import Mean
from skad.scoring._row_errors import RowError
from skad.scoring._scorer import Scorer

_Layer = tuple[np.ndarray, np.ndarray] | None  # a weight and a bias, or None for a ReLU


@dataclass(frozen=True)
class OneRowScorer:
    """A plain dense network on numeric columns, in NumPy."""

    mean: np.ndarray
    weight: np.ndarray
    linear_range: float | None
    segments: list[np.ndarray]
    layers: list[_Layer]
    valleys: list[list[float]]
    deepest: float

    @classmethod
    def of(cls, scorer: Scorer) -> OneRowScorer | None:
        """The shortcut to `scorer`, if it is plain enough for one."""
        view, formula = scorer.main_view, scorer.formula
        scaler, error, network = view.scaler, view.parts.error, view.folded
        if not (isinstance(scaler, TableScaler) and isinstance(error, RowError)):
            return None
        if scaler.categories or formula.combination or formula.known:
            return None
        modules = [*network.encoder, *network.decoders[0].children()]
        is_plain = network.architecture.code == "linear" and not network.architecture.bounded
        is_plain &= len(network.decoders) == 1 and isinstance(view.parts.pooling, Mean)
        if not is_plain or {type(module) for module in modules} != {nn.Linear, nn.ReLU}:
            return None
        layers = [_in_numpy(module) for module in modules] * error.n_passes
        numbers = scaler.numbers
        segments = [] if numbers.knots is None else [s.numpy(force=True) for s in numbers.segments]
        valleys = error.valleys
        return cls(
            numbers.mean.numpy(force=True),
            numbers.weight.numpy(force=True),
            numbers.linear_range,
            segments,
            layers,
            valleys.found.tolist() if valleys and valleys.found is not None else [],
            valleys.deepest if valleys else 0.0,
        )

    def __call__(self, row: np.ndarray) -> float | None:
        """The row's score, or None if it has to take the general path."""
        x = row - self.mean
        # NaN fails this comparison, so rows with missing values take the general path.
        if not np.abs(x).max() < 1e30:
            return None
        x *= self.weight
        if self.linear_range:
            x = np.arcsinh(x / self.linear_range) * self.linear_range
        if self.segments:
            joints, slopes, intercepts = self.segments
            segment = np.arange(len(x)), (joints <= x[:, None]).sum(1)
            x = intercepts[segment] + slopes[segment] * x
        y = x
        for layer in self.layers:
            y = np.maximum(y, 0) if layer is None else layer[0].dot(y) + layer[1]
        residual = y - x
        total = residual.dot(residual)
        for column, middle, half_width, flank in self.valleys:
            depth = max(half_width - abs(row.item(int(column)) - middle), 0) / flank
            total += min(depth, self.deepest) ** 2
        return total / len(x)


def _in_numpy(module: nn.Module) -> _Layer:
    if not isinstance(module, nn.Linear):
        return None
    return module.weight.numpy(force=True), module.bias.numpy(force=True)
