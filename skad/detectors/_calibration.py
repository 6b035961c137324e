"""Setting a fitted detector's threshold from new samples."""

import numpy as np
import torch

from skad._parameters import Parameters, changed_parameters
from skad._warn import warn
from skad.inputs import Rows
from skad.scoring import Measurements, Reference, Rule, Threshold
from skad.training import Model

_FEWEST_LEFT = 10  # of the normal samples, unless they are half of those given


def check_unchanged(params: Parameters, model: Model) -> None:
    """Raise if a parameter has changed that only a new fit can follow."""
    changed = changed_parameters(params, model.fitted_with)
    if changed:
        raise ValueError(
            f"{' and '.join(changed)} changed after fit, which needs a new fit. calibrate moves "
            "only the threshold."
        )


def new_reference(
    model: Model,
    old: Reference,
    found: Measurements,
    is_normal: np.ndarray,
    was_trained_on: np.ndarray,
) -> tuple[Reference, Rows]:
    """The reference of the normal samples that were not trained on, and their rows."""
    rows = np.flatnonzero(is_normal & ~was_trained_on)
    if len(rows) < max(min(is_normal.sum() / 2, _FEWEST_LEFT), 2):
        raise ValueError(
            f"The detector was trained on {is_normal.sum() - len(rows)} of these {is_normal.sum()} "
            "normal samples, so their errors run low. Pass new ones, or none to use the stored "
            "errors."
        )
    found = found.take(torch.from_numpy(rows))
    scores = model.formula.scores(found).double().numpy()
    if old.unseen and np.median(scores) > Threshold.fit(old.errors, Rule()).upper:
        drift = old.drift(model.formula, found)
        if drift.reason:
            warn(
                f"These samples score {drift.ratio:.2g} times as high as the earlier ones "
                f"({drift.reason}), so a threshold from them will miss anomalies. A new fit is "
                "needed: call fit on samples like these."
            )
    return Reference.of(model.formula, found, scores, unseen=True), rows


def best_f1_threshold(
    model: Model,
    reference: Reference,
    rule: Rule,
    found: Measurements,
    is_normal: np.ndarray,
    was_trained_on: np.ndarray,
) -> float:
    """The threshold with the best F1, without the normal samples that were trained on."""
    counts = ~(is_normal & was_trained_on)
    if not (counts & is_normal).any():
        raise ValueError(
            "The detector was trained on all of these normal samples, so their errors run low. "
            "Pass new ones."
        )
    scores = model.formula.scores(found).double().numpy()
    threshold = Threshold.fit(reference.errors, rule)
    return threshold.with_best_f1(scores[counts], ~is_normal[counts]).upper
