"""The scorer as a graph, from a batch at the working size to its scores and heat maps."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from skad._warn import warn
from skad.scoring import Scorer
from skad.training import Model

_COARSEST_STEP = 1e-3  # between two float32 numbers, in a column's standard deviations
_FUSED_WITH_PRODUCTS = ("Transpose", "Mul", "Div")
_FLOAT64 = onnx.TensorProto.DOUBLE


def trace(model: Model) -> onnx.ModelProto:
    """Its input is `batch`, and its outputs are `anomaly_score` and `heat`."""
    scorer = model.scorer.on_cpu()
    dtype = _dtype_of_rows(model) if model.form.is_table else torch.float32
    module = _Graph(scorer).eval()
    example = torch.zeros(2, *model.form.working_shape, dtype=dtype, device="cpu")
    with torch.no_grad():
        module(example)  # so that what the parts compute only once becomes constants
    with _quiet_exporter():
        program = torch.onnx.export(
            module,
            (example,),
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
    graph = program.model_proto
    _drop_idle_transpositions(graph.graph)
    _prevent_fused_products(graph.graph)
    _count_no_padding(graph.graph)
    return graph


def _drop_idle_transpositions(graph: onnx.GraphProto) -> None:
    """Next to a Gemm, ONNX Runtime 1.18 takes one that moves no axis for one that does."""
    for node in graph.node:
        if node.op_type != "Transpose" or not node.attribute:
            continue
        order = list(node.attribute[0].ints)
        if order == sorted(order):
            node.op_type = "Identity"
            node.ClearField("attribute")


def _count_no_padding(graph: onnx.GraphProto) -> None:
    """Or ONNX Runtime 1.18 would average in what an unpadded pool's last window overhangs."""
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        is_padded = "pads" in attributes and any(attributes["pads"].ints)
        if "count_include_pad" in attributes and not is_padded:
            attributes["count_include_pad"].i = 0


def _prevent_fused_products(graph: onnx.GraphProto) -> None:
    """Write a float64 MatMul as Einsum where a transposition or a factor lies next to it.

    ONNX Runtime would fuse the two, into an operator that before 1.26 has no float64.
    """
    neighbours = [node for node in graph.node if node.op_type in _FUSED_WITH_PRODUCTS]
    given = {name for node in neighbours for name in node.output}
    taken = {name for node in neighbours for name in node.input}
    ranks = {each.name: len(each.dims) for each in graph.initializer if each.data_type == _FLOAT64}
    for value in graph.value_info:
        if value.type.tensor_type.elem_type == _FLOAT64:
            ranks[value.name] = len(value.type.tensor_type.shape.dim)
    for node in graph.node:
        is_apart = given.isdisjoint(node.input) and taken.isdisjoint(node.output)
        if node.op_type != "MatMul" or is_apart:
            continue
        left, right, result = (ranks.get(name, 0) for name in (*node.input, *node.output))
        if min(left, right, result) >= 2:  # all are float64 matrices, or stacks of them
            equation = f"{'abij'[-left:]},{'abjk'[-right:]}->{'abik'[-result:]}"
            node.op_type = "Einsum"
            node.attribute.append(onnx.helper.make_attribute("equation", equation))


class _Graph(nn.Module):
    """Holds a scorer's networks as submodules, whose names the graph's nodes then carry."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.extractor = scorer.extractor
        self.views = nn.ModuleDict({name: view.folded for name, view in scorer.views.items()})
        self.examine = scorer.examine
        self.formula = scorer.formula

    def forward(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        found = self.examine(batch)
        return self.formula.scores(found).float(), self.formula.heat_maps(found).float()


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It warns of its own insides, and logs the optional packages that it lacks."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)


def _dtype_of_rows(model: Model) -> torch.dtype:
    """float64 if rounding a column's ordinary values to float32 would move them noticeably."""
    scaler = model.scorer.main_view.scaler
    width = scaler.output_shape(model.form.shape, model.form)[0]
    scaled = torch.linspace(-2, 2, 9, dtype=torch.float64, device=model.device)
    rows = scaler.inverse(scaled[:, None].expand(-1, width))
    rounded = rows * (1 + torch.finfo(torch.float32).eps)
    steps = (scaler(rounded) - scaler(rows)).nan_to_num().abs().median(0).values
    if steps.max() <= _COARSEST_STEP:
        return torch.float32
    warn(f"The graph takes float64, since float32 is too coarse for column {steps.argmax()}.")
    return torch.float64
