"""The rows of a table, through a dense network or over a dictionary."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.impute import KNNImputer
from torch import Generator, Tensor, nn

from skad._parameters import Parameters, sparsity_of
from skad.inputs import Rows, Samples, Subset
from skad.nn import Architecture, Dictionary, Objective, Scaler, has_gaps, pick
from skad.synthetic import row_anomalies
from skad.views._columns import column_scaler, find_valleys, screen
from skad.views._view import Plan, TrainingSet, View

_SAMPLE_ROWS, _SAMPLE_VALUES = 4096, 2**23
_FILLING_PASSES = 6
_ATOMS, _EPOCH_ROWS = 1024, 1024
_LINEAR_RANGE, _DEEPEST = 6.0, 5.0


@dataclass(kw_only=True, eq=False, repr=False)
class TableView(View):
    """Scaled columns through a dense network. Its map is the error of each column.

    Its scaler, and so its scoring, is in float64: a score must not depend on its batch to 1e-7.
    """

    sigma: float | None = 0
    valleys: tuple[tuple[int, float, float, float], ...] = ()
    gap_power: float = 1.0  # a row's error grows as its share of known cells to this power

    name = "a table"
    unused: ClassVar[tuple[str, ...]] = ("image_size", "memory", "roi", "asymmetric")
    # Anomalous rows often form a tight cluster, which a network learns from a few members.
    suspects = (6, 3, 3, 3)
    copy_reach = 0.5  # since a gap also surrounds the rows that merely share their categories
    anomalies: ClassVar = staticmethod(row_anomalies)

    def default_plan(self, sparse: bool) -> Plan:
        network = Architecture(self.shape, (256,), 32)
        return Plan(network, Objective(), 0.7, 256, lr=7e-3, steps=240, most_epochs=120)

    # Fitting

    def screen(self, samples: Samples, rows: Rows, names: Any) -> Samples:
        some = samples.read(_some(len(samples), self._sample_size, 0))
        return screen(samples, some.double().numpy(), rows, names)

    def fit_scaler(self, data: TrainingSet, plan: Plan | None) -> Scaler:
        sample = _sample(data.samples, data, self._sample_size).double()
        return column_scaler(sample.numpy(), bounded=bool(plan and plan.architecture.bounded))

    def rows(self, data: TrainingSet) -> Samples:
        return _Filled(data.samples, self)

    def scale(self, rows: Tensor) -> Tensor:
        return rows

    def fit_usual(self, data: TrainingSet) -> None:
        """Learn each column's valleys and usual error, and what hiding cells does to a row's."""
        if not self.plain:
            self.valleys = find_valleys(_sample(data.samples, data, 2048).double().numpy())
        x = self.scaled(_sample(data.samples, data, 96).to(self.scaler.mean.device))
        hidden = torch.from_numpy(np.random.default_rng(0).random(x.shape) < 0.25).to(x.device)
        pair = torch.stack([x, x.masked_fill(hidden, torch.nan)])
        errors = torch.stack([self.best(self._errors(rows)) for rows in pair]).nan_to_num(0, 0, 0)
        typical = errors[0].minimum(errors[0].quantile(0.9, dim=0))
        self.usual = typical.sum(0) / (~x.isnan()).sum(0).clamp(min=1) + 1e-12
        totals, shares = errors.sum(2), self._known_share(pair)[:, :, 0]
        counts = (totals > 0).all(0)
        fall, loss = (part[:, counts].log().diff(dim=0).sum() for part in (totals, shares))
        self.gap_power = float((fall / loss).clamp(-1, 4)) if loss < 0 else 1.0

    @property
    def _sample_size(self) -> int:
        return min(_SAMPLE_ROWS, max(256, _SAMPLE_VALUES // self.shape[0]))

    # Scoring

    def scaled(self, features: Tensor) -> Tensor:
        return (features - self.scaler.mean).mul_(self.scaler.weight)

    def unscaled(self, x: Tensor) -> Tensor:
        return self.scaler.inverse(x)

    def reconstruct(self, features: Tensor) -> Tensor:
        candidates = self.reconstructions(self.scaled(features))
        return self.unscaled(pick(candidates, self.winner(features)))

    def error_maps(self, features: Tensor) -> list[Tensor]:
        """A gap has no error. The other cells' errors make up for what it would have added."""
        maps = self._errors(x := self.scaled(features))
        if has_gaps(x):
            share, usual = self._known_share(x), 0 if self.usual is None else self.usual
            maps = [torch.where(share > 0, e * share**-self.gap_power, usual) for e in maps]
        return [errors + self._in_valleys(features, x) for errors in maps] if self.valleys else maps

    def score_one(self, source: Any) -> float | None:
        """In NumPy, since for one row, calling torch takes far longer than the arithmetic."""
        row, (mean, weight, layers) = source[0], self._in_numpy
        if not (layers and np.abs(x := row - mean).max() < 1e30):  # which a gap is not
            return None
        y = x = x * weight
        for layer in layers:
            y = np.maximum(y, 0) if layer is None else layer[0].dot(y) + layer[1]
        total = (y := y - x).dot(y)
        for column, middle, half, unit in self.valleys:
            total += min(max(half - abs(row.item(column) - middle), 0) / unit, _DEEPEST) ** 2
        return total / len(x)

    @functools.cached_property
    def _in_numpy(self) -> tuple[np.ndarray, np.ndarray, list[Any]]:
        """The scaler, and the layers if the network is a plain one: None stands for a ReLU."""
        network, layers = self.network, []
        parts: list[Any] = [*network.encoder.children(), *network.decoders[0].children()]
        is_plain = replace(network.architecture, asymmetric=False) == Architecture(
            self.shape, network.architecture.channels, network.architecture.latent_dim
        )
        if is_plain and self.pooling == "mean" and {*map(type, parts)} == {nn.Linear, nn.ReLU}:
            layers = [[p.numpy(force=True) for p in part.parameters()] or None for part in parts]
        mean, weight = (part.numpy(force=True) for part in (self.scaler.mean, self.scaler.weight))
        return mean, weight, layers * (1 if self.plain else 2)

    def _in_valleys(self, features: Tensor, like: Tensor) -> Tensor:
        """A value midway between two modes is easy to reconstruct from both, yet no less odd."""
        column, middle, half, unit = like.new_tensor(self.valleys).T
        depth = (half - (features[:, column.long()] - middle).abs()) / unit
        depth = torch.where(depth > 0, depth, 0).clamp(max=_DEEPEST)
        return depth.square() @ (column[:, None] == torch.arange(like.shape[1]).to(like)).to(like)

    def _known_share(self, x: Tensor) -> Tensor:
        """How much of the usual error belongs to the cells that are no gaps."""
        usual = torch.ones_like(self.scaler.mean) if self.usual is None else self.usual
        usual = usual + 0.1 * usual.mean()
        return ((~x.isnan()).to(x.dtype) * (usual / usual.sum())).sum(-1, keepdim=True)

    def _errors(self, x: Tensor) -> list[Tensor]:
        maps = [(x - reconstruction).square() for reconstruction in self.reconstructions(x)]
        return [torch.where(x.isnan(), 0, errors) for errors in maps] if has_gaps(x) else maps

    def reconstructions(self, x: Tensor) -> list[Tensor]:
        """Each is reconstructed once more, which takes it nearer to normal."""
        network = self.network
        first = network(self._filled(x)).reconstructions
        if self.plain:
            return first
        pairs = zip(network.decoders, first, strict=True)
        return [network.decode(decoder, network.encode(r)[0]) for decoder, r in pairs]

    def _filled(self, x: Tensor) -> Tensor:
        """Gaps start at the mean, and take the network's reconstruction again and again."""
        if not has_gaps(x):
            return x
        x = torch.where(gaps := x.isnan(), 0, x)
        for _ in range(_FILLING_PASSES):
            x = torch.where(gaps, torch.stack(self.network(x).reconstructions).mean(0), x)
        return x

    def encode(self, features: Tensor) -> Tensor:
        return self.network.encode(self._filled(self.scaled(features)))[0]


