"""Going on from an earlier fit."""

import copy
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from skad._parameters import Parameters, changed_parameters, sparsity_of
from skad._warn import warn
from skad.choosing import Views
from skad.inputs import Rows
from skad.nn import Autoencoder, Dictionary
from skad.recipes import FEWEST_NEW, QUALITY_CHECK
from skad.scoring import ViewRecipe
from skad.training._model import Model
from skad.training._trainer import Trainer

_KEPT = ("backbone", "image_size", "image_shape", "roi")  # a warm start ignores changes to these
_FREE = ("sparsity", "use_anomalies")  # which a warm start may change


@dataclass(frozen=True)
class EarlierFit:
    """What a warm start goes on from. It stays as it is.

    Attributes
    ----------
    model : Model
    history : list of dict
    n_reference : int
        How many scores set its threshold.
    """

    model: Model
    history: list[dict[str, Any]]
    n_reference: int

    def check(self, params: Parameters) -> None:
        """Name the parameters that have changed, but cannot."""
        changed = changed_parameters(params, self.model.fitted_with)
        fixed = [name for name in changed if name not in _KEPT + _FREE]
        if fixed:
            raise ValueError(f"warm_start cannot change the network or its score: {fixed} changed.")
        kept = [name for name in changed if name in _KEPT]
        if kept:
            warn(f"warm_start keeps the first fit's {kept}. To change them, fit afresh.")

    def continued_as(self, new: Model) -> Model:
        """The `new` model, with what it keeps of this one."""
        old = self.model
        changeable = {name: new.fitted_with[name] for name in _FREE if name in new.fitted_with}
        trained = np.r_[old.trained, new.trained[~old.has_trained_on(new.trained)]]
        fitted_with = {**old.fitted_with, **changeable}
        return Model(new.form, new.scorer, fitted_with, np.sort(trained), old.user_backbone)

    def views(self) -> Views:
        """Its views with their scalers, and its formula without what was learned."""
        scorer = self.model.scorer
        quality = scorer.formula.quality and QUALITY_CHECK
        formula = replace(
            scorer.formula, quality=quality, products=None, combination=None, known=None
        )
        views = {name: view.parts for name, view in scorer.views.items()}
        return views, formula

    def seen_rows(self, prints: np.ndarray, params: Parameters) -> tuple[np.ndarray, bool]:
        """The rows that cannot set the threshold, and whether the folds start from scratch.

        They do if too few rows are new but all the earlier ones are at hand, and then any row can.
        """
        is_seen = self.model.has_trained_on(prints)
        n_new = int((~is_seen).sum())
        n_needed = min(self.n_reference, FEWEST_NEW) if params.validation_fraction == "auto" else 0
        if n_new >= n_needed:
            return is_seen, False
        if np.isin(self.model.trained, prints).all():
            return np.zeros_like(is_seen), True
        raise ValueError(
            f"The detector has already trained on {is_seen.sum()} of these {len(is_seen)} samples, "
            f"and its threshold needs {n_needed} that it has not. Add new ones, or pass all of its "
            "earlier samples too."
        )


@dataclass
class WarmTrainer(Trainer):
    """Starts from the networks of an `earlier` model. `is_new` marks the rows that it lacks."""

    earlier: Model
    is_new: np.ndarray

    @classmethod
    def after(cls, earlier: Model, trainer: Trainer, prints: np.ndarray) -> WarmTrainer:
        """One like `trainer`, for normal rows that have these fingerprints."""
        given = {
            field.name: getattr(trainer, field.name) for field in fields(trainer) if field.init
        }
        return cls(**given, earlier=earlier, is_new=~earlier.has_trained_on(prints))

    def start_networks(self, recipes: dict[str, ViewRecipe], rows: Rows) -> dict[str, Autoencoder]:
        networks = {}
        for name, plan in self.plans.items():
            network = copy.deepcopy(self.earlier.scorer.views[name].network).to(self.store.device)
            old, new = network.architecture, plan.architecture
            if old.n_active and not self.sparsity:
                raise ValueError("warm_start cannot make a sparse code dense: sparsity is 0.")
            if old.locality:
                network.architecture = replace(old, locality=new.locality, n_active=new.n_active)
            # Atoms move only a little, so new rows need atoms of their own.
            if isinstance(network, Dictionary) and self.is_new[rows].any():
                self.start_from(network, name, recipes[name], rows[self.is_new[rows]])
            networks[name] = network
        return networks

    @property
    def sparsity(self) -> float:
        return sparsity_of(self.hooks, self.store.form.is_table)
