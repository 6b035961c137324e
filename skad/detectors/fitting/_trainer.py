"""Building, training and measuring networks on the samples of one fit."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from skad.detectors._model import Model, in_chunks
from skad.detectors._plan import Design, Plan, make_schedule
from skad.detectors.fitting._intake import Intake
from skad.detectors.fitting._scaling import fit_scaler
from skad.inputs import Rows, Spool
from skad.nn import Autoencoder, Scaler, Scorer
from skad.training import (
    AutoencoderNet,
    Batches,
    Checkpoint,
    Feed,
    PositionBatches,
    Schedule,
    make_net,
)


@dataclass
class Trainer:
    """Its masks cover all the rows of the fit; each process works on its own share of them."""

    design: Design
    plan: Plan
    intake: Intake
    device: torch.device
    seed: int

    def start(self, used: np.ndarray) -> tuple[Scaler, Autoencoder]:
        """A scaler for the `used` rows, and an untrained network."""
        intake = self.intake
        scaler = fit_scaler(self.plan, intake.form, intake.samples, self._mine(used), intake.team)
        generator = torch.Generator().manual_seed(self.seed)
        network = self.design._make_network(self.plan.architecture, generator)
        return scaler.to(self.device), network.to(self.device)

    def go_on(self, previous: Model) -> tuple[Scaler, Autoencoder]:
        """Copies of an earlier fit's scaler and network."""
        wanted = self.plan.architecture, self.plan.rule
        if wanted != (fitted := (previous.network.architecture, previous.scorer.rule)):
            raise ValueError(
                "warm_start cannot change the network, error or pooling: the parameters ask for "
                f"{wanted}, but the detector has {fitted}."
            )
        scaler, network = copy.deepcopy((previous.scorer.scaler, previous.network))
        return scaler.to(self.device), network.to(self.device)

    def train(
        self,
        scaler: Scaler,
        network: Autoencoder,
        used: np.ndarray,
        held_out: np.ndarray,
        checkpoint: Checkpoint | None,
        history: Sequence[dict[str, Any]],
    ) -> AutoencoderNet:
        schedule = self._schedule(used)
        net = self._net(network, schedule, self.design.callbacks or (), checkpoint, history)
        train, valid = self._batches(scaler, schedule, used, held_out)
        epochs = schedule.epochs - (checkpoint.n_epochs if checkpoint else 0)
        net.train(train, valid if held_out.any() else None, epochs)
        return net

    def pilot(self, used: np.ndarray) -> Scorer:
        """A throwaway fit, for half the epochs, that users' callbacks do not see."""
        (scaler, network), schedule = self.start(used), self._schedule(used)
        schedule = replace(schedule, epochs=math.ceil(schedule.epochs / 2))
        train, _ = self._batches(scaler, schedule, used, np.zeros_like(used))
        self._net(network, schedule).train(train, None, schedule.epochs)
        return Scorer(None, scaler, network, self.plan.rule)

    def measure(self, scorer: Scorer, wanted: np.ndarray) -> np.ndarray:
        """The error and the heat map's peak of each `wanted` row; NaN for the others."""
        samples, team, device = self.intake.samples, self.intake.team, self.device
        mine = np.full((len(samples), 2), np.nan)
        if len(rows := np.flatnonzero(wanted[team.share])):
            mine[rows] = in_chunks(lambda x: scorer.measure(x.to(device)), samples, device, rows)
        return team.interleave(mine)

    def _schedule(self, used: np.ndarray) -> Schedule:
        return make_schedule(self.design, self.plan, int(used.sum()), self.device)

    def _net(
        self,
        network: Autoencoder,
        schedule: Schedule,
        callbacks: Sequence[Any] = (),
        checkpoint: Checkpoint | None = None,
        history: Sequence[dict[str, Any]] = (),
    ) -> AutoencoderNet:
        return make_net(
            network,
            self.design._make_loss(self.plan.objective),
            schedule,
            device=self.device,
            seed=self.seed,
            team=self.intake.team,
            callbacks=callbacks,
            checkpoint=checkpoint,
            history=history,
            verbose=self.design.verbose,
        )

    def _batches(
        self, scaler: Scaler, schedule: Schedule, used: np.ndarray, held_out: np.ndarray
    ) -> tuple[Batches, Batches]:
        features, team, batches = self.intake.samples, self.intake.team, Batches
        rows, valid_rows = self._mine(used), np.flatnonzero(held_out[team.share])
        if team.size > 1:  # all must take the same number of steps, however few rows they have
            rows = np.resize(rows, max(len(rows), 2 * schedule.n_batches))
        if self.plan.architecture.kind == "local":
            assert isinstance(features, Spool)
            batches, features = PositionBatches, features.positions()
        dtype = torch.bfloat16 if schedule.bfloat16 else torch.float32
        feed = Feed(features, scaler, dtype, n_samples=len(self.intake.samples))
        return (
            batches(feed, rows, schedule.n_batches, schedule.noise, self.seed),
            batches(feed, valid_rows, math.ceil(len(valid_rows) / schedule.batch_size)),
        )

    def _mine(self, used: np.ndarray) -> Rows:
        """Where the `used` rows are in this process's share."""
        team = self.intake.team
        if not all(team.gather(used[team.share].any())):
            raise ValueError(f"There are too few samples for {team.size} processes.")
        return np.flatnonzero(used[team.share])
