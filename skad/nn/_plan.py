"""A network, its loss, and how long and how fast to train it."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from skad._parameters import Parameters, chosen
from skad._parts import Part
from skad.nn._autoencoder import Architecture
from skad.nn._loss import Objective


@dataclass(frozen=True)
class Plan(Part):
    """How to train one view. All of a detector's views train together, at the main one's pace.

    Parameters
    ----------
    architecture : Architecture
        A recipe leaves its shape empty, and gives a sparse code as it is at λ = 0.1.
    objective : Objective
    noise : float
        The strength of the noise that the network learns to remove.
    batch_size : int
    lr : float
        Adam's peak learning rate.
    steps : int
        The most training steps. With 0, the network stays as `n_starting_rows` make it.
    step_growth : float
        It takes no more steps than this times the square root of the number of samples.
    most_epochs : int
    n_starting_rows : int
        How many training rows the network starts from. With 0, it starts from random weights.
    blotches : int
        How many blotches of noise lie along each side of an image.
    anneal : bool
        Whether the learning rate rises and falls, or stays at `lr`.
    """

    architecture: Architecture
    objective: Objective
    noise: float
    batch_size: int
    lr: float
    steps: int
    step_growth: float = math.inf
    most_epochs: int = 200
    n_starting_rows: int = 0
    blotches: int = 8
    anneal: bool = True

    def with_network(self, **changes: Any) -> Self:
        """The same plan, with other values for some fields of its `Architecture`."""
        return replace(self, architecture=replace(self.architecture, **changes))

    def with_loss(self, **changes: Any) -> Self:
        """The same plan, with other values for some fields of its `Objective`."""
        return replace(self, objective=replace(self.objective, **changes))

    def with_sparsity(self, sparsity: float | str) -> Self:
        """An L1 penalty on the code, unless λ has set its number of active units."""
        return self if self.architecture.n_active else self.with_loss(sparsity=chosen(sparsity, 0))

    def with_bounds(self) -> Self:
        """Inputs on [-1, 1], and a tanh to match."""
        return replace(self, noise=0.0).with_network(bounded=True)

    def with_parameters(self, params: Parameters, sparsity: float) -> Self:
        """The same plan with the parameters that the user gave, and a code as sparse as λ asks."""
        network = self.architecture
        latent_dim = int(chosen(params.latent_dim, network.latent_dim))
        channels = network.channels
        if not network.is_dictionary:
            channels = tuple(int(width) for width in chosen(params.channels, channels))
        plan = replace(
            self,
            noise=float(chosen(params.noise, self.noise)),
            batch_size=int(chosen(params.batch_size, self.batch_size)),
            lr=float(chosen(params.lr, self.lr)),
        )
        return plan.with_network(
            channels=channels,
            latent_dim=latent_dim,
            n_active=_n_active(network, latent_dim, sparsity),
            locality=network.locality * 10 * max(sparsity, 1e-4),
        )


def _n_active(network: Architecture, latent_dim: int, sparsity: float) -> int | None:
    """Ten times the λ halves the number of units or atoms that a sample uses."""
    if network.n_active is None:
        return None
    count = max(1, round(network.n_active * (10 * max(sparsity, 0.01)) ** -0.3))
    if network.locality:
        return count
    if latent_dim < 8:
        return None
    count = min(count, latent_dim // 4)
    # Or the active units could span their input, and so copy it.
    return count if network.channels else min(count, network.shape[0] // 4 + 1)
