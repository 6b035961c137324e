import joblib
import numpy as np
import pytest
import torch
from distributed import Client
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skad import ACBAutoencoder, CAEDetector, SparseCAEDetector
from skad.model_selection import NoveltySplit, average_precision_scorer
from skad.synthetic import make_anomalies
from tests.data import QUICK, labelled_rows, parts, rows


def test_a_scaler_on_flat_images(digits):
    train, test, y = digits
    detector = ACBAutoencoder(image_shape=(8, 8), max_epochs=50, random_state=0)
    model = make_pipeline(StandardScaler(), detector).fit(train.reshape(-1, 64))
    assert model.score(test.reshape(-1, 64), y) > 0.95
    assert model.score(train.reshape(-1, 64)) > 0.7


@pytest.mark.parametrize("backend", ["loky", "dask"])
def test_searches_and_scoring_on_joblibs_back_ends(backend):
    X, broken = labelled_rows()
    detector = SparseCAEDetector(max_epochs=10, random_state=0)
    serial = GridSearchCV(detector, {"sparsity": [0.01, 100]}, scoring="roc_auc", cv=2).fit(
        X, broken
    )
    cluster = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    client = Client(**cluster) if backend == "dask" else None
    try:
        with joblib.parallel_config(backend):
            search = clone(serial).set_params(n_jobs=2).fit(X, broken)
            jobs = (joblib.delayed(search.score_samples)(part) for part in np.array_split(X, 4))
            scores = np.concatenate(joblib.Parallel(2)(jobs))
    finally:
        if client:
            client.close()
    assert_allclose(*(s.cv_results_["mean_test_score"] for s in (search, serial)), atol=0.01)
    assert_allclose(scores, search.score_samples(X))


def test_a_search_without_labels_does_not_prefer_the_best_copier():
    X = np.random.default_rng(0).normal(size=(400, 4))
    copier, sound = {"noise": [0.0]}, {"noise": [0.7]}
    detector = SparseCAEDetector(sparsity=0, random_state=0)
    search = GridSearchCV(detector, [copier, sound], cv=2).fit(X)
    assert search.best_params_ == {"noise": 0.7}
    assert detector.set_params(noise=0).fit(X).error_mean_ < search.best_estimator_.error_mean_


@pytest.mark.parametrize(
    "X", [rows(50), rows(50)[:, :1], parts(20), parts(20).transpose(0, 3, 1, 2)]
)
def test_score_without_labels_is_the_auc_against_the_public_anomalies(X):
    original, anomalies = X.copy(), make_anomalies(X)
    assert anomalies.shape == X.shape
    assert_array_equal(X, original)
    assert (anomalies != X).reshape(len(X), -1).any(1).mean() > 0.9
    assert not np.array_equal(anomalies, make_anomalies(X, random_state=1))
    y = np.repeat([1, -1], len(X))
    for seed, size in ((0, "auto"), (1, 16)):
        detector = CAEDetector(image_size=size, max_epochs=5, random_state=seed).fit(X)
        assert detector.score(X) == pytest.approx(
            detector.score(np.concatenate([X, anomalies]), y), abs=1e-3
        )


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(2, 5), st.integers(10, 60), st.integers(1, 40))
def test_the_splitter_trains_on_normal_rows_and_validates_all_anomalies(
    n_splits, n_normal, n_broken
):
    y = np.repeat([1, -1], [n_normal, n_broken])
    validated = np.zeros(len(y))
    for train, test in NoveltySplit(n_splits).split(y, y):
        assert (y[train] == 1).all()
        assert sorted([*train, *test]) == list(range(len(y)))
        validated[test] += 1
    assert_array_equal(validated, np.where(y == 1, 1, n_splits))


@pytest.mark.parametrize(("n_broken", "in_each_fold"), [(3, 3), (24, 6)])
def test_the_splitter_respects_groups(n_broken, in_each_fold):
    groups = np.arange(120) % 12
    y = np.where(np.arange(120) < n_broken, -1, 1)
    for train, test in NoveltySplit(4).split(y, y, groups):
        assert not set(groups[train]) & set(groups[test])
        assert (y[test] == -1).sum() == in_each_fold


def test_a_search_with_three_anomalies_in_sorted_rows():
    X = np.concatenate([rows(150), rows(3, seed=1) + np.array([3, -3, 3, 0, 0, 0])])
    y = np.repeat([0, 1], [150, 3])
    scoring = {"auc": "roc_auc", "ap": average_precision_scorer}
    model = make_pipeline(StandardScaler(), SparseCAEDetector(max_epochs=30, random_state=0))
    grid = {"sparsecaedetector__sparsity": [0.01]}
    search = GridSearchCV(model, grid, scoring=scoring, refit="ap", cv=NoveltySplit(3)).fit(X, y)
    assert search.cv_results_["mean_test_auc"] == search.best_score_ == 1


def test_the_splitter_warns_where_stock_scorers_would_read_backwards(table):
    y = np.repeat(["good", "scratch"], 60)
    with pytest.warns(UserWarning, match="backwards"):
        train, test = next(NoveltySplit(normal_label="good").split(table, y))
    table[60:] += 9
    detector = CAEDetector(normal_label="good", **QUICK).fit(table[train], y[train])
    assert detector.score(table[test], y[test]) == 1


def test_the_label_that_was_trained_on_stays_normal_among_a_majority_of_anomalies(table):
    detector = CAEDetector(**QUICK).fit(table, np.full(len(table), 1))
    X, y = np.concatenate([table[:10], table[:30] + 9]), np.repeat([1, 2], [10, 30])
    assert_allclose([detector.score(X, y), average_precision_scorer(detector, X, y)], 1)


def test_a_folder_given_to_a_search_names_the_remedy(tmp_path):
    with pytest.raises(ValueError, match="list_images"):
        GridSearchCV(CAEDetector(), {"latent_dim": [2]}, cv=2, error_score="raise").fit(
            str(tmp_path)
        )


def test_workers_share_the_cores_and_map_the_images():
    def look(detector, X):
        detector.fit(X).predict(X)
        return torch.get_num_threads(), isinstance(X, np.memmap)

    jobs = [joblib.delayed(look)(SparseCAEDetector(max_epochs=1), parts(1000))] * 2
    for n_threads, is_mapped in joblib.Parallel(2)(jobs):
        assert is_mapped and n_threads <= max(joblib.cpu_count() // 2, 1)
