"""A name for a fit, from all that decides its training, so that no other takes its checkpoint."""

from dataclasses import fields
from typing import Any

import joblib
import numpy as np
from torch import nn

from skad.detectors._parameters import Parameters

_NO_EFFECT_ON_TRAINING = {"checkpoint_dir", "device", "memory", "n_sigma", "tail", "verbose"}


def name_of_fit(params: Parameters, data: Any, seed: int, start: nn.Module | None) -> str:
    """`start` is the network that a warm start goes on from."""
    names = {field.name for field in fields(params)} - _NO_EFFECT_ON_TRAINING
    values = {name: getattr(params, name) for name in sorted(names)}
    values["callbacks"] = [_describe(callback) for callback in params.callbacks or ()]
    values["backbone"] = repr(params.backbone), _weights(params.backbone)
    if isinstance(params.random_state, np.random.RandomState):
        values["random_state"] = seed
    return joblib.hash((type(params).__name__, values, _weights(start), data))


def _weights(module: Any) -> list[np.ndarray]:
    state = module.state_dict() if isinstance(module, nn.Module) else {}
    return [value.numpy(force=True) for value in state.values()]


def _describe(callback: Any) -> Any:
    """A callback's class and plain settings. Its files and connections cannot be hashed."""
    callback = callback[1] if isinstance(callback, tuple) else callback
    settings = {
        name: repr(value)
        for name, value in vars(callback).items()
        if isinstance(value, str | int | float | tuple | type) and not name.endswith("_")
    }
    return type(callback).__name__, settings, getattr(callback, "milestones", None)
