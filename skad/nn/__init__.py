"""The detectors' torch modules, which know nothing of scikit-learn or skorch.

`ACB`, `to_acb` and `fold_acb` work with any torch CNN. The rest are the parts that a detector's
views are made of.
"""

from skad.nn._acb import ACB, fold_acb, to_acb
from skad.nn._autoencoder import Architecture, Autoencoder, Ensemble, Output, pick
from skad.nn._backbone import Backbone, BackboneSpec
from skad.nn._dictionary import Dictionary, has_gaps
from skad.nn._edges import EdgeFilters
from skad.nn._fold import fold
from skad.nn._loss import Loss, Objective
from skad.nn._maps import blur, greyscale, halve, rescale, stack
from skad.nn._scaler import Moments, Scaler

__all__ = [
    "ACB",
    "Architecture",
    "Autoencoder",
    "Backbone",
    "BackboneSpec",
    "Dictionary",
    "EdgeFilters",
    "Ensemble",
    "Loss",
    "Moments",
    "Objective",
    "Output",
    "Scaler",
    "blur",
    "fold",
    "fold_acb",
    "greyscale",
    "halve",
    "has_gaps",
    "pick",
    "rescale",
    "stack",
    "to_acb",
]
