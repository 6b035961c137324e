"""One fit: read, make folds, score out of fold, train the detector's own views, and combine."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state

from skad._parameters import defining_parameters
from skad.inputs import Rows, is_table
from skad.scoring import Reference, Rule, Scorer
from skad.training._advice import warn_of_counters, warn_of_unused
from skad.training._checkpoint import Checkpoint, checkpoint_path
from skad.training._combining import Scores, combine
from skad.training._cross_fitting import cross_fit, final_rows, raise_to_final_errors, screen
from skad.training._device import pick_device
from skad.training._distributed import Processes
from skad.training._model import Model
from skad.training._net import AutoencoderNet
from skad.training._preparation import augment, complete_formula, prepare
from skad.training._reading import Reader, Survey
from skad.training._structure import Labels, find_structure
from skad.training._trainer import FinalFit, Hooks, Trainer
from skad.training._warm_start import EarlierFit, WarmTrainer


@dataclass(frozen=True)
class Outcome:
    """What a fit gives.

    Attributes
    ----------
    model : Model
    net : AutoencoderNet
    reference : Reference
    scores : Scores
    is_isolated : ndarray
        The normal rows that are like no others.
    """

    model: Model
    net: AutoencoderNet
    reference: Reference
    scores: Scores
    is_isolated: np.ndarray


def fit_model(
    params: Hooks,
    source: Any,
    normal: Rows,
    anomalies: Rows,
    labels: Labels,
    earlier: EarlierFit | None,
) -> Outcome:
    """Fit a detector's model.

    Parameters
    ----------
    params : Hooks
    source : array, sparse rows or Pictures
        The opened input.
    normal, anomalies : ndarray
        The rows to train on, and those of known anomalies to learn from.
    labels : Labels
        Of the normal rows.
    earlier : EarlierFit, optional
        What a warm start goes on from.
    """
    needs_float64 = is_table(source) and params.image_shape is None
    device = pick_device(params.device, needs_float64=needs_float64, strict=True)
    processes = Processes.join(device)
    processes.check_shares(source, normal, labels.groups)
    Rule.of(params).require(len(normal))  # before any reading
    seed = processes.agree(int(check_random_state(params.random_state).randint(2**31)))

    with Reader(params, processes, device) as reader:
        # Read the input, choose its views, and extract their features.
        survey, recipe, store = prepare(reader, source, normal, anomalies, earlier)
        warn_of_counters(params, store)
        modules = [store.extractor.networks, *([earlier.model.ensemble] if earlier else [])]
        data = survey.digest, vars(labels), store.extractor.roi
        checkpoint = Checkpoint(checkpoint_path(params, data, seed, modules), processes)
        seed = checkpoint.remember("seed", lambda: seed)

        # Make folds, with each source in one of them.
        structure = processes.agree(find_structure(recipe, store, labels, seed))
        is_seen, starts_over = np.zeros(len(normal), bool), False
        if earlier:
            is_seen, starts_over = earlier.seen_rows(survey.fingerprints, params)
        can_set_threshold = ~is_seen & ~labels.reviewed
        split = recipe.splitting.split(
            params, structure.groups, structure.products, can_set_threshold, seed, starts_over
        )
        usable = ~split.held_out & ~structure.is_isolated
        augment(reader, store, survey, recipe, usable)
        recipe = complete_formula(recipe, store, survey, structure, usable)

        fresh = Trainer(params, recipe, store, structure, processes, seed, int(usable.sum()))
        trainer = WarmTrainer.after(earlier.model, fresh, survey.fingerprints) if earlier else fresh
        warn_of_unused(params, recipe, trainer.plans, store.extractor)
        history = earlier.history if earlier else []
        epochs = trainer.n_epochs

        # Score each fold under a throwaway fit on the others.
        trainable = checkpoint.remember("screened", lambda: screen(fresh, split, usable, epochs))
        folds = None
        if split.folds:
            fold_trainer = fresh if starts_over else trainer
            fold_epochs = len(history) + epochs if starts_over else epochs
            folds = checkpoint.remember(
                "folds", lambda: cross_fit(fold_trainer, split, trainable, fold_epochs)
            )
            trainable = final_rows(trainer, folds.measurements, split, usable, labels.reviewed)

        # Fit the detector's own views.
        scorer, net = trainer.train(
            np.flatnonzero(trainable),
            epochs,
            scale_by=np.flatnonzero(trainable if params.contamination else usable),
            validate_on=np.flatnonzero(split.held_out),
            final=FinalFit(history, folds.valid_losses[-epochs:] if folds else [], checkpoint),
        )
        if folds:
            is_trained = trainable & split.reference
            measured = raise_to_final_errors(folds.measurements, trainer, scorer, is_trained)
        else:
            measured = trainer.measure(scorer, np.arange(store.n_samples))

        # Put the errors on one scale, and keep the scores that set the threshold.
        formula, reference, scores = combine(trainer, measured, split)
        scorer = replace(scorer, formula=formula.to(device))
        if params.contamination:  # the threshold is then a quantile of the final views' scores
            own = formula.scores(trainer.measure(scorer, np.arange(len(normal))))
            reference = replace(reference, all_errors=own.double().numpy())

    model = _model(params, survey, scorer, ~split.held_out, earlier)
    return Outcome(model, net, reference, scores, structure.is_isolated)


def _model(
    params: Hooks,
    survey: Survey,
    scorer: Scorer,
    is_trained: np.ndarray,
    earlier: EarlierFit | None,
) -> Model:
    module = params.backbone if isinstance(params.backbone, torch.nn.Module) else None
    trained = np.sort(survey.fingerprints[is_trained])
    model = Model(survey.form, scorer, defining_parameters(params), trained, module)
    return earlier.continued_as(model) if earlier else model
