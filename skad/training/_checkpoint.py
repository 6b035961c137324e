"""Resuming a fit that was killed."""

import io
import pickle
import uuid
from collections.abc import Callable
from dataclasses import fields
from numbers import Number
from pathlib import Path
from types import FunctionType
from typing import Any

import joblib
import numpy as np
import torch
from skorch import NeuralNet
from skorch.callbacks import Callback, EarlyStopping, LRScheduler

from skad._atomic import atomic_path
from skad._parameters import Parameters, named_callbacks
from skad._warn import warn
from skad.features import identity_of
from skad.training._callbacks import EpochLoss
from skad.training._distributed import Processes

_NO_EFFECT_ON_TRAINING = {"checkpoint_dir", "device", "memory", "n_sigma", "tail", "verbose"}
_HASHED_AS_FITTED = {"backbone", "roi"}


class Checkpoint(Callback):
    """Saves all of training's state to `path` after each epoch, and starts from it if it exists.

    It must be the last callback, so that it restores what the others have just reset. Without a
    `path`, it does nothing.
    """

    def __init__(self, path: Path | None, processes: Processes) -> None:
        self.path = path = processes.agree(path) if path else None
        self.writes = processes.rank == 0
        self._saved: dict[str, Any] = {}
        if path is not None:
            # The first process reads for all, which need not share a disk.
            data = processes.agree(path.read_bytes() if self.writes and path.exists() else b"")
            if data:
                self._saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
            path.parent.mkdir(parents=True, exist_ok=True)
        self.results: dict[str, Any] = self._saved.get("results", {})
        self.n_epochs: int = self._saved.get("n_epochs", 0)

    @property
    def callbacks(self) -> list[Callback]:
        """What to add to the net's callbacks."""
        return [self] if self.path else []

    def remember[T](self, name: str, step: Callable[[], T]) -> T:
        """The result of a `step` that comes before training: the saved one, if there is any."""
        if name not in self.results:
            self.results[name] = step()
        return self.results[name]

    def on_train_begin(self, net: NeuralNet, **kwargs: object) -> None:
        saved, self._saved = self._saved, {}
        if not saved:
            return
        net.module_.load_state_dict(saved["network"])
        net.optimizer_.load_state_dict(saved["optimizer"])
        net.history[:] = saved["history"]
        for name, callback in net.callbacks_:
            if isinstance(callback, LRScheduler):
                callback.lr_scheduler_.load_state_dict(saved["callbacks"][name])
            else:
                vars(callback).update(saved["callbacks"][name])

    def on_epoch_end(self, net: NeuralNet, **kwargs: object) -> None:
        self.n_epochs += 1
        if not (self.writes and self.path):
            return
        state = {
            "results": self.results,
            "n_epochs": self.n_epochs,
            "network": net.module_.state_dict(),
            "optimizer": net.optimizer_.state_dict(),
            "history": [{**row, "batches": row["batches"][-1:]} for row in net.history],
            "callbacks": {name: _state_of(callback) for name, callback in net.callbacks_},
        }
        data = io.BytesIO()  # torch's own writer hides why a write fails
        torch.save(state, data)
        with atomic_path(self.path) as scratch:
            scratch.write_bytes(data.getbuffer())


def _state_of(callback: Callback) -> dict[str, Any]:
    if isinstance(callback, LRScheduler):
        return callback.lr_scheduler_.state_dict()
    if isinstance(callback, EarlyStopping | EpochLoss):  # what it has learned, as in scikit-learn
        return {name: value for name, value in vars(callback).items() if name.endswith("_")}
    return {}


def checkpoint_path(
    params: Parameters, data: object, seed: int, modules: list[torch.nn.Module]
) -> Path | None:
    """Named by a hash of all that decides a fit's training, so that no other takes it up."""
    if params.checkpoint_dir is None:
        return None
    names = {field.name for field in fields(params)} - _NO_EFFECT_ON_TRAINING - _HASHED_AS_FITTED
    values = {name: getattr(params, name) for name in sorted(names)}
    values["callbacks"] = [_settings(callback) for _, callback in named_callbacks(params.callbacks)]
    if isinstance(params.random_state, np.random.RandomState):
        values["random_state"] = seed
    identities = [identity_of(module) for module in modules]
    name = joblib.hash((type(params).__name__, values, identities, data))
    return Path(params.checkpoint_dir, f"{name}.pt")


def _settings(callback: Callback) -> tuple[str, dict[str, object]]:
    """A callback's class and settings, without its files, connections and what it collects."""
    kinds: tuple[type, ...] = (str, Number, tuple, type, FunctionType)
    if type(callback).__module__.startswith("skorch"):
        kinds += (list, dict)  # in other callbacks, these are mostly logs
    settings = {
        name: _as_text(value)
        for name, value in vars(callback).items()
        if isinstance(value, kinds) and not name.endswith("_")
    }
    return type(callback).__name__, settings


def _as_text(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    if not isinstance(value, FunctionType):
        return repr(value)
    try:
        return pickle.dumps(value)  # which is its module and name
    except pickle.PicklingError, AttributeError:
        warn(
            f"A callback holds {value.__qualname__}, which has no name to be recognised by, so "
            "this fit cannot be resumed. Define the function at the top level of a module."
        )
        return uuid.uuid4().hex
