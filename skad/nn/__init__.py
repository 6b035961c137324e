"""The detectors' torch modules, which know nothing of scikit-learn or skorch.

`ACB`, `to_acb` and `fold_acb` work with any torch CNN. The rest are the stages of a detector:
`Backbone`, `Scaler`, `Autoencoder` and `ErrorRule`, which a `Scorer` joins, and the `Loss`.
"""

from skad.nn._acb import ACB, fold_acb, to_acb
from skad.nn._autoencoder import Architecture, Autoencoder, Output
from skad.nn._backbone import Backbone, BackboneSpec
from skad.nn._error import ErrorRule
from skad.nn._loss import Loss, Objective
from skad.nn._scaler import Moments, Scaler, Scaling
from skad.nn._scorer import Scorer

__all__ = [
    "ACB",
    "Architecture",
    "Autoencoder",
    "Backbone",
    "BackboneSpec",
    "ErrorRule",
    "Loss",
    "Moments",
    "Objective",
    "Output",
    "Scaler",
    "Scaling",
    "Scorer",
    "fold_acb",
    "to_acb",
]
