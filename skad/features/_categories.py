"""A few numbers for each level of a categorical column, however many levels it has."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from skad._parts import Part
from skad.inputs import UNSEEN


@dataclass(frozen=True, eq=False, kw_only=True)
class LevelMap(Part):
    """Looks up the coordinates of each level in one column.

    Parameters
    ----------
    column : int
    coordinates : Tensor of shape (1 + levels, coordinates)
        The first row is of an unseen level. The first coordinate is the level's rarity.
    """

    column: int
    coordinates: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        """`(n, coordinates)`, with NaN where the value is missing."""
        codes = rows[:, self.column]
        is_missing = codes.isnan()
        index = torch.where(is_missing, 0, codes - UNSEEN).long()
        return torch.where(is_missing[:, None], torch.nan, self.coordinates[index])

    def inverse(self, coordinates: Tensor) -> Tensor:
        """The code of the nearest level."""
        return torch.cdist(coordinates.double(), self.coordinates[1:]).argmin(1).double()


@dataclass(frozen=True, eq=False, kw_only=True)
class LevelEmbedding(Part):
    """Learns a `LevelMap`: each level's rarity, and what the other columns are like beside it.

    A column that says nothing of the others gets about zero for the latter, so it hides no broken
    relation between them.

    Parameters
    ----------
    rarity_weight : float
        The weight of minus the logarithm of a level's share.
    n_components : int
        How many principal components of the other columns' means it keeps.
    component_weight : float
    prior_rows : float
        A level's means are drawn towards zero as if by this many more rows.
    unseen_rarity : float
        What is added to the rarity of an unseen level, in a column where new ones do not occur.
    halved_at : float
        The share of rows with a level of their own at which only half of that is added.
    n_common : int
        How many levels of each other categorical column count as columns of zeros and ones.
    """

    rarity_weight: float
    n_components: int
    component_weight: float
    prior_rows: float
    unseen_rarity: float
    halved_at: float
    n_common: int

    def fit(
        self, rows: np.ndarray, numbers: np.ndarray, counts: dict[int, np.ndarray]
    ) -> tuple[LevelMap, ...]:
        """Learn a map for each categorical column.

        Parameters
        ----------
        rows : ndarray
            A sample of the table, with codes in its categorical columns.
        numbers : ndarray
            The mapped numeric columns of those rows.
        counts : dict of ndarray
            For each categorical column, how often each level occurs in the whole table.
        """
        members = {at: _members(rows[:, at], len(counts[at])) for at in counts}
        common = {at: np.argsort(-counts[at], kind="stable")[: self.n_common] for at in counts}
        indicators = {at: members[at][common[at]].toarray().T for at in counts}
        maps = []
        for at in counts:
            others = np.hstack([numbers, *(own for c, own in indicators.items() if c != at)])
            components = self._components(members[at], others - others.mean(0))
            coordinates = np.column_stack([self._rarities(counts[at]), components])
            maps.append(LevelMap(column=at, coordinates=torch.from_numpy(coordinates)))
        return tuple(maps)

    def _rarities(self, counts: np.ndarray) -> np.ndarray:
        """Of an unseen level and of each known one, with a mean of zero over the rows."""
        total = max(counts.sum(), 1)
        counts = np.r_[0, counts]
        rarities = -self.rarity_weight * np.log(np.maximum(counts, 0.5) / total)
        # The share of levels that occur once is the chance of a new one (Good and Turing).
        new_share = (counts == 1).sum() / total
        rarities[counts == 0] += self.unseen_rarity / (1 + (new_share / self.halved_at) ** 2)
        return rarities - rarities @ counts / total

    def _components(self, members: csr_array, others: np.ndarray) -> np.ndarray:
        sizes = members.sum(1)[:, None]
        means = members @ others / (sizes + self.prior_rows)
        components = np.zeros((1 + len(means), self.n_components))
        if others.size:
            axes = np.linalg.svd(means * np.sqrt(sizes), full_matrices=False)[2]
            axes = axes[: self.n_components]
            components[1:, : len(axes)] = self.component_weight * means @ axes.T
        return components


def _members(codes: np.ndarray, n_levels: int) -> csr_array:
    """Ones where a level (row) occurs in a sample (column)."""
    samples = np.flatnonzero(codes >= 0)
    places = codes[samples].astype(int), samples
    return csr_array((np.ones(len(samples)), places), shape=(n_levels, len(codes)))
