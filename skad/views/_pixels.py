"""The whole image's pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from skad.nn import Architecture, Autoencoder, Objective, Scaler, fold, halve, rescale
from skad.views._view import Plan, TrainingSet, View, channel_moments

_WIDTHS = (32, 64, 128)


@dataclass(kw_only=True, eq=False, repr=False)
class PixelView(View):
    """The papers' convolutional autoencoder, which shrinks an image to one code."""

    name = "pixels"
    unused = ("memory",)

    def features(self, x: Tensor, maps: Sequence[Tensor]) -> Tensor:
        return rescale(x, self.shape[1:])

    def default_plan(self, sparse: bool) -> Plan:
        # Each layer shrinks the image fourfold, until it is at most 4×4.
        depth = max(1, math.ceil(math.log(max(self.shape[1:]), 4) - 1e-9) - 1)
        widths = (*_WIDTHS, *_WIDTHS[-1:] * depth)[:depth] if depth > 1 else (64,)
        latent_dim = 48 if math.prod(self.shape[1:]) > 64 * 64 else 24
        network = Architecture(self.shape, widths, latent_dim)
        return Plan(
            network,
            Objective(),
            0.5 if self.plain else 1.0,
            64,
            lr=3e-3,
            steps=600,
            steps_per_sample=3,
        )

    def fit_scaler(self, data: TrainingSet, plan: Plan | None) -> Scaler:
        assert plan is not None and data.form.values is not None
        if self.plain or plan.architecture.bounded:
            ends = (torch.full(self.shape[:1], float(end)) for end in data.form.values.nominal)
            return Scaler.bounding(*ends).in_float32()
        return Scaler.whitening(channel_moments(data), floor=0.003).in_float32()

    def adopt(self, network: Autoencoder) -> Self:
        # Averaging residuals over 2×2 blocks drops noise and slight misplacement but keeps shapes.
        self.halves = not self.plain and min(self.shape[1:]) >= 16
        is_even = self.shape[1] % 2 == self.shape[2] % 2 == 0
        self.halved = None  # the network, with that averaging folded into its last layer
        if self.halves and is_even and not network.architecture.bounded:
            self.halved = fold(network, halve=True).to(self.scaler.mean.device)
        return super().adopt(network)

    def error_maps(self, features: Tensor) -> list[Tensor]:
        x = self.scaler(features)
        if self.halved is not None:
            x, candidates = halve(x), self.halved(x).reconstructions
        elif self.halves:
            x, candidates = halve(x), [halve(r) for r in self.reconstructions(x)]
        else:
            candidates = self.reconstructions(x)
        maps = [(x - r).square_().mean(1) for r in candidates]
        if self.plain:
            return maps
        # Busy images are harder to reconstruct without being any less normal. The power stays
        # below 1, so that a stronger anomaly still gets a higher score.
        variance = (x.square().mean((2, 3)) - x.mean((2, 3)).square()).mean(1)
        return [errors * (variance.abs() + 0.05).rsqrt().view(-1, 1, 1) for errors in maps]
