"""A name for a fit, from all that decides its training, so that no other takes its checkpoint."""

from dataclasses import fields
from numbers import Number
from types import FunctionType
from typing import Any

import joblib
import numpy as np
from torch import nn

from skad.detectors._parameters import Parameters

_NO_EFFECT_ON_TRAINING = {"checkpoint_dir", "device", "memory", "n_sigma", "tail", "verbose"}


def name_of_fit(params: Parameters, data: Any, seed: int, modules: list[Any]) -> str:
    """`modules` are the backbone and the network that a warm start goes on from, if any."""
    names = {field.name for field in fields(params)} - _NO_EFFECT_ON_TRAINING
    values = {name: getattr(params, name) for name in sorted(names)}
    values["callbacks"] = [_describe(callback) for callback in params.callbacks or ()]
    values["backbone"] = repr(params.backbone)
    if isinstance(params.random_state, np.random.RandomState):
        values["random_state"] = seed
    return joblib.hash((type(params).__name__, values, list(map(_weights, modules)), data))


def _weights(module: Any) -> list[np.ndarray]:
    state = module.state_dict() if isinstance(module, nn.Module) else {}
    return [value.numpy(force=True) for value in state.values()]


def _describe(callback: Any) -> Any:
    """A callback's class and settings, without its files, connections and what it collects."""
    callback = callback[1] if isinstance(callback, tuple) else callback
    kinds: Any = str | Number | tuple | type | FunctionType
    if type(callback).__module__.startswith("skorch"):
        kinds |= list | dict  # in other callbacks, these are mostly logs
    settings = {
        name: _spell(value)
        for name, value in vars(callback).items()
        if isinstance(value, kinds) and not name.endswith("_")
    }
    return type(callback).__name__, settings


def _spell(value: Any) -> Any:
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        numbers = [v for v in (*value.__code__.co_consts, *cells) if isinstance(v, Number)]
        return value.__code__.co_code, numbers
    return list(map(_spell, value)) if isinstance(value, list | tuple) else repr(value)
