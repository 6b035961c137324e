"""One fit, step by step: read, hold out, screen, train, measure."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state

from skad.detectors._features import Extractor
from skad.detectors._model import Model
from skad.detectors._plan import Design
from skad.detectors._pretrained import load_backbone
from skad.detectors._threshold import Reference
from skad.detectors.fitting._fingerprints import among
from skad.detectors.fitting._holdout import choose_holdout, holdout_size
from skad.detectors.fitting._identity import name_of_fit
from skad.detectors.fitting._intake import Intake
from skad.detectors.fitting._screening import without_suspects
from skad.detectors.fitting._shares import check_shares
from skad.detectors.fitting._trainer import Trainer
from skad.inputs import InputFormat, Rows, is_table
from skad.nn import Scorer
from skad.training import AutoencoderNet, Checkpoint, Team, pick_device


def fit_model(
    design: Design,
    source: Any,
    rows: Rows,
    groups: np.ndarray | None,
    previous: Model | None,
    history: list[dict[str, Any]],
) -> tuple[Model, Reference, AutoencoderNet]:
    """Train on `rows` of `source`, from scratch or from `previous`, which stays as it is."""
    needs_float64 = is_table(source) and design.image_shape is None
    device = pick_device(design.device, needs_float64=needs_float64, strict=True)
    team = Team.join(device)
    check_shares(team, source, rows, groups)
    n_held_out = holdout_size(len(rows), design)
    seed = team.gather(int(check_random_state(design.random_state).randint(2**31)))[0]

    with Intake(design, team) as intake, _without_autocast(device):
        intake.read(source, rows, previous.form if previous else None)
        if extractor := _extractor(design, intake.form, previous, device):
            intake.extract(extractor, device)
        backbone = extractor.backbone if extractor else None

        checkpoint = None
        if design.checkpoint_dir is not None:
            modules = [backbone, previous and previous.network]
            name = name_of_fit(design, (intake.digest, groups), seed, modules)
            checkpoint = Checkpoint(Path(design.checkpoint_dir, f"{name}.pt"), team)
        # A resumed fit takes its random choices from the one that was killed.
        choices = checkpoint.choices if checkpoint else {}
        seed = choices.setdefault("seed", seed)
        trainer = Trainer(design, design._plan(intake.samples.shape), intake, device, seed)

        known = previous.trained if previous else intake.prints[:0]
        trained = among(intake.prints, known)
        held_out = choose_holdout(n_held_out, trained, groups, design, np.random.default_rng(seed))
        if "used" not in choices:
            choices["used"] = without_suspects(trainer, ~held_out, design.contamination)

        scaler, network = trainer.go_on(previous) if previous else trainer.start(choices["used"])
        net = trainer.train(scaler, network, choices["used"], held_out, checkpoint, history)
        scorer = Scorer(backbone, scaler, network, trainer.plan.rule)
        reference = _reference(trainer, scorer, held_out)

    module = design.backbone if isinstance(design.backbone, torch.nn.Module) else None
    model = Model(
        intake.form,
        network,
        scorer,
        trained=np.sort(np.concatenate([known, intake.prints[~held_out & ~trained]])),
        user_backbone=previous.user_backbone if previous else module,
        extractor=extractor,
    )
    return model, reference, net


@contextmanager
def _without_autocast(device: torch.device) -> Iterator[None]:
    """The caller's would round the scaling and the errors."""
    with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
        yield


def _extractor(
    design: Design, form: InputFormat, previous: Model | None, device: torch.device
) -> Extractor | None:
    if previous:
        backbone = copy.deepcopy(previous.scorer.backbone)
    else:
        backbone = load_backbone(design.backbone, design.pooling, form)
    if backbone is None:
        return None
    return Extractor(backbone.to(device), design.precision == "bfloat16", design.memory)


def _reference(trainer: Trainer, scorer: Scorer, held_out: np.ndarray) -> Reference:
    normal, dirty = held_out if held_out.any() else ~held_out, trainer.design.contamination
    errors, peaks = trainer.measure(scorer, np.ones_like(normal) if dirty else normal).T
    everything = errors.copy() if dirty else None
    return Reference(errors[normal], peaks[normal], bool(held_out.any()), everything)
