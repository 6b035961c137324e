"""The nodes around the traced scorer: from the user's input to it, and on to the label and the map.

They are added afterwards, so that the scorer is traced and quantized at one size, and a threshold
can follow from its int8 scores.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from skad.detectors import AutoencoderDetector
from skad.features import roi_at
from skad.inputs import UNSEEN, Column, InputFormat, Schema
from skad.scoring import Threshold

Shape = list[int | str]  # a name stands for any length

_OUTPUTS = ("anomaly_score", "label", "anomaly_map")
# ONNX has no null string, and ONNX Runtime turns the null of an object array into its name.
_MISSING = ("", " ", "nan", "None", "<NA>")


def input_shape(form: InputFormat, input_size: tuple[int, int] | None) -> Shape:
    """Of one sample, in the layout of training."""
    if form.is_table or len(form.array_shape or ()) == 1:
        if input_size is not None:
            kind = "a table" if form.is_table else "flat rows"
            raise ValueError(f"input_size is for images, but this detector takes {kind}.")
        return list(form.array_shape or form.shape)
    size: Shape = ["height", "width"]
    if input_size is not None:
        given = np.asarray(input_size)
        if given.shape != (2,) or given.dtype.kind not in "iu" or given.min() < 1:
            raise ValueError(f"input_size must be (height, width), not {input_size!r}.")
        size = given.tolist()
    channels = form.shape[0]
    if channels == 1 and len(form.array_shape or ()) < 3:
        return size
    return [channels, *size] if form.channels_first else [*size, channels]


def labels_of(detector: AutoencoderDetector) -> np.ndarray:
    """The graph's label of a normal sample, and of an anomaly."""
    own = detector.coding_.normal, detector.coding_.anomaly
    labels = np.array((1, -1) if isinstance(own[0], str | bytes) else own)
    return labels.astype(np.float32) if labels.dtype.kind == "f" else labels


def add_ends(
    model: onnx.ModelProto, detector: AutoencoderDetector, shape: Shape, threshold: Threshold
) -> None:
    graph, form, roi = model.graph, detector._model.form, detector._model.scorer.extractor.roi
    scorer, add = list(graph.node), _Nodes(graph)
    del graph.node[:]
    declare, dtype = helper.make_tensor_value_info, graph.input[0].type.tensor_type.elem_type
    inputs = [declare("X", dtype, ["n", *shape])]
    names: dict[str, str] = {}
    if form.is_table:
        if form.schema and not form.schema.kinds <= {"number", "duration", "empty"}:
            inputs = _join_columns(add, form.schema, dtype, to="batch")
            names = dict(
                zip([each.name for each in inputs], _input_names(form.schema), strict=True)
            )
            model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
        else:
            add("Identity", "X", to="batch")
        graph.node.extend(scorer)
        add("Identity", "heat", to="anomaly_map")
        map_shape = shape
    else:
        assert form.size is not None
        map_shape = list(form.shape[1:]) if len(shape) == 1 else shape[form.channels_first :][:2]
        fixed_size = [side for side in map_shape if isinstance(side, int)]
        images = _channels_first(add, form, shape)
        if fixed_size:
            add("Identity", _resize_fixed(add, images, fixed_size, form.size), to="batch")
            graph.node.extend(scorer)
            heat = _heat_at_fixed_size(add, fixed_size, roi)
        else:
            add("Identity", _resize(add, images, form.size, antialias=True), to="batch")
            graph.node.extend(scorer)
            heat = _heat_at_any_size(add, add("Shape", images, start=2), roi)
        add("Squeeze", heat, [1], to="anomaly_map")

    deviation, labels = "anomaly_score", labels_of(detector)
    if threshold.two_sided:
        deviation = add("Abs", add("Sub", deviation, np.float32(threshold.mean)))
    is_normal = add("LessOrEqual", deviation, np.float32(threshold.limit))
    add("Gather", labels, add("Where", is_normal, np.int64(0), np.int64(1)), to="label")

    del graph.input[:], graph.output[:]
    graph.input.extend(inputs)
    graph.output.append(declare("anomaly_score", onnx.TensorProto.FLOAT, ["n"]))
    graph.output.append(declare("label", helper.np_dtype_to_tensor_dtype(labels.dtype), ["n"]))
    graph.output.append(declare("anomaly_map", onnx.TensorProto.FLOAT, ["n", *map_shape]))
    if names:
        _rename(graph, names)


