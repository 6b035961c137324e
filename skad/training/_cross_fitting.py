"""Scoring the training samples as unseen ones, and keeping the worst out of training."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from skad._parameters import Parameters
from skad.recipes import (
    AUTO_CONTAMINATION,
    FLAGGED_SIGMA,
    MOST_FLAGGED,
    MOST_SUSPECTS,
    N_LEVELLED,
)
from skad.scoring import Measurements, Rule, Scorer, Threshold
from skad.splitting import Split
from skad.training._combining import fit_formula, unseen_scores
from skad.training._trainer import Trainer


@dataclass(frozen=True)
class OutOfFold:
    """What the folds give.

    Attributes
    ----------
    measurements : Measurements
        Of every row, the known anomalies included.
    valid_losses : list of float
        Of the first fold, by epoch.
    """

    measurements: Measurements
    valid_losses: list[float]


def cross_fit(trainer: Trainer, split: Split, trainable: np.ndarray, epochs: int) -> OutOfFold:
    """Measure each fold under a throwaway fit on the other `trainable` rows."""
    # Known anomalies, and the rows that an earlier fit trained on, are in no fold.
    fold_of = np.arange(trainer.store.n_samples) % len(split.folds)
    for at, fold in enumerate(split.folds):
        fold_of[np.flatnonzero(fold)] = at
    pieces, valid_losses = [], []
    for at, fold in enumerate(split.folds):
        rows = np.flatnonzero(trainable & ~fold if (trainable & ~fold).any() else ~fold)
        if at == 0:
            scorer, net = trainer.train(rows, epochs, validate_on=np.flatnonzero(fold))
            valid_losses = net.history[:, "valid_loss"]
        else:
            scorer, _ = trainer.train(rows, epochs)
        pieces.append(trainer.measure(scorer, np.flatnonzero(fold_of == at)))
    places = np.argsort(np.argsort(fold_of, kind="stable"))
    return OutOfFold(Measurements.concatenate(pieces).take(torch.from_numpy(places)), valid_losses)


def screen(trainer: Trainer, split: Split, usable: np.ndarray, epochs: int) -> np.ndarray:
    """The rows to train on at first: under `contamination`, not those that look worst.

    Alike anomalies would vouch for each other out of fold, so this goes by untrained networks.
    Without folds to follow, one trial fit refines that.
    """
    params, normal = trainer.hooks, np.arange(len(usable))
    if not params.contamination:
        return usable
    kept = usable
    if trainer.recipe.suspects[0]:
        measured = trainer.measure(trainer.untrained(normal[usable]), normal)
        kept = usable & _are_unsuspected(_scores(trainer, measured, usable), trainer, stage=0)
    if split.folds:
        return kept
    measured = trainer.measure(trainer.train(normal[kept], epochs)[0], normal)
    return usable & _are_unsuspected(_scores(trainer, measured, usable), trainer, stage=1)


def final_rows(
    trainer: Trainer, measured: Measurements, split: Split, usable: np.ndarray, reviewed: np.ndarray
) -> np.ndarray:
    """The rows that the detector's own views train on, given their out-of-fold measurements."""
    params = trainer.hooks
    if params.contamination:
        is_kept = _are_unsuspected(_scores(trainer, measured, split.reference), trainer, stage=1)
    elif trainer.recipe.drops_flagged:
        is_kept = _are_ordinary(_scores(trainer, measured, split.reference), params)
    else:
        return usable
    return usable & (is_kept | reviewed)


def raise_to_final_errors(
    measured: Measurements, trainer: Trainer, final: Scorer, is_trained: np.ndarray
) -> Measurements:
    """Raise the folds' errors where the `final` views give higher ones, even on their own rows.

    Two fits differ by chance, and where normal errors are all alike, that would flag every sample.
    """
    errors, products = measured.errors.clone(), trainer.structure.products
    for product in np.unique(products[is_trained]):
        rows = np.flatnonzero(is_trained & (products == product))
        rows = rows[:: math.ceil(len(rows) / N_LEVELLED)]
        ratios = trainer.measure(final, rows).errors / measured.errors[torch.tensor(rows)]
        usual_ratios = ratios.nan_to_num(1, 1).median(0).values
        errors[measured.products == product] *= usual_ratios.clamp(min=1)
    return measured._replace(errors=errors)


def _scores(trainer: Trainer, measured: Measurements, reference: np.ndarray) -> np.ndarray:
    """Of the normal rows, under a formula that is fitted on the `reference` ones."""
    formula = fit_formula(trainer, measured, reference)
    return unseen_scores(formula, measured, reference)[: len(reference)]


def _are_unsuspected(scores: np.ndarray, trainer: Trainer, stage: int) -> np.ndarray:
    """All but the highest `scores`, which `contamination` keeps out of a `stage` of the fits."""
    given = trainer.hooks.contamination
    share = AUTO_CONTAMINATION if isinstance(given, str) else given or 0
    kept_share = 1 - min(trainer.recipe.suspects[stage] * share, MOST_SUSPECTS)
    return scores <= np.quantile(scores, kept_share, method="higher")


def _are_ordinary(scores: np.ndarray, params: Parameters) -> np.ndarray:
    """All but the `scores` that lie far above the others.

    Those are never more than `false_alarm_rate`, so that new samples like them cannot break it.
    """
    share = min(MOST_FLAGGED, params.false_alarm_rate or 1)
    highest_kept = np.sort(scores)[-1 - math.floor(share * len(scores))]
    limit = Threshold.fit(scores, Rule(FLAGGED_SIGMA, contamination="auto")).upper
    return scores <= max(limit, highest_kept)
