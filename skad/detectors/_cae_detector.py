"""The thesis's plain baselines."""

from dataclasses import dataclass
from typing import Literal

from skad.detectors._base import AutoencoderDetector
from skad.nn import Plan


@dataclass(kw_only=True, eq=False, repr=False)
class CAEDetector(AutoencoderDetector):
    """A plain convolutional autoencoder: the thesis's first two baselines.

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
