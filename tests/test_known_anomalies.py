import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skad import CAEDetector, SparseCAEDetector
from skad.model_selection import NoveltySplit
from tests.data import QUICK, small_backbone
from tests.test_line import flagged, surfaces


def readings(n, seed, kind=None):
    """A known kind of anomaly lies a little off in three columns, and a new kind far off in one."""
    X = np.random.default_rng(seed).normal(size=(n, 12))
    X[:, :3] += 1.6 * (kind == "known")
    X[:, 11] -= 6 * (kind == "new")
    return X


def labels(*counts):
    return np.repeat([1, -1], counts)


def fit(normal, anomalies, use_anomalies=True, **params):
    detector = SparseCAEDetector(use_anomalies=use_anomalies, random_state=0, **params)
    return detector.fit(np.r_[normal, anomalies], labels(len(normal), len(anomalies)))


def auc(detector, normal, anomalies):
    return detector.score(np.r_[normal, anomalies], labels(len(normal), len(anomalies)))


@pytest.mark.parametrize(("count", "gain"), [(1, 0.01), (5, 0.07), (2000, 0.12)])
def test_known_rows_help_and_new_kinds_are_still_found(count, gain):
    X, known = readings(600, 0), readings(count, 1, "known")
    plain, aided = (fit(X, known, use, false_alarm_rate=0.05) for use in (False, True))
    good, bad = readings(2000, 2), readings(300, 3, "known")
    assert auc(aided, good, bad) > auc(plain, good, bad) + gain
    assert auc(aided, good, readings(300, 4, "new")) > 0.9
    assert flagged(aided, good) < 0.075
    assert plain.n_caught_ is None
    assert aided.n_caught_[1] == aided.is_anomalous(aided.training_scores_[600:]).sum()


def test_examples_that_disagree_change_little():
    X, good, bad = readings(600, 0), readings(500, 8), 1.5 * readings(500, 9)
    # By chance, some draws of mislabelled rows do agree.
    aucs = [auc(fit(X, readings(30, seed)), good, bad) for seed in range(1, 6)]
    assert np.median(aucs) > auc(fit(X, X[:0], False), good, bad) - 0.02


def test_it_is_off_by_default():
    X, new = readings(200, 0), readings(20, 2)
    unlabelled = SparseCAEDetector(random_state=0).fit(X).anomaly_score(new)
    assert_array_equal(fit(X, readings(5, 1, "known"), False).anomaly_score(new), unlabelled)


@pytest.mark.parametrize("params", [{}, {"backbone": small_backbone(), "image_size": 80}])
def test_known_defects_help_on_images(params):
    X, known = surfaces(50, 0), surfaces(6, 1, dent=2.5)
    plain, aided = (fit(X, known, use, max_epochs=20, **params) for use in (False, True))
    aided = pickle.loads(pickle.dumps(aided))
    good, bad = surfaces(80, 2), surfaces(80, 3, dent=2.5)
    assert 1 - auc(aided, good, bad) < 0.8 * (1 - auc(plain, good, bad))
    assert flagged(aided, good) < 0.2
    assert flagged(aided, surfaces(20, 4, dent=-10)) > 0.9  # bumps, which it was never shown
    result = aided.inspect(bad)
    assert "known anomaly" in result.reasons
    assert_allclose(result.scores, aided.anomaly_score(bad), rtol=1e-5)
    assert_array_equal(result.masks.any((1, 2)), result.labels == -1)


@pytest.mark.parametrize("params", [{"pooling": "mean"}, {"pooling": "peak"}, {"image_size": 16}])
def test_every_kind_of_image_detector_can_learn(params):
    X, known = surfaces(30, 0), surfaces(4, 1, level=132)
    plain, aided = (fit(X, known, use, max_epochs=2, **params) for use in (False, True))
    good, bad = surfaces(40, 2), surfaces(40, 3, level=132)
    assert auc(aided, good, bad) > max(auc(plain, good, bad) - 0.01, 0.8)


def test_no_known_anomaly_can_be_read_back():
    X, known = readings(300, 0), readings(1, 1, "known")
    detector = fit(X, known)
    data, scaled = pickle.dumps(detector), (known[0] - X.mean(0)) / X.std(0)
    assert not any(value.tobytes() in data for value in [*known[0], *known[0].astype("f")])
    weight = detector._model.formula.known.probes[0].weight[:12].numpy()
    best_guess = weight * (weight @ scaled) / (weight @ weight)
    assert np.abs(best_guess - scaled).max() > 0.2


def test_reviewed_false_alarms_teach_but_do_not_lift_the_threshold():
    X, later = readings(200, 0), readings(2000, 1)
    before = SparseCAEDetector(random_state=0).fit(X)
    alarms, bad = later[before.predict(later) == -1][:40], 1.5 * readings(1000, 2)
    is_reviewed = np.arange(240) >= 200
    careful = SparseCAEDetector(random_state=0).fit(np.r_[X, alarms], reviewed=is_reviewed)
    naive = SparseCAEDetector(random_state=0).fit(np.r_[X, alarms])
    assert flagged(careful, bad) > flagged(before, bad) - 0.05 > flagged(naive, bad)
    assert flagged(careful, alarms) < 1


def test_a_pipeline_can_be_searched():
    X, y = np.r_[readings(200, 0), readings(20, 1, "known")], labels(200, 20)
    model = make_pipeline(StandardScaler(), CAEDetector(**QUICK))
    grid = {"caedetector__use_anomalies": [False, True]}
    search = GridSearchCV(model, grid, scoring="roc_auc", cv=StratifiedKFold(2)).fit(X, y)
    assert search.best_params_ == {"caedetector__use_anomalies": True}
    with pytest.warns(UserWarning, match="use_anomalies has no effect"):
        GridSearchCV(model, grid, cv=NoveltySplit(2)).fit(X, y)  # which trains on normal rows
