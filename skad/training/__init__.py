"""The one fit, from reading the input to the trained net. `_fit` calls the others in turn."""

from skad.training._device import pick_device, runs_in_bfloat16
from skad.training._fit import fit_model, structure_of
from skad.training._model import Model
from skad.training._net import AutoencoderNet
from skad.training._outliers import gross_outliers, warn_of_outliers
from skad.training._split import require_samples
from skad.training._trainer import Recipe, net_of

__all__ = [
    "AutoencoderNet",
    "Model",
    "Recipe",
    "fit_model",
    "gross_outliers",
    "net_of",
    "pick_device",
    "require_samples",
    "runs_in_bfloat16",
    "structure_of",
    "warn_of_outliers",
]
