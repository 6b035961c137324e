"""Migrating a saved detector of format version 1, which has one view, to version 2."""

import io
import pickle
import sys
from pathlib import PurePath, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
from skorch.callbacks import Callback
from skorch.utils import freeze_parameter, noop, unfreeze_parameter
from torch.optim.lr_scheduler import LRScheduler

from skad._warn import warn

_STAND_INS = {
    "Memory": SimpleNamespace,  # only its folder is kept
    "FileSystemStoreBackend": SimpleNamespace,
    "PosixPath": PurePosixPath,
    "WindowsPath": PureWindowsPath,
}


def from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    state = {"roi": None, **state}
    if "_model" in state:
        state["_model"] = {**_model(state["_model"]), "structure": {}}
        state.update({name: _settings(name, state[name]) for name in ("callbacks", "memory")})
        memory = getattr(state["memory"], "location", state["memory"])
        state["memory"] = str(memory) if isinstance(memory, PurePath) else memory
    return state


def _model(saved: dict[str, Any]) -> dict[str, Any]:
    architecture, weights = dict(saved["architecture"]), saved["weights"]
    kind, rule, backbone = architecture.pop("kind"), saved["rule"], saved["backbone"]
    settings = {"shape": architecture["shape"], "pooling": rule["pooling"], "dense": True}
    settings["plain"] = not (rule["relative_to"] or rule["twice"])
    view, backbones = "PixelView" if kind == "pyramid" else "TableView", []
    if kind == "pyramid":
        settings["relative"] = 0.5
    if backbone:
        spec, size = dict(backbone["spec"]), saved["format"]["size"]
        view, settings["backbone"] = "PooledView" if spec.pop("pooled") else "PositionView", 0
        backbones = [{**backbone, "spec": {**spec, "size": size, "tile": size}}]
    if kind == "local":  # its 1×1 convolutions are dense layers now
        architecture["shape"] = architecture["shape"][:1]
        weights = {name: _as_dense(name, value) for name, value in weights.items()}
    return {
        "format": saved["format"],
        "trained": saved["trained"],
        "roi": None,
        "precision": "bfloat16" if backbone and backbone["bfloat16"] else "float32",
        "module": backbone and backbone["module"],
        "backbones": backbones,
        "views": [{"class": view, "settings": settings, "scaler": saved["scaler"], "usual": None}],
        "networks": [{"architecture": architecture, "weights": weights}],
    }


def _as_dense(name: str, value: np.ndarray) -> np.ndarray:
    if value.ndim < 4:
        return value
    return value[..., 0, 0].T if name.startswith("decoders") else value[..., 0, 0]


def _settings(name: str, data: bytes | None) -> Any:
    try:
        return None if data is None else _SettingsReader(io.BytesIO(data)).load()
    except Exception as error:  # whatever the bytes hold
        warn(f"The detector goes without its {name}, which only training uses: {error}")
        return None


class _SettingsReader(pickle.Unpickler):
    """Version 1 nests pickles, which no check of the outer file sees. They may name only skorch's
    own callbacks and what those refer to, so that nothing is imported and no other code runs."""

    def find_class(self, module: str, name: str) -> Any:
        if name in _STAND_INS:
            return _STAND_INS[name]
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        is_known = isinstance(found, type) and issubclass(found, Callback | LRScheduler)
        if is_known and found.__module__.startswith(("skorch.", "torch.")):  # type: ignore[union-attr]
            return found
        if any(found is known for known in (print, noop, freeze_parameter, unfreeze_parameter)):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is not one of skorch's callbacks")
