"""Building, training and measuring the views of one fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from skorch.callbacks import LRScheduler

from skad._parameters import Parameters, chosen, named_callbacks, sparsity_of
from skad.choosing import Recipe
from skad.features import Scaler, TrainingSet
from skad.inputs import InputFormat, Rows, chunk_length
from skad.nn import Architecture, Autoencoder, Ensemble, Loss, Objective, Plan
from skad.recipes import MOST_CODED, MOST_VALIDATED
from skad.scoring import Formula, Measurements, Scorer, View, ViewRecipe
from skad.training._batches import Batches, ScaledRows
from skad.training._callbacks import EpochLoss, Schedule
from skad.training._checkpoint import Checkpoint
from skad.training._device import has_bfloat16
from skad.training._distributed import Processes
from skad.training._net import AutoencoderNet, make_net, own_copies
from skad.training._reading import FeatureStore
from skad.training._structure import Structure

_NO_ROWS = np.arange(0)


class Hooks(Parameters):
    """Parameters, and the three methods in which one detector differs from another."""

    def _customise(self, plan: Plan) -> Plan:
        """Change a view's `plan`, which already has the shared parameters."""
        return plan

    def _make_network(
        self, view: ViewRecipe, architecture: Architecture, generator: torch.Generator
    ) -> Autoencoder:
        """Build the network of a `view`, also when a saved detector is opened.

        Parameters
        ----------
        view : ViewRecipe
        architecture : Architecture
            From the result of `_customise`.
        generator : torch.Generator
            The only source of randomness that it may use.
        """
        return view.make_network(architecture, generator)

    def _make_loss(self, objective: Objective) -> Loss:
        """Build the loss of a view, from the `objective` in the result of `_customise`."""
        return Loss(objective)

    def _plan(self, view: ViewRecipe, shape: tuple[int, ...], form: InputFormat) -> Plan:
        """The plan of a `view` whose network takes rows of `shape`."""
        plan = view.plan.with_network(shape=shape)
        return self._customise(plan.with_parameters(self, sparsity_of(self, form.is_table)))


@dataclass(frozen=True)
class FinalFit:
    """What the fit of the detector's own networks has, and throwaway fits do not.

    Attributes
    ----------
    history : list of dict
        Of earlier fits.
    valid_losses : list of float
        Of a fold, by epoch, to record where no samples are held out.
    checkpoint : Checkpoint
    """

    history: Sequence[dict[str, Any]]
    valid_losses: Sequence[float]
    checkpoint: Checkpoint


