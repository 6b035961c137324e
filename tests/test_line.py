"""Running a line: products, sources, reasons, drift, and training sets that are not clean."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from scipy.ndimage import gaussian_filter

from skad import CAEDetector, SparseCAEDetector
from skad.recipes import PRODUCT_SEARCH
from tests.data import QUICK, rows


def surfaces(n, seed, level=128, roughness=1.0, dent=0.0):
    """Grainy plates with a rim, and with a dent of that many times their grain."""
    rng = np.random.default_rng(seed)
    grain = gaussian_filter(rng.normal(size=(n, 40, 40)), (0, 1, 1)) * 20 + rng.normal(
        size=(n, 40, 40)
    )
    for image, (row, column) in zip(grain, rng.integers(8, 28, (n, 2)), strict=True):
        image[row : row + 4, column : column + 4] -= 6 * dent
    grain[:, :3] += 20
    return (level + roughness * grain).clip(0, 255).astype(np.uint8)


def flagged(detector, X):
    return (detector.predict(X) == -1).mean()


@pytest.fixture(scope="module")
def detector():
    return SparseCAEDetector(max_epochs=40, random_state=0).fit(surfaces(60, 0))


# Products

LOOKS = {"rough": (100, 2.5), "smooth": (170, 0.4), "rare": (50, 1.0)}


@pytest.mark.filterwarnings("ignore:The samples form")
@pytest.mark.parametrize("is_named", [True, False])
def test_each_product_is_judged_on_its_own_scale(is_named):
    counts = [50, 25, 10]
    X = np.concatenate(
        [surfaces(n, n, *look) for n, look in zip(counts, LOOKS.values(), strict=True)]
    )
    products = np.repeat(list(LOOKS), counts) if is_named else None
    detector = SparseCAEDetector(max_epochs=30, random_state=0).fit(X, products=products)
    detector = pickle.loads(pickle.dumps(detector))
    for number, (name, look) in enumerate(LOOKS.items()):
        good, bad = detector.inspect(surfaces(40, 1, *look)), surfaces(20, 2, *look, dent=7)
        assert set(good.products) == {name if is_named else number}
        assert (good.labels == -1).mean() <= 0.25
        assert flagged(detector, bad) >= 0.9
    assert flagged(detector, surfaces(10, 3, level=135, roughness=1)) == 1  # of no known product


@pytest.mark.parametrize(("n_products", "each"), [(3, 60), (12, 7), (22, 30)])
def test_far_groups_of_rows_are_products_and_fit_says_so(n_products, each):
    rng = np.random.default_rng(0)
    specs = rng.uniform(10, 100, (n_products, 4))
    X, new = (
        np.repeat(specs, n, 0) * rng.normal(1, 0.004, (n_products * n, 4)) for n in (each, 20)
    )
    with pytest.warns(UserWarning, match="groups; if not, as products"):
        detector = SparseCAEDetector(random_state=0).fit(X)
    assert flagged(detector, new) < 0.15
    assert flagged(detector, new * [1, 1.3, 1, 1]) > 0.7


@pytest.mark.parametrize(("distance", "sizes"), [(1, []), (4, []), (10, [60, 10, 50])])
def test_a_product_that_varies_much_hides_none_that_lie_clearly_apart(distance, sizes):
    rng = np.random.default_rng(0)
    spreads = np.repeat([0.1, 0.1, 1], [60, 10, 50])
    summaries = rng.normal(size=(120, 30)) * spreads[:, None]
    summaries[:60, 0] += distance
    summaries[60:70, 1] += distance
    products = PRODUCT_SEARCH.find(torch.from_numpy(summaries), None)
    assert [len(members) for members in products] == sizes


def test_a_small_far_cluster_is_no_product():
    X = rows(600)
    X[:15] = X[:15] / 20 + 12
    assert flagged(SparseCAEDetector(random_state=0).fit(X), X[:15]) == 1


@pytest.mark.parametrize(
    ("products", "message"),
    [
        (["a"] * 38 + ["b"] * 2, "'b' has 2"),
        (["a"] * 39, "products has 39"),
        ("shop", r"such as frame\['shop'\]"),
        (np.array(["a"] * 39 + [None]), "missing values"),
    ],
)
def test_bad_products_are_named(products, message):
    with pytest.raises(ValueError, match=message):
        SparseCAEDetector().fit(rows(40), products=products)


# Sources


@pytest.mark.parametrize("pooling", ["auto", "mean"])
@pytest.mark.parametrize("with_groups", [False, True])
def test_several_shots_of_each_part_raise_no_false_alarms(pooling, with_groups):
    rng = np.random.default_rng(0)
    shots = np.repeat(surfaces(30, 0, roughness=2), 4, 0) * rng.uniform(0.97, 1.03, (120, 1, 1))
    order = rng.permutation(120)
    X = (shots + rng.normal(0, 1, shots.shape)).astype(np.uint8)[order]
    detector = SparseCAEDetector(pooling=pooling, max_epochs=40, random_state=0)
    detector.fit(X, groups=order // 4 if with_groups else None)
    assert flagged(detector, surfaces(100, 1, roughness=2)) < 0.2


# Training sets with anomalies


@pytest.mark.parametrize("contamination", [None, "auto"])
def test_defects_among_the_training_images_are_flagged(contamination):
    X = np.r_[surfaces(54, 0), surfaces(6, 1, dent=7)]
    detector = SparseCAEDetector(contamination=contamination, max_epochs=40, random_state=0)
    with pytest.warns(UserWarning, match="look wrong") if not contamination else np.errstate():
        labels = detector.fit_predict(X)
    assert (labels[54:] == -1).sum() >= (6 if contamination else 5)
    assert detector.is_anomalous(detector.training_scores_[54:]).all()
    assert (labels[:54] == -1).mean() < 0.15
    assert np.median(detector.p_values(X[54:])) < 0.1


def test_a_training_image_scores_about_as_it_would_have_unseen(detector):
    ratios = detector.anomaly_score(surfaces(60, 0)) / detector.training_scores_
    assert 0.6 < np.median(ratios) < 1.05


# Reasons and drift


def blurred(X, sigma):
    return gaussian_filter(X.astype(float), (0, sigma, sigma)).round().astype(np.uint8)


def test_reasons_tell_a_defect_from_a_camera_fault(detector):
    assert set(detector.inspect(surfaces(10, 1, dent=6)).reasons) == {"detail"}
    assert set(detector.inspect(blurred(surfaces(10, 1), 1)).reasons) == {"image quality"}
    good = detector.inspect(surfaces(30, 2))
    assert_array_equal(np.array(good.reasons) == "", good.labels == 1)


def test_drift_shows_before_the_rejects_start(detector):
    soft = blurred(surfaces(40, 1), 0.45)
    drift = detector.check_drift(soft)
    assert (drift.p_value < 0.001, drift.reason) == (True, "image quality")
    assert flagged(detector, soft) < 0.3


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_few_anomalies_are_no_drift(detector, seed):
    drift = detector.check_drift(np.r_[surfaces(92, seed), surfaces(8, 9, dent=8)])
    assert (drift.p_value > 0.01, drift.reason) == (True, "")
    assert drift.ratio == pytest.approx(1, abs=0.15)


def test_a_table_drifts_too():
    detector = CAEDetector(**QUICK).fit(rows(300))
    assert detector.check_drift(rows(100, 1)).p_value > 0.05
    drift = detector.check_drift(2 * rows(100, 1))
    assert drift.p_value < 0.01 and drift.ratio > 1.3


def test_after_a_change_of_focus_calibrate_asks_for_a_fit_and_a_warm_start_will_do(detector):
    new, good, bad = (blurred(surfaces(30, seed, dent=7 * (seed == 3)), 1.2) for seed in (1, 2, 3))
    with pytest.warns(UserWarning, match="new fit is needed"):
        pickle.loads(pickle.dumps(detector)).calibrate(new)
    warm = pickle.loads(pickle.dumps(detector)).set_params(warm_start=True).fit(new)
    fresh = SparseCAEDetector(max_epochs=40, random_state=0).fit(new)
    assert flagged(warm, bad) >= flagged(fresh, bad) - 0.1 >= 0.7
    assert flagged(warm, good) <= 0.2
