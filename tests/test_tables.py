import pickle

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.compose import make_column_transformer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skad import CAEDetector, MultiHypothesisAE, SparseCAEDetector, recipes, to_onnx
from skad.cli import main
from skad.model_selection import NoveltySplit
from skad.nn import Architecture, Dictionary
from tests.data import rows

both = pytest.mark.parametrize("detector", [SparseCAEDetector, CAEDetector])


def auc(detector, normal, odd):
    scores = [detector.anomaly_score(X) for X in (normal, odd)]
    return roc_auc_score(np.repeat([0, 1], list(map(len, scores))), np.concatenate(scores))


def flagged(detector, X):
    return (detector.predict(X) == -1).mean()


def noise(n, width, seed=0):
    return np.random.default_rng(seed).normal(size=(n, width))


def with_gaps(X, share, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < share, np.nan, X)


def atoms_of(detector):
    return detector.net_.module_.decoders[0][0]().detach().numpy()


# The dictionary


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(1, 9), st.integers(3, 60), st.floats(0.01, 10))
def test_the_code_minimises_the_residual_plus_the_penalty(width, n, locality):
    generator = torch.Generator().manual_seed(n)
    network = Dictionary(Architecture((width,), (), 16, n_active=5, locality=locality), generator)
    network.start_from(torch.from_numpy(noise(n, width)), generator)
    network.decoders[0].copies.fill_(1)
    x = torch.from_numpy(noise(1, width, seed=1))
    with torch.no_grad():
        network.double()
        atoms, code, error = network.decoders[0](), network.encode(x)[0][0], network.errors(x)[0]
    distances = (atoms - x).square().sum(1)

    def cost(weights):
        return (x - weights @ atoms).square().sum() + locality * weights.square() @ distances

    assert set(code.nonzero()[:, 0].tolist()) == set(distances.argsort()[:5].tolist())
    assert_allclose([code.sum(), error.sum()], [1, cost(code)])
    for step in torch.from_numpy(noise(5, len(code))) * 0.01 * (code != 0):
        assert cost((code + step) / (code + step).sum()) >= cost(code) - 1e-12


def test_a_common_row_is_more_normal_than_a_rare_one_but_excuses_nothing_far():
    rng = np.random.default_rng(0)
    X = np.vstack([rng.integers(2, size=(300, 8)), np.ones((700, 8))])
    detector = SparseCAEDetector(random_state=0).fit(rng.permutation(X))
    assert detector.anomaly_score(X[-1:]) < np.quantile(detector.anomaly_score(X[:300]), 0.02)
    assert flagged(detector, 1 + 6 * np.eye(8)) == 1


def test_gradient_steps_refine_the_atoms():
    errors = [
        SparseCAEDetector(lr=lr, latent_dim=8, max_epochs=20, pooling="mean", random_state=0)
        .fit(rows(500))
        .anomaly_score(rows(500, seed=1))
        .mean()
        for lr in (1e-9, "auto")
    ]
    assert errors[1] < 0.95 * errors[0]


def test_the_dictionary_is_bounded_and_sparsity_thins_the_code():
    X = noise(6000, 4)
    codes = [SparseCAEDetector(sparsity=s, random_state=0).fit(X).encode(X[:5]) for s in (0.1, 1)]
    assert codes[0].shape == (5, 1024)
    assert [np.count_nonzero(code, axis=1).max() for code in codes] == [20, 10]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "X",
    [
        noise(3, 5),
        noise(12, 5),
        np.repeat(noise(40, 5), 5, axis=0),
        np.repeat(noise(40, 5), 5, axis=0) + 1e-4 * noise(200, 5, seed=1),
        np.concatenate([noise(60, 5), np.repeat(noise(1, 5, seed=1), 200, axis=0)]),
        np.concatenate([noise(200, 5), 8 + noise(1, 5)]),
        np.indices((5, 5, 5)).reshape(3, -1).T[np.random.default_rng(0).permutation(125)] * 1.0,
    ],
    ids=["three", "tiny", "copies", "near copies", "one common row", "isolated", "grid"],
)
def test_no_atom_is_a_row_however_long_it_trains(X):
    detector = SparseCAEDetector(max_epochs=40, lr=1, validation_fraction=0, random_state=0).fit(X)
    view = pickle.loads(pickle.dumps(detector))._model.scorer.main_view
    stored = np.vstack([atoms_of(detector), view.network.decoders[0].anchors])
    assert cdist(view.scaler(torch.from_numpy(X)), stored).min() > 0.003
    assert len(atoms_of(detector)) <= len(np.unique(X, axis=0)) / 3


