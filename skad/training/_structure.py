"""What the training samples are to each other: their products, their sources, their outliers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from skad._warn import warn
from skad.choosing import Recipe
from skad.features import SUMMARY, Scaler, Summary
from skad.inputs import InputFormat, Rows, read_chunks
from skad.recipes import MOST_WIDE_SKETCHES, N_STRETCHES, NARROW_SKETCH, WIDE_SKETCH
from skad.scoring import ProductName, Products
from skad.splitting import sketch
from skad.training._reading import FeatureStore

_FEWEST_NAMED = 3  # samples of a product, so that its prototype is none of them
_FEWEST_AMBIGUOUS = 3  # products that were found, or samples in a group of look-alikes


@dataclass(frozen=True)
class Labels:
    """What is known of each normal row of a fit, if anything.

    Attributes
    ----------
    groups, products : ndarray or None
        As given to `fit`.
    videos : ndarray
        The number of a frame's video, or -1.
    reviewed : ndarray
        A mask of the false alarms that were picked out, and so are no fair draw.
    """

    groups: np.ndarray | None
    products: np.ndarray | None
    videos: np.ndarray
    reviewed: np.ndarray


@dataclass(frozen=True)
class Structure:
    """Numbers from 0, or a mask, for each normal row of a fit.

    Attributes
    ----------
    scaler : Scaler
        Of the summaries.
    recogniser : Products or None
        Tells the product of a new sample, if there are several.
    products : ndarray
    groups : ndarray
        Rows of one group come from one source, and must share a fold.
    is_isolated : ndarray
        Those that nothing trains on.
    """

    scaler: Scaler
    recogniser: Products | None
    products: np.ndarray
    groups: np.ndarray
    is_isolated: np.ndarray

    def balanced(self, rows: Rows) -> Rows:
        """`rows`, with those of a rare product repeated up to half of an even share."""
        if self.recogniser is None:
            return rows
        members = [rows[self.products[rows] == at] for at in np.unique(self.products[rows])]
        least = len(rows) // (2 * len(members))
        return np.concatenate([np.resize(own, max(len(own), least)) for own in members])


def find_structure(recipe: Recipe, store: FeatureStore, labels: Labels, seed: int) -> Structure:
    """Take what `labels` say, and find the rest in the features."""
    n = len(labels.videos)
    everything = store.training_set(SUMMARY, np.arange(n), seed)
    scaler = recipe.summary_scaling.fit(everything, False)
    sources = labels.groups
    if sources is None and (labels.videos >= 0).any():
        sources = np.where(labels.videos >= 0, -1 - labels.videos, np.arange(n))

    recogniser, products = _find_products(recipe, store, scaler, labels.products, sources, seed)
    groups, is_isolated = np.arange(n), np.zeros(n, bool)
    rng = np.random.default_rng(seed)
    for product in np.unique(products):
        rows = np.flatnonzero(products == product)
        if recipe.isolation:
            is_isolated[rows] = recipe.isolation.find(_sketches(store, rows, scaler))
        if sources is None and len(rows) <= recipe.look_alikes.most_samples:
            patterns = _sketches(store, rows, _patterns(recipe, store.form, scaler))
            groups[rows] = rows[recipe.look_alikes.group(patterns, rng)]
    if sources is not None:
        groups = _splittable(sources, products, is_given=labels.groups is not None)
    groups = np.unique(groups, return_inverse=True)[1]
    if sources is None and labels.products is None:
        _warn_if_ambiguous(products, groups, everything.form.is_table)
    return Structure(scaler, recogniser, products, groups, is_isolated)


def _find_products(
    recipe: Recipe,
    store: FeatureStore,
    scaler: Scaler,
    given: np.ndarray | None,
    sources: np.ndarray | None,
    seed: int,
) -> tuple[Products | None, np.ndarray]:
    """The recogniser, and each row's product."""
    search, summaries = recipe.product_search, store.features[SUMMARY]
    n = store.n_normal
    products = np.zeros(n, int)

    def some_of(rows: Rows) -> tuple[Rows, Tensor]:
        rows = rows[store.training_set(SUMMARY, rows, seed).some_rows(search.n_compared)]
        return rows, scaler(summaries.read(rows)).nan_to_num(0, 0, 0)

    names: list[ProductName] = []
    members: list[Tensor] = []
    if given is not None:
        values, products, counts = np.unique(given, return_inverse=True, return_counts=True)
        names = values.tolist()
        if counts.min() < _FEWEST_NAMED:
            raise ValueError(
                f"Each product needs at least {_FEWEST_NAMED} normal samples, but "
                f"{names[counts.argmin()]!r} has {counts.min()}."
            )
        members = [some_of(np.flatnonzero(products == at))[1] for at in range(len(names))]
    elif recipe.finds_products:
        rows, vectors = some_of(np.arange(n))
        found = search.find(vectors, None if sources is None else sources[rows])
        names, members = list(range(len(found))), [vectors[own] for own in found]
    if not names:
        return None, products
    recogniser = search.describe(members, names, recipe.summary, scaler)
    if given is None:
        chunks = read_chunks(summaries, np.arange(n))
        products = torch.cat([recogniser(chunk)[0] for chunk in chunks]).numpy()
    return recogniser, products


def _sketches(store: FeatureStore, rows: Rows, describe: Callable[[Tensor], Tensor]) -> Tensor:
    chunks = read_chunks(store.features[SUMMARY], rows)
    width = WIDE_SKETCH if len(rows) <= MOST_WIDE_SKETCHES else NARROW_SKETCH
    return torch.cat([sketch(describe(chunk), width) for chunk in chunks])


def _patterns(recipe: Recipe, form: InputFormat, scaler: Scaler) -> Callable[[Tensor], Tensor]:
    """What look-alikes are found by: a row, or a grey thumbnail at any exposure."""
    summary = recipe.summary
    if not isinstance(summary, Summary):
        return scaler

    def standardised(summaries: Tensor) -> Tensor:
        grey = summary.thumbnails(summaries, form.working_shape).mean(1).flatten(1)
        return F.normalize(grey - grey.mean(1, keepdim=True))

    return standardised


def _splittable(sources: np.ndarray, products: np.ndarray, is_given: bool) -> np.ndarray:
    """The sources as numbers. A product's only one is cut into stretches, or it has no folds."""
    groups = np.unique(sources, return_inverse=True)[1]
    if is_given and not groups.any():
        return groups
    for product in np.unique(products):
        rows = np.flatnonzero(products == product)
        if np.ptp(groups[rows]) == 0:
            if is_given:
                warn("A product has only one of the groups, so expect more false alarms on it.")
            groups[rows] = groups.max() + 1 + np.arange(len(rows)) * N_STRETCHES // len(rows)
    return groups


def _warn_if_ambiguous(products: np.ndarray, groups: np.ndarray, is_table: bool) -> None:
    n_products = products.max() + 1
    if n_products >= _FEWEST_AMBIGUOUS:
        warn(
            f"The samples form {n_products} groups that lie far apart. They were taken for "
            "products, so any other will be flagged. If they are sources, such as cameras or "
            "parts, of which new samples show new ones, pass them as groups; if not, as products."
        )
    elif is_table and np.median(np.bincount(groups)[groups]) > _FEWEST_AMBIGUOUS:
        warn(
            f"The rows form {groups.max() + 1} groups of near copies. They were taken for sources, "
            "so the threshold allows for new ones. If new rows are of these very groups, pass them "
            "as products; if not, as groups."
        )
