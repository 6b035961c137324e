"""What a network trains on: whole samples, single positions, or rows without missing values."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from sklearn.impute import KNNImputer
from torch import Tensor

from skad._parts import Part
from skad.features._scaling import Scaler
from skad.features._training_set import TrainingSet
from skad.inputs import Rows, Samples, Subset, TensorSamples
from skad.nn import has_missing

POSITIONS_AT_ONCE = 2**12  # which stay in a processor's cache


class TrainingRows(NamedTuple):
    """Rows to train on, and the function that takes a batch of them to the network's units."""

    samples: Samples
    scale: Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class Sampling(Part):
    """A way to make a network's training rows. In this base class, each sample is one."""

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a row, where a sample's scaled features have `shape`."""
        return shape

    def rows_per_sample(self, shape: tuple[int, ...]) -> int:
        """How many rows a sample stands for in the `batch_size` parameter."""
        return 1

    def n_rows(self, n_samples: int, shape: tuple[int, ...]) -> int:
        """How many rows an epoch over `n_samples` has."""
        return n_samples

    def rows(self, data: TrainingSet, scaler: Scaler, count: int) -> TrainingRows:
        """At most `count` rows of `data`."""
        return TrainingRows(Subset(data.samples, data.some_rows(count)), scaler)


@dataclass(frozen=True, eq=False, kw_only=True)
class PositionSampling(Sampling):
    """Each position is a row. The unusual ones are drawn more often than the background.

    Parameters
    ----------
    most_rows : int
        In an epoch.
    rows_per_image : int
        How many positions each image gives, or an eighth of them if that is more.
    n_images : int
        How many images the rows come from, at most.
    """

    most_rows: int
    rows_per_image: int
    n_images: int

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[:1]

    def rows_per_sample(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[1:])

    def n_rows(self, n_samples: int, shape: tuple[int, ...]) -> int:
        area = self.rows_per_sample(shape)
        each = min(area, max(self.rows_per_image, area // 8))
        return min(n_samples * each, self.most_rows)

    def rows(self, data: TrainingSet, scaler: Scaler, count: int) -> TrainingRows:
        n_candidates = count + min(3 * count, self.most_rows)
        n_images = min(self.n_images, max(count // 64, 16))
        candidates = data.positions(n_candidates, n_images)
        with as_precise_as(candidates, data.device):
            pieces = [scaler(x.to(data.device)).cpu() for x in candidates.split(POSITIONS_AT_ONCE)]
        odds = torch.cat([mean_square(piece) for piece in pieces]).double().numpy() + 1e-9
        picks = np.random.default_rng(data.seed).choice(len(odds), count, p=odds / odds.sum())
        return TrainingRows(Subset(TensorSamples(torch.cat(pieces)), picks), _as_it_is)


@dataclass(frozen=True, eq=False, kw_only=True)
class RowSampling(Sampling):
    """The rows of a table. Missing values take those of the nearest rows.

    Parameters
    ----------
    most_rows : int, optional
        In an epoch.
    limit : float
        A scaled value beyond this counts as missing, so that a few cells of -9999 teach nothing.
    n_neighbours, n_donors : int
        How many rows fill a missing value, and among how many they are sought.
    """

    most_rows: int | None
    limit: float = math.inf
    n_neighbours: int = 3
    n_donors: int = 512

    def n_rows(self, n_samples: int, shape: tuple[int, ...]) -> int:
        return min(n_samples, self.most_rows or n_samples)

    def rows(self, data: TrainingSet, scaler: Scaler, count: int) -> TrainingRows:
        imputed = _Imputed(data, scaler, self)
        return TrainingRows(Subset(imputed, data.some_rows(count)), _as_it_is)


class _Imputed:
    """Scaled rows without missing values."""

    def __init__(self, data: TrainingSet, scaler: Scaler, sampling: RowSampling) -> None:
        self.data = data
        self.scaler = scaler
        self.sampling = sampling
        self.shape = scaler.output_shape(data.samples.shape, data.form)
        self.is_costly = False

    def __len__(self) -> int:
        return len(self.data)

    def read(self, rows: Rows) -> Tensor:
        x = self._scaled(rows)
        if not has_missing(x):
            return x
        return torch.from_numpy(self._imputer.transform(x.numpy()))

    def _scaled(self, rows: Rows) -> Tensor:
        x = self.scaler(self.data.samples.read(rows).to(self.data.device)).cpu()
        return x.masked_fill(x.abs() > self.sampling.limit, torch.nan)

    @functools.cached_property
    def _imputer(self) -> KNNImputer:
        donors = self._scaled(self.data.some_rows(self.sampling.n_donors))
        imputer = KNNImputer(n_neighbors=self.sampling.n_neighbours, keep_empty_features=True)
        return imputer.set_output(transform="default").fit(donors.numpy())


def _as_it_is(rows: Tensor) -> Tensor:
    return rows


def as_precise_as(features: Tensor, device: torch.device) -> torch.autocast:
    """Features that a backbone gave in bfloat16 gain nothing from float32 after it."""
    return torch.autocast(device.type, torch.bfloat16, features.dtype == torch.bfloat16)


def mean_square(rows: Tensor) -> Tensor:
    """Of each row, in float32."""
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).square() / rows.shape[1]
