"""The thesis's variational baseline."""

import math
from dataclasses import dataclass

from skad.detectors._base import AutoencoderDetector
from skad.nn import Plan


@dataclass(kw_only=True, eq=False, repr=False)
class VAEDetector(AutoencoderDetector):
    """A variational autoencoder with a Gaussian prior. It scores the mean code, without sampling.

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
        kl_weight = self.beta * network.latent_dim / math.prod(network.shape)
        return plan.with_network(code="gaussian").with_loss(kl_weight=kl_weight)
