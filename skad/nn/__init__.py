"""What reconstructs: the detectors' torch modules, which know nothing of scikit-learn or skorch.

`ACB`, `to_acb` and `fold_acb` work with any torch CNN. The rest are what a detector's views are
made of.
"""

from skad.nn._acb import ACB, fold_acb, to_acb
from skad.nn._atoms import squared_distances
from skad.nn._autoencoder import Architecture, Autoencoder, Ensemble, Output, pick
from skad.nn._backbone import Backbone, BackboneSpec, block_layers
from skad.nn._dictionary import CodedAutoencoder, Dictionary, has_missing, make_network
from skad.nn._edges import EdgeFilters
from skad.nn._fold import fold
from skad.nn._loss import Loss, Objective
from skad.nn._maps import blur, greyscale, halve, rescale, stack
from skad.nn._plan import Plan

__all__ = [
    "ACB",
    "Architecture",
    "Autoencoder",
    "Backbone",
    "BackboneSpec",
    "CodedAutoencoder",
    "Dictionary",
    "EdgeFilters",
    "Ensemble",
    "Loss",
    "Objective",
    "Output",
    "Plan",
    "block_layers",
    "blur",
    "fold",
    "fold_acb",
    "greyscale",
    "halve",
    "has_missing",
    "make_network",
    "pick",
    "rescale",
    "squared_distances",
    "stack",
    "to_acb",
]
