import os
import pickle
from dataclasses import dataclass, replace
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter
from sklearn.base import clone
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.metrics import roc_auc_score

from skad import ACBAutoencoder, CAEDetector, SparseCAEDetector, recipes
from skad.choosing import choose_views
from skad.features import Features
from skad.features._pooled import _matrix_logarithm
from skad.nn import ACB, Backbone, BackboneSpec, EdgeFilters
from skad.scoring import Factor, MapProduct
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


def test_the_mask_covers_the_place_of_a_missing_part():
    detector = SparseCAEDetector(max_epochs=30, random_state=0).fit(boards(12))
    masks = detector.defect_mask(boards(10, seed=3, empty_slot=True))
    assert masks[:, 24:40, 6:18].mean() > 0.75
    assert not masks[:, 24:40, 46:58].any()


def test_training_is_what_finds_a_detail_on_a_turning_part():
    X, y = rods(80, seed=1), np.arange(80) >= 40
    X[40:, 26:30, 26:30] = 130
    trained = CAEDetector(max_epochs=150, validation_fraction=0, random_state=0).fit(rods(60))
    untrained = CAEDetector(max_epochs=1, lr=1e-12, validation_fraction=0, random_state=0)
    peaks = [d.anomaly_map(X).max((1, 2)) for d in (trained, untrained.fit(rods(60)))]
    aucs = [roc_auc_score(y, own) for own in peaks]
    assert aucs[0] > 0.9 > 0.8 > aucs[1]


def test_a_few_images_of_a_turning_part_teach_its_other_poses(monkeypatch):
    X, y = rods(60, seed=1), np.arange(60) >= 30
    X[30:, 26:30, 26:30] = 170

    def auc():
        detector = SparseCAEDetector(validation_fraction=0, random_state=0).fit(rods(4))
        return roc_auc_score(y, detector.anomaly_score(X))

    with_turns = auc()
    monkeypatch.setattr("skad.training._fit.augment", lambda *_: None)
    assert with_turns > 0.9 > 0.8 > auc()


@pytest.mark.parametrize("degrees", [np.linspace(-25, 25, 12), np.resize([0, 88, 3, 91], 12)])
def test_a_part_with_usual_poses_is_wrong_at_other_angles(degrees):
    detector = SparseCAEDetector(max_epochs=30, random_state=0).fit(rods(12, degrees=degrees))
    usual, askew = rods(12, 1, degrees), rods(6, 2, np.linspace(42, 48, 6))
    detail = [detector.anomaly_map(X).max((1, 2)) for X in (usual, askew)]
    assert detail[1].min() > detail[0].max()


def tinted(n, seed, scratched=False):
    """A plain product in any colour."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(70, 190, (n, 1, 1, 3)) + rng.normal(0, 2, (n, 48, 48, 1))
    X[:, 20:28, 30] -= 20 * scratched
    return X.astype(np.uint8)


@pytest.mark.parametrize("n_colours", [1, 3, 10, 60])
def test_a_scratch_is_found_however_many_colours_a_product_has(n_colours):
    colours = np.resize(tinted(n_colours, 0).mean((1, 2), keepdims=True), (60, 1, 1, 3))
    X, good, bad = (tinted(60, seed, seed == 3) for seed in (1, 2, 3))
    X, good, bad = (x - x.mean((1, 2), keepdims=True) + colours for x in (X, good, bad))
    detector = SparseCAEDetector(max_epochs=20, random_state=0).fit(X, products=np.zeros(60))
    assert detector.score(np.r_[good, bad], np.repeat([1, -1], 60)) > 0.9


def leaves(n, seed, spotted=False):
    """Mottled green of any shade. A spot has a tint that no leaf has, but the leaf's brightness."""
    rng = np.random.default_rng(seed)
    mottling = gaussian_filter(rng.normal(size=(n, 48, 48, 3)), (0, 2, 2, 0))
    X = rng.uniform([40, 110, 30], [90, 170, 70], (n, 1, 1, 3)) + 90 * mottling
    X[:, 20:26, 20:26] += np.multiply([70, -70, 0], spotted)
    return X.clip(0, 255).astype(np.uint8)


def test_the_colours_show_a_small_spot_of_a_new_tint():
    detector = SparseCAEDetector(**QUICK).fit(leaves(60, 0))
    X = np.r_[leaves(30, 1), leaves(30, 2, spotted=True)]
    assert roc_auc_score(np.arange(60) >= 30, errors_of("colours", detector, X)) > 0.9


