import os

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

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
    detector.set_params(n_sigma=0.5, **QUICK).fit(X, np.zeros(len(X), int))
    to_onnx(detector, tmp_path / "detector.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["detector.onnx"]
    for batch in (X[:1], X):
        scores, labels, maps = run(tmp_path / "detector.onnx", batch)
        assert_allclose(scores, detector.anomaly_score(batch), rtol=1e-4)
        assert_array_equal(labels, detector.predict(batch))
        assert_allclose(maps, detector.anomaly_map(batch), atol=1e-3 * maps.max())
    assert set(labels) == {0, 1}


def test_another_input_size(tmp_path):
    detector, large = CAEDetector(**QUICK).fit(COLOUR), parts(3, (50, 70))
    to_onnx(detector, tmp_path / "detector.onnx", input_size=(50, 70))
    scores, _, maps = run(tmp_path / "detector.onnx", large)
    assert_allclose(scores, detector.anomaly_score(large), rtol=1e-4)
    assert maps.shape == (3, 50, 70)
