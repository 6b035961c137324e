import numpy as np
import pytest
import sklearn
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import f1_score
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skad import CAEDetector, SparseCAEDetector
from skad.scoring import Rule, Threshold
from tests.data import QUICK, labelled_rows, parts, rows
from tests.spies import TrainingRows


@pytest.mark.parametrize("n", [12, 99, 100, 400])
def test_every_sample_trains_and_sets_the_threshold_as_an_unseen_one(n):
    X, spy = vectors(n, 0), TrainingRows()
    detector = CAEDetector(callbacks=[spy], max_epochs=30, random_state=0).fit(X)
    scores = detector.training_scores_
    assert spy.covers(detector, X).all()
    assert_allclose(detector.threshold_, scores.mean() + 1.5 * scores.std())
    assert detector.p_values(X[:1] + 99) == 1 / (n + 1)
    assert np.median(scores) > np.median(detector.anomaly_score(X))
    assert (detector.predict(vectors(400, 9)) == -1).mean() < 0.15


def test_a_hold_out_takes_over_on_a_large_set_and_changes_little():
    fits = [CAEDetector(random_state=0).fit(vectors(n, 0)[:, :8]) for n in (1999, 2000)]
    assert [round(1 / fit.p_values(np.full((1, 8), 99))[0]) for fit in fits] == [2000, 501]
    rates = [(fit.predict(vectors(4000, 1)[:, :8]) == -1).mean() for fit in fits]
    assert rates[0] == pytest.approx(rates[1], abs=0.025)
    assert np.isfinite(fits[1].training_scores_).all()


def test_training_scores_cover_the_rows_that_y_marks_as_anomalies():
    X, is_broken = labelled_rows()
    detector = SparseCAEDetector(random_state=0).fit(X, is_broken)
    assert_allclose(detector.training_scores_[is_broken], detector.anomaly_score(X[is_broken]))
    assert np.isfinite(detector.training_scores_).all()


def test_the_threshold_comes_from_held_out_rows(table):
    spy = TrainingRows()
    detector = CAEDetector(callbacks=[spy], validation_fraction=1 / 6, **QUICK).fit(table)
    errors = detector.anomaly_score(table[~spy.covers(detector, table)])
    assert len(errors) == 20
    assert_allclose([detector.error_mean_, detector.error_std_], [errors.mean(), errors.std()])
    assert_allclose(detector.threshold_, errors.mean() + 1.5 * errors.std())
    assert detector.offset_ == -detector.threshold_


def test_both_tails(table):
    detector = CAEDetector(tail="both", n_sigma=0.5, validation_fraction=0, **QUICK).fit(table)
    errors = detector.anomaly_score(table)
    distance = np.abs(errors - errors.mean())
    assert_allclose(detector.score_samples(table), -distance)
    assert_allclose(detector.threshold_, errors.mean() + 0.5 * errors.std())
    assert_array_equal(detector.predict(table) == -1, distance > 0.5 * errors.std())
    assert detector.predict(table[[errors.argmin()]]) == -1


def test_the_threshold_moves_without_training(table):
    detector = CAEDetector(**QUICK).fit(table)
    errors = detector.anomaly_score(table)
    detector.set_params(n_sigma=3).calibrate()
    assert_allclose(detector.threshold_, detector.error_mean_ + 3 * detector.error_std_)
    detector.threshold_ = np.median(errors)
    assert (detector.predict(table) == -1).mean() == 0.5
    assert (detector.decision_function(table) < 0).mean() == 0.5
    shifted = detector.anomaly_score(table + 1)
    assert_allclose(detector.calibrate(table + 1).threshold_, shifted.mean() + 3 * shifted.std())
    assert_array_equal(detector.anomaly_score(table), errors)


def test_ten_samples_give_a_usable_threshold(digits):
    zeros, X, y = digits
    detector = CAEDetector(random_state=0).fit(zeros[::12])
    flagged = detector.predict(X) == -1
    assert flagged[y == 1].mean() < 0.25
    assert flagged[y == -1].mean() > 0.9


def test_groups_that_leave_too_few_held_out_rows_are_noticed(table):
    groups = np.arange(len(table)) < 3
    with pytest.warns(UserWarning, match="only 3 held-out"):
        CAEDetector(validation_fraction=0.1, **QUICK).fit(table, groups=groups)
    with pytest.raises(ValueError, match="at least 19"):
        CAEDetector(false_alarm_rate=0.05, validation_fraction=0.2).fit(table, groups=groups)


def test_too_few_to_hold_out_uses_training_errors(table):
    with pytest.warns(UserWarning, match="training errors"):
        detector = CAEDetector(**QUICK).fit(table[:3])
    assert_allclose(detector.error_mean_, detector.anomaly_score(table[:3]).mean())
    with pytest.raises(ValueError, match="held-out"):
        detector.p_values(table)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(100, 400), st.floats(0.01, 0.5), st.sampled_from(["upper", "both"]))
def test_conformal_flags_are_the_small_p_values(n, rate, tail):
    reference, errors = np.split(np.random.default_rng(n).exponential(size=n + 500), [n])
    threshold = Threshold.fit(reference, Rule(1.5, tail, rate, None))
    small = threshold.p_values(errors, reference) <= rate + 1e-12
    assert_array_equal(threshold.flags(errors), small)


