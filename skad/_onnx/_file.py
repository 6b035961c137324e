"""What a graph says of itself, and writing it."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import onnx
from onnx import external_data_helper

import skad
from skad._atomic import atomic_path
from skad._onnx._ends import labels_of
from skad.detectors import AutoencoderDetector
from skad.scoring import Threshold

_MOST_BYTES = 2**31 - 2**26  # of weights: protobuf's limit for a file, less room for the nodes


def describe(
    model: onnx.ModelProto, detector: AutoencoderDetector, threshold: Threshold, on_maps: float
) -> None:
    """Replace torch's notes, which quote this machine's source files, by skad's."""
    graph = model.graph
    for part in (graph, *graph.node, *graph.initializer, *graph.value_info):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    values, names = detector._model.form.values, getattr(detector, "feature_names_in_", None)
    facts = {
        "threshold": threshold.upper,
        "lower_threshold": threshold.mean - threshold.limit if threshold.two_sided else None,
        "mask_threshold": float(on_maps),
        "labels": dict(zip(("normal", "anomaly"), labels_of(detector).tolist(), strict=True)),
        "value_range": values and values.nominal,
        "columns": None if names is None else list(names),
    }
    texts = {name: json.dumps(fact) for name, fact in facts.items() if fact is not None}
    onnx.helper.set_model_props(model, {**texts, "skad_version": skad.__version__})


def is_large(model: onnx.ModelProto) -> bool:
    return sum(len(weights.raw_data) for weights in model.graph.initializer) > _MOST_BYTES


def save(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    """Weights that one file cannot hold go beside it, under its name with `.data` added."""
    if is_large(model):
        data = Path(f"{os.fspath(path)}.data")
        with tempfile.TemporaryDirectory() as folder, atomic_path(data) as scratch:
            for weights in model.graph.initializer:
                if len(weights.raw_data) > 1024:  # shapes have to stay in the graph
                    external_data_helper.set_external_data(weights, data.name)
            external_data_helper.write_external_data_tensors(model, folder)
            shutil.copyfile(Path(folder, data.name), scratch)
    with atomic_path(path) as scratch:
        scratch.write_bytes(model.SerializeToString())