@dataclass
class Trainer:
    """Fits all the views on any rows of a `FeatureStore`.

    Each fit takes as many steps as one on `n_samples` would, so that their errors can be compared.
    """

    hooks: Hooks
    recipe: Recipe
    store: FeatureStore
    structure: Structure
    processes: Processes
    seed: int
    n_samples: int
    plans: dict[str, Plan] = field(init=False)

    def __post_init__(self) -> None:
        self.plans = {}
        for name in main_first(self.recipe.views, self.formula):
            recipe, form = self.recipe.views[name], self.store.form
            shape = recipe.scaling.output_shape(self.store.features[name].shape, form)
            plan = self.hooks._plan(recipe, recipe.sampling.row_shape(shape), form)
            if not isinstance(self.hooks.batch_size, str):  # which counts samples
                batch_size = plan.batch_size * recipe.sampling.rows_per_sample(shape)
                plan = replace(plan, batch_size=batch_size)
            self.plans[name] = plan

    @property
    def formula(self) -> Formula:
        return self.recipe.formula

    @property
    def n_epochs(self) -> int:
        plan = self.plans[self.formula.main_view]
        steps = min(plan.steps, plan.step_growth * math.sqrt(self._n_augmented))
        enough = min(max(round(steps / self._n_batches), 1), plan.most_epochs)
        return int(chosen(self.hooks.max_epochs, enough))

    def train(
        self,
        rows: Rows,
        epochs: int,
        *,
        scale_by: Rows | None = None,
        validate_on: Rows = _NO_ROWS,
        final: FinalFit | None = None,
    ) -> tuple[Scorer, AutoencoderNet]:
        """Fit the views on `rows`.

        Parameters
        ----------
        rows : ndarray
        epochs : int
        scale_by : ndarray, optional
            Other rows for the scalers to learn from.
        validate_on : ndarray
            Rows whose loss to record.
        final : FinalFit, optional
            Only a fit that has one is seen by the user's callbacks.
        """
        recipes = self._with_scalers(rows if scale_by is None else scale_by)
        networks = self.start_networks(recipes, rows)
        ensemble = Ensemble(list(networks.values()))
        self.processes.follow_the_first(ensemble)
        history = final.history if final else []
        net = net_of(
            self.hooks, list(self.plans.values()), ensemble, history, self._callbacks(final)
        )
        net.max_epochs = epochs
        net.bfloat16 = self._trains_in_bfloat16()
        batches = self._batches(recipes, rows, validate_on, net.bfloat16)
        n_done = final.checkpoint.n_epochs if final else 0
        net.train(batches, epochs - n_done, is_distributed=self.processes.size > 1)
        self.processes.follow_the_first(ensemble)  # batch norm's statistics differ
        return self._scorer(recipes, networks, rows), net

    def untrained(self, rows: Rows) -> Scorer:
        """Views whose networks know nothing, so that their errors are distances from the mean."""
        recipes = self._with_scalers(rows)
        return self._scorer(recipes, self._new_networks(recipes), rows)

    def measure(self, scorer: Scorer, rows: Rows) -> Measurements:
        """The measurements of `rows`, with the peaks of their heat maps."""
        stores = {name: self.store.features[name] for name in scorer.features}
        step = min(chunk_length(samples.shape) for samples in stores.values())

        @torch.inference_mode()
        def measure_chunk(chunk: Rows) -> Measurements:
            features = {name: own.read(chunk).to(self.store.device) for name, own in stores.items()}
            return scorer.measure(features, with_heat=True).with_peaks()

        def measure_share(share: Rows) -> Measurements:
            chunks = np.split(share, range(step, len(share), step))
            return Measurements.concatenate(map(measure_chunk, chunks))

        shares = np.array_split(rows, min(self.processes.size, len(rows)))
        return Measurements.concatenate(self.processes.map(measure_share, shares))

    def start_networks(self, recipes: dict[str, ViewRecipe], rows: Rows) -> dict[str, Autoencoder]:
        """The networks before their training on `rows`."""
        networks = self._new_networks(recipes)
        for name, network in networks.items():
            self.start_from(network, name, recipes[name], rows)
        return networks

    def start_from(self, network: Autoencoder, name: str, recipe: ViewRecipe, rows: Rows) -> None:
        """Let the network of a view take its first weights or atoms from `rows`, if it does so."""
        plan, architecture = self.plans[name], network.architecture
        if not (plan.n_starting_rows and architecture.n_active and not architecture.channels):
            return
        growth = max(architecture.latent_dim / recipe.plan.architecture.latent_dim, 1)
        data, count = self._data(name, rows), round(plan.n_starting_rows * growth)
        samples, scale = recipe.sampling.rows(data, _scaler_of(recipe), count)
        scaled = scale(samples.read(np.arange(len(samples))).to(data.device)).cpu()
        network.start_from(scaled.float(), torch.Generator().manual_seed(self.seed))

    def _new_networks(self, recipes: dict[str, ViewRecipe]) -> dict[str, Autoencoder]:
        generator = torch.Generator().manual_seed(self.seed)
        return {
            name: self.hooks._make_network(recipes[name], plan.architecture, generator).to(
                self.store.device
            )
            for name, plan in self.plans.items()
        }

    def _with_scalers(self, rows: Rows) -> dict[str, ViewRecipe]:
        recipes, scalers = {}, {}
        for name, recipe in self.recipe.views.items():
            key = recipe.features, recipe.scaling  # which two views may share
            if key not in scalers:
                is_bounded = self.plans[name].architecture.bounded
                scalers[key] = recipe.scaling.fit(self._data(name, rows), is_bounded)
            recipes[name] = replace(recipe, scaling=scalers[key].to(self.store.device))
        return recipes

    @torch.no_grad()
    def _scorer(
        self, recipes: dict[str, ViewRecipe], networks: dict[str, Autoencoder], rows: Rows
    ) -> Scorer:
        views = {}
        for name, network in networks.items():
            data, scaler = self._data(name, rows), _scaler_of(recipes[name])
            scaled = (scaler(chunk.to(data.device)) for chunk in data.chunks(MOST_CODED))
            network.finish(scaled, torch.Generator().manual_seed(self.seed))
            views[name] = View.fit(recipes[name], network, data)
        return Scorer(self.store.extractor, views, self.formula.to(self.store.device))

    def _callbacks(self, final: FinalFit | None) -> list[Any]:
        hooks = self.hooks
        anneal = self.plans[self.formula.main_view].anneal
        is_shown = hooks.verbose and self.processes.rank == 0
        if final is None:
            title = "Training a fold" if is_shown else None
            return [Schedule(0, anneal, title), EpochLoss(self.processes, [])]
        theirs = own_copies(hooks.callbacks or (), is_warm=bool(final.history))
        has_scheduler = any(isinstance(each, LRScheduler) for _, each in named_callbacks(theirs))
        n_done = final.checkpoint.n_epochs
        return [
            Schedule(n_done, anneal and not has_scheduler, "Training" if is_shown else None),
            EpochLoss(self.processes, list(final.valid_losses[n_done:])),
            *theirs,
            *final.checkpoint.callbacks,
        ]

    def _trains_in_bfloat16(self) -> bool:
        # On a small network, the casts cost more than they save.
        is_large = math.prod(self.plans[self.formula.main_view].architecture.shape) >= 256
        is_wanted = self.hooks.precision == "bfloat16" or (
            self.hooks.precision == "auto" and is_large
        )
        return is_wanted and has_bfloat16(self.store.device)

    def _n_rows(self, name: str, n_samples: int) -> int:
        return self.recipe.views[name].sampling.n_rows(n_samples, self.store.features[name].shape)

    @property
    def _n_augmented(self) -> int:
        n_copies = len(self.store.features[self.formula.main_view]) // self.store.n_samples
        return self.n_samples * n_copies

    @property
    def _n_batches(self) -> int:
        main = self.formula.main_view
        plan, n_rows = self.plans[main], self._n_rows(main, self._n_augmented)
        count = math.ceil(n_rows / plan.batch_size)
        return max(1, min(count, n_rows // 2)) if plan.architecture.batch_norm else count

    def _batches(
        self, recipes: dict[str, ViewRecipe], rows: Rows, validate_on: Rows, bfloat16: bool
    ) -> Batches:
        dtype = torch.bfloat16 if bfloat16 else torch.float32
        plans = {name: plan for name, plan in self.plans.items() if plan.steps}
        members = [list(self.plans).index(name) for name in plans]
        sizes = [math.ceil(plan.batch_size / self.processes.size) for plan in plans.values()]

        def scaled(name: str, data: TrainingSet, most: float, share: slice) -> ScaledRows:
            count = int(min(self._n_rows(name, len(data)), most))
            own = recipes[name].sampling.rows(data, _scaler_of(recipes[name]), count)
            return ScaledRows(own, share, data.device, dtype)

        share = self.processes.share
        training = [scaled(name, self._data(name, rows), math.inf, share) for name in plans]
        seed = self.seed, self.processes.rank
        batches = Batches(training, members, sizes, self._n_batches, [*plans.values()], seed)
        if len(validate_on):
            sets = {name: self.store.training_set(name, validate_on, self.seed) for name in plans}
            valid = [scaled(name, data, MOST_VALIDATED, slice(None)) for name, data in sets.items()]
            batches.valid = Batches(valid, members, sizes, math.ceil(len(valid[0]) / sizes[0]))
        return batches

    def _data(self, name: str, rows: Rows) -> TrainingSet:
        """The features of the view `name`, with each product's fair share."""
        rows = self.structure.balanced(rows)
        return self.store.training_set(name, rows, self.seed, True)


def _scaler_of(recipe: ViewRecipe) -> Scaler:
    assert isinstance(recipe.scaling, Scaler)
    return recipe.scaling


def main_first(views: dict[str, Any], formula: Formula) -> list[str]:
    """The names of `views` in the order of the networks in `net_`, which shows the first."""
    return sorted(views, key=lambda name: name != formula.main_view)


def net_of(
    hooks: Hooks,
    plans: Sequence[Plan],
    ensemble: Ensemble,
    history: Sequence[dict[str, Any]],
    callbacks: Sequence[Any] = (),
) -> AutoencoderNet:
    """A net with the weights of `ensemble`, and a new optimiser."""
    return make_net(
        history,
        callbacks,
        module=ensemble,
        criterion=torch.nn.ModuleList(hooks._make_loss(plan.objective) for plan in plans),
        lr=plans[0].lr,
        max_epochs=len(history),
        batch_size=plans[0].batch_size,
        device=str(next(ensemble.parameters()).device),
        verbose=hooks.verbose,
    )
