import json
import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skorch.callbacks import EarlyStopping

from skad import (
    ACBAutoencoder,
    CAEDetector,
    MultiHypothesisAE,
    SparseCAEDetector,
    VAEDetector,
    to_onnx,
)
from tests.data import QUICK, parts, rows, small_backbone

COLOUR = parts(40, (19, 30))
CASES = {
    "table": (SparseCAEDetector(tail="both"), rows(40)),
    "resized": (ACBAutoencoder(image_size=(17, 18), pooling="peak"), COLOUR),
    "channels first": (MultiHypothesisAE(asymmetric=True), COLOUR.transpose(0, 3, 1, 2)),
    "grey": (VAEDetector(), COLOUR[..., 0]),
    "one channel": (CAEDetector(), COLOUR[..., :1]),
    "even": (MultiHypothesisAE(), parts(40, (22, 30))),
    "stopped early": (SparseCAEDetector(callbacks=[EarlyStopping(patience=1)]), rows(40)),
    "flat": (CAEDetector(loss="bce", image_shape=(19, 30, 3)), COLOUR.reshape(40, -1)),
    "thesis": (CAEDetector(preset="thesis", channels=(4, 4), image_size=32), COLOUR),
    "module": (MultiHypothesisAE(backbone=small_backbone()), COLOUR),
}
if "SKAD_TEST_HUB" in os.environ:
    CASES["dinov2"] = (CAEDetector(backbone="auto"), COLOUR)
    CASES["resnet"] = (ACBAutoencoder(backbone="auto", pooling="peak"), COLOUR)


def run(path, X):
    return onnxruntime.InferenceSession(path).run(None, {"X": X.astype(np.float32)})


@pytest.mark.parametrize("case", CASES)
def test_the_graph_agrees_with_the_detector(case, tmp_path):
    detector, X = CASES[case]
    detector.set_params(n_sigma=0.5, **QUICK)
    if detector.callbacks:  # two epochs of ten, with the code's ReLU half phased in
        detector.set_params(max_epochs=10, lr=1e-9)
    detector.fit(X, np.zeros(len(X), int))
    to_onnx(detector, tmp_path / "detector.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["detector.onnx"]
    for batch in (X[:1], X):
        scores, labels, maps = run(tmp_path / "detector.onnx", batch)
        assert_allclose(scores, detector.anomaly_score(batch), rtol=1e-4)
        assert_array_equal(labels, detector.predict(batch))
        assert_allclose(maps, detector.anomaly_map(batch), atol=1e-3 * maps.max())
    assert set(labels) == {0, 1}


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_another_input_size(axes, tmp_path):
    detector = CAEDetector(**QUICK).fit(COLOUR.transpose(axes))
    large = parts(3, (250, 370)).transpose(axes)
    to_onnx(detector, tmp_path / "detector.onnx", input_size=(250, 370))
    scores, _, maps = run(tmp_path / "detector.onnx", large)
    assert_allclose(scores, detector.anomaly_score(large), rtol=1e-4)
    assert maps.shape == (3, 250, 370)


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
