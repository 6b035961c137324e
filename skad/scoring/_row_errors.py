"""The error of each cell of a table, which may have missing values and categories."""

from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from skad._parts import Part
from skad.features import Scaler, TableScaler, TrainingSet
from skad.nn import Autoencoder, Dictionary, has_missing
from skad.scoring._errors import Error


@dataclass(frozen=True, eq=False, kw_only=True)
class Valleys(Part):
    """An error for values in the empty stretches between a column's modes.

    Such a value is easy to reconstruct from both modes, and its rank is ordinary.

    Parameters
    ----------
    deepest : float
        The greatest depth that counts, in widths of the modes' flanks.
    found : Tensor of shape (valleys, 4), optional
        Each one's column, middle, half width and flank width.
    """

    deepest: float
    found: Tensor | None = None

    def fit(self, rows: np.ndarray) -> Self:
        """Find the valleys in the columns of `rows`."""
        columns = np.sort(rows.T)
        has_third_value = (np.diff(columns) > 0).sum(1) > 1
        found = [
            (at, *valley)
            for at in np.flatnonzero(has_third_value)
            for valley in _valleys_in(columns[at][~np.isnan(columns[at])])
        ]
        return replace(self, found=torch.from_numpy(np.array(found)) if found else None)

    def __call__(self, rows: Tensor) -> Tensor | float:
        """The squared depth of each cell of `rows`, which are in the table's own units."""
        if self.found is None:
            return 0.0
        column, middle, half_width, flank = self.found.T
        depths = (half_width - (rows[:, column.long()] - middle).abs()) / flank
        depths = torch.where(depths > 0, depths, 0).clamp(max=self.deepest)
        is_own = column[:, None] == torch.arange(rows.shape[1]).to(column)
        return depths.square() @ is_own.to(depths)


