"""What all views have in common."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Generator, Tensor, nn

from skad._parameters import Parameters, chosen, sparsity_of
from skad.inputs import InputFormat, Rows, Samples, read_chunks
from skad.nn import (
    Architecture,
    Autoencoder,
    Moments,
    Objective,
    Scaler,
    blur,
    fold,
    pick,
    rescale,
)
from skad.synthetic import image_anomalies

_USUAL_SAMPLES, _ALIGNED_SAMPLES = 16, 128

VIEWS: dict[str, type["View"]] = {}  # by the name that a saved file gives them


@dataclass(frozen=True)
class Plan:
    """A view's network, its loss, and how long and how fast to train it."""

    architecture: Architecture
    objective: Objective
    noise: float
    batch_size: int
    lr: float  # of the first view; all train at that rate
    steps: int
    most_epochs: int = 200
    least_steps: int = 60
    steps_per_sample: float = math.inf  # beyond those, so that few samples fit sooner
    blotches: int = 8  # along each side of an image's noise
    anneal: bool = True

    def with_network(self, **changes: Any) -> "Plan":
        return replace(self, architecture=replace(self.architecture, **changes))

    def with_loss(self, **changes: Any) -> "Plan":
        return replace(self, objective=replace(self.objective, **changes))

    def with_sparsity(self, sparsity: float | str) -> "Plan":
        """An L1 penalty on the code, unless λ has set its number of active units."""
        return self if self.architecture.n_active else self.with_loss(sparsity=chosen(sparsity, 0))

    def with_bounds(self) -> "Plan":
        """Inputs on [-1, 1], and a tanh to match."""
        return replace(self, noise=0.0).with_network(bounded=True)


@dataclass(frozen=True)
class TrainingSet:
    """This process's share of the features that a view learns from."""

    samples: Samples
    form: InputFormat
    gather: Callable[[Any], list[Any]]  # every process's value
    seed: int
    is_held_out: bool = False

    @functools.cached_property
    def size(self) -> int:
        """The number of samples, over all processes."""
        return sum(self.gather(len(self.samples)))

    def spread(self, most: int | None) -> np.ndarray:
        """All the rows, or `most` that are spread over them."""
        n = len(self.samples)
        return np.arange(n) if most is None or n <= most else np.arange(most) * n // most

    def chunks(self, most: int | None = None) -> Iterator[Tensor]:
        return read_chunks(self.samples, self.spread(most))

    def gathered(self, most: int) -> Tensor:
        """Up to `most` samples of each process, the same in all of them."""
        return torch.cat(self.gather(torch.cat([*self.chunks(most)])))

    def total(self, parts: Iterable[Any]) -> Any:
        """The sum of `parts`, over all processes."""
        return functools.reduce(operator.add, self.gather(functools.reduce(operator.add, parts)))


