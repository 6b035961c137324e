import os
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter
from sklearn.base import clone
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.metrics import roc_auc_score

from skad import ACBAutoencoder, CAEDetector, SparseCAEDetector
from skad.nn import ACB, Backbone, BackboneSpec, EdgeFilters
from skad.training._copies import thumbnails
from skad.training._turns import count_turns
from tests.data import QUICK, parts, small_backbone

BACKBONES = [None, small_backbone()] + ["auto"] * ("SKAD_TEST_HUB" in os.environ)


def rods(n, seed=0, degrees=None):
    """A grooved rod, at any angle, on a grainy belt."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[-28:28, -28:28]
    angle = rng.uniform(0, np.pi, (n, 1, 1))
    angle = angle if degrees is None else np.radians(degrees)[:, None, None]
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    rod = (abs(along) < 20) & (abs(across) < 5)
    return np.where(rod, 70 + 30 * np.sin(along), 190) + rng.normal(0, 3, (n, 56, 56))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_gross_faults_of_the_camera_or_the_line_are_always_flagged(backbone):
    detector = SparseCAEDetector(backbone=backbone, max_epochs=2, random_state=0).fit(rods(50))
    good = rods(20, seed=1)
    faults = {
        "empty": np.random.default_rng(0).normal(190, 3, (5, 56, 56)),
        "grey": np.full((3, 56, 56), [[[0]], [[128]], [[190]]]),
        "blurred": gaussian_filter(good[:5], (0, 4, 4)),
        "another product": parts(5, (56, 56))[..., 0],
    }
    for name, X in faults.items():
        assert_array_equal(detector.predict(X), -1, name)
    assert (detector.predict(good) == -1).mean() <= 0.25


def boards(n, seed=0, empty_slot=False):
    """Three like chips in their slots. A board without one has no detail that the others lack."""
    X = np.random.default_rng(seed).normal(150, 3, (n, 64, 64))
    for left in (6, 26, 46)[empty_slot:]:
        X[:, 24:40, left : left + 12] -= 20
    return X


def test_one_setting_finds_a_speck_and_a_missing_part_from_few_images():
    detector = SparseCAEDetector(max_epochs=30, random_state=0).fit(boards(4))
    good, specked = boards(20, seed=1), boards(20, seed=2)
    specked[:, 50:53, 30:33] += 25
    for X in (specked, boards(20, seed=3, empty_slot=True)):
        assert detector.anomaly_score(X).min() > detector.anomaly_score(good).max()


def test_training_is_what_finds_a_detail_on_a_turning_part():
    X, y = rods(80, seed=1), np.arange(80) >= 40
    X[40:, 26:30, 26:30] = 130
    trained = CAEDetector(max_epochs=150, validation_fraction=0, random_state=0).fit(rods(60))
    untrained = CAEDetector(max_epochs=1, lr=1e-12, validation_fraction=0, random_state=0)
    aucs = [roc_auc_score(y, d.anomaly_score(X)) for d in (trained, untrained.fit(rods(60)))]
    assert aucs[0] > 0.9 > 0.8 > aucs[1]


def test_a_few_images_of_a_turning_part_teach_its_other_poses(monkeypatch):
    X, y = rods(60, seed=1), np.arange(60) >= 30
    X[30:, 26:30, 26:30] = 170

    def auc():
        detector = SparseCAEDetector(validation_fraction=0, random_state=0).fit(rods(4))
        return roc_auc_score(y, detector.anomaly_score(X))

    with_turns = auc()
    monkeypatch.setattr("skad.training._turns._MOST_TURNS", 0)
    assert with_turns > 0.9 > 0.8 > auc()


@pytest.mark.parametrize(
    ("X", "turns"),
    [
        *[(rods(4), 15), (rods(20), 2), (rods(40), 0), (boards(4), 0), (parts(6)[..., 0], 0)],
        (rods(16, degrees=np.linspace(-25, 25, 16)), 0),
        (rods(8, degrees=np.resize([0, 88, 3, 91], 8)), 0),
    ],
)
def test_only_parts_that_turn_get_turned_copies(X, turns):
    assert count_turns(thumbnails(torch.from_numpy(X[:, None])), X.shape[1:]) == turns


def test_the_whole_counts_where_every_image_shows_another_subject():
    rng = np.random.default_rng(0)
    colours = rng.uniform(40, 220, (60, 1, 1, 3)) + rng.normal(0, 4, (60, 40, 40, 3))
    variants = parts(60, (40, 40)) + rng.choice([-40, 0, 40], (60, 1, 1, 1))
    quick = {"validation_fraction": 0, "max_epochs": 1}
    weights = [
        CAEDetector(**quick).fit(X)._model.scorer.views[0].weight for X in (colours, variants)
    ]
    assert weights[0] > 0.5 > 0.1 > weights[1]


@pytest.mark.skipif("auto" not in BACKBONES, reason="downloads the default backbones")
def test_the_same_holds_for_the_default_backbones():
    photo = load_sample_image("china.jpg")
    scenes = extract_patches_2d(photo, (56, 56), max_patches=24, random_state=0)
    detector = CAEDetector(backbone="auto", validation_fraction=0, max_epochs=1)
    weights = [detector.fit(X)._model.scorer.views[3].weight for X in (scenes, boards(24))]
    assert weights[0] > 0.5 > 0.1 > weights[1]


def test_blocks_have_an_effect_with_a_backbone(images, recwarn):
    fits = [
        kind(backbone=small_backbone(), **QUICK).fit(images[:8])
        for kind in (ACBAutoencoder, CAEDetector)
    ]
    assert any(isinstance(m, ACB) and m.horizontal.any() for m in fits[0].net_.module_.modules())
    assert not np.allclose(*(fit.anomaly_score(images) for fit in fits), rtol=1e-5)
    assert not [warning for warning in recwarn if "kernel" in str(warning.message)]


def test_tiles_leave_no_seam():
    size = (256, 712)
    x = torch.from_numpy(gaussian_filter(np.random.default_rng(0).random((1, 1, *size)), 1)).float()
    specs = (BackboneSpec((0,), (1,), size, tile, 8) for tile in (size, (256, 256)))
    [whole], [tiled] = (Backbone(EdgeFilters(), spec)(x) for spec in specs)
    assert (whole - tiled).abs().max() < 0.05 * whole.std()


def test_a_larger_size_finds_a_smaller_defect_and_fit_says_so():
    rng = np.random.default_rng(0)
    X = (128 + 30 * np.sin(np.arange(4400) / 9) + rng.normal(0, 6, (10, 256, 4400))).astype(
        np.uint8
    )
    X[7:, 100:112, 2000] += 50
    quick = {"validation_fraction": 0, "max_epochs": 30, "random_state": 0}
    with pytest.warns(UserWarning, match=r"image_size=\(256, 4400\)"):
        SparseCAEDetector(**{**quick, "max_epochs": 1}).fit(X[:4])
    result = SparseCAEDetector(image_size=(256, 4400), **quick).fit(X[:4]).inspect(X[4:])
    assert result.scores[3:].min() > result.scores[:3].max()
    top, left, bottom, right = result.regions[-1][0].box
    assert top <= 106 < bottom and left <= 2000 < right


def test_a_strip_of_one_line_is_bounded():
    X = np.random.default_rng(0).integers(256, size=(6, 1, 20_000))
    detector = CAEDetector(validation_fraction=0, **QUICK).fit(X)
    assert detector.image_size_[1] <= 2048
    assert detector.anomaly_map(X).shape == X.shape


def test_features_that_are_computed_on_demand_train_as_kept_ones_do(monkeypatch):
    X, detector = parts(12, (40, 40)), SparseCAEDetector(validation_fraction=0.3, **QUICK)
    kept = detector.fit(X).anomaly_score(X)
    monkeypatch.setattr("skad.training._reading._MOST_KEPT", 0)
    assert_allclose(detector.fit(X).anomaly_score(X), kept, rtol=1e-3)


def test_a_warm_start_gives_a_dense_code_the_penalty_and_keeps_a_wide_one_sparse():
    detector = SparseCAEDetector(sparsity=0, warm_start=True, validation_fraction=0, **QUICK)
    detector.fit(boards(6)).set_params(sparsity=0.5).fit(boards(6, seed=1))
    assert [loss.objective.sparsity for loss in detector.net_.criterion_] == [0.5] * 3
    with pytest.raises(ValueError, match="sparsity is 0"):
        clone(detector).fit(boards(6)).set_params(sparsity=0).fit(boards(6, seed=1))


@pytest.mark.parametrize("kind", ["module-mean", "module-peak"])
def test_a_version_1_network_on_features_stays_dense_under_sparsity(kind):
    [view] = joblib.load(Path(__file__).parent / f"saved/v1-{kind}.joblib")._model.scorer.views
    assert view.plan(SparseCAEDetector(sparsity=0.6)) == view.plan(CAEDetector())
