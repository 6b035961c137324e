"""skorch's `NeuralNet`, for the autoencoders of a detector."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from skorch import NeuralNet
from skorch.callbacks import Callback, EarlyStopping, EpochTimer, LRScheduler
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from skad._parameters import named_callbacks
from skad.nn import Ensemble, Output
from skad.training._batches import Batch, Batches


class _Abort(BaseException):
    """Carries an exception past skorch, which would swallow it."""


class _JointLoss(nn.Module):
    """The sum of the views' losses on a `Batch`, and the main view's output."""

    def __init__(self, ensemble: Ensemble, losses: nn.ModuleList, bfloat16: bool) -> None:
        super().__init__()
        self.ensemble = ensemble
        self.losses = list(losses)
        self.in_bfloat16 = bfloat16

    def forward(
        self, pairs: dict[int, tuple[Tensor, Tensor]], generator: torch.Generator | None
    ) -> tuple[Tensor, Output]:
        losses, outputs = [], []
        for at, (x, target) in pairs.items():
            # No cache: inside another autocast block, it would keep the first step's weights.
            with torch.autocast(
                x.device.type, torch.bfloat16, self.in_bfloat16, cache_enabled=False
            ):
                outputs.append(self.ensemble.members[at](x, generator))
            losses.append(self.losses[at](outputs[-1], target))
        # The networks share no weight, so each learns from its own term alone.
        return sum(losses[1:], losses[0]), outputs[0]


class AutoencoderNet(NeuralNet):
    """Trains an `Ensemble` on `Batches`, and hides neither Ctrl-C nor a failed checkpoint.

    `predict` gives the main view's reconstruction of a scaled batch, and `forward` its code too.
    """

    bfloat16 = False
    is_training = False

    def get_default_callbacks(self) -> list[tuple[str, Callback]]:
        return [("epoch_timer", EpochTimer())]

    def train_step_single(self, batch: Batch, **fit_params: object) -> dict[str, object]:
        self._set_mode(training=True)
        loss, output = self._steps["train"](batch.pairs, batch.generator)
        loss.backward()
        return {"loss": loss, "y_pred": output}

    def validation_step(self, batch: Batch, **fit_params: object) -> dict[str, object]:
        self._set_mode(training=False)
        with torch.no_grad():
            loss, output = self._steps["valid"](batch.pairs, batch.generator)
        return {"loss": loss, "y_pred": output}

    def _set_mode(self, training: bool) -> None:
        if self.module_.training != training or self.criterion_.training != training:
            self.module_.train(training)
            self.criterion_.train(training)

    def notify(self, method_name: str, **arguments: object) -> None:
        """As in skorch, but it notes a stop by `EarlyStopping`, which raises what Ctrl-C does."""
        getattr(self, method_name)(self, **arguments)
        for _, callback in self.callbacks_:
            try:
                getattr(callback, method_name)(self, **arguments)
            except KeyboardInterrupt:
                self._stopped_early = isinstance(callback, EarlyStopping)
                raise

    def fit_loop(self, *args: Any, **kwargs: Any) -> AutoencoderNet:
        self._stopped_early = False
        try:
            super().fit_loop(*args, **kwargs)
        except KeyboardInterrupt as interrupt:
            if not self._stopped_early:
                raise _Abort(interrupt) from None
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_steps": {}}

    def save_params(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().save_params(*args, **kwargs)
        except Exception as error:
            files = [value for name, value in kwargs.items() if name.startswith("f_")]
            failure = OSError(f"Cannot write {', '.join(map(repr, [*args, *files]))}: {error}")
            raise _Abort(failure) if self.is_training else failure from error

    def train(self, batches: Batches, epochs: int, is_distributed: bool) -> None:
        """`partial_fit`, but what it would swallow is raised.

        If `is_distributed`, the gradients are averaged over the processes.
        """
        loss = _JointLoss(self.module_, self.criterion_, self.bfloat16)
        self._steps: dict[str, nn.Module] = {"train": loss, "valid": loss}
        if is_distributed:  # a `Freezer`, or a view that takes no steps, leaves weights unused
            self._steps["train"] = DistributedDataParallel(loss, find_unused_parameters=True)
        self.is_training = True
        try:
            self.partial_fit(batches, epochs=epochs)
        except _Abort as abort:
            raise abort.args[0] from None
        finally:
            self.is_training = False
            self._steps = {}
        # A `Freezer` holds for its own fit only.
        self.module_.eval().requires_grad_(True).zero_grad()


def make_net(
    history: Sequence[dict[str, Any]], callbacks: Sequence[Any] = (), **params: Any
) -> AutoencoderNet:
    """An initialised net that goes on from `history`."""
    net = AutoencoderNet(
        optimizer=torch.optim.Adam,
        optimizer__fused=True,
        iterator_train=_load,
        iterator_valid=_load,
        train_split=_with_valid,
        predict_nonlinearity=None,
        callbacks=list(callbacks),
        **params,
    ).initialize()
    net.history.extend(copy.deepcopy(list(history)))
    return net


def own_copies(callbacks: Sequence[Any], is_warm: bool) -> list[Any]:
    """Callbacks keep state, the optimiser even, which must not end up in the user's parameters."""
    copies = []
    for name, callback in named_callbacks(callbacks):
        callback = copy.copy(callback)
        if is_warm and isinstance(callback, LRScheduler) and "Plateau" not in str(callback.policy):
            callback.last_epoch = callback.kwargs.get("last_epoch", -1)  # new, like the optimiser
        copies.append((name, callback) if name else callback)
    return copies


def _load(dataset: Any, **kwargs: Any) -> Any:
    if isinstance(dataset, Batches):
        return dataset
    return DataLoader(dataset, generator=torch.Generator(), **kwargs)


def _with_valid(batches: Batches) -> tuple[Batches, Batches | None]:
    return batches, batches.valid
