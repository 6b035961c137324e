"""The ways to look at a sample. A detector holds one view or several, and a `Scorer` joins them."""

from skad.views._backbones import rebuild_backbone
from skad.views._choice import needs_value_range, pick_views, warn_of_unused, with_working_size
from skad.views._extractor import Extractor, identity_of, read_roi, roi_at
from skad.views._scorer import Scorer
from skad.views._view import VIEWS, Plan, TrainingSet, View

__all__ = [
    "VIEWS",
    "Extractor",
    "Plan",
    "Scorer",
    "TrainingSet",
    "View",
    "identity_of",
    "needs_value_range",
    "pick_views",
    "read_roi",
    "rebuild_backbone",
    "roi_at",
    "warn_of_unused",
    "with_working_size",
]
