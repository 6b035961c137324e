"""The one fit, from reading the input to the trained net. `_fit` calls the others in turn."""

from skad.training._advice import warn_of_wrong_images
from skad.training._device import pick_device, place
from skad.training._fit import fit_model
from skad.training._model import Model, ViewMethod
from skad.training._net import AutoencoderNet
from skad.training._structure import Labels
from skad.training._trainer import Hooks, net_of
from skad.training._warm_start import EarlierFit

__all__ = [
    "AutoencoderNet",
    "EarlierFit",
    "Hooks",
    "Labels",
    "Model",
    "ViewMethod",
    "fit_model",
    "net_of",
    "pick_device",
    "place",
    "warn_of_wrong_images",
]
