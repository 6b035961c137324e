"""A fitted detector as one ONNX graph."""

import json
import logging
import os
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from skad._atomic import atomic_path
from skad._extras import import_extra
from skad._warn import warn
from skad.detectors import AutoencoderDetector
from skad.inputs import InputFormat
from skad.nn import Scaler, rescale
from skad.views import roi_at

_COARSEST_STEP = 1e-3  # between two float32 numbers, in a column's standard deviations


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
        Size of the images that the graph takes. By default, that of the training images.
    """
    if not isinstance(detector, AutoencoderDetector):
        raise TypeError(
            f"to_onnx takes a skad detector, not a {type(detector).__name__}. Of a search, pass "
            "best_estimator_. A Pipeline's other steps cannot be exported."
        )
    import_extra("onnxscript", "onnx")
    logging.getLogger("torch.onnx._internal.exporter._registration").addFilter(_is_relevant)
    graph = _Graph(detector, input_size).eval()
    with atomic_path(path) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's exporter, about its own insides
        program = torch.onnx.export(
            graph,
            (graph.example,),
            input_names=["X"],
            output_names=["anomaly_score", "label", "anomaly_map"],
            dynamic_shapes=({0: "n"},),
            verbose=False,
        )
        assert program is not None
        if hasattr(detector, "feature_names_in_"):
            program.model.metadata_props["columns"] = json.dumps(list(detector.feature_names_in_))
        program.save(scratch, external_data=False)


def _is_relevant(record: logging.LogRecord) -> bool:
    return "torchvision is not installed" not in record.getMessage()


class _Graph(nn.Module):
    def __init__(self, detector: AutoencoderDetector, input_size: tuple[int, int] | None) -> None:
        super().__init__()
        model, coding = detector._fitted(), detector.coding_
        self.scorer = model.scorer.for_export()
        self.threshold, self.form = detector._threshold, model.form
        numeric = not isinstance(coding.normal, str | bytes)
        labels = [coding.normal, coding.anomaly] if numeric else [1, -1]
        self.labels = nn.Buffer(torch.tensor(labels))
        if self.form.is_table:
            self.example = _example_rows(self.scorer.views[0].scaler, input_size)
            return
        self.example = _example_images(self.form, input_size)
        self.image_shape = self.form.images_in(self.example.numpy())[0].shape[1:]
        roi = self.scorer.extractor.roi
        self.inside = 1 if roi is None else roi_at(roi, self.image_shape[:2])

    def forward(self, X: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.form.is_table:
            score, heat = self.scorer.explain(X)
        else:
            height, width, channels = self.image_shape
            if self.form.channels_first:
                images = X.reshape(-1, channels, height, width)
            else:
                images = X.reshape(-1, height, width, channels).movedim(-1, 1)
            score, heat = self.scorer.explain(rescale(images, self.form.working_shape[1:]))
            heat = rescale(heat, (height, width)) * self.inside
        label = self.labels[self.threshold.flags(score).long()]
        return score.float(), label, heat.float()


def _example_rows(scaler: Scaler, input_size: tuple[int, int] | None) -> Tensor:
    if input_size is not None:
        raise ValueError("input_size is for images, but this detector takes a table.")
    steps = (scaler.mean * scaler.weight).nan_to_num().abs() * torch.finfo(torch.float32).eps
    if is_coarse := bool(steps.max() > _COARSEST_STEP):
        warn(f"The graph takes float64, since float32 is too coarse for column {steps.argmax()}.")
    return torch.zeros(2, len(steps), dtype=torch.float64 if is_coarse else torch.float32)


def _example_images(form: InputFormat, input_size: tuple[int, int] | None) -> Tensor:
    channels, *size = form.shape
    shape = list(form.array_shape or ((*size, channels) if channels > 1 else size))
    if input_size is not None:
        if len(shape) == 1:
            raise ValueError("input_size is for images, but this detector takes flat rows.")
        if np.shape(input_size) != (2,):
            raise ValueError(f"input_size must be (height, width), not {input_size!r}.")
        shape[form.channels_first : form.channels_first + 2] = input_size
    return torch.zeros(2, *shape, dtype=torch.float32)