class _Nodes:
    """A call appends a node to the graph, and gives its output. Inputs are names or constants."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph

    def __call__(self, operator: str, *inputs: Any, to: str = "", **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = to or f"skad.{operator}.{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        name = f"skad.constant.{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _join_columns(add: _Nodes, schema: Schema, dtype: int, to: str) -> list[onnx.ValueInfoProto]:
    """As `Schema.encode`, from one input for each column that is used. It gives those inputs."""
    nan = np.array(np.nan, helper.tensor_dtype_to_np_dtype(dtype))
    inputs, parts = [], {}
    for at, column in enumerate(schema.columns):
        if column.is_ignored:
            continue
        values = f"skad.input.{at}"
        is_category = column.kind == "category"
        given_as = onnx.TensorProto.STRING if is_category else dtype
        inputs.append(helper.make_tensor_value_info(values, given_as, ["n"]))
        if is_category:
            codes = _codes_by_spelling(column)
            values = add(
                "LabelEncoder",
                values,
                domain="ai.onnx.ml",
                keys_strings=list(codes),
                values_floats=list(codes.values()),
                default_float=float(UNSEEN),
            )
            values = add("CastLike", values, nan)
        parts[at] = add("Unsqueeze", values, [1])
    if schema.ignored:
        missing = add("Expand", nan, add("Shape", next(iter(parts.values()))))
        parts.update(dict.fromkeys(schema.ignored, missing))
    add("Concat", *(parts[at] for at in sorted(parts)), to=to, axis=1)
    return inputs


def _codes_by_spelling(column: Column) -> dict[str, float]:
    """The usual spellings of each level.

    They are listed, since ONNX Runtime can change case only with a locale that many machines lack,
    and opset 18 cannot trim.
    """
    texts = {"true", "false", "1", "0", "1.0", "0.0"}
    for level in column.levels:
        text = str(level).strip()
        texts.update((text, f"{text}.0", text.removesuffix(".0"), text.lstrip("0")))
    spellings = {str(level) for level in column.levels}
    for text in texts:
        cases = (text, text.lower(), text.upper(), text.title(), text.capitalize())
        spellings.update(map("".join, itertools.product(("", " "), cases, ("", " "))))
    codes = {spelling: column.code_of(spelling) for spelling in sorted(spellings)}
    known = {spelling: code for spelling, code in codes.items() if code != UNSEEN}
    return {**dict.fromkeys(_MISSING, np.nan), **known}


def _input_names(schema: Schema) -> list[str]:
    """The used columns' names, with "_" added to one that is empty or an output's."""
    names = [str(column.name) for column in schema.columns if not column.is_ignored]
    for at, name in enumerate(names):
        if name in ("", *_OUTPUTS):
            while name in names or name in _OUTPUTS:
                name += "_"
            names[at] = name
    return names


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    """Rename values. One that has such a name already, as "mean" or "batch" may, makes way."""
    names = {**{name: f"skad.own.{name}" for name in names.values()}, **names}
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for value in (*graph.input, *graph.initializer, *graph.value_info):
        value.name = names.get(value.name, value.name)


def _channels_first(add: _Nodes, form: InputFormat, shape: Shape) -> str:
    """`X` as `(n, channels, height, width)`."""
    if len(shape) == 2:
        return add("Unsqueeze", "X", [1])
    images = "X"
    if len(shape) == 1:
        folded = form.shape if form.channels_first else (*form.shape[1:], form.shape[0])
        images = add("Reshape", "X", [-1, *folded])
    return images if form.channels_first else add("Transpose", images, perm=[0, 3, 1, 2])


def _heat_at_any_size(add: _Nodes, size: str, roi: np.ndarray | None) -> str:
    heat = _resize(add, add("Unsqueeze", "heat", [1]), size, antialias=True)
    if roi is None:
        return heat
    nearest = {"mode": "nearest", "nearest_mode": "round_prefer_ceil"}  # as `roi_at`
    inside = add("Resize", roi.astype(np.uint8), "", "", size, **nearest)
    return add("Mul", heat, add("CastLike", inside, heat))


def _heat_at_fixed_size(add: _Nodes, size: Sequence[int], roi: np.ndarray | None) -> str:
    traced = next(value for value in add.graph.output if value.name == "heat")
    grid = [axis.dim_value for axis in traced.type.tensor_type.shape.dim[1:]]
    heat = _resize_fixed(add, add("Unsqueeze", "heat", [1]), grid, size)
    if roi is None:
        return heat
    return add("Where", roi_at(roi, size).numpy() > 0, heat, np.float32(0))


def _resize(add: _Nodes, images: str, size: str | Sequence[int], antialias: bool) -> str:
    """As `skad.inputs.resize`. Without `axes`, which ONNX Runtime's optimiser gets wrong."""
    shape = add("Concat", add("Shape", images, end=2), size, axis=0)
    if not antialias:
        return add("Resize", images, "", "", shape, mode="linear")
    return add("Resize", images, "", "", shape, mode="linear", antialias=1, exclude_outside=1)


def _resize_fixed(add: _Nodes, images: str, old: Sequence[int], new: Sequence[int]) -> str:
    """The same without Resize's antialiasing, which OpenVINO ignores and TensorRT refuses."""
    if new[0] < old[0]:
        images = _shrink_height(add, images, old[0], new[0])
    if new[1] < old[1]:
        turned = add("Transpose", images, perm=[0, 1, 3, 2])
        turned = _shrink_height(add, turned, old[1], new[1])
        images = add("Transpose", turned, perm=[0, 1, 3, 2])
    if new[0] > old[0] or new[1] > old[1]:
        images = _resize(add, images, new, antialias=False)
    return images


def _shrink_height(add: _Nodes, images: str, old: int, new: int) -> str:
    """Each new line is a weighted mean of the old ones under a triangle.

    Only those are gathered: for a large image, one full matrix would cost more than the backbone.
    """
    reach = old / new
    centres = (np.arange(new)[:, None] + 0.5) * reach - 0.5
    lines = np.floor(centres - reach).astype(np.int64) + 1 + np.arange(math.ceil(2 * reach))
    weights = (1 - np.abs(lines - centres) / reach).clip(min=0) * (lines >= 0) * (lines < old)
    weights /= weights.sum(1, keepdims=True)
    bands = add("Gather", images, lines.clip(0, old - 1), axis=2)
    means = add("MatMul", weights[:, None].astype(np.float32), bands)
    return add("Squeeze", means, [3])
