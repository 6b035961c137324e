"""skorch's training loop, for an autoencoder."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping, EpochTimer, LRScheduler
from torch import Generator, Tensor, nn

from skad.nn import Loss
from skad.training._adam import Adam
from skad.training._batches import Batches
from skad.training._callbacks import OneCycle, PhaseIn, Progress
from skad.training._checkpoint import Checkpoint
from skad.training._team import Team


@dataclass(frozen=True)
class Schedule:
    """How long and how fast to train."""

    epochs: int
    n_batches: int
    batch_size: int
    lr: float
    noise: float
    anneal: bool
    bfloat16: bool


class _Abort(BaseException):
    """Carries an exception past skorch, which would swallow it."""


class AutoencoderNet(NeuralNet):
    """A `NeuralNet` that takes `Batches`, and hides neither Ctrl-C nor divergence."""

    def get_default_callbacks(self) -> list[tuple[str, Any]]:
        return [("epoch_timer", EpochTimer())]

    def train(self, train: Batches, valid: Batches | None, epochs: int) -> None:
        """Run `epochs` more epochs, between the callbacks' begin and end."""
        self._forward: Callable[..., Any] = self.team.parallel(self.module_).__call__
        self.first_loss: float | None = None
        try:
            self.partial_fit((train, valid), epochs=epochs)
        except _Abort as abort:
            raise abort.args[0] from None
        finally:
            self._forward = self.module_.__call__
        self.team.agree_on_buffers(self.module_)
        self.module_.eval().zero_grad()
        if self.first_loss is not None:
            _check_loss(self.history[-1]["train_loss"], limit=100 * (self.first_loss + 1))

    def fit_loop(self, X: Any, y: Any = None, epochs: int | None = None, **kwargs: Any) -> Any:
        try:
            return super().fit_loop(X, y, epochs, **kwargs)
        except KeyboardInterrupt as interrupt:
            # `EarlyStopping` ends training with the same exception as Ctrl-C.
            stoppers = [cb for _, cb in self.callbacks_ if isinstance(cb, EarlyStopping)]
            if not any(stopper.misses_ >= stopper.patience for stopper in stoppers):
                raise _Abort(interrupt) from None
        return self

    def save_params(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().save_params(*args, **kwargs)
        except (OSError, RuntimeError) as error:
            raise _Abort(error) from None

    def get_split_datasets(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        return X

    def get_iterator(self, dataset: Any, training: bool = False) -> Any:
        return dataset

    def run_single_epoch(
        self, iterator: Batches | None, training: bool, prefix: str, step_fn: Any, **fit_params: Any
    ) -> None:
        if iterator is None:
            return
        # Seeded by epoch, so that a resumed fit draws what an unbroken one would have.
        entropy = np.random.SeedSequence([self.seed, len(self.history), self.team.rank])
        self._generator = Generator().manual_seed(int(entropy.generate_state(1)[0]))
        self.module_.train(training)
        self.criterion_.train(training)
        losses, sizes = torch.empty(iterator.count, dtype=torch.float32, device=self.device), []
        for at, batch in enumerate(iterator.epoch(self._generator if training else None)):
            self.notify("on_batch_begin", batch=batch, training=training)
            step = step_fn(batch)
            losses[at] = step["loss"].detach()
            sizes.append(len(batch[0]))
            if self.watched:  # reading a loss waits for the device, so only for users' callbacks
                self.history.record_batch(f"{prefix}_loss", losses[at].item())
                self.history.record_batch(f"{prefix}_batch_size", sizes[-1])
            self.notify("on_batch_end", batch=batch, training=training, **step)
        self._record_epoch(prefix, losses.tolist(), sizes)

    def train_step(self, batch: tuple[Tensor, Tensor], **fit_params: Any) -> dict[str, Any]:
        if self.watched:
            self.module_.train()  # a callback may have evaluated it
        self.optimizer_.zero_grad()
        step = self._step(self._forward, batch, self._generator)
        step["loss"].backward()
        if self.watched:
            parameters = list(self.module_.named_parameters())
            self.notify("on_grad_computed", named_parameters=parameters, batch=batch, training=True)
        self.optimizer_.step()
        return step

    def validation_step(self, batch: tuple[Tensor, Tensor], **fit_params: Any) -> dict[str, Any]:
        with torch.no_grad():
            return self._step(self.module_, batch, None)

    def _step(
        self, forward: Callable[..., Any], batch: tuple[Tensor, Tensor], generator: Generator | None
    ) -> dict[str, Any]:
        x, target = batch
        # No cache: inside another autocast block, it would keep the first step's weights.
        with torch.autocast(x.device.type, torch.bfloat16, self.bfloat16, cache_enabled=False):
            output = forward(x, generator)
        return {"loss": self.criterion_(output, target), "y_pred": output}

    def _record_epoch(self, prefix: str, losses: list[float], sizes: list[int]) -> None:
        # Summed over the team, so that every process's callbacks decide alike.
        shares = self.team.gather((float(np.dot(losses, sizes)), sum(sizes), losses[:1]))
        loss = sum(share[0] for share in shares) / sum(share[1] for share in shares)
        if prefix == "train":
            _check_loss(loss, limit=math.inf)
            self.first_loss = self.first_loss or shares[0][2][0]
        key, row = f"{prefix}_loss", self.history[-1]
        best = min((past.get(key, math.inf) for past in self.history[:-1]), default=math.inf)
        row.update({key: loss, f"{key}_best": loss < best, f"{prefix}_batch_count": len(sizes)})


def _check_loss(loss: float, limit: float) -> None:
    if not loss < limit:
        raise ValueError(f"Training diverged: the loss reached {loss:.3g}. Try a lower lr.")


def make_net(
    network: nn.Module,
    loss: Loss,
    schedule: Schedule,
    *,
    device: torch.device,
    seed: int = 0,
    team: Team = Team(),  # noqa: B008 (frozen)
    callbacks: Sequence[Any] = (),
    checkpoint: Checkpoint | None = None,
    history: Sequence[dict[str, Any]] = (),
    verbose: int = 0,
) -> AutoencoderNet:
    """An initialised net that goes on from `history`."""
    # Callbacks keep state, the optimiser even, which must not end up in the user's parameters.
    named = [cb if isinstance(cb, tuple) else (None, cb) for cb in callbacks]
    copies = [(name, copy.copy(cb)) for name, cb in named]
    theirs = [(name, cb) if name else cb for name, cb in copies]
    schedulers = [cb for _, cb in copies if isinstance(cb, LRScheduler)]
    for scheduler in schedulers:
        if history and "Plateau" not in str(scheduler.policy):
            scheduler.last_epoch = scheduler.kwargs.get("last_epoch", -1)  # like the optimiser, new
    ours: list[Any] = [PhaseIn(first_epoch=len(history))] if loss.objective.sparsity else []
    if schedule.anneal and not schedulers:
        ours.append(OneCycle(first_epoch=len(history)))
    if verbose and team.rank == 0:
        ours.append(Progress(first_epoch=len(history)))
    net = AutoencoderNet(
        network,
        loss,
        optimizer=Adam,
        optimizer__fused=True,
        lr=schedule.lr,
        max_epochs=schedule.epochs,
        batch_size=schedule.batch_size,
        train_split=None,
        callbacks=ours + theirs + ([checkpoint] if checkpoint else []),
        device=device,
        verbose=verbose,
    )
    net.seed, net.team, net.bfloat16, net.watched = seed, team, schedule.bfloat16, bool(theirs)
    net.initialize()
    net.history.extend(copy.deepcopy(list(history)))
    return net