def test_the_false_alarm_rate_holds_on_unseen_rows():
    detector = CAEDetector(false_alarm_rate=0.05, **QUICK).fit(rows(400))
    rates = [
        (detector.calibrate(rows(99, seed)).predict(rows(500, 1000 + seed)) == -1).mean()
        for seed in range(1, 101)
    ]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.007)


def test_too_few_samples_for_the_rate_says_how_many(table):
    with pytest.raises(ValueError, match=r"at least 99 .* has 98"):
        CAEDetector(false_alarm_rate=0.01).fit(table[:98])
    detector = CAEDetector(false_alarm_rate=0.01, **QUICK).fit(rows(99, seed=1))
    assert detector.p_values(table + 50).tolist() == [0.01] * len(table)
    before = detector.threshold_
    with pytest.raises(ValueError, match="at least 99"):
        detector.calibrate(table[:98])
    assert detector.threshold_ == before


def test_best_f1(table):
    X, broken = labelled_rows()
    detector = CAEDetector(false_alarm_rate=0.1, **QUICK).fit(rows(120, seed=7))
    p_values = detector.p_values(X)
    assert detector.calibrate(X, broken, best_f1=True).false_alarm_rate is None
    errors = detector.anomaly_score(X)
    best = max(f1_score(broken, errors >= level) for level in errors)
    assert f1_score(broken, detector.predict(X) == -1) == pytest.approx(best)
    assert_array_equal(detector.p_values(X), p_values)


@pytest.mark.parametrize(
    "params",
    [
        {"false_alarm_rate": 0.1, "contamination": 0.1},
        {"false_alarm_rate": 0.1, "n_sigma": 3},
        {"contamination": 0.1, "n_sigma": 3},
        {"false_alarm_rate": 0.1, "validation_fraction": 0},
        {"confidence": 0.9, "false_alarm_rate": None},
    ],
)
def test_contradictions_name_both_parameters(params, table):
    with pytest.raises(ValueError, match=".*".join(params)):
        CAEDetector(**params).fit(table)


def test_groups_stay_on_one_side(table):
    groups, spy = np.arange(len(table)) % 15, TrainingRows()
    detector = CAEDetector(callbacks=[spy], validation_fraction=0.15, **QUICK)
    detector.fit(table, groups=groups.astype(str))
    trained = spy.covers(detector, table)
    assert (~trained).sum() == 24
    assert not set(groups[trained]) & set(groups[~trained])


def test_groups_reach_the_detector_through_routing():
    table = rows(240)
    groups = np.arange(len(table)) // 30
    model = make_pipeline(StandardScaler(), CAEDetector(validation_fraction=0.1, **QUICK))
    with sklearn.config_context(enable_metadata_routing=True):
        result = cross_validate(
            model, table, cv=GroupKFold(4), params={"groups": groups}, return_estimator=True
        )
    assert np.isfinite(result["test_score"]).all()
    # One whole group of 30 is held out, so the least p-value is 1 / 31.
    assert_allclose(result["estimator"][0][-1].p_values(table[:1] + 99), 1 / 31)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(10, 300), st.floats(1, 1e9))
def test_no_single_score_lifts_the_default_threshold_far(n, factor):
    scores = np.random.default_rng(n).normal(10, 1, n)
    clean = Threshold.fit(scores, Rule())
    assert_allclose(clean.upper, scores.mean() + 1.5 * scores.std())
    assert Threshold.fit(np.r_[scores, 10 * factor], Rule()).upper < 1.5 * clean.upper


def exchangeable(kind, rng, n, width):
    X = rng.normal(size=(n, width))
    if kind == "heavy tails":
        return rng.standard_t(1.5, X.shape)
    if kind == "ties":
        return X.round()
    if kind == "repeated rows":
        return X[:60][np.minimum(rng.zipf(1.4, n), 60) - 1] * (rng.random((n, 1)) > 0.25)
    if kind == "modes":
        return (
            X * rng.uniform(0.2, 2, (5, 1))[modes := rng.integers(5, size=n)] + 40 * modes[:, None]
        )
    return X + 300 * (rng.random(X.shape) < 0.02)


@pytest.mark.filterwarnings("ignore:The samples form")
@pytest.mark.parametrize("kind", ["heavy tails", "ties", "repeated rows", "modes", "spikes"])
@settings(derandomize=True, deadline=None, max_examples=5)
@given(st.integers(0, 10**6), st.integers(2, 15), st.sampled_from([0.01, 0.05]))
def test_the_rate_holds_on_any_exchangeable_rows(kind, seed, width, rate):
    X, new = np.split(exchangeable(kind, np.random.default_rng(seed), 3500, width), [1500])
    detector = SparseCAEDetector(false_alarm_rate=rate, random_state=seed).fit(X)
    assert (detector.predict(new) == -1).mean() < rate + 4 * np.sqrt(rate / 850)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(300, 2000), st.sampled_from([0.01, 0.05]), st.sampled_from([0.8, 0.95]))
