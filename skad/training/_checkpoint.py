"""Resuming a fit that was killed."""

import io
from pathlib import Path
from typing import Any

import torch
from skorch.callbacks import Callback

from skad._atomic import atomic_path
from skad.training._team import Team

# What skorch's `EarlyStopping` and `LRScheduler` remember between epochs.
_CALLBACK_STATE = ("misses_", "dynamic_threshold_", "best_epoch_", "best_model_weights_")


class Checkpoint(Callback):
    """Saves all of training's state to `path` after each epoch, and starts from it if it exists.

    It must be the last callback, so that it restores what the others have just reset.
    What the caller puts in `choices` before training is saved too, and is there again on resuming.
    """

    def __init__(self, path: Path, team: Team) -> None:
        self.path, self.team = path, team
        # The first process reads for all, which need not share a disk.
        data = team.gather(path.read_bytes() if team.rank == 0 and path.exists() else None)[0]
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
        net.first_loss = saved["first_loss"]
        for name, callback in net.callbacks_:
            state = saved["callbacks"].get(name, {})
            if "scheduler" in state:
                callback.lr_scheduler_.load_state_dict(state.pop("scheduler"))
            vars(callback).update(state)

    def on_epoch_end(self, net: Any, **kwargs: Any) -> None:
        self.n_epochs += 1
        if self.team.rank:
            return
        state = {
            "choices": self.choices,
            "n_epochs": self.n_epochs,
            "network": net.module_.state_dict(),
            "optimizer": net.optimizer_.state_dict(),
            "history": [{**row, "batches": []} for row in net.history],
            "first_loss": net.first_loss,
            "callbacks": {name: _state_of(callback) for name, callback in net.callbacks_},
        }
        with atomic_path(self.path) as scratch, scratch.open("wb") as file:
            torch.save(state, file)


def _state_of(callback: Callback) -> dict[str, Any]:
    state = {name: getattr(callback, name) for name in _CALLBACK_STATE if hasattr(callback, name)}
    if scheduler := getattr(callback, "lr_scheduler_", None):
        state["scheduler"] = scheduler.state_dict()
    return state