def test_a_warm_start_learns_new_rows_and_keeps_the_old():
    detector = SparseCAEDetector(warm_start=True, latent_dim=120, random_state=0).fit(rows(400))
    assert flagged(detector, rows(100, seed=1) + 5) > 0.95
    detector = pickle.loads(pickle.dumps(detector)).fit(rows(400, seed=2) + 5)
    assert len(atoms_of(detector)) == 120
    for shift in (0, 5):
        assert auc(detector, rows(100, 3) + shift, rows(100, 4, broken=True) + shift) > 0.95
    with pytest.raises(ValueError, match="sparsity is 0"):
        detector.set_params(sparsity=0).fit(rows(400, seed=5))


def test_a_search_without_labels_keeps_the_dictionary():
    search = GridSearchCV(SparseCAEDetector(random_state=0), {"sparsity": [0, 0.1]}, cv=2)
    angles = noise(800, 1) * 2
    X = np.hstack([np.sin(3 * angles), np.cos(2 * angles), np.sin(angles)]) + noise(800, 3, 1) / 50
    assert search.fit(X).best_params_ == {"sparsity": 0.1}


@both
@pytest.mark.parametrize("error", ["auto", "plain"])
def test_one_row_scores_as_in_a_batch(detector, error):
    X = np.column_stack([rows(300), noise(300, 1)[:, 0] + np.tile([-20, 20], 150)])
    fitted = detector(error=error, max_epochs=5, random_state=0).fit(X)
    new = np.vstack([X[:3], X[:3] / 20, X[:3] * 1e3, X[:3] * 1e200])
    scores = [fitted.anomaly_score(row[None])[0] for row in new]
    assert_allclose(scores, fitted.anomaly_score(new), rtol=1e-9)


@pytest.mark.parametrize("contamination", [None, 0.05])
def test_a_cluster_of_anomalies_among_the_training_rows_still_ranks_first(contamination):
    odd = rows(125, seed=1) / 10 + [3, -3, 3, 3, 3, -3]
    X = np.random.default_rng(0).permutation(np.vstack([rows(500), odd[:25]]))
    detector = SparseCAEDetector(contamination=contamination, random_state=0).fit(X)
    assert detector.p_values(odd[25:]).mean() < 0.06


def test_the_map_sums_to_the_score_and_blames_the_column():
    frame = pd.DataFrame(rows(400), columns=list("abcdef"))
    detector = SparseCAEDetector(random_state=0).fit(frame)
    odd = frame[:20].assign(d=frame["d"][:20] + 4)
    assert_allclose(detector.anomaly_map(odd).mean(1), detector.anomaly_score(odd))
    assert [columns[0] for columns in detector.inspect(odd).columns] == ["d"] * 20
    assert np.abs(detector.reconstruct(frame) - frame.to_numpy()).mean() < 0.1


@pytest.mark.parametrize(
    "detector",
    [SparseCAEDetector(), CAEDetector(), MultiHypothesisAE(n_hypotheses=2, sparsity=1)],
    ids=str,
)
def test_gaps_score_alike_in_any_batch_after_saving_and_in_onnx(detector, tmp_path):
    train = rows(300).astype(np.float32)
    detector.set_params(random_state=0).fit(with_gaps(train, 0.05))
    X = np.vstack([with_gaps(rows(30, 1, broken=True), 0.2), [np.nan] * 6]).astype(np.float32)
    scores = detector.anomaly_score(X)
    assert_allclose([detector.anomaly_score(row[None])[0] for row in X], scores, rtol=1e-9)
    assert_array_equal(pickle.loads(pickle.dumps(detector)).anomaly_score(X), scores)
    to_onnx(detector, path := tmp_path / "table.onnx")
    outputs = onnxruntime.InferenceSession(path).run(None, {"X": X})
    assert_allclose(outputs[0], scores, rtol=1e-4)
    assert_array_equal(outputs[1], detector.predict(X))
    assert_allclose(outputs[2], detector.anomaly_map(X), rtol=1e-3, atol=1e-6)
    for weights in map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer):
        if weights.ndim == 2 and weights.shape[1] == 6:
            assert cdist(train, weights).min() > 1e-3


