"""Autoencoder anomaly detectors that behave like scikit-learn estimators."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skad._onnx import to_onnx
    from skad.detectors import (
        ACBAutoencoder,
        CAEDetector,
        MultiHypothesisAE,
        SparseCAEDetector,
        VAEDetector,
    )
    from skad.inputs import list_images

__version__ = "0.3.0"
__all__ = [
    "ACBAutoencoder",
    "CAEDetector",
    "MultiHypothesisAE",
    "SparseCAEDetector",
    "VAEDetector",
    "list_images",
    "to_onnx",
]

_SUBMODULES = ("datasets", "metrics", "model_selection", "nn", "plot", "synthetic")
_HOMES = {"list_images": "skad.inputs", "to_onnx": "skad._onnx"}


def __getattr__(name: str) -> Any:
    # Imported on first use: torch takes seconds to load, and `skad --help` does not need it.
    if name in _SUBMODULES:
        return import_module(f"skad.{name}")
    if name in __all__:
        return getattr(import_module(_HOMES.get(name, "skad.detectors")), name)
    raise AttributeError(f"module 'skad' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
