"""A fitted detector as one ONNX graph.

`_scorer` traces the networks, `_int8` may quantize them, and `_ends` adds the input and the label.
"""

import os
from typing import Any

from skad._extras import import_extra
from skad.detectors import AutoencoderDetector
from skad.inputs import Samples

_FEWEST_IMAGES = 4  # to show the range of each layer's values


def to_onnx(
    detector: AutoencoderDetector,
    path: str | os.PathLike[str],
    *,
    input_size: tuple[int, int] | None = None,
    quantize: Any = None,
) -> None:
    """Write one graph from raw pixels or rows to score, label and heat map.

    Its input, `X`, is a float32 batch of any length, in the units and layout of training; for
    files, `(n, height, width, 3)`, or `(n, height, width)` if they were grey. Its outputs are
    `anomaly_score`, `label` (as from `predict`, but +1/-1 for strings) and `anomaly_map`.
    For a table with a column that float32 would blur, `X` is float64, and a warning says so.

    A data frame with categories, dates or identifiers has no `X`, but one input of shape `(n,)`
    for each column that is used, under the column's name. Categories are strings.

    Parameters
    ----------
    detector : a fitted skad detector
    path : str or path-like
    input_size : (height, width), optional
        The only size of image that the graph takes. By default, it takes any. Runtimes other than
        ONNX Runtime need it, since they do not antialias an image of unknown size.
    quantize : optional
        Normal images, in any form that `fit` takes. The backbone then runs in int8, and the
        graph's threshold is set again on them, as by `calibrate`. If too few of them are new, or
        the threshold was set by hand, it moves by as much as int8 moves their scores.
    """
    if not isinstance(detector, AutoencoderDetector):
        raise TypeError(
            f"to_onnx takes a skad detector, not a {type(detector).__name__}. Of a search, pass "
            "best_estimator_. A Pipeline's other steps cannot be exported."
        )
    import_extra("onnxscript", "onnx")
    from skad._onnx._ends import add_ends, input_shape
    from skad._onnx._file import describe, save
    from skad._onnx._scorer import trace

    model = detector._fitted()
    shape = input_shape(model.form, input_size)
    if quantize is None:
        graph, thresholds = trace(model), (detector._threshold, detector.mask_threshold_)
    else:
        samples = _images_to_quantize_on(detector, quantize)
        import_extra("onnxruntime", "quantize")
        from skad._onnx._int8 import quantized, thresholds_of

        graph = quantized(trace(model), model.scorer, samples)
        thresholds = thresholds_of(graph, detector, samples)
    add_ends(graph, detector, shape, thresholds[0])
    describe(graph, detector, *thresholds)
    save(graph, path)


def _images_to_quantize_on(detector: AutoencoderDetector, X: Any) -> Samples:
    if not detector._model.scorer.extractor.is_pretrained:
        raise ValueError(
            "quantize turns a backbone into int8, but this detector has none. Its own networks "
            "are small, and rounding would drown their errors. Omit quantize."
        )
    if isinstance(X, bool):
        raise TypeError(f"quantize takes normal images, such as a folder of them, not {X}.")
    samples = detector._samples(detector._open(X, all_normal=True))
    if len(samples) < _FEWEST_IMAGES:
        raise ValueError(f"quantize needs at least {_FEWEST_IMAGES} images, not {len(samples)}.")
    return samples