# Columns


@both
@pytest.mark.parametrize("standardised", [False, True])
def test_a_rare_category_hides_no_wrong_total(detector, standardised):
    def orders(n, seed, factor=1):
        rng = np.random.default_rng(seed)
        quantity, price, odds = (
            rng.integers(1, 10, n),
            rng.uniform(5, 50, n),
            np.arange(1, 41) ** -1.5,
        )
        category = np.eye(40)[rng.choice(40, n, p=odds / odds.sum())]
        return np.column_stack([quantity, price, factor * quantity * price, category])

    model = make_pipeline(StandardScaler() if standardised else None, detector(random_state=0))
    model.fit(orders(2000, 0))
    assert flagged(model, orders(300, 1, factor=10)) > 0.9
    assert flagged(model, orders(300, 2)) < 0.16


@both
@pytest.mark.parametrize(
    ("sentinel", "count"),
    [(-9999, 3), (999, 15), (1e30, 1), (-9999, 35), (-9999, 100), (-9999, 450)],
)
def test_sentinels_blind_no_column(detector, sentinel, count):
    train = pd.DataFrame(noise(1000, 5), columns=list("abcde"))
    train.loc[7 : 6 + count, "c"] = sentinel
    fitted = detector(random_state=0).fit(train)
    new = pd.DataFrame(noise(200, 5, seed=1), columns=list("abcde"))
    for shift in (8, -8):
        assert auc(fitted, new, new.assign(c=new["c"] + shift)) > 0.97
    if count < 4:
        assert flagged(fitted, new.assign(c=sentinel)) == 1
    assert flagged(fitted, new.assign(c=new["c"] + 8)) > 0.95


def test_a_heavy_tail_is_normal():
    X = np.exp(1.5 * noise(1000, 5))
    assert flagged(SparseCAEDetector(random_state=0).fit(X), np.exp(1.5 * noise(500, 5, 1))) < 0.15


@both
@pytest.mark.parametrize("width", [1, 3])
def test_the_valley_between_two_modes_is_flagged(detector, width):
    X = noise(1000, width)
    X[:, 0] = X[:, 0] / 2 + np.random.default_rng(1).choice([-5, 5], 1000)
    valley = np.zeros((201, width))
    valley[:, 0] = np.linspace(-1.5, 1.5, 201)
    assert flagged(detector(random_state=0).fit(X), valley) == 1


@both
@pytest.mark.parametrize("constant", [27.31, -0.1, 123456789.1])
def test_rounding_is_not_spread(detector, constant):
    X = np.column_stack([rows(400), np.full(400, constant)])
    X[:5] = X[:5].astype(np.float32)
    fitted = detector(random_state=0).fit(X)
    assert_allclose(fitted.anomaly_score(X.astype(np.float32)), fitted.anomaly_score(X), atol=1e-3)
    assert flagged(fitted, X + np.eye(7)[6] * max(3, constant / 100)) == 1


def test_a_counter_is_named():
    frame = pd.DataFrame(rows(200), columns=list("abcdef")).assign(day=np.arange(200) // 4)
    with pytest.warns(UserWarning, match=r"only count up or down: \['day'\]"):
        SparseCAEDetector().fit(frame)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 400), st.sampled_from([1, 2, 5, 10**6]), st.floats(0, 3), st.floats(0, 0.9))
def test_a_columns_map_rises_and_can_be_undone(n, n_values, skew, filler_share):
    rng = np.random.default_rng(n)
    column = np.exp(skew * rng.normal(size=n_values))[rng.integers(n_values, size=n)]
    column[rng.random(n) < filler_share] = -999
    column_map = recipes.COLUMNS.fit(column[:, None], bounded=False)
    values = torch.from_numpy(np.unique(np.r_[column, np.linspace(-2000, 2000, 41)].round(3)))
    mapped = column_map(values[:, None])
    assert (mapped.diff(dim=0) > 0).all()
    assert_allclose(column_map.inverse(mapped)[:, 0], values, rtol=1e-5, atol=1e-5)


