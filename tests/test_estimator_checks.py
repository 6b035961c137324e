import pytest
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    estimator_checks_generator,
    parametrize_with_checks,
)

from tests.data import DETECTORS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@parametrize_with_checks([detector(max_epochs=3) for detector in DETECTORS])
def test_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("detector", DETECTORS)
def test_the_whole_suite_applies(detector):
    assert len(list(estimator_checks_generator(detector()))) >= 40


@pytest.mark.parametrize("detector", DETECTORS)
def test_column_names(detector):
    check_dataframe_column_names_consistency(detector.__name__, detector(max_epochs=2))
