"""A view: one thing that is reconstructed, with its network and its error map."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor

from skad._parts import Part
from skad.features import Features, Sampling, Scaler, Scaling, TrainingSet
from skad.nn import Architecture, Autoencoder, Plan, blur, fold, make_network, pick
from skad.scoring._errors import Error
from skad.scoring._pooling import Pooling


@dataclass(frozen=True, eq=False, kw_only=True)
class Normalisation(Part):
    """Evens an error map out by the errors that are usual at each position, which quiets borders.

    Parameters
    ----------
    power : float
        Errors are divided by their position's usual error to this power.
    floor : float
        The share of the mean error that is added to every error. In a product of maps, one that
        is nearly zero must not outvote the others.
    sigma : float
        Of the blur of the usual errors, in positions.
    n_samples : int
        How many training samples show the usual errors.
    gain, offset : Tensor, optional
        What errors are multiplied by, and what is added, once fitted.
    """

    power: float
    floor: float
    sigma: float
    n_samples: int
    gain: Tensor | None = None
    offset: Tensor | None = None

    def fit(self, usual: Tensor) -> Self:
        """From the mean error map of some training samples."""
        gain = None
        if self.power:
            blurred = blur(usual, self.sigma)
            gain = (blurred / blurred.mean()).clamp(min=1e-3) ** -self.power
        return replace(self, gain=gain, offset=self.floor * usual.mean())

    def __call__(self, errors: Tensor) -> Tensor:
        if self.gain is not None:
            errors = errors * self.gain
        return errors if self.offset is None else errors + self.offset


@dataclass(frozen=True, eq=False, kw_only=True)
class ViewRecipe(Part):
    """The parts of a view, before they are fitted.

    Parameters
    ----------
    features : Features
        What is reconstructed.
    scaling : Scaling
        From those features to the network's units.
    sampling : Sampling
        What the network trains on.
    plan : Plan
        The network, and its training.
    error : Error
        From its reconstructions to an error map.
    normalisation : Normalisation, optional
    pooling : Pooling
        From that map to a number.
    """

    features: Features
    scaling: Scaling
    sampling: Sampling
    plan: Plan
    error: Error
    normalisation: Normalisation | None
    pooling: Pooling

    def make_network(self, architecture: Architecture, generator: Generator) -> Autoencoder:
        """The untrained network that `architecture` describes."""
        return make_network(architecture, generator)


class View:
    """A fitted view.

    Parameters
    ----------
    parts : ViewRecipe
        With each part fitted. A warm start takes it as its recipe.
    network : Autoencoder
        The trained network. The view scores with a frozen copy of it.
    device : torch.device
    """

    def __init__(self, parts: ViewRecipe, network: Autoencoder, device: torch.device) -> None:
        self.parts = parts.to(device)
        assert isinstance(self.parts.scaling, Scaler)
        self.scaler = self.parts.scaling
        self.network = network
        self.device = device
        self.folded = parts.error.fold(network).to(device, self.scaler.dtype)

    @classmethod
    def fit(cls, recipe: ViewRecipe, network: Autoencoder, data: TrainingSet) -> View:
        """Fit the parts that come after a trained `network`. The scaling is fitted already."""
        view = cls(replace(recipe, normalisation=None), network, data.device)
        error = view.parts.error.fit(data, view.scaler, view.folded)
        view.parts = replace(view.parts, error=error)
        if recipe.normalisation:
            chunks = data.chunks(recipe.normalisation.n_samples)
            maps = torch.cat([view.errors(chunk.to(data.device), data.inside) for chunk in chunks])
            normalisation = recipe.normalisation.fit(maps.mean(0) + 1e-12)
            view.parts = replace(view.parts, normalisation=normalisation)
        return view

    def errors(self, features: Tensor, inside: Tensor | None) -> Tensor:
        """The error map of the best decoder. `inside` has ones in the region of interest."""
        error, normalisation = self.parts.error, self.parts.normalisation
        maps = error.maps(features, self.scaler, self.folded)
        best = maps[0] if len(maps) == 1 else error.best(maps, lambda: self._winner(maps, inside))
        return normalisation(best) if normalisation else best

    def winner(self, features: Tensor, inside: Tensor | None) -> Tensor:
        """The index of each sample's best decoder."""
        return self._winner(self.parts.error.maps(features, self.scaler, self.folded), inside)

    def encode(self, features: Tensor, inside: Tensor | None) -> Tensor:
        """The code, with one row for each sample."""
        return self.parts.error.code(self.scaler(features.to(self.scaler.dtype)), self.folded)

    def reconstruct(self, features: Tensor, inside: Tensor | None) -> Tensor:
        """The best decoder's reconstruction, in the units of `features`."""
        candidates = self.parts.error.reconstructions(self.scaler(features), self.full_size)
        if len(candidates) == 1:
            return self.scaler.inverse(candidates[0])
        return self.scaler.inverse(pick(candidates, self.winner(features, inside)))

    @functools.cached_property
    def full_size(self) -> Autoencoder:
        """As `folded`, which may give its reconstructions at half the size."""
        return fold(self.network).to(self.device, self.scaler.dtype)

    def _winner(self, maps: list[Tensor], inside: Tensor | None) -> Tensor:
        return torch.stack([self.parts.pooling(errors, inside) for errors in maps]).argmin(0)
