"""What the plots and the HTML report both show. Nothing here needs matplotlib."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from skad.detectors import AutoencoderDetector
from skad.inputs import InputFormat, Pictures, open_input, samples_in

_LONGEST_SIDE = 256
_N_BINS = 40


def fitted_format(detector: Any) -> InputFormat:
    if not isinstance(detector, AutoencoderDetector):
        raise TypeError(
            f"Expected a skad detector, not a {type(detector).__name__}. Of a Pipeline, pass the "
            "last step and the transformed X; of a search, best_estimator_."
        )
    return detector._fitted().form


def deviation(detector: AutoencoderDetector, scores: np.ndarray) -> np.ndarray:
    """Anomaly scores as the threshold ranks them: a two-sided one finds low scores odd too."""
    return detector._threshold.deviation(scores)


def bounds(detector: AutoencoderDetector) -> list[float]:
    """The threshold, after the lower bound if there is one that a score can fall below."""
    upper = detector.threshold_
    lower = 2 * detector.error_mean_ - upper
    return [lower, upper] if detector._threshold.two_sided and lower > 0 else [upper]


def worst_rows(detector: AutoencoderDetector, scores: np.ndarray, count: int) -> np.ndarray:
    """The oddest rows first, without those that have no score."""
    rows = np.argsort(-deviation(detector, scores), kind="stable")[:count]
    return rows[~np.isnan(scores[rows])]


def bin_edges(scores: np.ndarray, thresholds: Sequence[float]) -> tuple[np.ndarray, bool]:
    """Bins that span the scores and the thresholds; True if they are logarithmic."""
    values = np.concatenate([scores, thresholds])
    low, high = values.min(), values.max()
    # Anomalies can score hundreds of times higher, which would put all the rest in one bin.
    if low > 0 and high > 20 * low:
        return np.geomspace(low, high, _N_BINS + 1), True
    return np.histogram_bin_edges(values, _N_BINS), False


def printable(name: str) -> str:
    """A file name with escapes for the bytes that are not UTF-8, so that it can be written out."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def take(X: Any, rows: np.ndarray) -> Any:
    """Some rows of any input, in a form that a detector reads as it reads `X`."""
    source = open_input(X)
    if isinstance(source, Pictures):
        return Pictures([source[row] for row in rows])
    return _safe_indexing(source, rows)


def pictures_and_maps(detector: AutoencoderDetector, X: Any) -> tuple[np.ndarray, np.ndarray]:
    """A few images as 8-bit RGB, and their heat maps at the same size."""
    form = fitted_format(detector)
    shrink = min(1, _LONGEST_SIDE / max(form.shape[1:]))
    height, width = (max(1, round(side * shrink)) for side in form.shape[1:])
    samples = samples_in(detector._open(X), replace(form, size=(height, width)))
    pixels = samples.read(np.arange(len(samples))).movedim(1, -1).numpy()
    return _to_rgb(pixels, form), detector.anomaly_map(X, size=(height, width))


def reconstructed_pictures(detector: AutoencoderDetector, X: Any) -> np.ndarray | None:
    """Reconstructions as 8-bit RGB, or None if the detector reconstructs a backbone's features."""
    model = detector._fitted()
    if model.scorer.extractor.is_pretrained:
        return None
    images = detector.reconstruct(X)
    if isinstance(open_input(X), Pictures):
        return _to_rgb(images.reshape(*images.shape[:3], -1), model.form)
    return _to_rgb(model.form.images_in(images)[0], model.form)


def _to_rgb(images: np.ndarray, form: InputFormat) -> np.ndarray:
    assert form.values is not None
    black, white = form.values.nominal
    if form.values.low < form.values.high < white / 4:  # too dim to see as they are
        black, white = form.values.low, form.values.high
    white = max(white, form.values.high)
    if images.shape[3] != 3:
        images = images.mean(3, keepdims=True).repeat(3, axis=3)
    brightness = (images.astype(np.float32) - black) / (white - black)
    return (brightness.clip(0, 1) * 255).round().astype(np.uint8)
