"""The backbones in int8, by ONNX Runtime's tools, and the thresholds that go with them."""

import copy
import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch.nn.functional as F
from onnxruntime import quantization
from onnxscript import optimizer
from torch import Tensor

from skad._onnx._file import is_large, save
from skad._warn import warn
from skad.detectors import AutoencoderDetector
from skad.inputs import Computed, Samples, Subset, read_chunks
from skad.scoring import PositionError, Reference, Rule, Scorer, Threshold
from skad.training import Model

_SOME, _FEWEST_UNSEEN = 32, 10
_BETWEEN_CONVOLUTIONS = ("Relu", "Add", "MaxPool")
_PRODUCTS = ["MatMul", "Gemm"]
_MOST_NOISE = 0.05  # as a share of the threshold


def quantized(model: onnx.ModelProto, scorer: Scorer, samples: Samples) -> onnx.ModelProto:
    """The backbones, and the networks that run at every position.

    Whitening and the differences stay in float32, since they would magnify the rounding.
    """
    model = optimizer.optimize(model)  # batch norm has to be folded before the weights are rounded
    backbones = [
        _nodes_of(model, f"networks.{name}.network") for name in scorer.extractor.backbones
    ]
    shapes = {weights.name: weights.dims for weights in model.graph.initializer}
    products = {
        node.name: shapes[node.input[1]]
        for nodes in backbones
        for node in nodes
        if node.op_type == "MatMul" and node.input[1] in shapes
    }
    # The second layer of a transformer's MLP follows GELU, where a few values dwarf the rest.
    narrowing = {name for name, shape in products.items() if shape[0] > shape[-1]}
    fixed = [name for nodes in backbones for name in _convolutions(nodes)]
    fixed += products.keys() - narrowing
    if not fixed and not narrowing:
        raise ValueError("This backbone has no layers that int8 would speed up. Omit quantize.")
    for name, view in scorer.views.items():
        if isinstance(view.parts.error, PositionError):
            fixed += [n.name for n in _nodes_of(model, f"views.{name}") if n.op_type == "Gemm"]
    with _quietly():
        model = _with_fixed_ranges(model, fixed, samples) if fixed else model
        return _with_blockwise_ranges(model, narrowing)


def _nodes_of(model: onnx.ModelProto, module: str) -> list[onnx.NodeProto]:
    """torch notes the module that each node comes from."""
    return [
        node
        for node in model.graph.node
        if any(note.key == "namespace" and module in note.value for note in node.metadata_props)
    ]


def _convolutions(nodes: list[onnx.NodeProto]) -> list[str]:
    """With what lies between them. A lone one, which cuts the image into patches, costs little."""
    names, outputs = [], set[str]()
    for node in nodes:
        is_between = node.op_type in _BETWEEN_CONVOLUTIONS and not outputs.isdisjoint(node.input)
        if is_between or node.op_type == "Conv":
            names.append(node.name)
            outputs.update(node.output)
    kernels = {node.input[1] for node in nodes if node.op_type == "Conv"}
    return names if len(kernels) > 1 else []


def _with_fixed_ranges(
    model: onnx.ModelProto, names: list[str], samples: Samples
) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantization.quantize_static(
            model,
            path,
            # Of half of them, so that the threshold allows for the clipping of new images.
            _Feeds(_some(Subset(samples, np.arange(0, len(samples), 2)))),
            op_types_to_quantize=["Conv", *_BETWEEN_CONVOLUTIONS, *_PRODUCTS],
            nodes_to_quantize=names,
            per_channel=True,
            reduce_range=True,  # without VNNI, a sum of two products of 8 bits would overflow
            activation_type=quantization.QuantType.QUInt8,
            use_external_data_format=is_large(model),
            extra_options={"OpTypesToExcludeOutputQuantization": _PRODUCTS},
        )
        return onnx.load(path)


