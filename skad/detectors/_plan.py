"""Every choice that `"auto"` stands for."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from skad.detectors._parameters import Parameters
from skad.nn import Architecture, Autoencoder, ErrorRule, Loss, Objective, Scaling
from skad.training import Schedule, has_bfloat16

_PIXEL_SIDE = 128


@dataclass(frozen=True)
class Defaults:
    channels: tuple[int, ...]
    latent_dim: int
    noise: float
    batch_size: int
    lr: float
    steps: int
    most_epochs: int = 200


_TABLE = Defaults((256,), 32, noise=0.7, batch_size=256, lr=7e-3, steps=240, most_epochs=120)
_PIXELS = Defaults((32, 64, 128, 128), 24, noise=1.0, batch_size=64, lr=3e-3, steps=600)
_POOLED_FEATURES = Defaults((256,), 48, noise=2.5, batch_size=128, lr=2e-3, steps=1000)
_LOCAL_FEATURES = Defaults((256,), 32, noise=0.0, batch_size=2048, lr=3e-3, steps=800)
_THESIS = Defaults((128, 512, 2048), 300, noise=0.0, batch_size=64, lr=2e-4, steps=0)
_THESIS_EPOCHS = 70


@dataclass(frozen=True)
class Plan:
    """What to build, how to train it and how to score with it."""

    architecture: Architecture
    objective: Objective
    rule: ErrorRule
    scaling: Scaling
    defaults: Defaults

    def with_network(self, **changes: Any) -> "Plan":
        return replace(self, architecture=replace(self.architecture, **changes))

    def with_loss(self, **changes: Any) -> "Plan":
        return replace(self, objective=replace(self.objective, **changes))

    def with_bounds(self) -> "Plan":
        """Inputs on [-1, 1], and a tanh to match."""
        plan = replace(self, scaling="bounded", defaults=replace(self.defaults, noise=0.0))
        return plan.with_network(bounded=True)


class Design(Parameters):
    """Parameters, and the three hooks in which one detector differs from another."""

    def _customise(self, plan: Plan) -> Plan:
        return plan

    def _make_network(self, architecture: Architecture, generator: torch.Generator) -> Autoencoder:
        return Autoencoder(architecture, generator)

    def _make_loss(self, objective: Objective) -> Loss:
        return Loss(objective)

    def _plan(self, shape: tuple[int, ...]) -> Plan:
        return self._customise(_plain_plan(self, shape))


def chosen(value: Any, default: Any) -> Any:
    return default if isinstance(value, str) else value


def holdout_fraction(params: Parameters) -> float | str:
    return chosen(params.validation_fraction, 0 if params.preset else "auto")


def image_size(params: Parameters, native: tuple[int, ...]) -> tuple[int, int]:
    """The size at which images of about the size `native` are reconstructed."""
    if not isinstance(params.image_size, str):
        size: Any = params.image_size
        height, width = size if isinstance(size, tuple | list) else (size, size)
        return int(height), int(width)
    if params.preset:
        return _PIXEL_SIDE, _PIXEL_SIDE
    side = math.sqrt(native[0] * native[1])
    if params.backbone is None:
        wanted, multiple = min(side, _PIXEL_SIDE), 4 if side > _PIXEL_SIDE else 1
    else:
        # Multiples of the stride of the automatic backbones. Tiny images gain from enlarging.
        most, multiple = (168, 14) if params.pooling == "mean" else (384, 16)
        wanted = min(max(2 * side, 112), most)
    height, width = (max(1, round(n * wanted / side / multiple)) * multiple for n in native)
    return height, width


def _plain_plan(params: Parameters, shape: tuple[int, ...]) -> Plan:
    """The plan of a plain autoencoder for features of `shape`."""
    plain = params.error == "plain" or params.preset is not None
    rule, objective = ErrorRule(pooling=params.pooling), Objective()
    scaling: Scaling
    kind: Any
    if len(shape) == 1:
        kind, scaling = "dense", "standard"
        defaults = _TABLE if params.backbone is None else _POOLED_FEATURES
        rule = replace(rule, twice=not plain and params.backbone is None)
    elif params.backbone is not None:
        kind, scaling, defaults = "local", "whitened", _LOCAL_FEATURES
        # The default counts positions, and the parameter images.
        n_images = max(1, round(defaults.batch_size / math.prod(shape[1:])))
        defaults = replace(defaults, batch_size=n_images)
        objective = Objective(focus=2.0)
        rule = rule if plain else replace(rule, relative_to="energy")
    else:
        kind, scaling = "pyramid", "bounded" if plain else "whitened"
        defaults = _pixel_defaults(shape)
        rule = rule if plain else replace(rule, relative_to="contrast", halve=min(shape[1:]) >= 16)
        defaults = replace(defaults, noise=defaults.noise / 2) if plain else defaults
    defaults = _THESIS if params.preset else defaults
    channels = tuple(map(int, chosen(params.channels, defaults.channels)))
    latent_dim = int(chosen(params.latent_dim, defaults.latent_dim))
    plan = Plan(Architecture(kind, shape, channels, latent_dim), objective, rule, scaling, defaults)
    if params.preset:
        plan = plan.with_bounds().with_network(code="sigmoid", batch_norm=True)
        return plan.with_loss(bounded_code=True)
    return plan


def make_schedule(params: Parameters, plan: Plan, n_train: int, device: torch.device) -> Schedule:
    defaults, shape = plan.defaults, plan.architecture.shape
    batch_size = int(chosen(params.batch_size, defaults.batch_size))
    n_batches = math.ceil(n_train / batch_size)
    if plan.architecture.batch_norm:  # which cannot take a batch of one
        n_batches = max(1, min(n_batches, n_train // 2))
    enough = min(max(round(defaults.steps / n_batches), 2), defaults.most_epochs)
    # On a small network, the casts cost more than they save.
    mixed = params.precision == "auto" and has_bfloat16(device) and math.prod(shape) >= 256
    return Schedule(
        epochs=int(chosen(params.max_epochs, _THESIS_EPOCHS if params.preset else enough)),
        n_batches=n_batches,
        batch_size=batch_size,
        lr=float(chosen(params.lr, defaults.lr)),
        noise=float(chosen(params.noise, defaults.noise)),
        anneal=params.preset is None,
        bfloat16=mixed or params.precision == "bfloat16",
    )


def _pixel_defaults(shape: tuple[int, ...]) -> Defaults:
    # Each layer shrinks the image fourfold, until it is at most 4×4.
    depth = max(1, math.ceil(math.log(max(shape[1:]), 4) - 1e-9) - 1)
    widths = (*_PIXELS.channels, *_PIXELS.channels[-1:] * depth)
    latent_dim = _PIXELS.latent_dim * (2 if math.prod(shape[1:]) > 64 * 64 else 1)
    return replace(_PIXELS, channels=widths[:depth] if depth > 1 else (64,), latent_dim=latent_dim)