def weaves(n, seed, crossed=False):
    """Upright threads on one side and level ones on the other; if crossed, both all over."""
    rng = np.random.default_rng(seed)
    upright, level = rng.normal(0, 12, (n, 1, 48)), rng.normal(0, 12, (n, 48, 1))
    is_left = np.arange(48) < rng.integers(16, 32, (n, 1, 1))
    threads = (upright + level) / 2**0.5 if crossed else np.where(is_left, upright, level)
    return (128 + threads + rng.normal(0, 1, (n, 48, 48))).astype(np.uint8)


def test_the_texture_shows_which_edges_occur_together():
    detector = SparseCAEDetector(**QUICK).fit(weaves(40, 0))
    X = np.r_[weaves(20, 1), weaves(20, 2, crossed=True)]
    assert roc_auc_score(np.arange(40) >= 20, errors_of("texture", detector, X)) > 0.95


def errors_of(view, detector, X):
    found, _ = detector._model.measure(detector._samples(X), verbose=0)
    views = [factor.maps.grid_view for factor in detector._model.formula.factors]
    return found.errors[:, views.index(view)]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.floats(-2.5, 0))
def test_the_logarithm_by_products_is_that_of_the_eigenvalues_but_for_a_constant(seed, least):
    axes = np.linalg.qr(np.random.default_rng(seed).normal(size=(6, 6)))[0]
    variances = np.logspace(least, 0, 6) / 100
    covariance = torch.tensor((axes * variances) @ axes.T)
    found = _matrix_logarithm(covariance[None], 17)[0].numpy()
    found = axes.T @ found @ axes
    assert_allclose(found, np.diag(np.diag(found)), atol=1e-9)
    assert np.ptp(np.diag(found) - np.log2(variances)) < 0.5


def garments(n, seed, pattern, torn=False):
    """Small pictures of cloth that is lit from one side, with a random `pattern` in it."""
    rng = np.random.default_rng(seed)
    X = np.linspace(40, 220, 28) + rng.normal(0, pattern, (n, 14, 14)).repeat(2, 1).repeat(2, 2)
    X[:, 10:16, 10:16] -= 85 * torn
    return X.clip(0, 255).astype(np.uint8)


def test_patterned_small_pictures_hide_no_tear_in_a_plain_one():
    def normal(n, seed):
        return np.r_[garments(n, seed, pattern=2), garments(n, seed + 1, pattern=20)]

    detector = ACBAutoencoder(validation_fraction=0, max_epochs=50, random_state=0)
    X = np.r_[normal(30, 2), garments(30, 4, pattern=2, torn=True)]
    assert detector.fit(normal(100, 0)).score(X, np.repeat([1, -1], [60, 30])) > 0.9


@pytest.mark.skipif("auto" not in BACKBONES, reason="downloads the default backbones")
def test_the_default_backbones_tell_another_subject_among_varied_small_pictures():
    temple, flower = (
        extract_patches_2d(
            load_sample_image(name)[::4, ::4], (32, 32), max_patches=70, random_state=0
        )
        for name in ("china.jpg", "flower.jpg")
    )
    detector = SparseCAEDetector(backbone="auto", random_state=0).fit(temple[:50])
    assert detector.score(np.r_[temple[50:], flower[:20]], np.repeat([1, -1], 20)) > 0.9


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
    [whole], [tiled] = (Backbone(EdgeFilters(**recipes.EDGE_FILTERS), spec)(x) for spec in specs)
    assert (whole - tiled).abs().max() < 0.05 * whole.std()


def test_a_larger_size_finds_a_smaller_defect_and_fit_says_so():
    rng = np.random.default_rng(0)
    X = 128 + 30 * np.sin(np.arange(1400) / 9) + rng.normal(0, 6, (8, 800, 1400))
    X[6:, 100:112, 900] += 50
    X = X.astype(np.uint8)
    quick = {"validation_fraction": 0, "max_epochs": 30, "random_state": 0}
    with pytest.warns(UserWarning, match=r"image_size=\(800, 1400\)"):
        SparseCAEDetector(**{**quick, "max_epochs": 1}).fit(X[:4])
    result = SparseCAEDetector(image_size=(800, 1400), **quick).fit(X[:4]).inspect(X[4:])
    assert result.scores[2:].min() > result.scores[:2].max()
    top, left, bottom, right = result.regions[-1][0].box
    assert top <= 106 < bottom and left <= 900 < right


