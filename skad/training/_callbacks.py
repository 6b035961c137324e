"""The callbacks that skad adds."""

import math
from typing import Any

import numpy as np
from skorch.callbacks import Callback

from skad.inputs import progress_bar
from skad.training._distributed import Processes

WARM_UP = 0.1
PHASE_IN = 0.3
_LONG_ENOUGH = 1000  # steps; a longer fit, which may well stop early, is no slower to get sparse


class Schedule(Callback):
    """Moves the learning rate and the sparsity with the steps; `done` epochs are over already.

    The rate rises to `lr` and falls to zero along a cosine. The sparsity penalty and its ReLU
    come in by degrees, once the code is of some use. With a `title`, it shows a progress bar.
    """

    def __init__(self, done: int, anneal: bool, title: str | None) -> None:
        self.done, self.anneal, self.title = done, anneal, title

    def on_train_begin(self, net: Any, X: Any = None, **kwargs: Any) -> None:
        self.step_, self.total_ = self.done * X.count, net.max_epochs * X.count
        self.bar_ = progress_bar(self.title, "step", self.total_) if self.title else None

    def on_epoch_begin(self, net: Any, dataset_train: Any = None, **kwargs: Any) -> None:
        dataset_train.epoch = len(net.history)

    def on_batch_begin(self, net: Any, training: bool = False, **kwargs: Any) -> None:
        if not training:
            return
        done = (self.step_ + 0.5) / self.total_
        self.step_ += 1
        if self.anneal:
            falling = (1 + math.cos(math.pi * max(done - WARM_UP, 0) / (1 - WARM_UP))) / 2
            for group in net.optimizer_.param_groups:
                group["lr"] = net.lr * min(done / WARM_UP, falling)
        phase = min(max(self.step_ / min(self.total_, _LONG_ENOUGH) - WARM_UP, 0) / PHASE_IN, 1)
        for network, loss in zip(net.module_.members, net.criterion_, strict=True):
            if loss.objective.sparsity:
                loss.phase = phase
                network.rectify(phase)
        if self.bar_ is not None:
            self.bar_.update(self.step_ - self.bar_.n)

    def on_train_end(self, net: Any, **kwargs: Any) -> None:
        if self.bar_ is not None:
            self.bar_.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "bar_": None}


class EpochLoss(Callback):
    """Records each epoch's losses over all processes, so that their callbacks decide alike.

    A fit without held-out samples gets the `valid_losses` of its folds.
    """

    def __init__(self, processes: Processes, valid_losses: list[float]) -> None:
        self.processes, self.valid_losses = processes, valid_losses

    def initialize(self) -> "EpochLoss":
        self.first_loss_: float | None = None
        return self

    def on_grad_computed(self, net: Any, named_parameters: Any, **kwargs: Any) -> None:
        if self.processes.size > 1:
            self.processes.average([p.grad for _, p in named_parameters if p.grad is not None])

    def on_epoch_end(self, net: Any, **kwargs: Any) -> None:
        row = net.history[-1]
        batches = [batch for share in self.processes.gather(row["batches"]) for batch in share]
        self.first_loss_ = self.first_loss_ or batches[0]["train_loss"]
        for prefix in ("train", "valid"):
            key = f"{prefix}_loss"
            if own := [(b[key], b[f"{prefix}_batch_size"]) for b in batches if key in b]:
                row[key] = float(np.average([loss for loss, _ in own], weights=[n for _, n in own]))
            elif self.valid_losses:
                row[key] = self.valid_losses.pop(0)
            if key in row:
                earlier = (past.get(key, math.inf) for past in net.history[:-1])
                row[f"{key}_best"] = row[key] < min(earlier, default=math.inf)
        _check_loss(row["train_loss"], limit=math.inf)

    def on_train_end(self, net: Any, **kwargs: Any) -> None:
        if self.first_loss_ is not None:
            _check_loss(net.history[-1]["train_loss"], limit=100 * (self.first_loss_ + 1))


def _check_loss(loss: float, limit: float) -> None:
    if not loss < limit:
        raise ValueError(f"Training diverged: the loss reached {loss:.3g}. Try a lower lr.")
