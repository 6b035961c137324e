"""Scorers for which the anomaly is the positive class, whatever the labels."""

from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score, f1_score
from sklearn.pipeline import Pipeline

from skad._labels import read_labels


def f1_scorer(estimator: Any, X: Any, y: Any) -> float:
    """F1 of the anomalies. Pass it as `scoring`, for a detector or a pipeline that ends in one."""
    detector = _detector_in(estimator)
    flagged = estimator.predict(X) == detector.coding_.anomaly
    return float(f1_score(_anomalies(detector, y), flagged))


def average_precision_scorer(estimator: Any, X: Any, y: Any) -> float:
    """Average precision of the anomalies. Pass it as `scoring`, like `f1_scorer`."""
    truth = _anomalies(_detector_in(estimator), y)
    return float(average_precision_score(truth, -estimator.score_samples(X)))


def _detector_in(estimator: Any) -> Any:
    if isinstance(estimator, Pipeline):
        return _detector_in(estimator[-1])
    if hasattr(estimator, "best_estimator_"):
        return _detector_in(estimator.best_estimator_)
    return estimator


def _anomalies(detector: Any, y: Any) -> np.ndarray:
    is_normal, _ = read_labels(y, len(y), detector.normal_label, known=detector.coding_)
    if is_normal is None:
        raise ValueError("y has many classes: set the detector's normal_label.")
    return ~is_normal
