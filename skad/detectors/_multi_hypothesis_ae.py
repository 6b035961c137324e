"""The multiple-hypothesis autoencoder of Lee and Park."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from skad.detectors._base import AutoencoderDetector
from skad.nn import Plan
from skad.scoring import View


@dataclass(kw_only=True, eq=False, repr=False)
class MultiHypothesisAE(AutoencoderDetector):
    """One encoder and several decoders. The decoder with the least error gives the score.

    Parameters
    ----------
    n_hypotheses : int, default 3
        Number of decoders.
    training : {"independent", "winner_takes_all"}, default "winner_takes_all"
        "independent" trains each decoder on every sample, as the paper does. "winner_takes_all"
        gives most of a sample's gradient to its best decoder, so that they specialise.
    sparsity : float or "auto"
        λ, as in `SparseCAEDetector`. "auto" is 0 for images, and 0.1 for a table, where each
        decoder is then a dictionary.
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
    sparsity: float | Literal["auto"] = "auto"
    asymmetric: bool = False

    def _customise(self, plan: Plan) -> Plan:
        plan = plan.with_network(asymmetric=True) if self.asymmetric else plan
        plan = plan.with_network(n_hypotheses=int(self.n_hypotheses)).with_sparsity(self.sparsity)
        return plan.with_loss(winner_takes_all=self.training == "winner_takes_all")

    def winning_decoder(self, X: Any) -> np.ndarray:
        """The index of the decoder with the least error, for each sample."""
        return self._by_main_view(View.winner, X)
