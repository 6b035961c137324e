"""From an opened input to a `Model`. `_steps` calls the other modules in turn."""

from skad.detectors.fitting._steps import fit_model

__all__ = ["fit_model"]
