import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_validate

from skad import CAEDetector, SparseCAEDetector
from skad.model_selection import average_precision_scorer, f1_scorer
from tests.data import QUICK, labelled_rows

X, BROKEN = labelled_rows()
CODINGS = [
    (1, -1, "auto"),
    (0, 1, "auto"),
    (False, True, "auto"),
    (0.0, 1.0, "auto"),
    (1, 0, 1),
    ("good", "bad", "good"),
    ("good", "scratch", "good"),
    (1, 2, 1),
]


@pytest.fixture(scope="module")
def reference():
    return CAEDetector(max_epochs=40, random_state=0).fit(X[~BROKEN])


@pytest.mark.parametrize(("normal", "anomaly", "normal_label"), CODINGS)
def test_it_trains_on_normal_rows_and_answers_in_kind(normal, anomaly, normal_label, reference):
    y = pd.Series(np.where(BROKEN, anomaly, normal))
    detector = CAEDetector(normal_label=normal_label, max_epochs=40, random_state=0)
    predicted = detector.fit_predict(X, y)
    flagged = reference.predict(X) == -1
    assert_array_equal(detector.anomaly_score(X), reference.anomaly_score(X))
    assert_array_equal(predicted, np.where(flagged, anomaly, normal))
    assert predicted.dtype == np.array([normal, anomaly]).dtype
    auc = roc_auc_score(BROKEN, reference.anomaly_score(X))
    assert_allclose([roc_auc_score(y, detector.decision_function(X)), detector.score(X, y)], auc)
    hits = (flagged & BROKEN).sum()
    assert_allclose(f1_scorer(detector, X, y), 2 * hits / (flagged.sum() + BROKEN.sum()))
    assert average_precision_scorer(detector, X, y) == average_precision_scorer(
        reference, X, BROKEN
    )


@pytest.mark.parametrize(("normal", "anomaly", "normal_label"), CODINGS[:2] + CODINGS[6:7])
def test_a_search_ranks_rightly(normal, anomaly, normal_label):
    detector = SparseCAEDetector(normal_label=normal_label, random_state=0)
    search = GridSearchCV(detector, {"sparsity": [1000, 0.01]}, scoring="roc_auc", cv=2)
    search.fit(X, np.where(BROKEN, anomaly, normal))
    assert search.best_params_ == {"sparsity": 0.01}
    assert search.best_score_ > 0.9


def test_many_classes_with_a_normal_label():
    y = np.where(BROKEN, np.arange(len(X)) % 2, 7)
    detector = CAEDetector(normal_label=7, random_state=0)
    assert cross_validate(detector, X, y, cv=2)["test_score"].mean() > 0.85
    assert set(detector.fit_predict(X, y)) == {1, -1}


def test_all_zeros_answer_in_zeros_and_ones():
    assert set(CAEDetector(**QUICK).fit(X, np.zeros(len(X), int)).predict(X)) == {0, 1}


def test_two_other_numbers_take_the_majority():
    with pytest.warns(UserWarning, match="majority"):
        detector = CAEDetector(**QUICK).fit(X, np.where(BROKEN, 1, 2))
    assert (detector.coding_.normal, detector.coding_.anomaly) == (2, 1)


def test_many_numbers_are_ignored():
    with pytest.warns(UserWarning, match="ignored"):
        detector = CAEDetector(**QUICK).fit(X, np.arange(len(X)) % 3)
    assert_array_equal(detector.predict(X), CAEDetector(**QUICK).fit_predict(X))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.where(BROKEN, "bad", "good"), "normal_label"),
        (~BROKEN, "normal_label"),
        (-np.ones(len(X)), "no normal samples"),
        (np.where(BROKEN, np.nan, 0), "NaN"),
        (BROKEN[1:], "inconsistent"),
    ],
)
def test_unclear_labels_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        CAEDetector(**QUICK).fit(X, y)


def test_score_reads_its_own_labels(reference):
    mostly_broken = np.argsort(~BROKEN)[:40]
    x, broken = X[mostly_broken], BROKEN[mostly_broken]
    assert (
        reference.score(x, broken.astype(int)) == reference.score(x, np.where(broken, -1, 1)) > 0.9
    )
    with pytest.warns(UndefinedMetricWarning):
        assert np.isnan(reference.score(X, np.ones(len(X))))
