"""The one place that trains, through skorch."""

from skad.training._batches import Batches, Feed, PositionBatches
from skad.training._checkpoint import Checkpoint
from skad.training._device import has_bfloat16, pick_device
from skad.training._net import AutoencoderNet, Schedule, make_net
from skad.training._team import Team

__all__ = [
    "AutoencoderNet",
    "Batches",
    "Checkpoint",
    "Feed",
    "PositionBatches",
    "Schedule",
    "Team",
    "has_bfloat16",
    "make_net",
    "pick_device",
]
