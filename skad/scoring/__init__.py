"""From reconstructions to decisions: error maps, their combination, products and thresholds."""

from skad.scoring._combination import Combination, Combining
from skad.scoring._errors import Error, ImageError, PositionError
from skad.scoring._factors import Alignment, ColourVariety, Factor, MapProduct, Reason
from skad.scoring._known import Clues, KnownAnomalies, PeakClues, RowClues, WholeClues
from skad.scoring._one_row import OneRowScorer
from skad.scoring._pooling import Mean, MeanAbsolute, Peak, Pooling
from skad.scoring._probing import ProbeFitting, Probing
from skad.scoring._products import ProductName, Products
from skad.scoring._quality import ImageQuality
from skad.scoring._reference import Drift, Reference
from skad.scoring._row_errors import RowError, Valleys
from skad.scoring._scorer import Formula, Measurements, Scorer
from skad.scoring._thresholds import Rule, Threshold, inlier_weights
from skad.scoring._view import Normalisation, View, ViewRecipe

__all__ = [
    "Alignment",
    "Clues",
    "ColourVariety",
    "Combination",
    "Combining",
    "Drift",
    "Error",
    "Factor",
    "Formula",
    "ImageError",
    "ImageQuality",
    "KnownAnomalies",
    "MapProduct",
    "Mean",
    "MeanAbsolute",
    "Measurements",
    "Normalisation",
    "OneRowScorer",
    "Peak",
    "PeakClues",
    "Pooling",
    "PositionError",
    "ProbeFitting",
    "Probing",
    "ProductName",
    "Products",
    "Reason",
    "Reference",
    "RowClues",
    "RowError",
    "Rule",
    "Scorer",
    "Threshold",
    "Valleys",
    "View",
    "ViewRecipe",
    "WholeClues",
    "inlier_weights",
]
