"""The thesis's autoencoder of asymmetric convolution blocks."""

from dataclasses import dataclass

from skad.detectors._base import AutoencoderDetector
from skad.nn import Plan


@dataclass(kw_only=True, eq=False, repr=False)
class ACBAutoencoder(AutoencoderDetector):
    """An autoencoder of asymmetric convolution blocks, folded into plain ones for scoring.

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
        return plan.with_network(asymmetric=True).with_sparsity(self.sparsity)
