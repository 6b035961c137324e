"""A splitter and scorers for scikit-learn's searches, when anomalies are few."""

from skad.model_selection._scorers import average_precision_scorer, f1_scorer
from skad.model_selection._split import NoveltySplit

__all__ = ["NoveltySplit", "average_precision_scorer", "f1_scorer"]
