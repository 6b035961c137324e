"""The features that a detector reconstructs, for peers that are to see the same."""

from typing import Any

import numpy as np
from torch import Tensor

from skad.detectors import AutoencoderDetector


def pooled_features(detector: AutoencoderDetector, X: Any) -> np.ndarray:
    """One scaled vector for each image, from a fitted `detector` with a backbone."""
    model = detector._model
    view = model.scorer.views["pooled"]

    def scaled(x: Tensor) -> Tensor:
        features = model.scorer.extractor.extract(x, {"pooled": view.parts.features})
        return view.scaler(features["pooled"].to(view.scaler.dtype))

    source = detector._open(X)
    return model.apply(scaled, detector._samples(source))
