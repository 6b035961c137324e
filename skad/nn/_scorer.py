"""A trained detector as one torch module: features in, errors out."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from skad.nn._autoencoder import Autoencoder
from skad.nn._backbone import Backbone, centre_weights, stack
from skad.nn._error import ErrorRule, smooth
from skad.nn._fold import can_halve, fold
from skad.nn._scaler import Scaler


class Verdict(NamedTuple):
    score: Tensor
    errors: Tensor  # the winner's error map
    winner: Tensor


class Scorer(nn.Module):
    """Scales, reconstructs and compares, with a folded copy of `network`.

    Its methods take features: what `backbone` returns, or without one, pixels or rows.
    """

    def __init__(
        self, backbone: Backbone | None, scaler: Scaler, network: Autoencoder, rule: ErrorRule
    ) -> None:
        super().__init__()
        self.backbone, self.scaler, self.rule = backbone, scaler, rule
        self.network = fold(network).to(scaler.mean.device, scaler.mean.dtype)
        self.coarse = None  # the same network, giving what `rule.coarsen` would make of its output
        if rule.halve and can_halve(network):
            self.coarse = fold(network, halve=True).to(scaler.mean.device)

    def forward(self, features: Tensor) -> Verdict:
        x = self.scaler(features)
        if self.coarse is None:
            return self._judge(x, map(self.rule.coarsen, self._reconstructions(x)))
        return self._judge(x, self.coarse(x).reconstructions)

    def _judge(self, x: Tensor, reconstructions: Iterable[Tensor]) -> Verdict:
        """`reconstructions` have been coarsened."""
        target = self.rule.coarsen(x)
        maps = [self.rule.map(target, reconstruction) for reconstruction in reconstructions]
        scores = [self._score(errors) for errors in maps]
        if len(maps) == 1:
            return Verdict(scores[0], maps[0], torch.zeros_like(scores[0], dtype=torch.int64))
        score, winner = torch.stack(scores).min(0)
        if self.network.architecture.kind != "local":
            return Verdict(score, _pick(maps, winner), winner)
        # Here each position is a sample of its own, with its own winner.
        errors = torch.stack(maps).amin(0)
        return Verdict(self._score(errors), errors, winner)

    def _reconstructions(self, x: Tensor) -> list[Tensor]:
        network = self.network
        first = network(x).reconstructions
        if not self.rule.twice:
            return first
        pairs = zip(network.decoders, first, strict=True)
        return [network.decode(decoder, network.encode(r)[0]) for decoder, r in pairs]

    def _score(self, errors: Tensor) -> Tensor:
        # NaN comes from overflow on huge values, which are as anomalous as can be.
        largest = torch.finfo(torch.float32).max
        return self.rule.score(errors).nan_to_num(largest, largest, 0)

    def encode(self, features: Tensor) -> Tensor:
        return self.network.encode(self.scaler(features))[0].flatten(1)

    def reconstruct(self, features: Tensor) -> Tensor:
        """The winner's reconstruction, in the units of `features`."""
        x = self.scaler(features)
        candidates = self._reconstructions(x)
        if len(candidates) == 1:
            return self.scaler.inverse(candidates[0])
        winner = self._judge(x, map(self.rule.coarsen, candidates)).winner
        return self.scaler.inverse(_pick(candidates, winner))

    def measure(self, features: Tensor) -> Tensor:
        """Each sample's score, beside the highest value of its heat map."""
        score, errors, _ = self(features)
        pooled = self.backbone is not None and self.backbone.spec.pooled
        return torch.stack([score, score if pooled else smooth(errors).flatten(1).amax(1)], dim=1)

    def explain(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """The scores and heat maps of pixels or rows."""
        if self.backbone is None or not self.backbone.spec.pooled:
            verdict = self(samples if self.backbone is None else self.backbone(samples))
            return verdict.score, smooth(verdict.errors)
        # Pooled features are a weighted sum over positions, so their error is one too.
        maps = self.backbone.maps(samples)
        features, grid = self.backbone.pool(maps), stack(maps)
        x = self.scaler(features)
        candidates = self._reconstructions(x)
        score, _, winner = self._judge(x, candidates)
        best = _pick(candidates, winner)
        reconstruction, pull = self.scaler.inverse(best), (x - best) * self.scaler.weight
        shares = ((grid - reconstruction[..., None, None]) * pull[..., None, None]).sum(1)
        shares = (shares * centre_weights(grid)).clamp(min=1e-30)
        return score, shares * (score / shares.amax((1, 2)))[:, None, None]


def _pick(candidates: list[Tensor], winner: Tensor) -> Tensor:
    picked = candidates[0]
    for index, candidate in enumerate(candidates[1:], start=1):
        picked = torch.where(
            (winner == index).view(-1, *[1] * (picked.ndim - 1)), candidate, picked
        )
    return picked
