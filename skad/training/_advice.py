"""What `fit` tells the user about the parameters and the data."""

import os
from typing import Any

import numpy as np

from skad._parameters import Parameters
from skad._warn import warn
from skad.choosing import Recipe
from skad.features import SUMMARY, Extractor
from skad.inputs import Frame, Pictures, Rows
from skad.nn import Plan
from skad.scoring import ImageError, PositionError, RowError, inlier_weights
from skad.training._reading import FeatureStore

_MOST_NAMED = 10
_FEWEST_STEPS = 15  # in one direction, that are not chance


def warn_of_unused(
    params: Parameters, recipe: Recipe, plans: dict[str, Plan], extractor: Extractor
) -> None:
    """Name each parameter that was given, but that no view has a use for."""
    errors = [view.error for view in recipe.views.values()]
    networks = [plan.architecture for plan in plans.values()]
    is_table = any(isinstance(error, RowError) for error in errors)
    if is_table and not isinstance(params.image_size, str):
        warn("image_size has no effect on a table.")
    if is_table and params.roi is not None:
        warn("roi has no effect on a table.")
    if params.memory is not None and not extractor.is_pretrained:
        warn("memory caches a backbone's features, so it has no effect without one.")
    if not isinstance(params.channels, str) and all(n.is_dictionary for n in networks):
        warn("channels has no effect on a dictionary. sparsity=0 gives a network.")
    has_refinements = any(isinstance(e, ImageError | PositionError | RowError) for e in errors)
    if params.error != "auto" and not has_refinements:
        warn("error has no effect on pooled features.")
    has_kernel = any(len(n.shape) == 3 and not n.is_dictionary for n in networks)
    if networks[0].asymmetric and not has_kernel:
        warn(
            "There is no kernel to make asymmetric, so the network is dense. Flat images need "
            "image_shape, and a backbone needs pooling='auto' and sparsity=0."
        )


def warn_of_counters(params: Parameters, store: FeatureStore) -> None:
    """Name the numeric columns of a table that only count up or down."""
    if not store.form.is_table:
        return
    rows = store.training_set(SUMMARY, np.arange(store.n_normal), 0).sample(512).double().numpy()
    if np.isnan(rows).all():
        raise ValueError("X holds nothing but NaN.")
    steps = np.diff(rows, axis=0)
    n_up, n_down = (steps > 0).sum(0), (steps < 0).sum(0)
    is_counter = (n_up * n_down == 0) & (n_up + n_down >= _FEWEST_STEPS)
    is_counter &= np.array(store.form.n_levels) == 0
    names = store.form.schema.names if store.form.schema else range(rows.shape[1])
    counters = [names[at] for at in np.flatnonzero(is_counter)]
    if counters:
        warn(
            f"These columns only count up or down: {counters[:_MOST_NAMED]}. If one is an index or "
            "a time, drop it, or all later rows will be flagged."
        )


def warn_of_wrong_images(
    source: Any, rows: Rows, scores: np.ndarray, is_isolated: np.ndarray | bool = False
) -> None:
    """Name those of the normal `rows` of `source` whose `scores` lie far out, the worst first."""
    is_wrong = (inlier_weights(scores) == 0) | is_isolated
    rows = rows[is_wrong][np.argsort(-scores[is_wrong], kind="stable")]
    if not len(rows):
        return
    names = ", ".join(_name_of(source, row) for row in rows[:_MOST_NAMED])
    more = ", …" if len(rows) > _MOST_NAMED else ""
    warn(f"{len(rows)} of the normal images look wrong, the worst first: {names}{more}.")


def _name_of(source: Any, row: int) -> str:
    is_listed = isinstance(source, Pictures) and isinstance(source.items, list)
    item = source.items[row] if is_listed else None
    if isinstance(item, Frame):
        return f"frame {item.index} of {os.fspath(item.path)!r}"
    return repr(os.fspath(item)) if isinstance(item, str | os.PathLike) else f"row {row}"