def _valleys_in(values: np.ndarray) -> list[tuple[float, float, float]]:
    """Between two quantiles of sorted `values` that lie far apart beside the next three."""
    quantiles = values[:: max(3, len(values) // 64)]
    low, high = quantiles[3:-4], quantiles[4:-3]
    flanks = (low - quantiles[:-7] + quantiles[7:] - high) / 2
    is_spread = flanks > 1e-6 * np.maximum(np.abs(low), np.abs(high))  # and not rounding
    valleys = []
    for at in np.flatnonzero(is_spread & (high - low > 6 * flanks)):
        middle = (low[at] + high[at]) / 2
        half_width = high[at] - middle - 1.5 * flanks[at]
        if (np.abs(values - middle) < half_width - flanks[at]).mean() < 0.002:
            valleys.append((middle, half_width, flanks[at]))
    return valleys


@dataclass(frozen=True, eq=False, kw_only=True)
class RowError(Error):
    """The error of each column. A missing value has none, and the other cells make up for it.

    Parameters
    ----------
    n_passes : int
        How often a dense network reconstructs. A second pass takes a row nearer to normal.
    n_filling_passes : int
        How often a dense network's reconstruction replaces the missing values first.
    valleys : Valleys, optional
    rarity_power : float
        A row's errors are multiplied by the exponential of this times its levels' summed rarity.
    usual : Tensor, optional
        The usual error of each column, once fitted.
    usual_floor : float
        The share of their mean that is added to those, where they weigh the missing values.
    missing_power : float
        A row's error grows as its share of known cells to this power, once fitted.
    """

    n_passes: int
    n_filling_passes: int
    valleys: Valleys | None
    rarity_power: float
    usual_floor: float
    usual: Tensor | None = None
    missing_power: float = 1.0

    def fit(self, data: TrainingSet, scaler: Scaler, network: Autoencoder) -> Self:
        """Learn the valleys, each column's usual error, and what hiding cells does to a row's."""
        scaler = cast(TableScaler, scaler)
        valleys = None
        if self.valleys:
            is_number = np.array(data.form.n_levels) == 0
            valleys = self.valleys.fit(data.sample(2048).double().numpy() * is_number)
            valleys = valleys.to(data.device)

        rows = data.sample(96).double().to(data.device)
        hidden = torch.from_numpy(np.random.default_rng(0).random(rows.shape) < 0.25)
        whole = scaler(rows)
        holed = scaler(rows.masked_fill(hidden.to(data.device), torch.nan))
        errors = self._least_errors(whole, scaler, network)
        n_known = (~whole[:, : scaler.n_columns].isnan()).sum(0).clamp(min=1)
        usual = errors.minimum(errors.quantile(0.9, dim=0)).sum(0) / n_known + 1e-12
        fitted = replace(self, valleys=valleys, usual=usual)

        error_ratios = self._least_errors(holed, scaler, network).sum(1) / errors.sum(1)
        share_ratios = (fitted._known_share(holed) / fitted._known_share(whole))[:, 0]
        is_usable = error_ratios.log().isfinite()
        fall = error_ratios[is_usable].log().sum()
        loss = share_ratios[is_usable].log().sum()
        power = float((fall / loss).clamp(-1, 8)) if loss < 0 else 1.0
        return replace(fitted, missing_power=power)

    def maps(self, features: Tensor, scaler: Scaler, network: Autoencoder) -> list[Tensor]:
        scaler = cast(TableScaler, scaler)
        x = scaler(features)
        maps = self._errors(x, scaler, network)
        if has_missing(x):
            share = self._known_share(x)
            usual = 0 if self.usual is None else self.usual
            maps = [torch.where(share > 0, e * share**-self.missing_power, usual) for e in maps]
        if scaler.categories:
            rarities = x[:, scaler.category_columns]
            rarity = torch.where(rarities.isnan(), 0, rarities).sum(1, keepdim=True)
            maps = [errors * (self.rarity_power * rarity).exp() for errors in maps]
        if self.valleys and self.valleys.found is not None:
            maps = [errors + self.valleys(features) for errors in maps]
        return maps

    def reconstructions(self, x: Tensor, network: Autoencoder) -> list[Tensor]:
        candidates = network.reconstruct(self._filled(x, network))
        for _ in range(self.n_passes - 1):
            pairs = zip(network.decoders, candidates, strict=True)
            candidates = [network.decode(decoder, network.encode(r)[0]) for decoder, r in pairs]
        return candidates

    def code(self, x: Tensor, network: Autoencoder) -> Tensor:
        return network.code_of(self._filled(x, network))

    def _errors(self, x: Tensor, scaler: TableScaler, network: Autoencoder) -> list[Tensor]:
        if isinstance(network, Dictionary):  # which leaves missing values out by itself
            maps = network.errors(x)
        else:
            maps = [(x - r).square() for r in self.reconstructions(x, network)]
            if has_missing(x):
                maps = [torch.where(x.isnan(), 0, errors) for errors in maps]
        return [scaler.by_column(errors) for errors in maps]

    def _least_errors(self, x: Tensor, scaler: TableScaler, network: Autoencoder) -> Tensor:
        maps = torch.stack(self._errors(x, scaler, network)).nan_to_num(0, 0, 0)
        return maps[maps.sum(2).argmin(0), torch.arange(len(x), device=x.device)]

    def _filled(self, x: Tensor, network: Autoencoder) -> Tensor:
        """Missing values start at the mean, and take the reconstruction again and again."""
        if not self.n_filling_passes or not has_missing(x):
            return x
        is_missing = x.isnan()
        x = torch.where(is_missing, 0, x)
        for _ in range(self.n_filling_passes):
            x = torch.where(is_missing, torch.stack(network.reconstruct(x)).mean(0), x)
        return x

    def _known_share(self, x: Tensor) -> Tensor:
        """How much of the usual error belongs to the cells that are not missing."""
        usual = torch.ones_like(x[0]) if self.usual is None else self.usual
        usual = usual + self.usual_floor * usual.mean()
        is_known = ~x[:, : len(usual)].isnan()
        return (is_known.to(x.dtype) * (usual / usual.sum())).sum(1, keepdim=True)
