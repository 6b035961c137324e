"""Building, training and measuring networks on the data of one fit."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from skorch.callbacks import LRScheduler

from skad._parameters import Parameters, chosen, named_callbacks
from skad.inputs import Subset, chunk_length
from skad.nn import Architecture, Autoencoder, Ensemble, Loss, Objective
from skad.training._batches import Batches, ScaledRows
from skad.training._callbacks import EpochLoss, Schedule
from skad.training._checkpoint import Checkpoint
from skad.training._copies import among
from skad.training._device import has_bfloat16
from skad.training._model import Model, joined
from skad.training._net import AutoencoderNet, make_net, own_copies
from skad.training._reading import TrainingData
from skad.views import Plan, Scorer, TrainingSet, View


class Recipe(Parameters):
    """Parameters, and the three hooks in which one detector differs from another."""

    def _customise(self, plan: Plan) -> Plan:
        return plan

    def _make_network(
        self, view: View, architecture: Architecture, generator: torch.Generator
    ) -> Autoencoder:
        return view.make_network(architecture, generator)

    def _make_loss(self, objective: Objective) -> Loss:
        return Loss(objective)

    def _plans(self, views: Sequence[View]) -> list[Plan]:
        """Those of the views that have a network, which come first."""
        return [self._customise(plan) for view in views if (plan := view.plan(self))]


@dataclass
class Trainer:
    """Its masks cover all the rows of the fit; each process works on its own share of them."""

    recipe: Recipe
    data: TrainingData
    seed: int
    previous: Model | None  # to go on from

    def __post_init__(self) -> None:
        self.plans, self.device = self.recipe._plans(self.data.scorer.views), self.data.device
        self.processes = self.data.processes

    def n_epochs(self, used: np.ndarray) -> int:
        """Enough for the view that counts most. Longer, the others learn their images by heart."""
        weights = [view.weight for view in self.data.scorer.views[: len(self.plans)]]
        plan, n = self.plans[int(np.argmax(weights))], int(used.sum())
        steps = min(plan.steps, plan.least_steps + plan.steps_per_sample * n)
        enough = min(max(round(steps / self._n_batches(used)), 2), plan.most_epochs)
        return int(chosen(self.recipe.max_epochs, enough))

    def weigh_views(self, used: np.ndarray) -> None:
        """Once for all the fits that follow, so that their scores can be compared."""
        if not self.previous:
            self.data.scorer.weigh(self._sets(used, with_turns=False))

    def start(self, used: np.ndarray, blank: bool = False) -> tuple[Scorer, Ensemble]:
        """Views with their scalers, and their networks before this fit's training.

        `blank` networks know nothing of the data.
        """
        scorer = Scorer(self.data.scorer.extractor, [replace(v) for v in self.data.scorer.views])
        if self.previous:
            for view, earlier in zip(scorer.views, self.previous.scorer.views, strict=True):
                view.scaler = copy.deepcopy(earlier.scaler).to(self.device)
            network = copy.deepcopy(self.previous.network).to(self.device)
            is_new = used & ~among(self.data.prints, self.previous.trained)
            new = self._sets(is_new, may_be_empty=True)
            for view, *parts in zip(scorer.views, network.members, self.plans, new, strict=False):
                view.resume(*parts)
            return scorer, network
        generator, networks = torch.Generator().manual_seed(self.seed), []
        for at, (view, own) in enumerate(zip(scorer.views, self._sets(used), strict=True)):
            plan = self.plans[at] if at < len(self.plans) else None
            view.scaler = view.fit_scaler(own, plan).to(self.device)
            if plan:
                networks.append(self.recipe._make_network(view, plan.architecture, generator))
                networks[-1].to(self.device)
                if not blank:
                    view.initialise(networks[-1], own)
        network = Ensemble(networks)
        self.processes.follow_the_first(network)
        return scorer, network

    def train(
        self,
        used: np.ndarray,
        held_out: np.ndarray,
        epochs: int,
        *,
        is_final: bool = False,
        checkpoint: Checkpoint | None = None,
        history: Sequence[dict[str, Any]] = (),
        valid_losses: Sequence[float] = (),
    ) -> tuple[Scorer, AutoencoderNet]:
        """Only the final fit is seen by the user's callbacks."""
        recipe, done = self.recipe, checkpoint.n_epochs if checkpoint else 0
        theirs = own_copies(recipe.callbacks or (), bool(history)) if is_final else []
        is_scheduled = any(isinstance(c, LRScheduler) for _, c in named_callbacks(theirs))
        is_shown = recipe.verbose and self.processes.rank == 0
        title = ("Training" if is_final else "Trial fit") if is_shown else None
        ours = [
            Schedule(done, self.plans[0].anneal and not is_scheduled, title),
            EpochLoss(self.processes, list(valid_losses[done:])),
        ]
        scorer, network = self.start(used)
        callbacks = [*ours, *theirs, checkpoint] if checkpoint else [*ours, *theirs]
        net = net_of(recipe, self.plans, network, history, callbacks)
        net.max_epochs = epochs
        # On a small network, the casts cost more than they save.
        is_large = math.prod(self.plans[0].architecture.shape) >= 256
        is_auto = recipe.precision == "auto" and is_large and has_bfloat16(self.device)
        net.bfloat16 = is_auto or recipe.precision == "bfloat16"
        net.train(self._batches(scorer, used, held_out, net.bfloat16), epochs - done)
        self.processes.follow_the_first(network)  # batch norm's statistics differ
        return self.finish(scorer, network, used), net

    def finish(self, scorer: Scorer, network: Ensemble, used: np.ndarray) -> Scorer:
        """Make the views score with `network`."""
        with torch.no_grad():
            for view, member, own in zip(
                scorer.views, network.members, self._sets(used), strict=False
            ):
                view.conclude(member, own)
                view.adopt(member).fit_usual(own)
        return scorer

    def measure(self, scorer: Scorer, wanted: np.ndarray) -> np.ndarray:
        """The error and the heat map's peak of each `wanted` row; NaN for the others."""
        wanted = wanted[self.processes.share]
        mine = np.full((len(wanted), 2), np.nan)
        if len(rows := np.flatnonzero(wanted)):
            step = min(chunk_length(features.shape) for features in self.data.features)
            parts = (
                [features.read(part).to(self.device) for features in self.data.features]
                for part in np.split(rows, range(step, len(rows), step))
            )
            with torch.inference_mode():
                mine[rows] = joined(map(scorer.measure, parts), len(rows))
        return self.processes.interleave(mine)

    def without_suspects(self, candidates: np.ndarray) -> np.ndarray:
        """Under `contamination`, drop the rows that pilot fits reconstruct worst.

        A network that has trained on anomalies reconstructs them too. So the first round goes by
        an untrained one, and each pilot trains on what the round before has kept.
        """
        if not self.recipe.contamination:
            return candidates
        fresh, kept = replace(self, previous=None), candidates
        for at, multiple in enumerate(self.data.scorer.views[0].suspects):
            if at == 0:
                scorer = fresh.finish(*fresh.start(kept, blank=True), kept)
            else:
                epochs = math.ceil(self.n_epochs(kept) / 2)
                scorer = fresh.train(kept, np.zeros_like(kept), epochs)[0]
            errors = self.measure(scorer, candidates)[:, 0]
            share = min(multiple * self.recipe.contamination, 0.6)
            kept = errors <= np.nanquantile(errors, 1 - share, method="higher")
        return kept

    def _n_batches(self, used: np.ndarray) -> int:
        plan, n_samples = self.plans[0], int(used.sum()) * (1 + self.data.turns[0])
        n_rows = self.data.scorer.views[0].n_rows(n_samples)
        count = math.ceil(n_rows / plan.batch_size)
        return max(1, min(count, n_rows // 2)) if plan.architecture.batch_norm else count

    def _batches(
        self, scorer: Scorer, used: np.ndarray, held_out: np.ndarray, bfloat16: bool
    ) -> Batches:
        def scaled(sets: list[TrainingSet]) -> list[ScaledRows]:
            dtype = torch.bfloat16 if bfloat16 else torch.float32
            views = zip(scorer.views, sets[: len(self.plans)], strict=False)
            return [
                ScaledRows(view.rows(own), view.scale, self.device, dtype) for view, own in views
            ]

        sizes = [math.ceil(plan.batch_size / self.processes.size) for plan in self.plans]
        seed = self.seed, self.processes.rank
        batches = Batches(scaled(self._sets(used)), sizes, self._n_batches(used), self.plans, seed)
        if held_out[self.processes.share].any():
            sets = self._sets(held_out, with_turns=False, may_be_empty=True)
            rows = scaled([replace(own, is_held_out=True) for own in sets])
            batches.valid = Batches(rows, sizes, math.ceil(len(rows[0]) / sizes[0]))
        return batches

    def _sets(
        self, mask: np.ndarray, with_turns: bool = True, may_be_empty: bool = False
    ) -> list[TrainingSet]:
        mask, gather = mask[self.processes.share], self.processes.gather
        if not may_be_empty and not all(gather(mask.any())):
            raise ValueError(f"There are too few samples for {self.processes.size} processes.")
        sets = []
        for features, turns in zip(self.data.features, self.data.turns, strict=True):
            # An image's copies come together, so that a stride through them meets every image.
            offsets = len(mask) * np.arange(1 + turns if with_turns else 1)
            own = Subset(features, np.add.outer(np.flatnonzero(mask), offsets).ravel())
            sets.append(TrainingSet(own, self.data.form, gather, self.seed))
        return sets


def net_of(
    recipe: Recipe,
    plans: Sequence[Plan],
    network: Ensemble,
    history: Sequence[dict[str, Any]],
    callbacks: Sequence[Any] = (),
) -> AutoencoderNet:
    """A net with the weights of `network`, and a new optimiser."""
    return make_net(
        history,
        callbacks,
        module=network,
        criterion=torch.nn.ModuleList(recipe._make_loss(plan.objective) for plan in plans),
        lr=plans[0].lr,
        max_epochs=len(history),
        batch_size=plans[0].batch_size,
        device=str(next(network.parameters()).device),
        verbose=recipe.verbose,
    )
