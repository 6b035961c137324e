"""The thesis's sparse autoencoder."""

from dataclasses import dataclass

from skad.detectors._base import AutoencoderDetector
from skad.nn import Plan


@dataclass(kw_only=True, eq=False, repr=False)
class SparseCAEDetector(AutoencoderDetector):
    """An autoencoder whose code uses only a few of many units.

    On a table, the code is over a dictionary of averaged rows.

    Parameters
    ----------
    sparsity : float, default 0.1
        λ. The greater it is, the fewer units or atoms a sample uses, and 0 gives `CAEDetector`.
        A grid such as `[0.01, 0.03, 0.1, 0.3, 1]` suits any input.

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
        return plan.with_sparsity(self.sparsity)
