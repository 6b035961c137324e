"""From the units of images and feature maps to those of a network, and back."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from skad._parts import Part
from skad.features._images import Summary
from skad.features._training_set import TrainingSet
from skad.inputs import InputFormat


@dataclass(frozen=True, eq=False, kw_only=True)
class Scaling(Part):
    """A way to learn a `Scaler`."""

    def fit(self, data: TrainingSet, bounded: bool) -> Scaler:
        """Learn to scale `data`; if `bounded`, for a network that takes [-1, 1]."""
        raise NotImplementedError

    def output_shape(self, shape: tuple[int, ...], form: InputFormat) -> tuple[int, ...]:
        """The shape of a scaled sample, where its features have `shape`."""
        return shape


@dataclass(frozen=True, eq=False, kw_only=True)
class Scaler(Scaling):
    """A fitted scaling. Fitting it again leaves it as it is."""

    def fit(self, data: TrainingSet, bounded: bool) -> Scaler:
        return self

    def __call__(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def inverse(self, scaled: Tensor) -> Tensor:
        """From the network's units to those of the features."""
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype:
        """What it gives, and so what the network scores in."""
        return torch.float32


@dataclass(frozen=True, eq=False, kw_only=True)
class Affine(Scaler):
    """An affine map of the channel axis.

    Parameters
    ----------
    mean : Tensor
        One value for each channel, or for each channel at each position.
    weight : Tensor
        A matrix, or one factor for each channel.
    """

    mean: Tensor
    weight: Tensor

    @classmethod
    def onto_unit_range(cls, low: Tensor, high: Tensor) -> Affine:
        """The map that takes each channel from [`low`, `high`] to [-1, 1]."""
        span = torch.where(high > low, high - low, 2)
        return cls(mean=((low + high) / 2).float(), weight=(2 / span).float())

    def output_shape(self, shape: tuple[int, ...], form: InputFormat) -> tuple[int, ...]:
        return (self.weight.shape[-1], *shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return self.mean.dtype

    def __call__(self, features: Tensor) -> Tensor:
        values = features.movedim(1, -1)  # as they lie in memory
        is_autocast = torch.is_autocast_enabled(features.device.type)
        if self.weight.ndim == 1:
            scaled = values.to(self.dtype, copy=True).sub_(self.mean).mul_(self.weight)
        elif values.dtype == torch.bfloat16 and is_autocast:
            scaled = (values - self.mean.bfloat16()) @ self.weight
        elif self.mean.numel() <= 4 and math.prod(features.shape[2:]) % 4 == 0:
            matrix, shift = self._for_four_pixels
            rows = values.to(self.dtype).reshape(-1, len(matrix))
            scaled = torch.addmm(shift, rows, matrix).view(values.shape)
        else:
            scaled = (values.to(self.dtype) - self.mean) @ self.weight
        return scaled.movedim(-1, 1)

    @functools.cached_property
    def _for_four_pixels(self) -> tuple[Tensor, Tensor]:
        """A product with only three columns is slow, so several pixels go through at once."""
        shift = -(self.mean.flatten() @ self.weight)
        return torch.block_diag(*[self.weight] * 4), shift.repeat(4)

    def inverse(self, scaled: Tensor) -> Tensor:
        values = scaled.movedim(1, -1).to(self.dtype)
        if self.weight.ndim == 2:
            values = values @ self.weight.inverse()
        else:
            values = values / self.weight
        return (values + self.mean).movedim(-1, 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class UnitRange(Scaling):
    """From black and white to -1 and 1, as in the papers."""

    def fit(self, data: TrainingSet, bounded: bool) -> Scaler:
        assert data.form.values is not None
        black, white = data.form.values.nominal
        ones = torch.ones(data.samples.shape[0], dtype=torch.float32, device="cpu")
        return Affine.onto_unit_range(black * ones, white * ones)


@dataclass(frozen=True, eq=False, kw_only=True)
class Whitening(Scaling):
    """Decorrelates the channels, to a mean variance of 1.

    Parameters
    ----------
    floor : float
        The share of the mean variance that is added to each direction's, so that empty ones do
        not blow up.
    doubled_at : float
        The number of images at which the floor is twice that. Of a few images, the faint
        directions are mostly chance.
    n_positions, n_images : int
        How many positions it looks at, and from how many images.
    """

    floor: float
    doubled_at: float
    n_positions: int
    n_images: int

    def fit(self, data: TrainingSet, bounded: bool) -> Scaler:
        rows = data.positions(self.n_positions, self.n_images)
        rows = rows.float() if rows.dtype == torch.bfloat16 else rows.double()
        low, high = rows.amin(0), rows.amax(0)
        if bounded:
            return Affine.onto_unit_range(low, high)
        mean = rows.mean(0)
        if (high - low <= 1e-14 * mean.abs()).all():
            return Affine(mean=mean.float(), weight=torch.ones_like(mean).float())
        variances, axes = _principal_axes(rows - mean)
        floor = self.floor * (1 + self.doubled_at / len(data))
        factors = (variances + floor * variances.mean()).rsqrt()
        factors /= (variances * factors.square()).mean().sqrt()
        weight = (axes * factors) @ axes.T
        weight = weight if len(weight) > 1 else weight[0]
        return Affine(mean=mean.float(), weight=weight.float())


@dataclass(frozen=True, eq=False, kw_only=True)
class PlaceComponents(Scaling):
    """Each position's departure from its own mean, along the directions in which those vary most.

    Parameters
    ----------
    n_components : int
        How many directions it keeps. They are whitened.
    floor : float
        As in `Whitening`.
    n_images : int
        How many images it looks at.
    """

    n_components: int
    floor: float
    n_images: int

    def output_shape(self, shape: tuple[int, ...], form: InputFormat) -> tuple[int, ...]:
        return (min(shape[0], self.n_components), *shape[1:])

    def fit(self, data: TrainingSet, bounded: bool) -> Scaler:
        grids = data.sample(self.n_images).movedim(1, -1)
        mean = grids.mean(0)
        variances, axes = _principal_axes((grids - mean).flatten(0, -2))
        factors = (variances + self.floor * variances.mean() + 1e-9).rsqrt()
        weight = (axes * factors).flip(1)[:, : self.n_components]
        if bounded:
            weight = weight / 4  # which leaves nearly all values within [-1, 1]
        return Affine(mean=mean, weight=weight.float())


@dataclass(frozen=True, eq=False, kw_only=True)
class Standardisation(Scaling):
    """Centres each feature of a vector, and divides it by its standard deviation.

    Parameters
    ----------
    prior_samples : float
        Variances are drawn towards their mean as if by this many more samples. Of a few, one
        feature's may be small by chance. With infinitely many, all features get one scale.
    n_samples : int
        How many samples it looks at.
    """

    prior_samples: float
    n_samples: int

    def fit(self, data: TrainingSet, bounded: bool) -> Scaler:
        rows = data.sample(self.n_samples).double()
        if bounded:
            return Affine.onto_unit_range(rows.amin(0), rows.amax(0))
        variances = rows.var(0, correction=0)
        prior_share = 1 - len(rows) / (len(rows) + self.prior_samples)
        variances = torch.lerp(variances, variances.mean(), prior_share)
        variances = torch.where(variances > torch.finfo(torch.float32).tiny, variances, 1)
        return Affine(mean=rows.mean(0).float(), weight=variances.rsqrt().float())


@dataclass(frozen=True, eq=False, kw_only=True)
class SummaryUnits(Scaling):
    """Puts the two halves of a `Summary` on one footing, whatever the images show.

    A distance of 1 is a change of the energies by a factor of e, or of the thumbnail by
    `brightness_step` of the way from black to white.
    """

    summary: Summary
    brightness_step: float

    def fit(self, data: TrainingSet, bounded: bool) -> Scaler:
        assert data.form.values is not None
        black, white = data.form.values.in_use
        n_pixels = self.summary.n_pixels(data.form.working_shape)
        n_energies = data.samples.shape[0] - n_pixels
        weight = torch.full(data.samples.shape, n_energies**-0.5, dtype=torch.float32, device="cpu")
        weight[:n_pixels] = n_pixels**-0.5 / (self.brightness_step * (white - black))
        mean = torch.zeros_like(weight)
        mean[:n_pixels] = (black + white) / 2
        return Affine(mean=mean, weight=weight)


def _principal_axes(centred: Tensor) -> tuple[Tensor, Tensor]:
    """The variances, from the least up, and their axes as columns; in float64."""
    covariance = (centred.T @ centred).double() / len(centred)
    variances, axes = torch.linalg.eigh(covariance)
    return variances.clamp(min=0), axes
