"""The callbacks that skad adds."""

import math
from typing import Any

from skorch.callbacks import Callback
from tqdm.auto import tqdm

WARM_UP = 0.1
PHASE_IN = 0.3
_LONG_ENOUGH = 1000  # steps; a longer fit, which may well stop early, is no slower to get sparse


class _EveryStep(Callback):
    """Counts this fit's training steps, wherever it resumed."""

    def __init__(self, first_epoch: int) -> None:
        self.first_epoch = first_epoch

    def on_epoch_begin(self, net: Any, dataset_train: Any = None, **kwargs: Any) -> None:
        self.total_ = net.max_epochs * dataset_train.count
        self.step_ = (len(net.history) - 1 - self.first_epoch) * dataset_train.count

    def on_batch_end(self, net: Any, training: bool = False, **kwargs: Any) -> None:
        self.step_ += training


class PhaseIn(_EveryStep):
    """Brings in the sparsity penalty and its ReLU by degrees, once the code is of some use."""

    def on_batch_begin(self, net: Any, **kwargs: Any) -> None:
        done = (self.step_ + 1) / min(self.total_, _LONG_ENOUGH)
        net.criterion_.phase = min(max(done - WARM_UP, 0) / PHASE_IN, 1)
        net.module_.rectify(net.criterion_.phase)


class OneCycle(_EveryStep):
    """Raises the learning rate to `lr`, then lowers it to zero along a cosine."""

    def on_batch_begin(self, net: Any, training: bool = False, **kwargs: Any) -> None:
        if not training:
            return
        done = (self.step_ + 0.5) / self.total_
        falling = (1 + math.cos(math.pi * max(done - WARM_UP, 0) / (1 - WARM_UP))) / 2
        for group in net.optimizer_.param_groups:
            group["lr"] = net.lr * min(done / WARM_UP, falling)


class Progress(_EveryStep):
    """One bar for the whole fit."""

    def on_train_begin(self, net: Any, **kwargs: Any) -> None:
        self.bar_ = tqdm(desc="Training", unit="step")

    def on_batch_end(self, net: Any, training: bool = False, **kwargs: Any) -> None:
        super().on_batch_end(net, training)
        self.bar_.total = self.total_
        self.bar_.update(self.step_ - self.bar_.n)

    def on_epoch_end(self, net: Any, **kwargs: Any) -> None:
        row = net.history[-1]
        losses = {key: row[key] for key in ("train_loss", "valid_loss") if key in row}
        self.bar_.set_postfix(losses, refresh=False)

    def on_train_end(self, net: Any, **kwargs: Any) -> None:
        self.bar_.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "bar_"}
