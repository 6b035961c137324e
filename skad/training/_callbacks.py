"""The callbacks that skad adds."""

import math

import numpy as np
from skorch import NeuralNet
from skorch.callbacks import Callback
from torch.optim.lr_scheduler import OneCycleLR

from skad.inputs import progress_bar
from skad.recipes import PHASE_IN, PHASE_IN_STEPS, WARM_UP
from skad.training._batches import Batches
from skad.training._distributed import Processes


class Schedule(Callback):
    """Moves the learning rate and the sparsity with the steps.

    The sparsity penalty and its ReLU come in by degrees, once the code is of some use.

    Parameters
    ----------
    n_done : int
        How many epochs are over already.
    anneal : bool
        Whether the rate rises to `lr` and falls to zero again.
    title : str, optional
        Of a progress bar.
    """

    def __init__(self, n_done: int, anneal: bool, title: str | None) -> None:
        self.n_done = n_done
        self.anneal = anneal
        self.title = title

    def on_train_begin(self, net: NeuralNet, X: Batches, **kwargs: object) -> None:
        self.step_ = self.n_done * X.count
        self.total_ = net.max_epochs * X.count
        self.scheduler_: OneCycleLR | None = None
        self.bar_ = progress_bar(self.title, "step", self.total_) if self.title else None

    def on_epoch_begin(self, net: NeuralNet, dataset_train: Batches, **kwargs: object) -> None:
        dataset_train.epoch = len(net.history)

    def on_batch_begin(self, net: NeuralNet, training: bool, **kwargs: object) -> None:
        if not training:
            return
        if self.scheduler_ is not None:
            self.scheduler_.step()
        elif self.anneal:  # only now, since other callbacks may have loaded an optimiser's state
            self.scheduler_ = self._make_scheduler(net)
        self.step_ += 1
        progress = self.step_ / min(self.total_, PHASE_IN_STEPS)
        phase = min(max(progress - WARM_UP, 0) / PHASE_IN, 1)
        for network, loss in zip(net.module_.members, net.criterion_, strict=True):
            if loss.objective.sparsity:
                loss.phase = phase
                network.rectify(phase)
        if self.bar_ is not None:
            self.bar_.update(self.step_ - self.bar_.n)

    def on_train_end(self, net: NeuralNet, **kwargs: object) -> None:
        if self.bar_ is not None:
            self.bar_.close()

    def _make_scheduler(self, net: NeuralNet) -> OneCycleLR:
        # It needs two steps to rise, and one more in all, or the last would have a rate of zero.
        total_steps = self.total_ + 1
        return OneCycleLR(
            net.optimizer_,
            max_lr=net.lr,
            total_steps=total_steps,
            pct_start=max(WARM_UP, 2 / total_steps),
            cycle_momentum=False,
            last_epoch=self.step_ - 1,
        )

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "bar_": None, "scheduler_": None}


class EpochLoss(Callback):
    """Records each epoch's losses over all processes, so that their callbacks decide alike.

    A fit without held-out samples gets the `valid_losses` of one of its folds.
    """

    def __init__(self, processes: Processes, valid_losses: list[float]) -> None:
        self.processes = processes
        self.valid_losses = valid_losses

    def initialize(self) -> EpochLoss:
        self.first_loss_: float | None = None
        return self

    def on_epoch_end(self, net: NeuralNet, **kwargs: object) -> None:
        row = net.history[-1]
        batches = [batch for share in self.processes.gather(row["batches"]) for batch in share]
        self.first_loss_ = self.first_loss_ or batches[0]["train_loss"]
        for prefix in ("train", "valid"):
            key = f"{prefix}_loss"
            losses = [batch[key] for batch in batches if key in batch]
            sizes = [batch[f"{prefix}_batch_size"] for batch in batches if key in batch]
            if losses:
                row[key] = float(np.average(losses, weights=sizes))
            elif self.valid_losses:
                row[key] = self.valid_losses.pop(0)
            if key in row:
                earlier = (past.get(key, math.inf) for past in list(net.history)[:-1])
                row[f"{key}_best"] = row[key] < min(earlier, default=math.inf)
        _check_loss(row["train_loss"], limit=math.inf)

    def on_train_end(self, net: NeuralNet, **kwargs: object) -> None:
        if self.first_loss_ is not None:
            _check_loss(net.history[-1]["train_loss"], limit=100 * (self.first_loss_ + 1))


def _check_loss(loss: float, limit: float) -> None:
    if not loss < limit:
        raise ValueError(f"Training diverged: the loss reached {loss:.3g}. Try a lower lr.")
