"""A backbone's features at each position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skad._parameters import Parameters
from skad.inputs import ArraySamples, Samples
from skad.nn import Architecture, Autoencoder, Moments, Objective, Scaler, stack
from skad.views._view import Plan, TrainingSet, View

_MOST_ROWS, _ROWS_AN_IMAGE, _ROWS_AT_ONCE = 2**16, 512, 2**12
_MOST_IMAGES, _FEW_IMAGES = 320, 48
_MEAN_TOKEN_SHARE = 0.7


@dataclass(kw_only=True, eq=False, repr=False)
class PositionView(View):
    """Each position's features are a row of their own, which one dense network reconstructs."""

    pooling: Literal["mean", "peak"] = "peak"
    largest_grid: int = 64  # finer maps are halved until they fit
    relative: float = 0.4  # errors are divided by their position's energy to this power

    name = "features by position"
    unused: ClassVar[tuple[str, ...]] = ("asymmetric",)
    is_local = True
    whitening_floor: ClassVar[float] = 0.05  # as a share of the mean variance
    n_active: ClassVar[int] = 16  # of the sparse code's units

    def features(self, x: Tensor, maps: Sequence[Tensor]) -> Tensor:
        return stack([self._neighbourhoods(m) for m in maps])

    def _neighbourhoods(self, features: Tensor) -> Tensor:
        while max(features.shape[2:]) > self.largest_grid:
            features = F.avg_pool2d(features, 2, ceil_mode=True)
        # A position's neighbours make its features tolerate small shifts.
        return F.avg_pool2d(features, 3, 1, 1, count_include_pad=False)

    def default_plan(self, sparse: bool) -> Plan:
        network = Architecture(self.shape[:1], (256,), 32)
        if sparse:  # a dictionary: one layer each way, and a wide code
            n_active = min(self.n_active, self.shape[0] // 4 + 1)
            network = Architecture(self.shape[:1], (), 512, n_active=n_active)
        length: Any = {"steps": 256, "least_steps": 44, "steps_per_sample": 1.1}
        return Plan(network, Objective(focus=2.0), 0, 512, 3e-3, **length)

    def plan(self, params: Parameters) -> Plan | None:
        plan = super().plan(params)
        assert plan is not None
        if isinstance(params.batch_size, str):
            return plan
        return replace(plan, batch_size=plan.batch_size * math.prod(self.shape[1:]))  # of images

    def variety(self, data: TrainingSet, channels: slice = slice(None)) -> float:
        """How far an image is from the next one, beside how much its positions differ.

        The nearest counts, and not the mean, so that a few variants or lightings are no variety.
        """
        parts = (part[:, channels].float() for part in data.chunks(_FEW_IMAGES))
        images = (self._inside(image[None]) for part in parts for image in part)
        shares = data.gather([(rows.mean(0), rows.var(0, correction=0).sum()) for rows in images])
        means, within = map(
            torch.stack, zip(*(pair for own in shares for pair in own), strict=True)
        )
        gaps = torch.cdist(means, means).fill_diagonal_(math.inf).amin(1).square()
        # Among few images, the next one is further away.
        return float(gaps.median() / (within.mean() + 1e-30)) * len(gaps) / (len(gaps) + 24)

    def fit_scaler(self, data: TrainingSet, plan: Plan | None) -> Scaler:
        rows = self._draw(data, _MOST_ROWS // 4, 2 * _FEW_IMAGES)
        moments = data.total([Moments.of(rows, covariance=True)])
        if plan and plan.architecture.bounded:
            return Scaler.bounding(moments.low, moments.high).in_float32()
        # Of few images, the faint directions are mostly chance.
        return Scaler.whitening(moments, self.whitening_floor * (1 + 60 / data.size)).in_float32()

    def n_rows(self, n_samples: int) -> int:
        area = math.prod(self.shape[1:])
        return min(n_samples * min(area, max(_ROWS_AN_IMAGE, area // 8)), _MOST_ROWS)

    def rows(self, data: TrainingSet) -> Samples:
        count = self.n_rows(len(data.samples))
        if data.is_held_out:
            return ArraySamples(
                self._unusual(data, min(count, _ROWS_AN_IMAGE), _FEW_IMAGES).numpy()
            )
        return ArraySamples(self._unusual(data, count, _MOST_IMAGES).numpy())

    def scale(self, rows: Tensor) -> Tensor:
        return rows

    def initialise(self, network: Autoencoder, data: TrainingSet) -> None:
        """A dictionary starts from training rows, which saves most of its steps."""
        layers: Any = [chain[0] for chain in (network.encoder, *network.decoders)]  # type: ignore[index]
        if network.architecture.n_active and not network.architecture.channels:
            atoms = self._unusual(data, 8 * len(layers[0].weight), _FEW_IMAGES)
            # The most unusual of those, since the background needs few atoms.
            odds = _mean_square(atoms).double().numpy() + 1e-9
            rng = np.random.default_rng(data.seed)
            picks = rng.choice(len(atoms), len(atoms) // 8, replace=False, p=odds / odds.sum())
            atoms = F.normalize(atoms[picks]).to(layers[0].weight)
            for at, layer in enumerate(layers):
                # What is left of the random weights sets the decoders apart.
                layer.weight.data.mul_(0.1).add_(atoms.T / 2 if at else atoms)
                nn.init.zeros_(layer.bias)

    def _unusual(self, data: TrainingSet, count: int, n_images: int) -> Tensor:
        """Scaled positions of many images, the unusual ones more often than the background."""
        rows, device = (
            self._draw(data, count + min(3 * count, 2**16), n_images),
            self.scaler.mean.device,
        )
        with _as_precise_as(rows, device):
            rows = torch.cat(
                [self.scaler(part.to(device)).cpu() for part in rows.split(_ROWS_AT_ONCE)]
            )
        odds = _mean_square(rows).double().numpy() + 1e-9
        return rows[
            np.random.default_rng(data.seed).choice(len(rows), count, p=odds / odds.sum())
        ].float()

    def _draw(self, data: TrainingSet, count: int, n_images: int) -> Tensor:
        """About `count` positions, from about `n_images`."""
        rng, drawn = np.random.default_rng(data.seed), []
        each = math.ceil(count / len(data.spread(n_images)))
        for batch in data.chunks(n_images):
            rows = self._inside(batch)
            drawn.append(rows[rng.permutation(len(rows))[: each * len(batch)]])
        return torch.cat(drawn)

    def _inside(self, features: Tensor) -> Tensor:
        grid, covered = features.movedim(1, -1), self.covered(self.shape[1:])
        return (grid if covered is None else grid[:, covered]).flatten(0, -2)

    def error_maps(self, features: Tensor) -> list[Tensor]:
        rows = features.movedim(1, -1).flatten(0, -2)
        if torch.compiler.is_exporting():
            errors = self._errors(rows)
        else:
            with _as_precise_as(rows, rows.device):
                errors = torch.cat([self._errors(part) for part in rows.split(_ROWS_AT_ONCE)], 1)
        return [*errors.view(len(errors), -1, *features.shape[2:])]

    def _errors(self, rows: Tensor) -> Tensor:
        x = self.scaler(rows)
        errors = torch.stack([_mean_square(x - r) for r in self.reconstructions(x)])
        # Busy places are harder to reconstruct without being any less normal.
        return errors if self.plain else errors * (_mean_square(x) + 0.3) ** -self.relative

    def best(self, maps: list[Tensor]) -> Tensor:
        return torch.stack(maps).amin(0)  # each position has a winner of its own

    def encode(self, features: Tensor) -> Tensor:
        code = super().encode(features.movedim(1, -1).flatten(0, -2))
        return code.view(-1, math.prod(features.shape[2:]), code.shape[1]).mT.flatten(1)


@dataclass(kw_only=True, eq=False, repr=False)
class TokenView(PositionView):
    """A transformer's tokens, which know their neighbours, averaged over its later blocks."""

    whitening_floor = 0.15
    n_active = 8

    def features(self, x: Tensor, maps: Sequence[Tensor]) -> Tensor:
        tokens = torch.stack([m.movedim(1, -1) for m in maps[len(maps) // 2 :]])
        tokens = F.layer_norm(tokens, tokens.shape[-1:]).mean(0)
        # Attention spreads an image's light and pose over all its tokens, and those are no defect.
        return (tokens - _MEAN_TOKEN_SHARE * tokens.mean((1, 2), keepdim=True)).movedim(-1, 1)

    def variety(self, data: TrainingSet, channels: slice = slice(None)) -> float:
        """It compares the images' mean tokens, so it undoes their shrinking in `features`."""
        return super().variety(data) / (1 - _MEAN_TOKEN_SHARE) ** 2


@dataclass(kw_only=True, eq=False, repr=False)
class EdgeView(PositionView):
    """The responses of `EdgeFilters`, for details without a download."""

    name = "pixels"
    unused = ("memory", "asymmetric")
    whitening_floor = 0.01

    def features(self, x: Tensor, maps: Sequence[Tensor]) -> Tensor:
        return maps[0]

    def default_plan(self, sparse: bool) -> Plan:
        plan = super().default_plan(sparse)
        return plan.with_network(latent_dim=256) if sparse else plan

    def variety(self, data: TrainingSet, channels: slice = slice(None)) -> float:
        """Edges alone also vary with a surface's finish, and colours alone with the light."""
        colours = slice(data.form.shape[0])
        return min(super().variety(data), super().variety(data, colours))


def _as_precise_as(features: Tensor, device: torch.device) -> torch.autocast:
    """Features that a backbone gave in bfloat16 gain nothing from float32 after it."""
    return torch.autocast(device.type, torch.bfloat16, features.dtype == torch.bfloat16)


def _mean_square(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).square() / rows.shape[1]