def test_confidence_bounds_a_detectors_own_rate(n, rate, confidence):
    rule, rng = Rule(false_alarm_rate=rate, confidence=confidence), np.random.default_rng(n)
    # Of uniform scores, the share above a threshold is one minus it.
    rates = [1 - Threshold.fit(rng.random(n), rule).upper for _ in range(300)]
    assert np.mean(np.less_equal(rates, rate)) > confidence - 0.06
    assert np.mean(rates) > rate / 6


def test_confidence_says_how_many_more_samples_it_needs(table):
    detector = CAEDetector(false_alarm_rate=0.01, confidence=0.95, **QUICK)
    with pytest.raises(ValueError, match=r"at least 299 .* 179 more"):
        detector.fit(table)
    low, high = detector.fit(rows(400)).false_alarm_interval_
    assert 0 < low < 0.001 < high < 0.01


def test_the_held_out_count_makes_the_rate_exact(table):
    detector = CAEDetector(false_alarm_rate=0.01, **QUICK).fit(rows(2400))
    assert detector.p_values(table[:1] + 50) == 1 / 500


@pytest.mark.parametrize(
    ("n", "broken", "value"), [(30, [3], 0), (80, [5, 60], 0), (130, [7], 255)]
)
def test_blank_frames_among_the_training_images_cost_nothing(n, broken, value):
    X = parts(n, (16, 16))
    clean = CAEDetector(max_epochs=20, random_state=0).fit(np.delete(X, broken, 0))
    X[broken] = value
    with pytest.warns(
        UserWarning, match=f"{len(broken)} of the normal images look wrong.*row {broken[-1]}"
    ):
        detector = CAEDetector(max_epochs=20, random_state=0).fit(X)
    assert detector.threshold_ == pytest.approx(clean.threshold_, rel=0.25)


def vectors(n, seed):
    """Too many columns to learn from few rows, so that a network does best on those it has seen."""
    return np.random.default_rng(seed).normal(size=(n, 60))


@pytest.mark.parametrize(("copies", "noise"), [(2, 0), (5, 0.05), (3, 0.2)])
@pytest.mark.parametrize("shape", [(60,), (6, 10)])
def test_copies_stay_on_one_side(copies, noise, shape):
    rates, new = [], vectors(500, 2).reshape(-1, *shape)
    for seed in range(10, 13):
        X = vectors(100, seed).repeat(copies, 0) + noise * vectors(100 * copies, 1)
        X = np.random.default_rng(0).permutation(X).reshape(-1, *shape)
        detector = CAEDetector(false_alarm_rate=0.05, max_epochs=40, random_state=seed).fit(X)
        rates.append((detector.predict(new) == -1).mean())
    assert np.mean(rates) < 0.12


def test_rows_that_recur_by_chance_are_no_copies():
    X = np.random.default_rng(0).integers(2, size=(900, 4))
    spy = TrainingRows()
    detector = CAEDetector(callbacks=[spy], **QUICK).fit(X[:200])
    assert spy.covers(detector, X).all()
    assert detector.calibrate(X[200:]).p_values(X[:1] + 9) == 1 / 701


def test_five_samples_keep_the_rate_down():
    fits = [CAEDetector(max_epochs=30, random_state=0).fit(vectors(5, seed)) for seed in range(4)]
    assert np.mean([fit.predict(vectors(200, 9)) == -1 for fit in fits]) < 0.15


@pytest.mark.parametrize("name", ["roi", "image_size", "latent_dim", "backbone"])
def test_calibrate_names_a_parameter_that_needs_a_new_fit(images, name):
    detector = CAEDetector(**QUICK).fit(images[:6])
    value = {"roi": np.tri(24), "backbone": "auto"}.get(name, 12)
    with pytest.raises(ValueError, match=f"{name} changed.*new fit"):
        detector.set_params(**{name: value}).calibrate()


def test_calibrate_leaves_out_what_was_trained_on(images):
    detector, fresh = CAEDetector(**QUICK).fit(images), parts(15, seed=1)
    expected = detector.calibrate(fresh).threshold_
    assert detector.calibrate(np.r_[images, fresh] / 1).threshold_ == pytest.approx(expected)
    with pytest.raises(ValueError, match="trained on 40 of these 43"):
        detector.calibrate(np.r_[images, fresh[:3]])


def test_a_warm_start_keeps_the_threshold_trustworthy(images):
    detector = CAEDetector(warm_start=True, **QUICK).fit(images)
    with pytest.raises(ValueError, match="needs 20 that it has not"):
        detector.fit(parts(8, seed=1))
    assert detector.fit(np.r_[images, parts(8, seed=1)]).p_values(images[:1] * 0) == 1 / 49
    assert detector.fit(parts(25, seed=2)).p_values(images[:1] * 0) == 1 / 26


@pytest.mark.parametrize("tail", ["upper", "both"])
def test_a_missing_score_is_never_normal(table, tail):
    detector = CAEDetector(tail=tail, **QUICK).fit(table)
    assert detector.is_anomalous([np.nan, None, detector.error_mean_]).tolist() == [1, 1, 0]
