"""What is learned from the errors of unseen samples: the formula, and the reference scores."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from skad.inputs import Rows
from skad.scoring import Formula, Measurements, Reference, Rule, Threshold
from skad.splitting import Split
from skad.training._structure import Structure
from skad.training._trainer import Trainer


@dataclass(frozen=True)
class Scores:
    """Of the normal rows and then of the known anomalies, each as an unseen sample.

    Attributes
    ----------
    unseen : ndarray
    unaided : ndarray
        The same without what was learned from the known anomalies.
    reference : ndarray
        A mask of the normal rows that set the threshold.
    """

    unseen: np.ndarray
    unaided: np.ndarray
    reference: np.ndarray

    def n_caught(self, rule: Rule) -> tuple[int, int] | None:
        """How many of the known anomalies `rule` flags, unaided and aided."""
        n_normal = len(self.reference)
        if n_normal == len(self.unseen):
            return None

        def count(scores: np.ndarray) -> int:
            threshold = Threshold.fit(scores[:n_normal][self.reference], rule)
            return int(threshold.flags(scores[n_normal:]).sum())

        return count(self.unaided), count(self.unseen)


def combine(
    trainer: Trainer, measured: Measurements, split: Split
) -> tuple[Formula, Reference, Scores]:
    """Fit the formula on the measurements of all rows, of which `split.reference` are unseen."""
    formula = fit_formula(trainer, measured, split.reference)
    unaided = _as_unseen(unseen_scores(formula, measured, split.reference), split.reference)
    scores = unaided
    probing = trainer.recipe.probing
    if probing:
        groups = trainer.structure.groups
        known, factors = probing.fit(measured.clues, unaided, groups, trainer.seed)
        formula = replace(formula, known=known)
        measured = measured._replace(likeness=torch.from_numpy(factors), clues=())
        scores = unaided * factors
    rows = np.flatnonzero(split.reference)
    of_reference = measured.take(torch.tensor(rows))
    reference = Reference.of(formula, of_reference, scores[rows], split.is_unseen)
    return formula, reference, Scores(scores, unaided, split.reference)


def fit_formula(trainer: Trainer, measured: Measurements, reference: np.ndarray) -> Formula:
    """Learn each product's normal image quality and errors, the latter from `reference` rows."""
    formula, structure = trainer.formula, trainer.structure
    products = range(len(structure.recogniser.names) if structure.recogniser else 1)
    if formula.quality:
        members = [_rows_of(product, structure, ~structure.is_isolated) for product in products]
        energies = [measured.energies[rows].numpy() for rows in members]
        formula = replace(formula, quality=formula.quality.fit(energies))
    if len(products) == 1 and len(formula.factors) == 1:
        return formula
    errors = [measured.errors[_rows_of(product, structure, reference)] for product in products]
    combination = trainer.recipe.combining.fit(
        [own.double().nan_to_num().numpy() for own in errors],
        [factor.weight for factor in formula.factors],
        [factor.usual_spread for factor in formula.factors],
    )
    return replace(formula, combination=combination)


def _rows_of(product: int, structure: Structure, wanted: np.ndarray) -> Rows:
    """The product's `wanted` rows, or all its rows if fewer than two are."""
    is_own = structure.products == product
    return np.flatnonzero(is_own & wanted if (is_own & wanted).sum() > 1 else is_own)


def unseen_scores(formula: Formula, measured: Measurements, reference: np.ndarray) -> np.ndarray:
    """The scores of all rows, as if each had had no part in its product's normal level."""
    rows = np.flatnonzero(reference)
    products = measured.products.numpy()[rows]
    counts = np.bincount(products)[products].clip(min=2)
    # The distance from the mean of the others is n / (n - 1) times that from the mean of all.
    stretch = np.ones((len(measured.products), 1))
    stretch[rows, 0] = counts / (counts - 1)
    return formula.scores(measured, torch.from_numpy(stretch)).double().numpy()


def _as_unseen(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The other normal rows were trained on and score low, so they are raised to the same level."""
    others = np.flatnonzero(~reference)
    if not len(others):
        return scores
    ratio = np.median(scores[np.flatnonzero(reference)]) / max(np.median(scores[others]), 1e-30)
    scores = scores.copy()
    scores[others] *= max(ratio, 1)
    return scores