@dataclass(kw_only=True, eq=False, repr=False)
class View(nn.Module):
    """One way to look at a sample: what is reconstructed, by which network, with which error.

    Its fields are its settings, which are saved with a detector. A fit works on a copy, to which
    it gives a `scaler`, a `network` and the `usual` error.
    """

    shape: tuple[int, ...] = ()  # of one sample's features
    backbone: int | None = None  # whose maps it takes, if not the input
    pooling: Literal["mean", "peak"] = "mean"
    plain: bool = False  # the papers' error, without skad's refinements
    dense: bool = False  # its code is narrow, so a warm start's λ is an L1 penalty
    weight: float = 1.0  # the power of its error in the product of all views'
    weight_if_varied: float | None = None  # that power, where every image shows another subject
    varied_at: tuple[float, float] | None = None  # the `variety` over which it moves to that
    halved_at: float = 0  # the number of samples at which its weight is halved
    needs_alignment: bool = False  # its weight falls where parts move about, or have no place
    in_map: bool = True  # its errors enter the score position by position, not after pooling
    floor: float = 0.0  # the share of its usual error that is added to every error
    evening: float = 0.0  # errors are divided by their position's usual error to this power
    sigma: float | None = None  # of the blur of its map, in positions; None grows with the map
    peak_share: float = 0.005  # of the positions, that "peak" averages
    most_peaks: int | None = None  # a limit on that, so that large images dilute no defect

    name: ClassVar[str]  # in messages
    unused: ClassVar[tuple[str, ...]] = ()  # parameters that have no effect on it
    # The share of the samples that each round of screening drops, in multiples of `contamination`.
    suspects: ClassVar[tuple[int, ...]] = (3, 3, 3, 3, 2)
    copy_reach: ClassVar[float] = math.inf  # how far a near copy may differ in one value, in σ
    # It trains on single positions, so it gets turned copies, features on demand, and int8.
    is_local: ClassVar[bool] = False
    anomalies: ClassVar = staticmethod(image_anomalies)

    def __init_subclass__(cls) -> None:
        VIEWS[cls.__name__] = cls

    def __post_init__(self) -> None:
        super().__init__()
        self.scaler: Scaler
        self.network: Autoencoder
        self.usual: Tensor | None
        self.register_buffer("usual", None)
        self.inside: Tensor | None = None  # the region of interest

    # What is reconstructed, and by which network

    def features(self, x: Tensor, maps: Sequence[Tensor]) -> Tensor:
        """From a batch of the input, and from its backbone's maps of that batch."""
        return x

    def default_plan(self, sparse: bool) -> Plan:
        raise NotImplementedError

    def plan(self, params: Parameters) -> Plan | None:
        """The defaults, with the parameters that were given. None if it needs no network."""
        sparsity = sparsity_of(params)
        plan = self.default_plan(sparsity > 0 and not self.dense)
        if params.preset:
            plan = _thesis_plan(plan.architecture.shape)
        network, n_active = plan.architecture, None
        latent_dim = int(chosen(params.latent_dim, network.latent_dim))
        if network.n_active and latent_dim >= 8:
            n_active = min(active_units(network.n_active, sparsity), latent_dim // 4)
        return replace(
            plan,
            noise=float(chosen(params.noise, plan.noise)),
            batch_size=int(chosen(params.batch_size, plan.batch_size)),
            lr=float(chosen(params.lr, plan.lr)),
        ).with_network(
            channels=tuple(map(int, chosen(params.channels, network.channels))),
            latent_dim=latent_dim,
            n_active=n_active,
        )

    def make_network(self, architecture: Architecture, generator: Generator) -> Autoencoder:
        return Autoencoder(architecture, generator)

    # Fitting

    def screen(self, samples: Samples, rows: Rows, names: Any) -> Samples:
        """A chance to mend the features of a fit's `rows`, whose columns may have `names`."""
        return samples

    def relevance(self, data: TrainingSet) -> float:
        """The share of its weight that it deserves on these samples."""
        share = 1 / (1 + (self.halved_at / data.size) ** 2)
        if self.needs_alignment:  # how much of the variance the place explains
            grids = data.gathered(_ALIGNED_SAMPLES).float()
            at_a_place, overall = grids.var(0).mean(), grids.var((0, 2, 3)).mean()
            share *= float((1 - at_a_place / (overall + 1e-30)).nan_to_num().clamp(0.2, 1)) ** 2
        return share

    def variety(self, data: TrainingSet) -> float:
        """How much the training images differ as a whole. Needed only with `varied_at`."""
        raise NotImplementedError

    def fit_scaler(self, data: TrainingSet, plan: Plan | None) -> Scaler:
        moments = data.total(map(Moments.of, data.chunks()))
        if plan and plan.architecture.bounded:
            return Scaler.bounding(moments.low, moments.high)
        return Scaler.standardising(moments)

    def n_rows(self, n_samples: int) -> int:
        """How many rows an epoch over `n_samples` has."""
        return n_samples

    def rows(self, data: TrainingSet) -> Samples:
        """What the network trains on, before `scale`."""
        return data.samples

    def scale(self, rows: Tensor) -> Tensor:
        return self.scaler(rows)

    def initialise(self, network: Autoencoder, data: TrainingSet) -> None:
        """A chance to start a new network from the data."""

    def resume(self, network: Autoencoder, plan: Plan, new: TrainingSet) -> None:
        """The same for a warm start, from the samples that `network` has not trained on."""
        if network.architecture.n_active and not plan.architecture.n_active:
            raise ValueError(
                "warm_start cannot turn a sparse code into a dense one: sparsity is 0."
            )

    def conclude(self, network: Autoencoder, data: TrainingSet) -> None:
        """A chance to complete a trained network."""

    def adopt(self, network: Autoencoder) -> Self:
        """Score with a frozen copy of `network`."""
        self.network = fold(network).to(self.scaler.mean.device, self.scaler.mean.dtype)
        return self

    def fit_usual(self, data: TrainingSet) -> None:
        """Learn how large the error usually is at each position."""
        if self.floor or self.evening:
            self.usual = None
            device, parts = self.scaler.mean.device, data.chunks(_USUAL_SAMPLES)
            maps = torch.cat([self(part.to(device)) for part in parts]).cpu()
            usual = data.total([maps.sum(0)]) / data.total([len(maps)])
            self.usual = usual.to(device) + 1e-12

    # Scoring

    def error_maps(self, features: Tensor) -> list[Tensor]:
        """For each decoder, `(n, height, width)`, or `(n, features)` for vectors."""
        x = self.scaler(features)
        return [(x - reconstruction).square() for reconstruction in self.reconstructions(x)]

    def reconstructions(self, x: Tensor) -> list[Tensor]:
        return self.network(x).reconstructions

    def best(self, maps: list[Tensor]) -> Tensor:
        return pick(maps, self._winner(maps))

    def forward(self, features: Tensor) -> Tensor:
        """The error map of the best decoder."""
        maps = self.error_maps(features)
        errors = maps[0] if len(maps) == 1 else self.best(maps)
        if self.usual is None or not (self.floor or self.evening):
            return errors
        if self.evening:
            usual = blur(self.usual, 2.0)
            errors = errors * (usual / usual.mean()).clamp(min=1e-3) ** -self.evening
        # What is easy to reconstruct, such as a blank image, must not outvote the other views.
        return errors + self.floor * self.usual.mean()

    def score_one(self, source: Any) -> float | None:
        """A shortcut to the detector's score of an input of one sample, if there is any."""
        return None

    def winner(self, features: Tensor) -> Tensor:
        return self._winner(self.error_maps(features))

    def _winner(self, maps: list[Tensor]) -> Tensor:
        return torch.stack([self.pool(errors) for errors in maps]).argmin(0)

    def heat(self, errors: Tensor) -> Tensor:
        """An error map as it is shown: slightly blurred, and empty outside the region."""
        errors = self._masked(errors)
        return blur(errors, max(errors.shape[1:]) / 80 if self.sigma is None else self.sigma)

    def locate(self, heat: Tensor, features: Tensor, maps: Sequence[Tensor]) -> Tensor:
        """A chance to tell from the backbone's maps where the error lies."""
        return heat

    def pool(self, errors: Tensor) -> Tensor:
        """From an error map to a score."""
        if self.pooling == "mean":
            return self._masked(errors).flatten(1).mean(1)
        flat = self.heat(errors).flatten(1)
        count = min(
            max(1, round(self.peak_share * flat.shape[1])), self.most_peaks or flat.shape[1]
        )
        return flat.topk(count, sorted=False).values.mean(1)

    def encode(self, features: Tensor) -> Tensor:
        return self.network.encode(self.scaler(features))[0].flatten(1)

    def reconstruct(self, features: Tensor) -> Tensor:
        """The best decoder's reconstruction, in the units of `features`."""
        candidates = self.reconstructions(self.scaler(features))
        best = pick(candidates, self.winner(features)) if candidates[1:] else candidates[0]
        return self.scaler.inverse(best)

    def covered(self, grid: Sequence[int]) -> Tensor | None:
        """Which positions of a map lie in the region of interest."""
        if self.inside is None:
            return None
        share = rescale(self.inside[None], grid)[0]
        return share >= 0.4999 * share.max()  # so that rounding does not decide an exact half

    def _masked(self, errors: Tensor) -> Tensor:
        covered = self.covered(errors.shape[1:]) if errors.ndim == 3 else None
        return errors if covered is None else errors * covered.to(errors.device)


def active_units(usual: int, sparsity: float) -> int:
    """How many units or atoms a sample may use: `usual` at λ = 0.1, and half as many at λ = 1."""
    return math.ceil(usual * (10 * max(sparsity, 0.01)) ** -0.3)


def channel_moments(data: TrainingSet) -> Moments:
    """The channels' covariance, from a sample of the positions of a sample of the images."""
    shape = data.samples.shape
    step = round(min(len(data.samples), 128) * math.prod(shape[1:]) / 2**15) | 1
    while math.gcd(step, shape[2]) > 1:  # or some columns would never be met
        step += 2
    parts = (batch.movedim(1, -1).flatten(0, -2)[::step] for batch in data.chunks(128))
    return data.total(Moments.of(part, covariance=True) for part in parts)


def _thesis_plan(shape: tuple[int, ...]) -> Plan:
    network = Architecture(shape, (128, 512, 2048), 300, code="sigmoid", batch_norm=True)
    objective = Objective(bounded_code=True)
    plan = Plan(network, objective, 0, 64, 2e-4, steps=2**62, most_epochs=70, anneal=False)
    return plan.with_bounds()
