"""From the input of a fit to its recipe and its features."""

from dataclasses import replace
from typing import Any

import numpy as np

from skad.choosing import Recipe, choose_backbones, choose_probing, choose_views, recipe_for
from skad.features import SUMMARY, Extractor, Features, PositionSampling, pixels_inside, read_roi
from skad.inputs import InputFormat, Rows, Subset
from skad.recipes import IMAGE_SUMMARY, MOST_IMAGES_KEPT, ROTATION
from skad.training._device import place
from skad.training._reading import FeatureStore, Reader, Survey
from skad.training._structure import Structure
from skad.training._warm_start import EarlierFit


def prepare(
    reader: Reader, source: Any, normal: Rows, anomalies: Rows, earlier: EarlierFit | None
) -> tuple[Survey, Recipe, FeatureStore]:
    """Read the rows, choose their views, and extract the features. A warm start keeps its own."""
    params = reader.params
    form = earlier.model.form if earlier else reader.learn_format(source, normal)
    survey = reader.survey(source, normal, anomalies, form)
    if earlier:
        extractor = earlier.model.scorer.extractor.copy()
        views, formula = earlier.views()
    else:
        extractor = _new_extractor(reader, survey.form)
        views, formula = choose_views(params, survey.form, len(normal), extractor.backbones)
    place(extractor, reader.device).cache_in(params.memory)
    recipe = recipe_for(params, survey.form, views, formula)

    parts = {name: view.features for name, view in views.items()}
    parts |= {**formula.features, SUMMARY: recipe.summary}
    # Of many images, the features by position are too large to keep, and few are trained on.
    is_many = len(normal) > MOST_IMAGES_KEPT and not params.contamination
    on_demand = _by_position(recipe) if is_many else {}
    stored = {name: part for name, part in parts.items() if name not in on_demand}
    return survey, recipe, reader.extract(survey, extractor, stored, on_demand)


def _new_extractor(reader: Reader, form: InputFormat) -> Extractor:
    params = reader.params
    roi = None if form.is_table else read_roi(params.roi)
    inside = None if roi is None else pixels_inside(roi, form)
    return Extractor(choose_backbones(params, form), roi, inside, params.precision)


def _by_position(recipe: Recipe) -> dict[str, Features]:
    views = recipe.views.items()
    return {name: v.features for name, v in views if isinstance(v.sampling, PositionSampling)}


def augment(
    reader: Reader, store: FeatureStore, survey: Survey, recipe: Recipe, usable: np.ndarray
) -> None:
    """Add rotated copies for the views by position, if the `usable` images call for them."""
    parts = _by_position(recipe)
    has_fixed_place = store.extractor.roi is not None
    if parts and not has_fixed_place and store.n_normal <= ROTATION.enough_images:
        shape = store.form.working_shape
        summaries = store.features[SUMMARY].read(np.flatnonzero(usable))
        angles = ROTATION.angles(IMAGE_SUMMARY.thumbnails(summaries, shape), shape[1:])
        reader.add_rotations(store, survey, parts, reader.processes.agree(angles))


def complete_formula(
    recipe: Recipe, store: FeatureStore, survey: Survey, structure: Structure, usable: np.ndarray
) -> Recipe:
    """`recipe` with what all its fits share, so that their scores can be compared."""
    rows = np.flatnonzero(usable)
    factors, heat = [], recipe.formula.heat
    for factor in recipe.formula.factors:
        relevance = 1.0
        if factor.relevance:
            features = store.training_set(factor.maps.grid_view, rows, seed=0)
            images = replace(features, samples=Subset(survey.samples, rows))
            relevance = factor.relevance(features, images)
        if factor.heat_power:
            heat = heat.blend(factor.maps, factor.heat_power * relevance)
        # Both are now applied, so a warm start must not apply them again.
        weight = factor.weight * relevance
        factors.append(replace(factor, weight=weight, relevance=None, heat_power=0.0))
    formula = replace(
        recipe.formula, factors=tuple(factors), heat=heat, products=structure.recogniser
    )
    if store.n_samples == store.n_normal:
        return replace(recipe, formula=formula)
    probing = choose_probing(recipe.views, structure.scaler if store.form.is_table else None)
    return replace(recipe, formula=replace(formula, known=probing.known), probing=probing)