def _with_blockwise_ranges(model: onnx.ModelProto, names: set[str]) -> onnx.ModelProto:
    """Slower than one fixed range, but a huge value blurs only its own block."""
    # Imported here, since the import itself sets up logging.
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    others = [node.name for node in model.graph.node if node.name not in names]
    # Level 4 rounds the activations too.
    config = nbits.DefaultWeightOnlyQuantConfig(bits=8, is_symmetric=True, accuracy_level=4)
    quantizer = nbits.MatMulNBitsQuantizer(model, nodes_to_exclude=others, algo_config=config)
    quantizer.process()
    model = quantizer.model.model
    # It has added such weights once for each tile.
    distinct = {weights.name: weights for weights in model.graph.initializer}
    del model.graph.initializer[:]
    model.graph.initializer.extend(distinct.values())
    return model


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, samples: Samples) -> None:
        chunks = read_chunks(samples, np.arange(len(samples)))
        self.images = (image for chunk in chunks for image in chunk.float().split(1))

    def get_next(self) -> dict[str, np.ndarray] | None:
        image = next(self.images, None)
        return None if image is None else {"batch": image.contiguous().numpy()}


@contextmanager
def _quietly() -> Iterator[None]:
    """ONNX Runtime's tools would set up the root logger, if it had no handler."""
    handler = logging.NullHandler()
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)


def thresholds_of(
    model: onnx.ModelProto, detector: AutoencoderDetector, samples: Samples
) -> tuple[Threshold, float]:
    """The threshold on the graph's scores and the one on its maps, from normal `samples`.

    If the detector's rule cannot set them, they move by as much as int8 moves the scores.
    """
    fitted, threshold, rule = detector._model, detector._threshold, Rule.of(detector)
    before, trained = _scores_and_peaks(fitted, samples, detector.verbose)
    unseen = np.flatnonzero(~trained)
    is_enough = len(unseen) >= max(_FEWEST_UNSEEN, rule.n_needed)
    if is_enough:
        samples, before = Subset(samples, unseen), before[unseen]
    else:
        samples = Computed(_some(samples), _nudged)
        before = _scores_and_peaks(fitted, samples, detector.verbose)[0]
    after = _measure(model, samples)
    noise = np.std(after[:, 0] - before[:, 0]) / threshold.upper
    if noise > _MOST_NOISE:
        warn(f"int8 scatters the scores by {noise:.0%} of the threshold. Check the graph's AUC.")
    if is_enough and _follows(detector, rule):
        return Reference(after[:, 0], after[:, 1], unseen=True).thresholds(rule)
    shift, on_maps = np.median(after - before, axis=0).tolist()
    moved = replace(threshold, upper=threshold.upper + shift, mean=threshold.mean + shift)
    return moved, detector.mask_threshold_ + on_maps


def _scores_and_peaks(
    model: Model, samples: Samples, verbose: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's score beside the peak of its heat map; and which were trained on."""
    found, was_trained_on = model.measure(samples, verbose)
    columns = model.formula.scores(found).numpy(), model.formula.heat_maps(found).numpy()
    return np.column_stack(columns).astype(float), was_trained_on


def _nudged(images: Tensor) -> Tensor:
    """Rounding adds far more to a training image's score than to that of the same image, moved."""
    down, right = (math.ceil(side / 80) for side in images.shape[2:])
    return F.pad(images.float(), (right, 0, down, 0), mode="replicate")[..., :-down, :-right]


def _some(samples: Samples) -> Samples:
    return Subset(samples, np.arange(0, len(samples), math.ceil(len(samples) / _SOME)))


def _follows(detector: AutoencoderDetector, rule: Rule) -> bool:
    """Whether the threshold is the rule's, and not one that was set by hand or for the best F1."""
    reference = detector._reference
    own = Threshold.fit(reference.errors, rule, reference.all_errors)
    return math.isclose(own.upper, detector.threshold_)


def _measure(model: onnx.ModelProto, samples: Samples) -> np.ndarray:
    """The graph's scores, beside the peaks of its heat maps."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        save(copy.deepcopy(model), path)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = (session.run(None, feed) for feed in _Feeds(samples))
    return np.array([(scores[0], heat.max()) for scores, heat in outputs], float)
