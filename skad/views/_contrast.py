"""How much detail an image has, at each scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skad._parameters import Parameters
from skad.nn import Scaler, greyscale, halve
from skad.views._view import Plan, TrainingSet, View

_SCALES = 5
_TOLERANCE = 4.0  # standard deviations
_LEAST_SPREAD = 0.15  # of the logarithm of an energy


@dataclass(kw_only=True, eq=False, repr=False)
class ContrastView(View):
    """Blank and blurred images are easy to reconstruct, so this view looks for them.

    It has no network. Its factor in the score is 1, until the energy of the edges at some scale
    is far from that of the training images.
    """

    in_map: bool = False

    name = "contrast"
    unused = ("memory", "error", "asymmetric")

    def features(self, x: Tensor, maps: Sequence[Tensor]) -> Tensor:
        grey, energies = greyscale(x), list[Tensor]()
        for _ in range(_SCALES):
            if max(grey.shape[1:]) >= 4 or not energies:
                across, down = grey[..., 1:] - grey[..., :-1], grey[:, 1:] - grey[:, :-1]
                energies.append(across.square().sum((1, 2)) + down.square().sum((1, 2)))
                grey = halve(grey)
        return (torch.stack(energies, dim=1) + 1e-30).log()

    def plan(self, params: Parameters) -> None:
        return None

    def fit_scaler(self, data: TrainingSet, plan: Plan | None) -> Scaler:
        values = data.gathered(2000).numpy()
        low, median, high = np.quantile(values, [0.05, 0.5, 0.95], axis=0)
        # A few images tell little of the spread, so it is taken wider.
        spread = np.maximum(np.maximum(high - median, median - low) / 1.64, _LEAST_SPREAD)
        spread *= 1 + 4 / len(values)
        return Scaler(torch.from_numpy(median), torch.from_numpy(1 / spread)).in_float32()

    def error_maps(self, features: Tensor) -> list[Tensor]:
        return [1 + (self.scaler(features).abs() - _TOLERANCE).relu().square()]

    def pool(self, errors: Tensor) -> Tensor:
        return errors.amax(1)