@dataclass(kw_only=True, eq=False, repr=False)
class DictionaryView(TableView):
    """Scaled columns over a `Dictionary`, whose penalty on far atoms is part of the error."""

    unused = (*TableView.unused, "channels")

    def default_plan(self, sparse: bool) -> Plan:
        network = Architecture(self.shape, (), _ATOMS)
        return Plan(network, Objective(), 0.0, 256, lr=0.6, steps=8, most_epochs=4)

    def plan(self, params: Parameters) -> Plan | None:
        """A greater `sparsity` favours near atoms more, and takes fewer: 20 at 0.1, 10 at 1."""
        plan, sparsity = super().plan(params), locality(params)
        assert plan is not None
        n_active = min(math.ceil(10 * max(sparsity, 0.01) ** -0.3), plan.architecture.latent_dim)
        return plan.with_network(locality=sparsity, n_active=n_active)

    def make_network(self, architecture: Architecture, generator: Generator) -> Any:
        return Dictionary(architecture, generator)

    def initialise(self, network: Any, data: TrainingSet) -> None:
        most = self._sample_size * max(network.architecture.latent_dim, _ATOMS) // _ATOMS
        rows = _sample(_Filled(data.samples, self), data, most)
        if len(rows):
            network.add(rows, Generator().manual_seed(data.seed))

    def resume(self, network: Any, plan: Plan, new: TrainingSet) -> None:
        """Atoms move only a little, so new rows need atoms of their own."""
        if not plan.architecture.locality:
            raise ValueError("warm_start cannot turn a dictionary into a network: sparsity is 0.")
        network.architecture = plan.architecture
        self.initialise(network, new)

    def n_rows(self, n_samples: int) -> int:
        return min(n_samples, _EPOCH_ROWS)

    def rows(self, data: TrainingSet) -> Samples:
        some = _some(len(data.samples), _EPOCH_ROWS // 4 if data.is_held_out else _EPOCH_ROWS, 0)
        return _Filled(Subset(data.samples, some), self)

    def adopt(self, network: Any) -> Self:
        self.network = network.folded(self.scaler.mean)
        return self

    def scaled(self, features: Tensor) -> Tensor:
        """Far out it grows like a logarithm, so that one heavy tail does not drown the rest."""
        x = super().scaled(features).div_(_LINEAR_RANGE)
        if torch.compiler.is_exporting():  # ONNX Runtime has no asinh in float64
            size = (x.abs() + (x.square() + 1).sqrt()).log()
            return torch.where(x < 0, -size, size) * _LINEAR_RANGE
        return x.asinh_().mul_(_LINEAR_RANGE)

    def unscaled(self, x: Tensor) -> Tensor:
        return super().unscaled((x / _LINEAR_RANGE).sinh() * _LINEAR_RANGE)

    def _errors(self, x: Tensor) -> list[Tensor]:
        return self.network.errors(x)  # type: ignore[operator]

    def _filled(self, x: Tensor) -> Tensor:
        return x

    def reconstructions(self, x: Tensor) -> list[Tensor]:
        return self.network(x).reconstructions


def locality(params: Parameters) -> float:
    """The λ of a table's dictionary, or 0 for none."""
    return sparsity_of(params, auto=0.1)


class _Filled:
    """Scaled rows to train on. Their gaps take the values of the nearest rows."""

    def __init__(self, samples: Samples, view: TableView) -> None:
        self.samples, self.view = samples, view
        self.shape, self.is_costly = samples.shape, False

    def __len__(self) -> int:
        return len(self.samples)

    def read(self, rows: Rows) -> Tensor:
        x = self._scaled(rows)
        return torch.from_numpy(self._imputer.transform(x.numpy())) if has_gaps(x) else x

    def _scaled(self, rows: Rows) -> Tensor:
        return self.view.scaled(self.samples.read(rows).to(self.view.scaler.mean.device)).cpu()

    @functools.cached_property
    def _imputer(self) -> KNNImputer:
        donors = self._scaled(_some(len(self), 512, 0)).numpy()
        imputer = KNNImputer(n_neighbors=3, keep_empty_features=True)
        return imputer.set_output(transform="default").fit(donors)


def _some(n: int, most: int, seed: int) -> Rows:
    """At most `most` of `n` rows, in order. At random, since a stride could fall on a period."""
    return np.sort(np.random.default_rng(seed).choice(n, min(n, most), replace=False))


def _sample(samples: Samples, data: TrainingSet, most: int) -> Tensor:
    """The same rows in every process."""
    share = max(1, most // len(data.gather(None)))
    return torch.cat(data.gather(samples.read(_some(len(samples), share, data.seed))))
