import copy
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import joblib
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from skorch.callbacks import EarlyStopping

import skad
from skad import (
    ACBAutoencoder,
    CAEDetector,
    MultiHypothesisAE,
    SparseCAEDetector,
    VAEDetector,
    to_onnx,
)
from skad._onnx._ends import _Nodes, _resize_fixed
from skad._onnx._int8 import _nodes_of
from skad._onnx._scorer import trace
from skad.inputs import resize
from tests.data import QUICK, parts, rows, small_backbone

COLOUR = parts(40, (19, 30))
LARGE = parts(12, (45, 60))
ROI = np.pad(np.ones((30, 42), bool), ((8, 7), (5, 13)))
SAVED = Path(__file__).with_name("saved")
SOURCE_PATH = rb'\w\.py"|site-packages|/tmp/'
# Operators that ONNX Runtime 1.18 has in float64, by its `get_all_opkernel_def`.
OLDEST_IN_FLOAT64 = """
    Abs Add ArgMax ArgMin Cast Ceil Clip Concat CumSum Div Einsum Equal Exp Expand Flatten Floor
    Gather GatherElements GatherND Gemm Greater GreaterOrEqual Identity IsInf IsNaN Less LessOrEqual
    Log MatMul Max Min Mul Neg Pad Pow Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum Relu
    Reshape ScatterElements ScatterND Shape Sigmoid Sign Slice Softmax Split Sqrt Squeeze Sub Sum
    Tanh Tile TopK Transpose Unsqueeze Where
"""
# An export takes seconds, so each case has several things that could go wrong.
CASES = {
    "table, stopped early": (
        SparseCAEDetector(error="plain", tail="both", callbacks=[EarlyStopping(patience=1)]),
        rows(40),
    ),
    "resized": (ACBAutoencoder(image_size=(17, 18), pooling="peak"), COLOUR),
    "channels first": (
        MultiHypothesisAE(asymmetric=True, pooling="mean"),
        COLOUR.transpose(0, 3, 1, 2),
    ),
    "grey": (VAEDetector(pooling="mean"), COLOUR[..., 0]),
    "flat": (
        CAEDetector(loss="bce", image_shape=(19, 30, 3), pooling="mean"),
        COLOUR.reshape(40, -1),
    ),
    "thesis, one channel": (
        CAEDetector(preset="thesis", channels=(4, 4), image_size=32),
        COLOUR[..., :1],
    ),
    "module": (MultiHypothesisAE(backbone=small_backbone(), image_size=32), COLOUR),
}
OLD_FILES = ["v1-sparse", "v1-module-mean", "v2-modes"]
if "SKAD_TEST_HUB" in os.environ:  # and those that take long
    OLD_FILES += ["v1-acb", "v1-hypotheses", "v1-module-peak", "v1-timm-mean", "v1-timm-peak"]
    CASES["small default"] = (SparseCAEDetector(), parts(40))
    CASES["grey default"] = (SparseCAEDetector(), LARGE[..., 0])
    CASES["tiles"] = (MultiHypothesisAE(image_size=(16, 1100)), LARGE)
    for pooling in ("auto", "mean", "peak"):
        detector = SparseCAEDetector(backbone="auto", pooling=pooling, precision="float32")
        CASES[f"backbone, {pooling}"] = (detector, LARGE)


def open_graph(path):
    """A function that runs it, and its metadata."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    facts = session.get_modelmeta().custom_metadata_map
    assert facts.pop("skad_version") == skad.__version__
    facts = {name: json.loads(text) for name, text in facts.items()}
    return (lambda X: session.run(None, {"X": X.astype(np.float32)})), facts


def export_quietly(detector, path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        to_onnx(detector, path)
    onnx.checker.check_model(path)
    assert not re.search(SOURCE_PATH, path.read_bytes())
    assert_the_oldest_runtime_has_the_operators(path)


def assert_the_oldest_runtime_has_the_operators(path):
    """As they are after loading, when the runtime has fused some into operators of its own."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = os.path.join(folder, "loaded.onnx")
        onnxruntime.InferenceSession(path, options)
        loaded = onnx.load(options.optimized_model_filepath).graph
    model, float64 = onnx.load(path), onnx.TensorProto.DOUBLE
    values = [*model.graph.value_info, *loaded.value_info]
    names = {value.name for value in values if value.type.tensor_type.elem_type == float64}
    operators = {node.op_type for node in loaded.node if names & {*node.input, *node.output}}
    assert operators <= set(OLDEST_IN_FLOAT64.split())
    assert model.ir_version <= 10
    for node in model.graph.node:  # and it gets these two wrong
        given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        assert given.get("perm") != [0, 1]
        assert not (given.get("ceil_mode") and given.get("count_include_pad"))


