"""Pictures of what a detector found. Drawing them needs matplotlib, from the `plot` extra."""

from skad.plot._score_distribution import ScoreDistributionDisplay
from skad.plot._training_curve import TrainingCurveDisplay
from skad.plot._worst_samples import WorstSamplesDisplay

__all__ = ["ScoreDistributionDisplay", "TrainingCurveDisplay", "WorstSamplesDisplay"]
