"""skorch's `NeuralNet`, for the autoencoders of a detector."""

import copy
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping, EpochTimer, LRScheduler
from torch.utils.data import DataLoader

from skad._parameters import named_callbacks
from skad.training._batches import Batch, Batches


class _Abort(BaseException):
    """Carries an exception past skorch, which would swallow it."""


class AutoencoderNet(NeuralNet):
    """Trains an `Ensemble` on `Batches`, and hides neither Ctrl-C nor a failed checkpoint.

    `predict` gives the first view's reconstruction of a scaled batch, and `forward` its code too.
    """

    bfloat16 = False

    def get_default_callbacks(self) -> list[tuple[str, Any]]:
        return [("epoch_timer", EpochTimer())]

    def train_step_single(self, batch: Batch, **fit_params: Any) -> dict[str, Any]:
        step = self._step(batch, training=True)
        step["loss"].backward()
        return step

    def validation_step(self, batch: Batch, **fit_params: Any) -> dict[str, Any]:
        with torch.no_grad():
            return self._step(batch, training=False)

    def _step(self, batch: Batch, training: bool) -> dict[str, Any]:
        if self.module_.training != training or self.criterion_.training != training:
            self.module_.train(training)
            self.criterion_.train(training)
        losses, outputs = [], []
        for network, loss, (x, target) in zip(
            self.module_.members, self.criterion_, batch.pairs, strict=True
        ):
            # No cache: inside another autocast block, it would keep the first step's weights.
            with torch.autocast(x.device.type, torch.bfloat16, self.bfloat16, cache_enabled=False):
                outputs.append(network(x, batch.generator))
            losses.append(loss(outputs[-1], target))
        # The networks share no weight, so each learns from its own term alone.
        return {"loss": sum(losses[1:], losses[0]), "y_pred": outputs[0]}

    def fit_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().fit_loop(*args, **kwargs)
        except KeyboardInterrupt as interrupt:
            # `EarlyStopping` ends training with the same exception as Ctrl-C.
            frames = [frame for frame, _ in traceback.walk_tb(interrupt.__traceback__)]
            if not isinstance(frames[-1].f_locals.get("self"), EarlyStopping):
                raise _Abort(interrupt) from None
        return self

    def save_params(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().save_params(*args, **kwargs)
        except Exception as error:
            files = [value for name, value in kwargs.items() if name.startswith("f_")]
            failure = OSError(f"Cannot write {', '.join(map(repr, [*args, *files]))}: {error}")
            raise _Abort(failure) if self.is_training else failure from error

    is_training = False

    def train(self, batches: Batches, epochs: int) -> None:
        """`partial_fit`, but what it would swallow is raised."""
        self.is_training = True
        try:
            self.partial_fit(batches, epochs=epochs)
        except _Abort as abort:
            raise abort.args[0] from None
        finally:
            self.is_training = False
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
