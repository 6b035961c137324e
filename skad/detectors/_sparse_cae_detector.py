"""The thesis's sparse autoencoder."""

from dataclasses import dataclass

from skad.detectors._base import AutoencoderDetector
from skad.views import Plan


@dataclass(kw_only=True, eq=False, repr=False)
class SparseCAEDetector(AutoencoderDetector):
    """A convolutional autoencoder with an L1 penalty on its code.

    Parameters
    ----------
    sparsity : float, default 0.1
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

    sparsity: float = 0.1

    def _customise(self, plan: Plan) -> Plan:
        return plan.with_loss(sparsity=self.sparsity)