def assert_agrees(run, detector, X):
    (scores, labels, maps), expected = run(X), detector.inspect(X)
    assert_allclose(scores, expected.scores, rtol=1e-4)
    assert_array_equal(labels, expected.labels)
    assert_allclose(maps, expected.maps, atol=1e-3 * maps.max())


@pytest.mark.filterwarnings("ignore:The samples form")
@pytest.mark.parametrize("case", CASES)
def test_the_graph_agrees_with_the_detector(case, tmp_path):
    detector, X = CASES[case]
    detector.set_params(n_sigma=0.5, **QUICK)
    if detector.callbacks:  # two epochs of ten, with the code's ReLU half phased in
        detector.set_params(max_epochs=10, lr=1e-9)
    detector.fit(X, np.zeros(len(X), int))
    if detector.tail == "upper":
        detector.threshold_ = np.median(detector.anomaly_score(X))
    path = tmp_path / "detector.onnx"
    export_quietly(detector, path)
    assert list(tmp_path.iterdir()) == [path]

    run, facts = open_graph(path)
    assert_agrees(run, detector, X[:1])
    assert_agrees(run, detector, X)
    scores, labels, _ = run(X)
    assert set(labels) == {0, 1}
    is_normal = (facts.get("lower_threshold", 0) <= scores) & (scores <= facts["threshold"])
    assert_array_equal(labels == 0, is_normal)
    assert facts["mask_threshold"] == detector.mask_threshold_
    assert facts["labels"] == {"normal": 0, "anomaly": 1}
    assert facts.get("value_range") == (detector.image_size_ and [0, 255])

    for size in [(250, 370), (11, 97)] * (X.ndim > 2):
        other = parts(2, size).transpose(0, 3, 1, 2) if X.shape[1] == 3 else parts(2, size)
        other = other[..., 0] if X.ndim == 3 else other[..., :1] if X.shape[3] == 1 else other
        assert_agrees(run, detector, other)


