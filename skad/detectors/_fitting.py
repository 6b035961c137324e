"""One fit, step by step: read, hold out, scale, train, measure."""

import copy
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state

from skad.detectors._features import Extractor
from skad.detectors._holdout import among, choose_holdout, holdout_size
from skad.detectors._identity import name_of_fit
from skad.detectors._intake import Intake
from skad.detectors._model import Model
from skad.detectors._plan import Design, Plan, chosen, make_schedule
from skad.detectors._pretrained import load_backbone
from skad.detectors._scaling import fit_scaler
from skad.detectors._threshold import Reference
from skad.inputs import InputFormat, Rows, Samples, Spool, is_table
from skad.nn import Autoencoder, Scaler, Scorer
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
            features, plan = intake.samples, design._plan(intake.samples.shape)

            seed, checkpoint = self._seed_and_checkpoint((intake.digest, groups))
            known = previous.trained if previous else intake.prints[:0]
            trained = among(intake.prints, known)
            held_out = choose_holdout(n_held_out, trained, groups, np.random.default_rng(seed))
            if any(team.gather(held_out[team.share].all())):
                raise ValueError(f"There are too few samples for {team.size} processes.")

            scaler, network = self._starting_point(plan, intake, held_out, seed)
            schedule = make_schedule(design, plan, int((~held_out).sum()), self.device)
            net = make_net(
                network,
                design._make_loss(plan.objective),
                schedule,
                device=self.device,
                seed=seed,
                team=team,
                callbacks=design.callbacks or (),
                checkpoint=checkpoint,
                history=history,
                verbose=design.verbose,
            )
            epochs = schedule.epochs - (checkpoint.n_epochs if checkpoint else 0)
            net.train(*self._batches(plan, schedule, features, scaler, held_out, seed), epochs)

            module = design.backbone if isinstance(design.backbone, torch.nn.Module) else None
            model = Model(
                intake.form,
                network,
                Scorer(extractor.backbone if extractor else None, scaler, network, plan.rule),
                trained=np.sort(np.concatenate([known, intake.prints[~held_out & ~trained]])),
                user_backbone=previous.user_backbone if previous else module,
                extractor=extractor,
            )
            return model, self._reference(model, features, held_out), net

    def _extractor(self, form: InputFormat) -> Extractor | None:
        design = self.design
        if self.previous:
            backbone = copy.deepcopy(self.previous.scorer.backbone)
        else:
            backbone = load_backbone(design.backbone, design.pooling, form)
        if backbone is None:
            return None
        return Extractor(backbone.to(self.device), design.precision == "bfloat16", design.memory)

    def _seed_and_checkpoint(self, data: Any) -> tuple[int, Checkpoint | None]:
        """A resumed fit takes the seed of the one that was killed, and so its split."""
        design = self.design
        seed = self.team.gather(int(check_random_state(design.random_state).randint(2**31)))[0]
        if design.checkpoint_dir is None:
            return seed, None
        name = name_of_fit(design, data, seed, self.previous.network if self.previous else None)
        checkpoint = Checkpoint(Path(design.checkpoint_dir, f"{name}.pt"), seed, self.team)
        return checkpoint.seed, checkpoint

    def _starting_point(
        self, plan: Plan, intake: Intake, held_out: np.ndarray, seed: int
    ) -> tuple[Scaler, Autoencoder]:
        previous = self.previous
        if previous is None:
            rows = np.flatnonzero(~held_out[self.team.share])
            scaler = fit_scaler(plan, intake.form, intake.samples, rows, self.team)
            generator = torch.Generator().manual_seed(seed)
            network = self.design._make_network(plan.architecture, generator)
        elif (plan.architecture, plan.rule) == (
            previous.network.architecture,
            previous.scorer.rule,
        ):
            scaler, network = copy.deepcopy((previous.scorer.scaler, previous.network))
        else:
            raise ValueError(
                "warm_start cannot change the network, error or pooling: the parameters ask for "
                f"{plan.architecture} and {plan.rule}, but the detector has "
                f"{previous.network.architecture} and {previous.scorer.rule}."
            )
        return scaler.to(self.device), network.to(self.device)

    def _batches(
        self,
        plan: Plan,
        schedule: Schedule,
        features: Samples,
        scaler: Scaler,
        held_out: np.ndarray,
        seed: int,
    ) -> tuple[Batches, Batches | None]:
        rows, valid_rows = (np.flatnonzero(side[self.team.share]) for side in (~held_out, held_out))
        if self.team.size > 1:  # all must take the same number of steps, however few rows they have
            rows = np.resize(rows, max(len(rows), 2 * schedule.n_batches))
        batches = Batches
        if plan.architecture.kind == "local":
            assert isinstance(features, Spool)
            batches, features = PositionBatches, features.positions()
        dtype = torch.bfloat16 if schedule.bfloat16 else torch.float32
        feed = Feed(features, scaler, dtype, n_samples=len(held_out[self.team.share]))
        train = batches(feed, rows, schedule.n_batches, schedule.noise, seed)
        valid = batches(feed, valid_rows, math.ceil(len(valid_rows) / schedule.batch_size))
        return train, valid if held_out.any() else None

    def _reference(self, model: Model, features: Samples, held_out: np.ndarray) -> Reference:
        reference = held_out if held_out.any() else ~held_out
        wanted = np.ones_like(reference) if self.design.contamination else reference
        mine = np.full((len(features), 2), np.nan)
        if len(rows := np.flatnonzero(wanted[self.team.share])):
            mine[rows] = model.apply(lambda x: model.measure(x.to(self.device)), features, rows)
        errors, peaks = self.team.interleave(mine).T
        everything = errors.copy() if self.design.contamination else None
        return Reference(errors[reference], peaks[reference], bool(held_out.any()), everything)
