"""A backbone's features, averaged over the image."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from skad.nn import Architecture, Objective, Scaler, stack
from skad.views._view import Plan, TrainingSet, View

_CENTRE_RADIUS = 0.12


@dataclass(kw_only=True, eq=False, repr=False)
class PooledView(View):
    """One vector for each image, with most weight at its centre, through a dense network."""

    absolute: bool = False  # the mean absolute error, squared, which no single feature dominates

    name = "pooled features"
    unused = ("error", "asymmetric")
    suspects = (6, 3, 3, 3)

    def features(self, x: Tensor, maps: Sequence[Tensor]) -> Tensor:
        return torch.cat([(m * self._weights(m)).sum((2, 3)) for m in _normalised(maps)], dim=1)

    def default_plan(self, sparse: bool) -> Plan:
        network, noise = Architecture(self.shape, (256,), 48), 2.5
        if sparse:  # a dictionary, whose few active atoms keep it from copying without any noise
            network, noise = Architecture(self.shape, (), 256, n_active=16), 0
        return Plan(network, Objective(), noise, 128, lr=3e-3, steps=300, steps_per_sample=6)

    def fit_scaler(self, data: TrainingSet, plan: Plan | None) -> Scaler:
        scaler = super().fit_scaler(data, plan)
        # Of few images, a feature's spread may be small by chance.
        variances, n = scaler.weight**-2, data.size
        return Scaler(scaler.mean, (variances + variances.mean() * 8 / n).rsqrt()).in_float32()

    def heat(self, errors: Tensor) -> Tensor:
        return self.pool(errors).view(-1, 1, 1)

    def pool(self, errors: Tensor) -> Tensor:
        return errors.sqrt().mean(1).square() if self.absolute else errors.mean(1)

    def locate(self, heat: Tensor, features: Tensor, maps: Sequence[Tensor]) -> Tensor:
        """The features are a weighted sum over positions, so their error is one too."""
        grid, reconstruction = stack(_normalised(maps)), self.reconstruct(features)
        pull = (features - reconstruction) * self.scaler.weight.square()
        shares = ((grid - reconstruction[..., None, None]) * pull[..., None, None]).sum(1)
        shares = (shares * self._weights(grid)).clamp(min=1e-30)
        return heat * shares / shares.amax((1, 2), keepdim=True)

    def _weights(self, features: Tensor) -> Tensor:
        """Over positions, summing to 1. The subject tends to be central, the clutter not."""
        rows, columns = (
            (torch.arange(size, dtype=torch.float32, device=features.device) + 0.5) / size - 0.5
            for size in features.shape[2:]
        )
        weights = (1 + (rows[:, None].square() + columns.square()) / _CENTRE_RADIUS**2) ** -2
        if (covered := self.covered(weights.shape)) is not None:
            weights = weights * covered.to(weights.device)
        return weights / weights.sum()


def _normalised(maps: Sequence[Tensor]) -> list[Tensor]:
    return [F.layer_norm(m.float().movedim(1, -1), m.shape[1:2]).movedim(-1, 1) for m in maps]
