"""One fit, step by step: read, split, screen, train, measure."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state

from skad.inputs import Rows, is_table
from skad.training._checkpoint import Checkpoint, name_of_fit
from skad.training._copies import among
from skad.training._device import pick_device
from skad.training._distributed import Processes
from skad.training._model import Model
from skad.training._net import AutoencoderNet
from skad.training._reading import TrainingData
from skad.training._split import Split, require_samples, split_rows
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


@dataclass
class Outcome:
    model: Model
    net: AutoencoderNet
    measures: np.ndarray  # of each row: its error and its heat map's peak, where they are known
    split: Split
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
    if changed := previous and [n for n, v in structure.items() if previous.structure.get(n) != v]:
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
        checkpoint = _checkpoint(recipe, data, groups, seed, previous)
        # A resumed fit takes its random choices from the one that was killed.
        choices = checkpoint.choices if checkpoint else {}
        trainer = Trainer(recipe, data, choices.setdefault("seed", seed), previous)
        warn_of_unused(recipe, trainer.plans, data.scorer.views)

        known = previous.trained if previous else data.prints[:0]
        split = split_rows(data, groups, known, n_reference, np.random.default_rng(trainer.seed))
        data.add_turns(split.training)
        trainer.weigh_views(split.training)
        if "used" not in choices:
            choices["used"] = trainer.without_suspects(split.training)
        used = choices["used"]
        epochs = trainer.n_epochs(used)

        if "folds" not in choices:
            choices["folds"] = _cross_fit(trainer, split, used, epochs, len(history))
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
    is_new = ~split.held_out & ~among(data.prints, known)
    model = Model(
        data.form,
        net.module_,
        scorer,
        structure,
        trained=np.sort(np.concatenate([known, data.prints[is_new]])),
        rows_recur=data.rows_recur,
        user_backbone=previous.user_backbone if previous else module,
    )
    return Outcome(model, net, measures, split, all_errors)


def structure_of(params: dict[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(params[name]).tolist() for name in _STRUCTURE if name in params}


def _checkpoint(
    recipe: Recipe, data: TrainingData, groups: np.ndarray | None, seed: int, previous: Model | None
) -> Checkpoint | None:
    if recipe.checkpoint_dir is None:
        return None
    extractor = data.scorer.extractor
    modules = [*extractor.backbones, previous.network] if previous else [*extractor.backbones]
    name = name_of_fit(recipe, (data.digest, groups, extractor.roi), seed, modules)
    return Checkpoint(Path(recipe.checkpoint_dir, f"{name}.pt"), data.processes)


def _cross_fit(
    trainer: Trainer, split: Split, used: np.ndarray, epochs: int, earlier_epochs: int
) -> tuple[np.ndarray, list[float]]:
    """Each fold's errors under a fit on the other rows, and the mean held-out loss by epoch."""
    if split.starts_over:
        trainer, epochs = replace(trainer, previous=None), earlier_epochs + epochs
    measures, curves = np.full((len(used), 2), np.nan), []
    for fold in split.folds:
        others = used & ~fold  # of which `contamination` may have left none
        scorer, net = trainer.train(others if others.any() else split.usable & ~fold, fold, epochs)
        measures[fold] = trainer.measure(scorer, fold)[fold]
        curves.append(net.history[:, "valid_loss"])
    return measures, np.mean(curves, axis=0).tolist() if curves else []
