"""A backbone's features at each position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from skad._parameters import Parameters
from skad.inputs import ArraySamples, Samples
from skad.nn import Architecture, Moments, Objective, Scaler, stack
from skad.views._view import Plan, TrainingSet, View

_MOST_ROWS, _MOST_IMAGES = 2**16, 512
_ROWS_AT_ONCE = 2**13


@dataclass(kw_only=True, eq=False, repr=False)
class PositionView(View):
    """Each position's features are a row of their own, which one dense network reconstructs."""

    pooling: Literal["mean", "peak"] = "peak"
    largest_grid: int = 64  # finer maps are halved until they fit
    relative: float = 0.4  # errors are divided by their position's energy to this power

    name = "features by position"
    unused = ("asymmetric",)

    def features(self, x: Tensor, maps: Sequence[Tensor]) -> Tensor:
        return stack([self._neighbourhoods(m.float()) for m in maps])

    def _neighbourhoods(self, features: Tensor) -> Tensor:
        while max(features.shape[2:]) > self.largest_grid:
            features = F.avg_pool2d(features, 2, ceil_mode=True)
        # A position's neighbours make its features tolerate small shifts.
        return F.avg_pool2d(features, 3, 1, 1, count_include_pad=False)

    def default_plan(self, sparse: bool) -> Plan:
        network = Architecture(self.shape[:1], (256,), 32)
        return Plan(network, Objective(focus=2.0), 0, 1024, lr=3e-3, steps=400, most_epochs=30)

    def plan(self, params: Parameters) -> Plan | None:
        plan = super().plan(params)
        assert plan is not None
        if isinstance(params.batch_size, str):
            return plan
        return replace(plan, batch_size=plan.batch_size * math.prod(self.shape[1:]))  # of images

    def fit_scaler(self, data: TrainingSet, plan: Plan | None) -> Scaler:
        rows = self._draw(data, _MOST_ROWS // 4)
        moments = data.total(iter([Moments.of(rows, covariance=True)]))
        return Scaler.whitening(moments, floor=0.05).in_float32()

    def n_rows(self, n_samples: int) -> int:
        return min(n_samples * math.prod(self.shape[1:]), _MOST_ROWS)

    def rows(self, data: TrainingSet) -> Samples:
        """Positions from all images at once. Those of one image are too alike to learn from."""
        return ArraySamples(self._draw(data, _MOST_ROWS // (16 if data.is_held_out else 1)).numpy())

    def _draw(self, data: TrainingSet, count: int) -> Tensor:
        rng, covered, drawn = np.random.default_rng(data.seed), self.covered(self.shape[1:]), []
        each = math.ceil(count / len(range(0, len(data.samples), _step(data))))
        for batch in data.chunks(_MOST_IMAGES):
            grid = batch.movedim(1, -1)
            rows = (grid if covered is None else grid[:, covered.cpu()]).flatten(0, -2)
            drawn.append(rows[rng.permutation(len(rows))[: each * len(batch)]].float())
        return torch.cat(drawn)

    def error_maps(self, features: Tensor) -> list[Tensor]:
        rows = features.movedim(1, -1).flatten(0, -2)
        parts = [rows] if torch.compiler.is_exporting() else rows.split(_ROWS_AT_ONCE)
        errors = torch.cat([self._errors(self.scaler(part)) for part in parts], dim=1)
        return [*errors.view(len(errors), -1, *features.shape[2:])]

    def _errors(self, x: Tensor) -> Tensor:
        errors = torch.stack([(x - r).square_().mean(1) for r in self.reconstructions(x)])
        # Busy places are harder to reconstruct without being any less normal.
        return errors if self.plain else errors * (x.square().mean(1) + 0.3) ** -self.relative

    def best(self, maps: list[Tensor]) -> Tensor:
        return torch.stack(maps).amin(0)  # each position has a winner of its own

    def encode(self, features: Tensor) -> Tensor:
        code = super().encode(features.movedim(1, -1).flatten(0, -2))
        return code.view(len(features), -1, code.shape[1]).mT.flatten(1)


def _step(data: TrainingSet) -> int:
    return max(1, len(data.samples) // _MOST_IMAGES)
