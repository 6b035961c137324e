"""One fit, step by step: read, split, screen, train, measure."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state

from skad.inputs import Rows, is_table
from skad.training._checkpoint import Checkpoint, name_of_fit
from skad.training._copies import among, find_originals, recur_by_chance
from skad.training._device import pick_device
from skad.training._distributed import Processes
from skad.training._model import Model
from skad.training._net import AutoencoderNet
from skad.training._outliers import far_from_the_rest
from skad.training._reading import TrainingData
from skad.training._split import Split, choose_split, require_samples
from skad.training._trainer import Recipe, Trainer
from skad.views import warn_of_unused

_STRUCTURE = (
    "latent_dim",
    "channels",
    "pooling",
    "error",
    "preset",
    "n_hypotheses",
    "asymmetric",
    "loss",
)
_ENOUGH_TO_GO_ON = 20


@dataclass
class Outcome:
    model: Model
    net: AutoencoderNet
    measures: np.ndarray  # of each row: its error and its heat map's peak, where they are known
    split: Split
    outliers: np.ndarray  # the rows that were left out of everything
    all_errors: np.ndarray | None  # by the final network, under `contamination`


def fit_model(
    recipe: Recipe,
    source: Any,
    rows: Rows,
    groups: np.ndarray | None,
    previous: Model | None,
    history: list[dict[str, Any]],
    n_reference: int,
) -> Outcome:
    """Train on `rows` of `source`, from scratch or from `previous`, which stays as it is.

    `history` and `n_reference`, the number of errors behind its threshold, are of `previous`.
    """
    structure = structure_of(vars(recipe))
    if previous and (
        changed := [n for n, v in structure.items() if previous.structure.get(n) != v]
    ):
        raise ValueError(f"warm_start cannot change the network or its score: {changed} changed.")
    needs_float64 = is_table(source) and recipe.image_shape is None
    device = pick_device(recipe.device, needs_float64=needs_float64, strict=True)
    processes = Processes.join(device)
    processes.check_shares(source, rows, groups)
    require_samples(len(rows), recipe.false_alarm_rate)  # before any reading
    seed = processes.gather(int(check_random_state(recipe.random_state).randint(2**31)))[0]

    with TrainingData(recipe, processes, device) as data:
        for kind in ("cpu", device.type):  # the caller's would round the scaling and the errors
            data.enter_context(torch.autocast(kind, enabled=False))
        data.read(source, rows, previous)
        checkpoint = None
        if recipe.checkpoint_dir is not None:
            modules = [*data.scorer.extractor.backbones, *[previous.network if previous else None]]
            content = data.digest, groups, data.scorer.extractor.roi
            name = name_of_fit(recipe, content, seed, [m for m in modules if m is not None])
            checkpoint = Checkpoint(Path(recipe.checkpoint_dir, f"{name}.pt"), processes)
        # A resumed fit takes its random choices from the one that was killed.
        choices = checkpoint.choices if checkpoint else {}
        trainer = Trainer(recipe, data, choices.setdefault("seed", seed), previous)
        warn_of_unused(recipe, trainer.plans, data.scorer.views)

        has_frames = data.scorer.views[0].has_frames
        outliers = far_from_the_rest(data.thumbnails) if has_frames else np.zeros(len(rows), bool)
        rows_recur = not has_frames and recur_by_chance(data.thumbnails)
        known = previous.trained if previous else data.prints[:0]
        trained = among(data.prints, known)
        originals = np.arange(len(rows))
        if not rows_recur:
            # In a table, a gap also surrounds the rows that merely share their categories.
            reach = 0 if groups is not None else np.inf if has_frames else 0.5
            originals = find_originals(data.prints, data.thumbnails, reach)
        least = min(n_reference, _ENOUGH_TO_GO_ON) if recipe.validation_fraction == "auto" else 0
        # With all the earlier rows at hand, folds can start from scratch and need no new ones.
        starts_over = (~trained).sum() < least and trained.sum() == len(known)
        rng = np.random.default_rng(trainer.seed)
        spent = trained & (not starts_over)
        split = choose_split(recipe, ~outliers, originals, groups, spent, least, rng, starts_over)
        trainer.weigh_views(~split.held_out & ~outliers)
        if "used" not in choices:
            choices["used"] = trainer.without_suspects(~split.held_out & ~outliers)
        used = choices["used"]
        epochs = trainer.n_epochs(used)

        if "folds" not in choices:
            folds = replace(trainer, previous=None) if starts_over else trainer
            choices["folds"] = _cross_fit(folds, split, used, epochs + starts_over * len(history))
        measures, valid_losses = choices["folds"]
        scorer, net = trainer.train(
            used,
            split.held_out,
            epochs,
            is_final=True,
            checkpoint=checkpoint,
            history=history,
            valid_losses=valid_losses[-epochs:],
        )
        if not split.folds:
            measures = trainer.measure(scorer, split.reference)
        everything = np.ones_like(used)
        all_errors = trainer.measure(scorer, everything)[:, 0] if recipe.contamination else None

    module = recipe.backbone if isinstance(recipe.backbone, torch.nn.Module) else None
    model = Model(
        data.form,
        net.module_,
        scorer,
        structure,
        trained=np.sort(np.concatenate([known, data.prints[~split.held_out & ~trained]])),
        rows_recur=rows_recur,
        user_backbone=previous.user_backbone if previous else module,
    )
    return Outcome(model, net, measures, split, outliers, all_errors)


def structure_of(params: dict[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(params[name]).tolist() for name in _STRUCTURE if name in params}


def _cross_fit(
    trainer: Trainer, split: Split, used: np.ndarray, epochs: int
) -> tuple[np.ndarray, list[float]]:
    """Each fold's errors under a fit on the other rows, and the mean held-out loss by epoch."""
    measures, curves = np.full((len(used), 2), np.nan), []
    for fold in split.folds:
        scorer, net = trainer.train(used & ~fold if (used & ~fold).any() else ~fold, fold, epochs)
        measures[fold] = trainer.measure(scorer, fold)[fold]
        curves.append(net.history[:, "valid_loss"])
    return measures, np.mean(curves, axis=0).tolist() if curves else []