def test_default_images_with_a_region_products_and_known_anomalies(tmp_path):
    def two_products(n, size=(45, 60), **options):
        return np.concatenate([parts(n, size, **options), parts(n, size, **options) // 2])

    X = np.concatenate([two_products(8), two_products(2, turned=True)])
    products = np.repeat(["light", "dark", "light", "dark"], [8, 8, 2, 2])
    detector = SparseCAEDetector(roi=ROI, use_anomalies=True, **QUICK)
    detector.fit(X, np.repeat([0, 1], [16, 4]), products=products)
    assert detector._model.formula.known.probes
    export_quietly(detector, tmp_path / "detector.onnx")

    run = open_graph(tmp_path / "detector.onnx")[0]
    new = np.concatenate([two_products(2, seed=1), two_products(1, seed=2, turned=True)])
    assert set(detector.inspect(new).products) == {"light", "dark"}
    for images in (new, new[:1], two_products(1, (250, 370)), two_products(1, (11, 97))):
        assert_agrees(run, detector, images)
    assert_array_equal(run(np.where(ROI[..., None], new, 255))[0], run(new)[0])


def sales(n, seed, broken=False):
    """A counter, numbers with gaps, and a category that tells two products apart."""
    frame = pd.DataFrame(rows(n, seed, broken).astype(np.float32), columns=list("abcdeé"))
    frame.insert(0, "row", seed * 1000 + np.arange(n))
    frame["shop"] = np.resize(["Oslo", "Lima"], n)
    frame.loc[frame["shop"] == "Lima", "a"] += 9
    frame.loc[::7, "b"] = np.nan
    return frame


def test_a_default_raw_frame_with_products_and_known_anomalies(tmp_path):
    # Of 120 rows, the share that `Landmarks` reaches for is a whole number, and so a tie.
    frame = pd.concat([sales(120, 0), sales(20, 1, broken=True)], ignore_index=True)
    detector = SparseCAEDetector(use_anomalies=True, **QUICK)
    with pytest.warns(UserWarning, match="ignored"):
        detector.fit(frame, np.repeat([0, 1], [120, 20]), products=frame["shop"])
    assert len(detector._model.scorer.views) == 2 and detector._model.formula.known.probes
    export_quietly(detector, tmp_path / "detector.onnx")

    session = onnxruntime.InferenceSession(tmp_path / "detector.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["columns"]) == list(frame)
    new = pd.concat([sales(20, 2), sales(6, 3, broken=True)], ignore_index=True)
    new.loc[:2, "shop"] = ["Pune", "", " OSLO"]

    def run(part):
        return session.run(None, {name: part[name].to_numpy() for name in part.columns[1:]})

    assert_agrees(run, detector, new)
    assert_agrees(run, detector, new[:1])


def assert_gives_the_saved_results(name, path):
    expected = np.load(SAVED / f"{name}.npz")
    scores, labels, maps = open_graph(path)[0](expected["X"])
    assert_allclose(scores, expected["anomaly_score"], rtol=1e-4)
    assert_array_equal(labels, expected["predict"])
    assert_allclose(maps, expected["anomaly_map"], atol=1e-3 * maps.max())


@pytest.mark.parametrize("name", OLD_FILES)
def test_files_of_earlier_versions_export(name, tmp_path):
    export_quietly(joblib.load(SAVED / f"{name}.joblib"), tmp_path / "detector.onnx")
    assert_gives_the_saved_results(name, tmp_path / "detector.onnx")


def test_two_backbones_of_version_2_export_and_int8_finds_their_layers(tmp_path, monkeypatch):
    detector = joblib.load(SAVED / "v2-auto.joblib")
    traced = trace(detector._model)  # once, since it takes most of the time
    monkeypatch.setattr("skad._onnx._scorer.trace", lambda _: copy.deepcopy(traced))
    export_quietly(detector, tmp_path / "detector.onnx")
    assert_gives_the_saved_results("v2-auto", tmp_path / "detector.onnx")

    for name in detector._model.scorer.extractor.backbones:
        assert "Conv" in {node.op_type for node in _nodes_of(traced, f"networks.{name}.network")}
    for view in ("positions", "tokens"):
        assert "Gemm" in {node.op_type for node in _nodes_of(traced, f"views.{view}")}


@pytest.mark.parametrize("old, new", [((250, 37), (22, 30)), ((9, 64), (20, 16)), ((5, 7), (5, 9))])
def test_plain_operators_resize_as_the_detector_does(old, new):
    graph = onnx.helper.make_graph([], "resize", [], [])
    output = _resize_fixed(_Nodes(graph), "X", old, new)
    graph.input.append(onnx.helper.make_tensor_value_info("X", onnx.TensorProto.FLOAT, None))
    graph.output.append(onnx.helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None))
    opsets = [onnx.helper.make_opsetid("", 18)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    X = np.random.default_rng(0).random((2, 3, *old), np.float32)
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"X": X})
    assert_allclose(found, resize(torch.from_numpy(X), new), atol=1e-5)


def test_a_fixed_size_and_weights_too_large_for_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr("skad._onnx._file._MOST_BYTES", 0)
    even = parts(40, (22, 30))
    detector = MultiHypothesisAE(error="plain", pooling="mean", roi=ROI, **QUICK).fit(even)
    monkeypatch.chdir(tmp_path)
    Path("detector.onnx.data").write_text("of an earlier export")
    to_onnx(detector, "detector.onnx", input_size=(250, 370))
    assert sorted(os.listdir()) == ["detector.onnx", "detector.onnx.data"]
    assert b"antialias" not in Path("detector.onnx").read_bytes()
    run = open_graph("detector.onnx")[0]
    assert_agrees(run, detector, parts(3, (250, 370)))
    with pytest.raises(Exception, match="invalid dimensions"):
        run(even)
    for size in (250, (0, 5), (2.5, 3)):
        with pytest.raises(ValueError, match="input_size must be"):
            to_onnx(detector, "detector.onnx", input_size=size)


def test_timestamps_keep_their_precision_and_no_torch_is_needed(tmp_path):
    X = rows(40) + np.array([0, 1.7e9, 0, 0, 0, 0])
    detector = CAEDetector(**QUICK).fit(X)
    with pytest.warns(UserWarning, match="takes float64.*column 1"):
        to_onnx(detector, tmp_path / "detector.onnx")
    np.save(tmp_path / "X", X)
    script = (
        "import sys; sys.modules.update(torch=None, skad=None); import numpy, onnxruntime;"
        "session = onnxruntime.InferenceSession('detector.onnx');"
        "numpy.save('scores', session.run(None, {'X': numpy.load('X.npy')})[0])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_allclose(np.load(tmp_path / "scores.npy"), detector.anomaly_score(X), rtol=1e-4)


class Mixed(torch.nn.Module):
    """Convolutions, and two matrix products at each position as in a transformer."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.convolutions = small_backbone()
            self.linear = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Linear(32, 16))

    def forward(self, images):
        return self.linear(self.convolutions(images).movedim(1, -1)).movedim(-1, 1)


def test_an_int8_graph_ranks_alike_and_keeps_the_false_alarm_rate(tmp_path, monkeypatch):
    train = parts(80)
    detector = CAEDetector(backbone=Mixed(), pooling="peak", image_size=24, **QUICK)
    detector.set_params(false_alarm_rate=0.1, validation_fraction=0.25).fit(train)
    traced = trace(detector._model)  # once, since it takes most of the time
    monkeypatch.setattr("skad._onnx._scorer.trace", lambda _: copy.deepcopy(traced))
    monkeypatch.setattr(logging.getLogger(), "handlers", [])

    def export(X):
        to_onnx(detector, tmp_path / "int8.onnx", quantize=X)
        return open_graph(tmp_path / "int8.onnx")

    new, normal, turned = parts(59, seed=1) + 3, parts(200, seed=2), parts(50, turned=True)
    trained = train[is_trained(detector, train)]
    run, _ = export(np.concatenate([new, trained]))
    assert (run(new)[1] == -1).sum() == 5  # the conformal rank, with the training images left out
    assert_allclose(run(new[:1])[0], run(new)[0][:1], rtol=1e-4)
    X, y = np.concatenate([normal, turned]), np.arange(250) >= 200
    expected = roc_auc_score(y, detector.anomaly_score(X))
    assert roc_auc_score(y, run(X)[0]) == pytest.approx(expected, abs=0.003)
    graph = onnx.load(tmp_path / "int8.onnx").graph
    rounded = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    operators = {node.op_type for node in graph.node if rounded & set(node.input[1:])}
    assert {"Conv", "MatMul", "Gemm"} <= operators  # Gemm is of the network by position
    assert [node.op_type for node in graph.node].count("MatMulNBits") == 1
    for weights in map(onnx.numpy_helper.to_array, graph.initializer):
        if weights.dtype == np.int8:  # larger ones overflow on a processor without VNNI
            assert np.abs(weights.astype(int)).max() <= 64
    assert not re.search(SOURCE_PATH, (tmp_path / "int8.onnx").read_bytes())
    assert not logging.getLogger().handlers

    run, facts = export(trained)
    assert 0 < abs(facts["threshold"] / detector.threshold_ - 1) < 0.01
    assert np.mean(run(normal)[1] != detector.predict(normal)) < 0.05

    detector.threshold_ *= 3
    assert export(new)[1]["threshold"] == pytest.approx(detector.threshold_, rel=0.02)
    with pytest.raises(ValueError, match="at least 4 images"):
        export(new[:3])


def is_trained(detector, X):
    return detector._model.measure(detector._samples(X), 0)[1]


@pytest.mark.parametrize("X", [rows(40), LARGE])
def test_int8_needs_a_backbone(X, tmp_path):
    with pytest.raises(ValueError, match="this detector has none"):
        to_onnx(CAEDetector(**QUICK).fit(X), tmp_path / "int8.onnx", quantize=X)