@both
def test_skewed_columns_hide_no_broken_relation(detector):
    def incomes(n, seed, factor=1):
        logarithms = 0.8 * rows(n, seed)
        return np.exp(logarithms) * [1, 1, factor, 1, 1, 1]

    fitted = detector(random_state=0).fit(incomes(1500, 0))
    assert auc(fitted, incomes(400, 1), incomes(400, 2, factor=0.25)) > 0.93


def test_a_seldom_filled_column_counts():
    X = np.column_stack([noise(20_000, 3), np.full(20_000, np.nan)])
    X[::4001, 3] = [9.8, 10.1, 10.0, 10.3, 9.9]
    detector = SparseCAEDetector(random_state=0).fit(X)
    assert detector.predict([[0, 0, 0, 10], [0, 0, 0, 500]]).tolist() == [1, -1]


@pytest.mark.parametrize("contamination", [None, "auto"])
def test_the_outliers_of_one_table_stand_out_even_where_they_cluster(contamination):
    X = noise(800, 6)
    X[:12], X[12:24] = 4 + 0.2 * X[:12], 3 * X[12:24]
    detector = SparseCAEDetector(contamination=contamination, random_state=0)
    labels = detector.fit_predict(X)
    assert (labels[:12] == -1).all() and (labels[12:24] == -1).mean() > 0.7
    assert (labels[24:] == -1).mean() < 0.12
    assert roc_auc_score(np.arange(800) < 24, detector.training_scores_) > 0.97


# Categories


def shops(n, seed, n_shops=12):
    """Each shop has its own price level, and the other numbers follow from two."""
    rng = np.random.default_rng(seed)
    shop = rng.integers(n_shops, size=n)
    frame = pd.DataFrame(rows(n, seed), columns=list("abcdef"))
    prices = 10 * (shop % 3) + rng.normal(size=n)
    return frame.assign(price=prices, shop=[f"shop {at}" for at in shop])


@both
def test_an_unseen_category_is_flagged_and_blamed(detector):
    fitted = detector(random_state=0).fit(shops(800, 0))
    result = fitted.inspect(shops(50, 1).assign(shop="elsewhere"))
    assert {columns[0] for columns in result.columns if columns} == {"shop"}
    assert (result.labels == -1).all()
    assert flagged(fitted, shops(200, 2).assign(shop=lambda f: f["shop"].str.upper() + " ")) < 0.15


def test_new_categories_pass_where_they_are_usual():
    def orders(n, seed):
        customers = np.random.default_rng(seed).integers(2000, size=n)
        return shops(n, seed).assign(customer=[f"c{at}" for at in customers])

    detector = SparseCAEDetector(random_state=0).fit(orders(1500, 0))
    assert flagged(detector, orders(300, 1).assign(customer="new")) < 0.2


@pytest.mark.parametrize("n_shops", [3, 60, 600])
def test_a_category_hides_no_broken_relation_and_takes_little_room(n_shops):
    detector = SparseCAEDetector(random_state=0).fit(shops(3000, 0, n_shops))
    broken = shops(200, 1, n_shops).assign(c=lambda frame: frame["c"] + 2)
    assert flagged(detector, broken) > 0.8
    assert len(pickle.dumps(detector)) < 500_000


def test_a_category_that_does_not_fit_its_row_is_found_and_corrected():
    detector, new = SparseCAEDetector(random_state=0).fit(shops(1500, 0, 3)), shops(200, 1, 3)
    wrong = new[new["shop"] == "shop 0"].assign(shop="shop 2")
    assert auc(detector, new, wrong) > 0.95
    assert (detector.reconstruct(new)["shop"] == new["shop"]).mean() > 0.95


# Missing values


