"""The scorer as a graph, from a batch at the working size to its scores and heat maps."""

import logging
import warnings

import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from skad._warn import warn
from skad.nn import Scaler
from skad.training import Model
from skad.views import Scorer

_COARSEST_STEP = 1e-3  # between two float32 numbers, in a column's standard deviations


def trace(model: Model) -> onnx.ModelProto:
    """Its input is `batch`, and its outputs are `anomaly_score` and `heat`."""
    scorer = model.scorer.for_export()
    dtype = _dtype_of_rows(scorer.views[0].scaler) if model.form.is_table else torch.float32
    logging.getLogger("torch.onnx._internal.exporter._registration").addFilter(_is_relevant)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's exporter, about its own insides
        program = torch.onnx.export(
            _Explain(scorer).eval(),
            (torch.zeros(2, *model.form.working_shape, dtype=dtype, device="cpu"),),
            input_names=["batch"],
            output_names=["anomaly_score", "heat"],
            opset_version=18,
            dynamic_shapes=({0: "n"},),
            optimize=False,  # it takes a third of the time, and a runtime does the same on loading
            verbose=False,
        )
    assert program is not None
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    return program.model_proto


class _Explain(nn.Module):
    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer

    def forward(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        scores, heat = self.scorer.explain(batch)
        return scores.float(), heat.float()


def _is_relevant(record: logging.LogRecord) -> bool:
    return "torchvision is not installed" not in record.getMessage()


def _dtype_of_rows(scaler: Scaler) -> torch.dtype:
    steps = (scaler.mean * scaler.weight).nan_to_num().abs() * torch.finfo(torch.float32).eps
    if is_coarse := bool(steps.max() > _COARSEST_STEP):
        warn(f"The graph takes float64, since float32 is too coarse for column {steps.argmax()}.")
    return torch.float64 if is_coarse else torch.float32