@pytest.mark.parametrize("size", [(96, 3000), (2400, 150)])
def test_a_line_scan_keeps_its_small_defects(size):
    X = np.random.default_rng(0).normal(128, 8, (12, *size))
    X[8:, 40:47, 60:67] -= 40
    detector = SparseCAEDetector(max_epochs=20, random_state=0).fit(X[:8].astype(np.uint8))
    assert_array_equal(detector.predict(X[8:].astype(np.uint8)), -1)


def test_a_narrow_range_of_deep_values_keeps_its_precision():
    X = (parts(24, (40, 40))[..., 0] * 2.0 + 30_000).astype(np.uint16)
    detector = CAEDetector(backbone=small_backbone(), precision="bfloat16", **QUICK).fit(X[:12])
    rounded = detector.anomaly_score(X[12:])
    detector._model.scorer.extractor.use_bfloat16(False)
    ratios = detector.anomaly_score(X[12:]) / rounded
    assert_allclose(ratios, 1, atol=0.06)
    assert abs(ratios.mean() - 1) < 0.02


def test_a_strip_of_one_line_is_bounded():
    X = np.random.default_rng(0).integers(256, size=(6, 1, 20_000))
    detector = CAEDetector(validation_fraction=0, **QUICK).fit(X)
    assert detector.image_size_[1] <= 2048
    assert detector.anomaly_map(X).shape == X.shape


def test_features_that_are_computed_on_demand_train_as_kept_ones_do(monkeypatch):
    X, detector = parts(12, (40, 40)), SparseCAEDetector(validation_fraction=0.3, **QUICK)
    kept = detector.fit(X).anomaly_score(X)
    monkeypatch.setattr("skad.training._preparation.MOST_IMAGES_KEPT", 0)
    assert_allclose(detector.fit(X).anomaly_score(X), kept, rtol=1e-3)


def test_a_warm_start_gives_a_dense_code_the_penalty_and_keeps_a_wide_one_sparse():
    detector = SparseCAEDetector(sparsity=0, warm_start=True, validation_fraction=0, **QUICK)
    detector.fit(boards(6)).set_params(sparsity=0.5).fit(boards(6, seed=1))
    assert [loss.objective.sparsity for loss in detector.net_.criterion_][:3] == [0.5] * 3
    with pytest.raises(ValueError, match="sparsity is 0"):
        clone(detector).fit(boards(6)).set_params(sparsity=0).fit(boards(6, seed=1))


@pytest.mark.parametrize("kind", ["module-mean", "module-peak"])
def test_a_version_1_network_on_features_stays_dense_under_sparsity(kind):
    detector = joblib.load(Path(__file__).parent / f"saved/v1-{kind}.joblib")
    detector.sparsity = 0.6  # as a SparseCAEDetector of that version has
    detector.set_params(warm_start=True, max_epochs=1).fit(parts(30, (18, 18)))
    assert (detector.encode(parts(2, (18, 18))) != 0).all()


@dataclass(frozen=True, eq=False, kw_only=True)
class Histogram(Features):
    black: float
    white: float

    def __call__(self, batch):
        levels = torch.linspace(self.black, self.white, 8)
        return (batch.samples.flatten(1)[..., None] > levels).float().mean(1)


@pytest.mark.parametrize("pooling", ["auto", "mean"])
def test_a_new_view_is_one_line_of_a_recipe_and_one_part(pooling, monkeypatch):
    def with_histogram(params, form, *others):
        views, formula = choose_views(params, form, *others)
        black, white = form.values.in_use
        histogram = Histogram(black=black, white=white)
        views["histogram"] = recipes.pooled(histogram, recipes.POOLED_DICTIONARY)
        factor = Factor(reason="whole", maps=MapProduct.of("histogram"), usual_spread=0.3)
        return views, replace(formula, factors=(*formula.factors, factor))

    monkeypatch.setattr("skad.training._preparation.choose_views", with_histogram)
    detector = SparseCAEDetector(pooling=pooling, **QUICK).fit(boards(12))
    monkeypatch.undo()
    loaded, X = pickle.loads(pickle.dumps(detector)), boards(6, seed=1)
    assert len(loaded.net_.module_.members) == 1 + len(clone(detector).fit(X).net_.module_.members)
    assert_array_equal(loaded.anomaly_score(X), detector.anomaly_score(X))
    assert 0.5 < np.median(loaded.anomaly_score(X)) < 2


def test_a_part_cannot_take_the_name_of_another():
    with pytest.raises(TypeError, match="already has a Pixels"):
        type("Pixels", (Features,), {})
