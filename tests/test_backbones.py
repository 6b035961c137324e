import os
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV

from skad import CAEDetector, SparseCAEDetector
from tests.data import DETECTORS, QUICK, parts, small_backbone, timm_folder

needs_hub = pytest.mark.skipif("SKAD_TEST_HUB" not in os.environ, reason="downloads a model")


class Counting(torch.nn.AvgPool2d):
    images = 0

    def forward(self, x):
        Counting.images += len(x)
        return super().forward(x)


@pytest.mark.parametrize("detector", DETECTORS)
@pytest.mark.parametrize("pooling", ["mean", "peak"])
def test_every_detector_takes_a_module_and_leaves_it_alone(detector, pooling, images):
    module = small_backbone()
    fitted = detector(backbone=module, pooling=pooling, image_size=32, **QUICK).fit(images)
    scores = fitted.anomaly_score(images)
    assert module.training
    assert module[0].weight.requires_grad
    assert fitted.anomaly_map(images).shape == images.shape[:3]
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).anomaly_score(images), scores)
    with pytest.raises(ValueError, match="anomaly_map"):
        fitted.reconstruct(images)


def test_the_scale_of_the_training_images_does_not_matter(images):
    detector = CAEDetector(backbone=small_backbone(), precision="float32", **QUICK)
    scores = [detector.fit(X).anomaly_score(X) for X in (images, images / 255, images * 257.0)]
    assert_allclose(scores[1:], [scores[0]] * 2, rtol=1e-2)


def test_features_are_computed_once(images, tmp_path):
    Counting.images = 0
    detector = SparseCAEDetector(backbone=Counting(4), pooling="peak", image_size=24, **QUICK)
    plain = detector.fit(images).anomaly_score(images[:1])
    assert Counting.images == len(images) + 1
    Counting.images = 0
    detector.set_params(memory=tmp_path)
    search = GridSearchCV(detector, {"sparsity": [0.1, 0.3, 1]}, scoring="roc_auc", cv=2)
    search.fit(images, np.resize([1, 1, 1, -1], len(images)))
    assert Counting.images == len(images)
    assert_allclose(detector.fit(images).anomaly_score(images[:1]), plain, rtol=1e-5)


@pytest.mark.parametrize(("name", "pooling"), [("test_resnet", "peak"), ("test_vit", "mean")])
def test_a_local_folder_which_the_saved_detector_no_longer_needs(name, pooling, images, tmp_path):
    timm_folder(tmp_path, name)
    state = torch.get_rng_state()
    detector = CAEDetector(backbone=tmp_path, pooling=pooling, **QUICK).fit(images[..., 0])
    assert torch.equal(torch.get_rng_state(), state)
    for path in tmp_path.iterdir():
        path.unlink()
    loaded = pickle.loads(pickle.dumps(detector))
    assert_array_equal(loaded.anomaly_score(images[..., 1]), detector.anomaly_score(images[..., 1]))


def test_errors_say_what_to_do(images, table, tmp_path, monkeypatch):
    with pytest.raises(OSError, match="pass their folder"):
        CAEDetector(backbone=tmp_path).fit(images)
    with pytest.raises(ValueError, match="image_shape"):
        CAEDetector(backbone=small_backbone()).fit(table)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ImportError, match=r"pip install \S*\[backbone\]"):
        CAEDetector(backbone="auto").fit(images)


@needs_hub
@pytest.mark.parametrize("pooling", ["mean", "peak"])
def test_the_automatic_backbones_find_a_scratch_and_score_offline(pooling, tmp_path):
    detector = CAEDetector(backbone="auto", pooling=pooling, max_epochs=15, random_state=0)
    detector.fit(parts(60, (56, 56)))
    X = parts(40, (56, 56), seed=1)
    X[20:, 18:34, 30:32] -= 25
    scores = detector.anomaly_score(X)
    assert roc_auc_score(np.arange(40) >= 20, scores) > 0.95
    row, column = np.unravel_index(detector.anomaly_map(X[20:]).mean(0).argmax(), (56, 56))
    assert abs(row - 26) < 10
    assert abs(column - 31) < 7
    joblib.dump((detector, X[:3]), tmp_path / "in")
    script = "import joblib; d, X = joblib.load('in'); joblib.dump(d.anomaly_score(X), 'out')"
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=offline, check=True)
    assert_allclose(joblib.load(tmp_path / "out"), scores[:3], rtol=1e-3)
