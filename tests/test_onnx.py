import copy
import json
import logging
import os
import re
import subprocess
import sys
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
from skad._onnx._scorer import trace
from tests.data import QUICK, parts, rows, small_backbone

COLOUR = parts(40, (19, 30))
LARGE = parts(12, (45, 60))
ROI = np.pad(np.ones((30, 42), bool), ((8, 7), (5, 13)))
SAVED = Path(__file__).with_name("saved")
SOURCE_PATH = rb'\w\.py"|site-packages|/tmp/'
# An export takes seconds, so each case has several things that could go wrong.
CASES = {
    "table, stopped early": (
        SparseCAEDetector(tail="both", callbacks=[EarlyStopping(patience=1)]),
        rows(40),
    ),
    "default, region": (SparseCAEDetector(roi=ROI), LARGE),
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
VERSION_1 = ["sparse", "module-mean"]
if "SKAD_TEST_HUB" in os.environ:  # and those that take long
    VERSION_1 += ["acb", "hypotheses", "module-peak", "timm-mean", "timm-peak"]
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


def assert_agrees(run, detector, X):
    (scores, labels, maps), expected = run(X), detector.inspect(X)
    assert_allclose(scores, expected.scores, rtol=1e-4)
    assert_array_equal(labels, expected.labels)
    assert_allclose(maps, expected.maps, atol=1e-3 * maps.max())


@pytest.mark.parametrize("case", CASES)
def test_the_graph_agrees_with_the_detector(case, tmp_path):
    detector, X = CASES[case]
    detector.set_params(n_sigma=0.5, **QUICK)
    if detector.callbacks:  # two epochs of ten, with the code's ReLU half phased in
        detector.set_params(max_epochs=10, lr=1e-9)
    detector.fit(X, np.zeros(len(X), int))
    if detector.tail == "upper":
        detector.threshold_ = np.median(detector.anomaly_score(X))
    to_onnx(detector, path := tmp_path / "detector.onnx")
    assert list(tmp_path.iterdir()) == [path]
    onnx.checker.check_model(path)
    assert not re.search(SOURCE_PATH, path.read_bytes())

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
    if detector.roi is not None:
        assert_array_equal(run(np.where(ROI[..., None], X, 255))[0], scores)


@pytest.mark.parametrize("kind", VERSION_1)
def test_version_1_files_export(kind, tmp_path):
    expected = np.load(SAVED / f"v1-{kind}.npz")
    to_onnx(joblib.load(SAVED / f"v1-{kind}.joblib"), tmp_path / "detector.onnx")
    scores, labels, maps = open_graph(tmp_path / "detector.onnx")[0](expected["X"])
    assert_allclose(scores, expected["anomaly_score"], rtol=1e-4)
    assert_array_equal(labels, expected["predict"])
    assert_allclose(maps, expected["anomaly_map"], atol=1e-3 * maps.max())


def test_a_fixed_size_and_weights_too_large_for_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr("skad._onnx._file._MOST_BYTES", 0)
    detector = MultiHypothesisAE(pooling="mean", **QUICK).fit(even := parts(40, (22, 30)))
    monkeypatch.chdir(tmp_path)
    Path("detector.onnx.data").write_text("of an earlier export")
    to_onnx(detector, "detector.onnx", input_size=(250, 370))
    assert sorted(os.listdir()) == ["detector.onnx", "detector.onnx.data"]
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


def test_a_table_exports_quietly_with_its_column_names(table, tmp_path, recwarn):
    frame = pd.DataFrame(table, columns=list("abcdeé"))
    to_onnx(CAEDetector(**QUICK).fit(frame), tmp_path / "detector.onnx")
    assert not [w for w in recwarn if w.category in (UserWarning, RuntimeWarning)]
    metadata = onnxruntime.InferenceSession(tmp_path / "detector.onnx").get_modelmeta()
    assert json.loads(metadata.custom_metadata_map["columns"]) == list(frame)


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
    detector = CAEDetector(backbone=Mixed(), pooling="peak", image_size=24, **QUICK)
    detector.set_params(false_alarm_rate=0.1, validation_fraction=0.25).fit(train := parts(80))
    traced = trace(detector._model)  # once, since it takes most of the time
    monkeypatch.setattr("skad._onnx._scorer.trace", lambda _: copy.deepcopy(traced))
    monkeypatch.setattr(logging.getLogger(), "handlers", [])

    def export(X):
        to_onnx(detector, tmp_path / "int8.onnx", quantize=X)
        return open_graph(tmp_path / "int8.onnx")

    new, normal, turned = parts(59, seed=1) + 3, parts(200, seed=2), parts(50, turned=True)
    run, _ = export(np.concatenate([new, trained := train[is_trained(detector, train)]]))
    assert (run(new)[1] == -1).sum() == 5  # the conformal rank, with the training images left out
    assert_allclose(run(new[:1])[0], run(new)[0][:1], rtol=1e-4)
    X, y = np.concatenate([normal, turned]), np.arange(250) >= 200
    expected = roc_auc_score(y, detector.anomaly_score(X))
    assert roc_auc_score(y, run(X)[0]) == pytest.approx(expected, abs=0.003)
    operators = [node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node]
    assert "QuantizeLinear" in operators and operators.count("MatMulNBits") == 1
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
