"""One fit, step by step: read, hold out, scale, train, measure."""

import copy
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state

from skad.detectors._features import Extractor
from skad.detectors._holdout import among, check_holdout, choose_holdout, holdout_size
from skad.detectors._identity import name_of_fit
from skad.detectors._intake import Intake
from skad.detectors._model import Model, in_chunks
from skad.detectors._plan import Design, chosen, make_schedule
from skad.detectors._pretrained import load_backbone
from skad.detectors._scaling import fit_scaler
from skad.detectors._threshold import Reference
from skad.inputs import InputFormat, Rows, Spool, is_table
from skad.nn import Autoencoder, ErrorRule, Scaler, Scorer
from skad.training import (
    AutoencoderNet,
    Batches,
    Checkpoint,
    Feed,
    PositionBatches,
    Schedule,
    Team,
    make_net,
    pick_device,
)

# The share of the rows that each round of screening drops, in multiples of `contamination`.
_SUSPECTS = (6, 6, 3, 2)


class Fit:
    """Trains on `rows` of `source`, from scratch or from `previous`, which it leaves as it is."""

    def __init__(self, design: Design, source: Any, rows: Rows, previous: Model | None) -> None:
        self.design, self.source, self.rows, self.previous = design, source, rows, previous
        needs_float64 = is_table(source) and design.image_shape is None
        self.device = pick_device(design.device, needs_float64=needs_float64, strict=True)
        self.team = Team.join(self.device)
        if len(set(self.team.gather(len(rows)))) > 1:
            raise ValueError("Every process must be given the same X; each reads its own share.")
        if len(rows) < 2 * self.team.size:
            raise ValueError(
                f"Training needs at least {2 * self.team.size} normal samples, "
                f"but got {len(rows)} sample(s)."
            )

    def run(
        self, groups: np.ndarray | None, history: list[dict[str, Any]]
    ) -> tuple[Model, Reference, AutoencoderNet]:
        design, previous, team = self.design, self.previous, self.team
        fraction = chosen(design.validation_fraction, 0 if design.preset else "auto")
        n_held_out = holdout_size(len(self.rows), fraction, design.false_alarm_rate)
        with Intake(design, team) as intake:
            intake.read(self.source, self.rows, previous.form if previous else None)
            if extractor := self._extractor(intake.form):
                intake.extract(extractor, self.device)
            self.intake, self.plan = intake, design._plan(intake.samples.shape)
            self.seed, checkpoint = self._seed_and_checkpoint((intake.digest, groups), extractor)

            known = previous.trained if previous else intake.prints[:0]
            trained, rng = among(intake.prints, known), np.random.default_rng(self.seed)
            held_out = choose_holdout(n_held_out, trained, groups, rng)
            if fraction != 0:
                check_holdout(held_out, design.false_alarm_rate)
            used = self._without_suspects(~held_out) if design.contamination else ~held_out

            scaler, network = self._go_on(previous) if previous else self._start(used)
            schedule = make_schedule(design, self.plan, int(used.sum()), self.device)
            extras = {"callbacks": design.callbacks or (), "history": history}
            net = self._train(scaler, network, schedule, used, held_out, checkpoint, **extras)

            module = design.backbone if isinstance(design.backbone, torch.nn.Module) else None
            model = Model(
                intake.form,
                network,
                Scorer(extractor.backbone if extractor else None, scaler, network, self.plan.rule),
                trained=np.sort(np.concatenate([known, intake.prints[~held_out & ~trained]])),
                user_backbone=previous.user_backbone if previous else module,
                extractor=extractor,
            )
            return model, self._reference(model.scorer, held_out), net

    def _extractor(self, form: InputFormat) -> Extractor | None:
        design = self.design
        if self.previous:
            backbone = copy.deepcopy(self.previous.scorer.backbone)
        else:
            backbone = load_backbone(design.backbone, design.pooling, form)
        if backbone is None:
            return None
        return Extractor(backbone.to(self.device), design.precision == "bfloat16", design.memory)

    def _seed_and_checkpoint(
        self, data: Any, extractor: Extractor | None
    ) -> tuple[int, Checkpoint | None]:
        """A resumed fit takes the seed of the one that was killed, and so its split."""
        design = self.design
        seed = self.team.gather(int(check_random_state(design.random_state).randint(2**31)))[0]
        if design.checkpoint_dir is None:
            return seed, None
        modules = [extractor and extractor.backbone, self.previous and self.previous.network]
        name = name_of_fit(design, data, seed, modules)
        checkpoint = Checkpoint(Path(design.checkpoint_dir, f"{name}.pt"), seed, self.team)
        return checkpoint.seed, checkpoint

    def _without_suspects(self, candidates: np.ndarray) -> np.ndarray:
        """Drop the rows that pilot networks reconstruct worst.

        A network that has trained on anomalies reconstructs them too. So the first round goes by
        the distance from the mean, and each pilot trains on what the round before has kept.
        """
        design, plan, kept = self.design, self.plan, candidates
        for round_number, multiple in enumerate(_SUSPECTS):
            (scaler, network), rule = self._start(kept), ErrorRule(pooling=design.pooling)
            if round_number:
                schedule, rule = (
                    make_schedule(design, plan, int(kept.sum()), self.device),
                    plan.rule,
                )
                brief = replace(schedule, epochs=math.ceil(schedule.epochs / 2))
                self._train(scaler, network, brief, kept, np.zeros_like(kept))
            errors = self._measure(Scorer(None, scaler, network, rule), candidates)[:, 0]
            share = min(multiple * (design.contamination or 0), 0.6)
            kept = errors <= np.nanquantile(errors, 1 - share, method="higher")
        return kept

    def _start(self, used: np.ndarray) -> tuple[Scaler, Autoencoder]:
        intake, rows = self.intake, self._mine(used)
        scaler = fit_scaler(self.plan, intake.form, intake.samples, rows, self.team)
        generator = torch.Generator().manual_seed(self.seed)
        network = self.design._make_network(self.plan.architecture, generator)
        return scaler.to(self.device), network.to(self.device)

    def _go_on(self, previous: Model) -> tuple[Scaler, Autoencoder]:
        wanted = self.plan.architecture, self.plan.rule
        if wanted != (fitted := (previous.network.architecture, previous.scorer.rule)):
            raise ValueError(
                "warm_start cannot change the network, error or pooling: the parameters ask for "
                f"{wanted}, but the detector has {fitted}."
            )
        scaler, network = copy.deepcopy((previous.scorer.scaler, previous.network))
        return scaler.to(self.device), network.to(self.device)

    def _train(
        self,
        scaler: Scaler,
        network: Autoencoder,
        schedule: Schedule,
        used: np.ndarray,
        held_out: np.ndarray,
        checkpoint: Checkpoint | None = None,
        **extras: Any,
    ) -> AutoencoderNet:
        rows, valid_rows = self._mine(used), np.flatnonzero(held_out[self.team.share])
        if self.team.size > 1:  # all must take the same number of steps, however few rows they have
            rows = np.resize(rows, max(len(rows), 2 * schedule.n_batches))
        batches, features = Batches, self.intake.samples
        if self.plan.architecture.kind == "local":
            assert isinstance(features, Spool)
            batches, features = PositionBatches, features.positions()
        dtype = torch.bfloat16 if schedule.bfloat16 else torch.float32
        feed = Feed(features, scaler, dtype, n_samples=len(self.intake.samples))
        net = make_net(
            network,
            self.design._make_loss(self.plan.objective),
            schedule,
            device=self.device,
            seed=self.seed,
            team=self.team,
            checkpoint=checkpoint,
            verbose=self.design.verbose,
            **extras,
        )
        train = batches(feed, rows, schedule.n_batches, schedule.noise, self.seed)
        valid = batches(feed, valid_rows, math.ceil(len(valid_rows) / schedule.batch_size))
        epochs = schedule.epochs - (checkpoint.n_epochs if checkpoint else 0)
        net.train(train, valid if held_out.any() else None, epochs)
        return net

    def _mine(self, used: np.ndarray) -> np.ndarray:
        """Where the `used` rows are in this process's share."""
        if not all(self.team.gather(used[self.team.share].any())):
            raise ValueError(f"There are too few samples for {self.team.size} processes.")
        return np.flatnonzero(used[self.team.share])

    def _measure(self, scorer: Scorer, wanted: np.ndarray) -> np.ndarray:
        """The error and the heat map's peak of each `wanted` row; NaN for the others."""
        mine = np.full((len(self.intake.samples), 2), np.nan)
        if len(rows := np.flatnonzero(wanted[self.team.share])):
            mine[rows] = in_chunks(
                lambda x: scorer.measure(x.to(self.device)), self.intake.samples, self.device, rows
            )
        return self.team.interleave(mine)

    def _reference(self, scorer: Scorer, held_out: np.ndarray) -> Reference:
        reference, dirty = held_out if held_out.any() else ~held_out, self.design.contamination
        errors, peaks = self._measure(scorer, np.ones_like(reference) if dirty else reference).T
        everything = errors.copy() if dirty else None
        return Reference(errors[reference], peaks[reference], bool(held_out.any()), everything)
