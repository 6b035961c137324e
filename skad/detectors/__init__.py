"""The five detectors. Each says only how its network and loss differ from a plain autoencoder.

They are defined here because saved files name their class by its module.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from skad._warn import warn
from skad.detectors._base import AutoencoderDetector
from skad.detectors._parameters import Parameters
from skad.detectors._plan import Plan

__all__ = [
    "ACBAutoencoder",
    "AutoencoderDetector",
    "CAEDetector",
    "MultiHypothesisAE",
    "Parameters",
    "Plan",
    "SparseCAEDetector",
    "VAEDetector",
]


@dataclass(kw_only=True, eq=False, repr=False)
class SparseCAEDetector(AutoencoderDetector):
    """A convolutional autoencoder with an L1 penalty on its code.

    See `skad.detectors.Parameters` for the shared parameters.

    Parameters
    ----------
    sparsity : float, default 0.6
        λ, the weight of the code's mean activation beside the mean squared error. Both are
        means, so a grid such as `[0.01, 0.03, 0.1, 0.3, 1]` suits any input size.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skad import SparseCAEDetector
    >>> digits = load_digits()
    >>> zeros = digits.images[digits.target == 0]
    >>> detector = SparseCAEDetector(random_state=0).fit(zeros)
    >>> bool((detector.encode(zeros) > 0).mean() < 0.25)
    True
    """

    sparsity: float = 0.6

    def _customise(self, plan: Plan) -> Plan:
        return plan.with_loss(sparsity=self.sparsity)


@dataclass(kw_only=True, eq=False, repr=False)
class ACBAutoencoder(AutoencoderDetector):
    """An autoencoder of asymmetric convolution blocks, folded into plain ones for scoring.

    See `skad.detectors.Parameters` for the shared parameters.

    Parameters
    ----------
    sparsity : float, default 0
        λ, as in `SparseCAEDetector`.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skad import ACBAutoencoder
    >>> digits = load_digits()
    >>> detector = ACBAutoencoder(random_state=0).fit(digits.images[digits.target == 0])
    >>> detector.predict(digits.images[:4])  # the digits 0, 1, 2 and 3
    array([ 1, -1, -1, -1])
    """

    sparsity: float = 0.0

    def _customise(self, plan: Plan) -> Plan:
        return _asymmetric(self, plan).with_loss(sparsity=self.sparsity)


@dataclass(kw_only=True, eq=False, repr=False)
class MultiHypothesisAE(AutoencoderDetector):
    """One encoder and several decoders. The decoder with the least error gives the score.

    See `skad.detectors.Parameters` for the shared parameters.

    Parameters
    ----------
    n_hypotheses : int, default 3
        Number of decoders.
    training : {"independent", "winner_takes_all"}, default "winner_takes_all"
        "independent" trains each decoder on every sample, as the paper does. "winner_takes_all"
        gives most of a sample's gradient to its best decoder, so that they specialise.
    sparsity : float, default 0
        λ, as in `SparseCAEDetector`.
    asymmetric : bool, default False
        Use asymmetric convolution blocks, as in `ACBAutoencoder`.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skad import MultiHypothesisAE
    >>> digits = load_digits()
    >>> normal = digits.images[digits.target < 3]
    >>> detector = MultiHypothesisAE(max_epochs=20, random_state=0).fit(normal)
    >>> set(detector.winning_decoder(normal).tolist()) <= {0, 1, 2}
    True
    """

    n_hypotheses: int = 3
    training: Literal["independent", "winner_takes_all"] = "winner_takes_all"
    sparsity: float = 0.0
    asymmetric: bool = False

    def _customise(self, plan: Plan) -> Plan:
        plan = _asymmetric(self, plan) if self.asymmetric else plan
        return plan.with_network(n_hypotheses=int(self.n_hypotheses)).with_loss(
            sparsity=self.sparsity, winner_takes_all=self.training == "winner_takes_all"
        )

    def winning_decoder(self, X: Any) -> np.ndarray:
        """The index of the decoder with the least error, for each sample."""
        model = self._fitted()
        return model.apply(lambda x: model.scorer(x).winner, self._open(X), self.verbose)


@dataclass(kw_only=True, eq=False, repr=False)
class CAEDetector(AutoencoderDetector):
    """A plain convolutional autoencoder: the thesis's first two baselines.

    See `skad.detectors.Parameters` for the shared parameters.

    Parameters
    ----------
    loss : {"mse", "bce"}, default "mse"
        The training loss: squared error or binary cross-entropy. The score is a squared error.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skad import CAEDetector
    >>> X, y = load_wine(return_X_y=True)
    >>> detector = CAEDetector(normal_label=0, random_state=0).fit(X, y)
    >>> detector.score(X, y) > 0.95
    True
    """

    loss: Literal["mse", "bce"] = "mse"

    def _customise(self, plan: Plan) -> Plan:
        return plan.with_bounds().with_loss(cross_entropy=True) if self.loss == "bce" else plan


@dataclass(kw_only=True, eq=False, repr=False)
class VAEDetector(AutoencoderDetector):
    """A variational autoencoder with a Gaussian prior. It scores the mean code, without sampling.

    See `skad.detectors.Parameters` for the shared parameters.

    Parameters
    ----------
    beta : float, default 1
        Weight of the summed KL divergence beside the summed squared error.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skad import VAEDetector
    >>> digits = load_digits()
    >>> detector = VAEDetector(normal_label=0, random_state=0).fit(digits.images, digits.target)
    >>> detector.score(digits.images, digits.target) > 0.95
    True
    """

    beta: float = 1.0

    def _customise(self, plan: Plan) -> Plan:
        network = plan.architecture
        inputs_per_code = network.shape[0] if network.kind == "local" else math.prod(network.shape)
        kl_weight = self.beta * network.latent_dim / inputs_per_code
        return plan.with_network(code="gaussian").with_loss(kl_weight=kl_weight)


def _asymmetric(detector: AutoencoderDetector, plan: Plan) -> Plan:
    if plan.architecture.kind == "pyramid":
        return plan.with_network(asymmetric=True)
    message = (
        "A table has no kernel to make asymmetric, so the network is dense. "
        "If the rows are flattened images, pass image_shape."
        if detector.backbone is None
        else "A backbone's features have no kernel to make asymmetric, so the network is dense."
    )
    warn(message)
    return plan
