"""What is reconstructed: the features of a sample, their scaling, and the rows to train on."""

from skad.features._backbones import (
    BackboneRecipe,
    edge_backbone,
    load_backbone,
    rebuild_backbone,
    size_with_area,
)
from skad.features._categories import LevelEmbedding
from skad.features._columns import Blending, ColumnMap
from skad.features._extractor import QUALITY, SUMMARY, Extracted, Extractor, Features, identity_of
from skad.features._images import (
    EdgeEnergy,
    Layout,
    Pixels,
    Positions,
    Summary,
    Tokens,
)
from skad.features._pooled import Colours, Pooled, Texture
from skad.features._roi import pixels_inside, positions_inside, read_roi, roi_at
from skad.features._rotation import Rotation, rotated
from skad.features._sampling import (
    POSITIONS_AT_ONCE,
    PositionSampling,
    RowSampling,
    Sampling,
    TrainingRows,
    as_precise_as,
    mean_square,
)
from skad.features._scaling import (
    Affine,
    PlaceComponents,
    Scaler,
    Scaling,
    Standardisation,
    SummaryUnits,
    UnitRange,
    Whitening,
)
from skad.features._tables import TableScaler, TableScaling
from skad.features._training_set import TrainingSet

__all__ = [
    "POSITIONS_AT_ONCE",
    "QUALITY",
    "SUMMARY",
    "Affine",
    "BackboneRecipe",
    "Blending",
    "Colours",
    "ColumnMap",
    "EdgeEnergy",
    "Extracted",
    "Extractor",
    "Features",
    "Layout",
    "LevelEmbedding",
    "Pixels",
    "PlaceComponents",
    "Pooled",
    "PositionSampling",
    "Positions",
    "Rotation",
    "RowSampling",
    "Sampling",
    "Scaler",
    "Scaling",
    "Standardisation",
    "Summary",
    "SummaryUnits",
    "TableScaler",
    "TableScaling",
    "Texture",
    "Tokens",
    "TrainingRows",
    "TrainingSet",
    "UnitRange",
    "Whitening",
    "as_precise_as",
    "edge_backbone",
    "identity_of",
    "load_backbone",
    "mean_square",
    "pixels_inside",
    "positions_inside",
    "read_roi",
    "rebuild_backbone",
    "roi_at",
    "rotated",
    "size_with_area",
]
