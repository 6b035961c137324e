"""A fitted detector as one ONNX graph.

`_scorer` traces the networks, `_int8` may quantize them, and `_ends` adds the input and the label.
"""

import os

from skad._extras import import_extra
from skad.detectors import AutoencoderDetector


def to_onnx(
    detector: AutoencoderDetector,
    path: str | os.PathLike[str],
    *,
    input_size: tuple[int, int] | None = None,
) -> None:
    """Write one graph from raw pixels or rows to score, label and heat map.

    Its input, `X`, is a float32 batch of any length, in the units and layout of training; for
    files, `(n, height, width, 3)`, or `(n, height, width)` if they were grey. Its outputs are
    `anomaly_score`, `label` (as from `predict`, but +1/-1 for strings) and `anomaly_map`.
    For a table with a column that float32 would blur, `X` is float64, and a warning says so.

    Parameters
    ----------
    detector : a fitted skad detector
    path : str or path-like
    input_size : (height, width), optional
        The only size of image that the graph takes. By default, it takes any.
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
    thresholds = detector._threshold, detector.mask_threshold_
    graph = trace(model)
    add_ends(graph, detector, shape, thresholds[0])
    describe(graph, detector, *thresholds)
    save(graph, path)