@both
@pytest.mark.parametrize("make", [rows, lambda n, seed: noise(n, 8, seed)], ids=["tied", "free"])
@pytest.mark.parametrize("share_in_training", [0, 0.15])
def test_a_gap_makes_a_row_neither_more_nor_less_anomalous(detector, make, share_in_training):
    fitted = detector(random_state=0).fit(with_gaps(make(1000, 0), share_in_training))
    normal, gappy = make(500, 1), with_gaps(make(500, 2), 0.2, seed=2)
    assert 0.38 < auc(fitted, normal, gappy) < 0.62
    assert flagged(fitted, gappy) < flagged(fitted, normal) + 0.08
    assert not fitted.anomaly_map(gappy)[np.isnan(gappy)].any()
    assert np.isfinite(fitted.reconstruct(gappy)).all()
    assert flagged(fitted, gappy + 8 * (np.arange(gappy.shape[1]) < 4)) > 0.95
    assert flagged(fitted, gappy[:1] * np.nan) == 0
    assert fitted.score(gappy) > 0.6


@both
def test_a_column_without_values_is_ignored(detector):
    fitted = detector(random_state=0).fit(np.column_stack([rows(300), np.full(300, np.nan)]))
    scores = [fitted.anomaly_score(np.column_stack([rows(9, 1), [v] * 9])) for v in (np.nan, 1e6)]
    assert_array_equal(*scores)


def test_masked_cells_are_gaps():
    X = with_gaps(rows(200), 0.1)
    masked = np.ma.masked_equal(np.nan_to_num(X, nan=50), 50)
    scores = [SparseCAEDetector(random_state=0).fit(one).anomaly_score(one) for one in (X, masked)]
    assert_array_equal(*scores)


# Containers


@both
def test_a_sparse_matrix_scores_as_its_array(detector):
    X = rows(200) * (rows(200) > 0)
    fitted = [detector(random_state=0).fit(one) for one in (X, sparse.coo_array(X))]
    for method in ("anomaly_score", "anomaly_map", "reconstruct", "encode", "score"):
        assert_allclose(
            getattr(fitted[1], method)(sparse.csc_matrix(X)), getattr(fitted[0], method)(X)
        )


def test_a_sparse_matrix_can_be_searched():
    X, y = np.vstack([rows(200), rows(20, broken=True)]), np.repeat([1, -1], [200, 20])
    search = GridSearchCV(SparseCAEDetector(random_state=0), {"sparsity": [1]}, cv=NoveltySplit(2))
    assert search.fit(sparse.csr_array(X), y).best_score_ == search.fit(X, y).best_score_


def test_a_default_one_hot_encoder_works():
    shop = np.random.default_rng(0).integers(30, size=600)
    frame = pd.DataFrame({"shop": shop.astype(str), "price": noise(600, 1)[:, 0]})
    columns = make_column_transformer((OneHotEncoder(), ["shop"]), remainder="passthrough")
    model = make_pipeline(columns, SparseCAEDetector(random_state=0)).fit(frame)
    assert sparse.issparse(columns.transform(frame))
    assert flagged(model, frame.assign(price=9)) == 1


def test_nulls_are_gaps_in_pandas_and_polars():
    X = with_gaps(rows(200), 0.1)
    columns = dict(zip("abcdef", X.T, strict=True))
    frames = pd.DataFrame(columns).astype("Float64"), pl.DataFrame(columns).fill_nan(None)
    scores = [SparseCAEDetector(random_state=0).fit(one).anomaly_score(one) for one in (X, *frames)]
    assert_allclose(scores[1:], [scores[0]] * 2)


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_windows_of_sensors_are_refused_with_a_way_that_works(axes):
    def windows(seed, vibration=0.02):
        values = noise(300 * 32, 3, seed) * [50, 1, vibration] + [1e5, 20, 0]
        return values.reshape(300, 32, 3).transpose(axes)

    with pytest.raises(ValueError, match=r"X.reshape\(len\(X\), -1\)"):
        SparseCAEDetector().fit(windows(0))
    train, normal, odd = (X.reshape(300, -1) for X in (windows(0), windows(1), windows(2, 0.06)))
    assert auc(SparseCAEDetector(random_state=0).fit(train), normal, odd) > 0.99


def test_a_path_to_a_table_shows_how_to_pass_one(tmp_path, capsys):
    pd.DataFrame(rows(20)).to_csv(path := tmp_path / "orders.csv")
    with pytest.raises(ValueError, match="read_csv"):
        SparseCAEDetector().fit(path)
    assert main(["fit", str(path), "-o", str(tmp_path / "detector.joblib")]) != 0
    assert "read_csv" in capsys.readouterr().err
