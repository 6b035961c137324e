"""Keeping likely anomalies out of training."""

import numpy as np

from skad.detectors.fitting._trainer import Trainer
from skad.nn import ErrorRule, Scorer

# The share of the rows that each round drops, in multiples of `contamination`. Anomalous vectors
# often form a tight cluster, which a network learns from a few members, so they lose more.
_SUSPECT_VECTORS, _SUSPECT_IMAGES = (6, 3, 3, 3), (3, 3, 3, 3, 2)


def without_suspects(
    trainer: Trainer, candidates: np.ndarray, contamination: float | None
) -> np.ndarray:
    """Drop the rows that pilot networks reconstruct worst.

    A network that has trained on anomalies reconstructs them too. So the first round goes by the
    distance from the mean, and each pilot trains on what the round before has kept.
    """
    if not contamination:
        return candidates

    def best_by(scorer: Scorer, multiple: float) -> np.ndarray:
        errors = trainer.measure(scorer, candidates)[:, 0]
        share = min(multiple * contamination, 0.6)
        return errors <= np.nanquantile(errors, 1 - share, method="higher")

    # An untrained network's output is about the mean.
    untrained = Scorer(None, *trainer.start(candidates), ErrorRule(pooling=trainer.design.pooling))
    is_dense = trainer.plan.architecture.kind == "dense"
    first, *later = _SUSPECT_VECTORS if is_dense else _SUSPECT_IMAGES
    kept = best_by(untrained, first)
    for multiple in later:
        kept = best_by(trainer.pilot(kept), multiple)
    return kept
