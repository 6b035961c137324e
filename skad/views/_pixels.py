"""The whole image's pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from skad._parameters import Parameters, sparsity_of
from skad.nn import Architecture, Autoencoder, Dictionary, Objective, Scaler, fold, halve, rescale
from skad.views._view import Plan, TrainingSet, View, active_units, channel_moments

_WIDTHS = (32, 64, 128)
_ATOMS, _CODED = 256, 2048


@dataclass(kw_only=True, eq=False, repr=False)
class PixelView(View):
    """The papers' convolutional autoencoder, which shrinks an image to one code."""

    relative: float = 0.75  # errors are divided by their image's variance to this power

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
        noise, lr = (0.5, 3e-3) if self.plain else (1.0, 5e-3)
        return Plan(network, Objective(), noise, 64, lr, steps=600, steps_per_sample=3)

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

    def reconstructions(self, x: Tensor) -> list[Tensor]:
        return self._through(self.network, x)

    def _through(self, network: Autoencoder, x: Tensor) -> list[Tensor]:
        return network(x).reconstructions

    def error_maps(self, features: Tensor) -> list[Tensor]:
        x = self.scaler(features)
        if self.halved is not None:
            x, candidates = halve(x), self._through(self.halved, x)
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
        return [
            errors * (variance.abs() + 0.05).view(-1, 1, 1) ** -self.relative for errors in maps
        ]


@dataclass(kw_only=True, eq=False, repr=False)
class SparsePixelView(PixelView):
    """Its code is rewritten as a blend of a few atoms of a `Dictionary`, before it is decoded.

    An L1 penalty on the code itself would cost accuracy: it models smooth changes, of colour or
    of pose, badly.
    """

    def plan(self, params: Parameters) -> Plan | None:
        plan, sparsity = super().plan(params), sparsity_of(params)
        assert plan is not None
        # At the default, just enough atoms to span the code.
        count = active_units(plan.architecture.latent_dim, sparsity)
        return plan.with_network(locality=max(sparsity, 1e-4) / 10, n_active=count)

    def make_network(self, architecture: Architecture, generator: Generator) -> Autoencoder:
        network = Autoencoder(architecture, generator)
        network.dictionary = _dictionary(architecture)
        return network

    def resume(self, network: Autoencoder, plan: Plan, new: TrainingSet) -> None:
        changes = {name: getattr(plan.architecture, name) for name in ("locality", "n_active")}
        network.architecture = replace(network.architecture, **changes)

    def conclude(self, network: Autoencoder, data: TrainingSet) -> None:
        parts = (self.scaler(part.to(self.scaler.mean.device)) for part in data.chunks(_CODED))
        codes = torch.cat([network.encode(x)[0].flatten(1) for x in parts]).cpu()
        network.dictionary = dictionary = _dictionary(network.architecture)
        dictionary.add(torch.cat(data.gather(codes)), Generator().manual_seed(data.seed))

    def _through(self, network: Any, x: Tensor) -> list[Tensor]:
        code = network.encode(x)[0]
        code = network.dictionary(code.flatten(1)).reconstructions[0].view_as(code)
        return [network.decode(decoder, code) for decoder in network.decoders]

    def encode(self, features: Tensor) -> Tensor:
        network: Any = self.network
        weights = network.dictionary.encode(super().encode(features))[0]
        return F.pad(weights, (0, _ATOMS - weights.shape[1]))  # few images give fewer atoms


def _dictionary(network: Architecture) -> Dictionary:
    settings = Architecture((network.latent_dim,), (), _ATOMS, "linear", network.n_active)
    return Dictionary(replace(settings, locality=network.locality), Generator())
