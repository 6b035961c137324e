import copy
import json
import os
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pytest
import timm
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
        Counting.images += len(x) * bool(x.std((2, 3)).any())  # not the blank trial run
        return super().forward(x)


@pytest.mark.parametrize("detector", DETECTORS)
@pytest.mark.parametrize("pooling", ["auto", "mean", "peak"])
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
    detector = CAEDetector(
        backbone=small_backbone(), precision="float32", validation_fraction=0, **QUICK
    )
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
    search.best_estimator_.anomaly_map(images)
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


class Scaled(torch.nn.Module):
    def __init__(self, power):
        super().__init__()
        self.power = power

    def forward(self, x):
        return torch.nn.functional.avg_pool2d(x, 4).abs() ** self.power


def test_the_cache_tells_modules_apart_and_survives_damage(images, tmp_path):
    def scores(power, memory):
        detector = CAEDetector(backbone=Scaled(power), pooling="mean", memory=memory, **QUICK)
        return detector.fit(images[:6]).anomaly_score(images[:6])

    scores(1, tmp_path)
    assert_allclose(scores(2, tmp_path), scores(2, None), rtol=1e-4)
    for at, path in enumerate(tmp_path.rglob("output.pkl")):
        path.write_bytes(path.read_bytes()[: at * 20])
    assert_allclose(scores(2, tmp_path), scores(2, None), rtol=1e-4)


@pytest.mark.parametrize("own", [False, True])
def test_a_transformer_sees_the_edges(own, tmp_path):
    backbone = torch.nn.Conv2d(3, 8, 16, stride=16) if own else timm_folder(tmp_path, "test_vit")
    X = parts(6, (39, 39))
    detector = CAEDetector(backbone=backbone, pooling="peak", image_size=39, **QUICK).fit(X)
    marked = X.copy()
    marked[:3, -3:], marked[3:, :, -3:] = 255, 255
    assert (detector.anomaly_score(marked) > 1.05 * detector.anomaly_score(X)).all()


def test_a_folders_model_args_are_kept(images, tmp_path):
    path = timm_folder(tmp_path, "test_resnet") / "config.json"
    path.write_text(
        json.dumps({**json.loads(path.read_text()), "model_args": {"act_layer": "gelu"}})
    )
    detector = CAEDetector(backbone=tmp_path, pooling="peak", **QUICK).fit(images[:4])
    backbone = pickle.loads(pickle.dumps(detector))._model.scorer.extractor.backbones["only"]
    model, x = (
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval(),
        torch.ones(1, 3, 64, 64),
    )
    expected = model.forward_intermediates(x, list(backbone.spec.layers), intermediates_only=True)
    torch.testing.assert_close(backbone.network(x), expected)


def test_a_swin_module_has_a_fixed_size_and_its_channels_last(images):
    tiny = {"embed_dim": 12, "depths": (1, 1), "num_heads": (1, 1), "img_size": 56}
    swin = timm.create_model(
        "swin_tiny_patch4_window7_224", features_only=True, out_indices=(0, 1), **tiny
    )
    detector = CAEDetector(backbone=swin, pooling="peak", **QUICK).fit(images[:4])
    assert detector.net_.module_.members[0].architecture.shape == (12 + 24,)
    assert detector.encode(images[:1]).shape == (1, 32 * 14 * 14)


def test_a_size_that_a_module_cannot_take_is_named(images):
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 20 * 20, 4))
    with pytest.raises(ValueError, match="fixed input size"):
        CAEDetector(backbone=module).fit(images)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_the_copy_for_bfloat16_computes_the_same_and_is_not_saved(name, images, tmp_path):
    quick = {"pooling": "peak", "image_size": 32, "validation_fraction": 0, **QUICK}
    detector = CAEDetector(backbone=timm_folder(tmp_path, name), precision="bfloat16", **quick)
    extractor = copy.deepcopy(detector.fit(images[:6]))._model.scorer.extractor
    x = torch.from_numpy(images[:2]).movedim(-1, 1)
    assert all(weight.dtype == torch.float32 for weight in extractor.parameters())
    extractor.use_bfloat16(True)  # also where the processor has to emulate it
    maps = (each(x, ["only"]).maps["only"] for each in (extractor, extractor.copy()))
    for rounded, exact in zip(*maps, strict=True):
        assert rounded.dtype == torch.bfloat16
        assert (rounded - exact).norm() < 0.03 * exact.norm()
