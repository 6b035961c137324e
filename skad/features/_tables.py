"""From a table's rows, with their numbers and categories, to a network's vectors and back."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from skad.features._categories import LevelEmbedding, LevelMap
from skad.features._columns import Blending, ColumnMap
from skad.features._scaling import Scaler, Scaling
from skad.features._training_set import TrainingSet
from skad.inputs import InputFormat


@dataclass(frozen=True, eq=False, kw_only=True)
class TableScaler(Scaler):
    """Gives one value for each column, and after those, the categories' further coordinates.

    It is in float64, so that a score does not depend on its batch to 1e-7.
    """

    numbers: ColumnMap
    categories: tuple[LevelMap, ...] = ()

    def __call__(self, features: Tensor) -> Tensor:
        x = self.numbers(features)
        if not self.categories:
            return x
        coordinates = [category(features) for category in self.categories]
        return torch.cat([x, *coordinates], dim=1)[:, self._order]

    def inverse(self, scaled: Tensor) -> Tensor:
        rows = self.numbers.inverse(scaled[:, : self.n_columns])
        for category in self.categories:
            rows[:, category.column] = category.inverse(scaled[:, self.owners == category.column])
        return rows

    def by_column(self, errors: Tensor) -> Tensor:
        """From the errors of the scaled values to those of the table's columns."""
        if not self.categories:
            return errors
        further = errors[:, self.n_columns :].unflatten(1, (len(self.categories), -1)).sum(2)
        columns = torch.arange(self.n_columns, device=errors.device)
        is_owner = self.category_columns[:, None] == columns
        return errors[:, : self.n_columns] + further @ is_owner.to(errors.dtype)

    def output_shape(self, shape: tuple[int, ...], form: InputFormat) -> tuple[int, ...]:
        return (len(self.owners),)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64

    @property
    def n_columns(self) -> int:
        return len(self.numbers.mean)

    @functools.cached_property
    def category_columns(self) -> Tensor:
        """The positions of the categorical columns, whose scaled values are their rarities."""
        columns = [category.column for category in self.categories]
        return torch.tensor(columns, dtype=torch.long, device=self.numbers.mean.device)

    @functools.cached_property
    def owners(self) -> Tensor:
        """For each scaled value, the column that it comes from."""
        owners = list(range(self.n_columns))
        for category in self.categories:
            owners += [category.column] * (category.coordinates.shape[1] - 1)
        return torch.tensor(owners, device=self.numbers.mean.device)

    @functools.cached_property
    def _order(self) -> Tensor:
        """Puts each rarity in its column's place, and the other coordinates at the end."""
        order, start = list(range(self.n_columns)), self.n_columns
        for category in self.categories:
            end = start + category.coordinates.shape[1]
            order[category.column] = start
            order += range(start + 1, end)
            start = end
        return torch.tensor(order, device=self.numbers.mean.device)


@dataclass(frozen=True, eq=False, kw_only=True)
class TableScaling(Scaling):
    """Learns a `TableScaler` from `n_rows` rows at most."""

    numbers: Blending
    categories: LevelEmbedding
    n_rows: int

    def output_shape(self, shape: tuple[int, ...], form: InputFormat) -> tuple[int, ...]:
        n_categories = np.count_nonzero(form.n_levels)
        return (shape[0] + int(n_categories) * self.categories.n_components,)

    def fit(self, data: TrainingSet, bounded: bool) -> Scaler:
        rows = data.sample(self.n_rows).double().numpy()
        numbers = self.numbers.fit(_with_seldom_filled(rows, data), bounded)
        n_levels = np.array(data.form.n_levels)
        if not n_levels.any():
            return TableScaler(numbers=numbers)
        mapped = numbers(torch.from_numpy(rows)).nan_to_num().numpy()[:, n_levels == 0]
        categories = self.categories.fit(rows, mapped, _count_levels(data, n_levels))
        if bounded:
            categories = tuple(replace(c, coordinates=c.coordinates.tanh()) for c in categories)
        return TableScaler(numbers=numbers, categories=categories)


def _with_seldom_filled(rows: np.ndarray, data: TrainingSet) -> np.ndarray:
    """`rows`, but a column that is mostly missing there has its values from the whole table."""
    columns = np.flatnonzero(np.isnan(rows).mean(0) > 0.9)
    if len(rows) == len(data) or not len(columns):
        return rows
    found: list[list[np.ndarray]] = [[] for _ in columns]
    for chunk in data.chunks(len(data)):
        for values, cells in zip(found, chunk.numpy()[:, columns].T, strict=True):
            values.append(cells[~np.isnan(cells)])
    rows = rows.copy()
    rows[:, columns] = np.nan
    for column, values in zip(columns, found, strict=True):
        known = np.concatenate(values)
        known = known[:: len(known) // len(rows) + 1]
        rows[: len(known), column] = known
    return rows


def _count_levels(data: TrainingSet, n_levels: np.ndarray) -> dict[int, np.ndarray]:
    counts = {at: np.zeros(n_levels[at], int) for at in np.flatnonzero(n_levels).tolist()}
    for chunk in data.chunks(len(data)):
        for at, total in counts.items():
            codes = chunk[:, at].numpy()
            total += np.bincount(codes[codes >= 0].astype(int), minlength=len(total))
    return counts
