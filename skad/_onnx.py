"""A fitted detector as one ONNX graph."""

import copy
import math
import os
import warnings

import torch
from torch import Tensor, nn

from skad._atomic import atomic_path
from skad._extras import import_extra
from skad.detectors import AutoencoderDetector
from skad.inputs import resize


def to_onnx(
    detector: AutoencoderDetector,
    path: str | os.PathLike[str],
    *,
    input_size: tuple[int, int] | None = None,
) -> None:
    """Write one graph from raw pixels or rows to score, label and heat map.

    Its input, `X`, is a float32 batch of any length, in the units and layout of training; for
    files, `(n, height, width, channels)`. Grey images have no channel axis. Its outputs are
    `anomaly_score`, `label` (as from `predict`, but +1/-1 for strings) and `anomaly_map`.

    Parameters
    ----------
    detector : a fitted skad detector
    path : str or path-like
    input_size : (height, width), optional
        Size of the images that the graph takes. By default, that of the training images.
    """
    if not isinstance(detector, AutoencoderDetector):
        raise TypeError(f"to_onnx takes a skad detector, not a {type(detector).__name__}.")
    import_extra("onnxscript", "onnx")
    graph = _Graph(detector, input_size).eval()
    with warnings.catch_warnings(), atomic_path(path) as scratch:
        warnings.simplefilter("ignore", FutureWarning)  # torch's exporter, about its own insides
        torch.onnx.export(
            graph,
            (torch.zeros(2, *graph.input_shape, dtype=torch.float32),),
            scratch,
            input_names=["X"],
            output_names=["anomaly_score", "label", "anomaly_map"],
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            external_data=False,
            verbose=False,
        )


class _Graph(nn.Module):
    def __init__(self, detector: AutoencoderDetector, input_size: tuple[int, int] | None) -> None:
        super().__init__()
        model, coding = detector._fitted(), detector.coding_
        self.scorer = copy.deepcopy(model.scorer).cpu()
        self.threshold, self.form = detector._threshold, model.form
        numeric = not isinstance(coding.normal, str | bytes)
        labels = [coding.normal, coding.anomaly] if numeric else [1, -1]
        self.labels = nn.Buffer(torch.tensor(labels))
        self.input_shape: tuple[int, ...] = (detector.n_features_in_,)
        is_flat = self.form.is_table or detector.n_features_in_ == math.prod(self.form.shape)
        if is_flat and input_size is not None:
            raise ValueError("input_size is for images, but this detector takes flat rows.")
        if self.form.is_table:
            return
        channels, size = self.form.shape[0], tuple(input_size or self.form.shape[1:])
        self.image_shape = (channels, *size) if self.form.channels_first else (*size, channels)
        if not is_flat:
            self.input_shape = size if channels == 1 else self.image_shape
        working = self.form.working_shape
        heat = self.scorer.explain(torch.zeros(1, *working, dtype=torch.float32))[1]
        self.shrink, self.enlarge = _Resize(size, working[1:]), _Resize(heat.shape[1:], size)

    def forward(self, X: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.form.is_table:
            score, heat = self.scorer.explain(X)
        else:
            images = X.reshape(-1, *self.image_shape)
            images = images if self.form.channels_first else images.movedim(-1, 1)
            score, heat = self.scorer.explain(self.shrink(images))
            heat = self.enlarge(heat)
        label = self.labels[self.threshold.flags(score).long()]
        return score.float(), label, heat.float()


class _Resize(nn.Module):
    """`resize` of the last two axes as matrix products, since ONNX antialiases differently."""

    def __init__(self, before: tuple[int, ...], after: tuple[int, ...]) -> None:
        super().__init__()
        self.needed = tuple(before) != tuple(after)
        self.rows, self.columns = (
            nn.Buffer(resize(torch.eye(old, dtype=torch.float32)[None, None], (new, old))[0, 0])
            for old, new in zip(before, after, strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.rows @ x @ self.columns.T if self.needed else x
