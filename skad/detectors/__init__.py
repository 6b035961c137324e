"""The five detectors. Each says only how its network and loss differ from a plain autoencoder."""

from skad._parameters import Parameters
from skad.detectors._acb_autoencoder import ACBAutoencoder
from skad.detectors._base import AutoencoderDetector
from skad.detectors._cae_detector import CAEDetector
from skad.detectors._inspection import (
    Inspection,
    Region,
    examine,
    inspect_maps,
    own_sizes,
    resize_maps,
)
from skad.detectors._multi_hypothesis_ae import MultiHypothesisAE
from skad.detectors._sparse_cae_detector import SparseCAEDetector
from skad.detectors._vae_detector import VAEDetector
from skad.nn import Plan
from skad.scoring import Drift

__all__ = [
    "ACBAutoencoder",
    "AutoencoderDetector",
    "CAEDetector",
    "Drift",
    "Inspection",
    "MultiHypothesisAE",
    "Parameters",
    "Plan",
    "Region",
    "SparseCAEDetector",
    "VAEDetector",
    "examine",
    "inspect_maps",
    "own_sizes",
    "resize_maps",
]
