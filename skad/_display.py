"""What the plots and the HTML report both show. Only the plots need matplotlib."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import issparse

from skad._extras import import_extra
from skad.detectors import AutoencoderDetector
from skad.features import roi_at
from skad.inputs import InputFormat, Pictures, is_frame, open_input, samples_in

LEFT_OUT = (150, 175, 205)  # a colour that no heat map has
OUTLINE = "#00e5ff"
_MOST_PIXELS, _LONGEST_SIDE = 320**2, 1024
_N_BINS = 40


class Preview(NamedTuple):
    """An image at a size to show, and what the detector finds in it."""

    picture: np.ndarray  # 8-bit RGB, faded outside the region of interest
    heat: np.ndarray
    mask: np.ndarray
    outside: np.ndarray  # True outside the region of interest
    n_regions: int


def pyplot() -> Any:
    return import_extra("matplotlib.pyplot", "plot")


def axes_or_new(ax: Any) -> Any:
    return pyplot().subplots(layout="constrained")[1] if ax is None else ax


def require_fitted(detector: Any) -> None:
    if not isinstance(detector, AutoencoderDetector):
        raise TypeError(
            f"Expected a skad detector, not a {type(detector).__name__}. Of a Pipeline, pass the "
            "last step and the transformed X; of a search, best_estimator_."
        )
    detector._fitted()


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


def clock(seconds: float) -> str:
    """A time in a video as players show it, with hundredths: 1:02.50, or 1:00:02.50."""
    minutes, hundredths = divmod(round(seconds * 100), 6000)
    hours, minutes = divmod(minutes, 60)
    start = f"{hours}:{minutes:02}" if hours else f"{minutes}"
    return f"{start}:{hundredths / 100:05.2f}"


def take(X: Any, rows: np.ndarray) -> Any:
    """Some rows of any input, in a form that a detector reads as it reads `X`."""
    source = open_input(X)
    if isinstance(source, Pictures):
        return Pictures([source[row] for row in rows])
    if is_frame(source):
        return nw.from_native(source, eager_only=True)[rows.tolist()].to_native()
    if issparse(source):
        return source.tocsr()[rows]  # not every sparse format has rows
    return np.asarray(source)[rows]


def preview(
    detector: AutoencoderDetector, X: Any, row: int, shape: Sequence[int] | None = None
) -> Preview:
    """One image of `X`, in its own shape or in `shape`, and reduced if that is large."""
    model, image = detector._fitted(), take(X, np.array([row]))
    found = detector.inspect(image)
    shape = shape or found.maps[0].shape
    zoom = min(1, math.sqrt(_MOST_PIXELS / math.prod(shape)), _LONGEST_SIDE / max(shape))
    size = max(1, round(shape[0] * zoom)), max(1, round(shape[1] * zoom))
    # By the maximum, so that a small defect in a large image stays visible.
    heat, mask = (
        F.adaptive_max_pool2d(torch.from_numpy(values)[None].float(), size)[0].numpy()
        for values in (found.maps[0], found.masks[0])
    )
    pixels = samples_in(detector._open(image), replace(model.form, size=size)).read(np.arange(1))
    picture = _to_rgb(pixels.movedim(1, -1).numpy(), model.form)[0]
    roi = model.scorer.extractor.roi
    outside = np.zeros(size, bool) if roi is None else roi_at(roi, size).numpy() == 0
    picture[outside] = 0.25 * picture[outside] + 0.75 * np.array(LEFT_OUT)
    return Preview(picture, heat, mask > 0, outside, len(found.regions[0]))


def outline(mask: np.ndarray) -> np.ndarray:
    """The edges between a mask's pixels and the others, as straight lines: `(n, ends, (x, y))`."""
    return np.concatenate([_horizontal_edges(mask)[..., ::-1], _horizontal_edges(mask.T)])


def _horizontal_edges(mask: np.ndarray) -> np.ndarray:
    """Where each run of edges starts and ends: `(n, ends, (row, column))`."""
    is_edge = np.diff(np.pad(mask, 1), axis=0)
    return np.argwhere(np.diff(is_edge, axis=1)).reshape(-1, 2, 2)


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
