"""Resuming a fit that was killed."""

import inspect
import io
from dataclasses import fields
from numbers import Number
from pathlib import Path
from types import FunctionType
from typing import Any

import joblib
import numpy as np
import torch
from skorch.callbacks import Callback, EarlyStopping, LRScheduler

from skad._atomic import atomic_path
from skad._parameters import Parameters, named_callbacks
from skad.training._callbacks import EpochLoss
from skad.training._distributed import Processes
from skad.views import identity_of

_NO_EFFECT_ON_TRAINING = {"checkpoint_dir", "device", "memory", "n_sigma", "tail", "verbose"}


class Checkpoint(Callback):
    """Saves all of training's state to `path` after each epoch, and starts from it if it exists.

    It must be the last callback, so that it restores what the others have just reset.
    What the caller puts in `choices` before training is saved too, and is there again on resuming.
    """

    def __init__(self, path: Path, processes: Processes) -> None:
        self.path, self.writes = path, processes.rank == 0
        # The first process reads for all, which need not share a disk.
        data = processes.gather(path.read_bytes() if self.writes and path.exists() else None)[0]
        self._saved = data and torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
        self.choices: dict[str, Any] = self._saved["choices"] if self._saved else {}
        self.n_epochs: int = self._saved["n_epochs"] if self._saved else 0
        path.parent.mkdir(parents=True, exist_ok=True)

    def on_train_begin(self, net: Any, **kwargs: Any) -> None:
        saved, self._saved = self._saved, None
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

    def on_epoch_end(self, net: Any, **kwargs: Any) -> None:
        self.n_epochs += 1
        if not self.writes:
            return
        state = {
            "choices": self.choices,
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


def name_of_fit(params: Parameters, data: Any, seed: int, modules: list[torch.nn.Module]) -> str:
    """A hash of all that decides a fit's training, so that no other takes up its checkpoint."""
    names = {field.name for field in fields(params)} - _NO_EFFECT_ON_TRAINING - {"backbone", "roi"}
    values = {name: getattr(params, name) for name in sorted(names)}
    values["callbacks"] = [_settings(callback) for _, callback in named_callbacks(params.callbacks)]
    if isinstance(params.random_state, np.random.RandomState):
        values["random_state"] = seed
    return joblib.hash((type(params).__name__, values, list(map(identity_of, modules)), data))


def _settings(callback: Any) -> Any:
    """A callback's class and settings, without its files, connections and what it collects."""
    kinds: Any = str | Number | tuple | type | FunctionType
    if type(callback).__module__.startswith("skorch"):
        kinds |= list | dict  # in other callbacks, these are mostly logs
    settings = {
        name: _as_text(value)
        for name, value in vars(callback).items()
        if isinstance(value, kinds) and not name.endswith("_")
    }
    return type(callback).__name__, settings


def _as_text(value: Any) -> Any:
    if not isinstance(value, FunctionType):
        return list(map(_as_text, value)) if isinstance(value, list | tuple) else repr(value)
    used = inspect.getclosurevars(value)
    numbers = [
        v for v in (*used.nonlocals.values(), *used.globals.values()) if isinstance(v, Number)
    ]
    try:
        return inspect.getsource(value), numbers
    except OSError:  # typed at a prompt; its address ties the checkpoint to this process
        return repr(value)
