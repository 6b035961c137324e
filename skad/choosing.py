"""Which backbones, views and steps an input gets, of those in `skad.recipes`."""

import math
from dataclasses import dataclass, replace

from skad import recipes
from skad._parameters import Parameters, sparsity_of
from skad.features import (
    BackboneRecipe,
    Blending,
    Features,
    Pixels,
    Pooled,
    PositionSampling,
    RowSampling,
    Sampling,
    Scaler,
    Scaling,
    TableScaling,
    UnitRange,
    edge_backbone,
    load_backbone,
    size_with_area,
)
from skad.inputs import InputFormat
from skad.nn import Backbone, Plan
from skad.scoring import (
    Clues,
    Combining,
    Factor,
    Formula,
    ImageError,
    MapProduct,
    Mean,
    Peak,
    PeakClues,
    Pooling,
    ProbeFitting,
    Probing,
    Reason,
    RowClues,
    ViewRecipe,
    WholeClues,
)
from skad.splitting import Isolation, LookAlikes, ProductSearch, Splitting

Size = tuple[int, int]
Views = tuple[dict[str, ViewRecipe], Formula]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that a fit needs to know, beside the data.

    Parameters
    ----------
    views : dict of ViewRecipe
    formula : Formula
        Its parts are not fitted yet.
    summary, summary_scaling : Features, Scaling
        What products, look-alikes and isolated images are found by.
    look_alikes : LookAlikes
    product_search : ProductSearch
    finds_products : bool
        Whether to seek products where the user names none.
    isolation : Isolation, optional
    splitting : Splitting
    combining : Combining
    drops_flagged : bool
        Leave the samples that are flagged out of fold out of the final fit. A network would learn
        an anomaly among them by heart, and then pass it.
    suspects : (float, float)
        What `contamination` keeps out of the folds and out of the final fit, in multiples of it.
    probing : Probing, optional
        If there are known anomalies.
    """

    views: dict[str, ViewRecipe]
    formula: Formula
    summary: Features
    summary_scaling: Scaling
    look_alikes: LookAlikes
    product_search: ProductSearch
    finds_products: bool
    isolation: Isolation | None
    splitting: Splitting
    combining: Combining
    drops_flagged: bool
    suspects: tuple[float, float]
    probing: Probing | None = None


def working_size(params: Parameters, native: Size) -> Size:
    """The size that images are brought to under `image_size="auto"`."""
    if params.preset:
        return recipes.PIXEL_SIDE, recipes.PIXEL_SIDE
    if params.backbone is None:
        side = recipes.EDGE_SIDE if _has_several_views(params) else recipes.PIXEL_SIDE
        return _at_most(native, side)
    # In multiples of the stride of the automatic backbones.
    most, multiple = recipes.RESNET_SIDE, 16
    if params.pooling == "mean":
        most, multiple = recipes.POOLED_SIDE, 14
    enlarged = max(recipes.MOST_ZOOM * _side(native), recipes.LEAST_BACKBONE_SIDE)
    return size_with_area(native, min(enlarged, _stretched(most, native)), multiple)


def choose_backbones(params: Parameters, form: InputFormat) -> dict[str, Backbone]:
    """The backbones that `params` ask for, by name."""
    size = form.size
    if size is None:
        return {}
    if params.backbone is None:
        if not _has_several_views(params) or _side(size) <= recipes.SMALL_SIDE:
            return {}
        # Small images are enlarged, or a few positions would cover all of them.
        zoom = min(max(recipes.EDGE_SIDE / _side(size), 1), recipes.MOST_ZOOM)
        zoomed = [max(zoom * side, 16) for side in size]
        return {"edges": edge_backbone(recipes.EDGE_FILTERS, form, zoomed, recipes.LONGEST_TILE)}

    def load(choice: object, size: Size, blocks: tuple[int, ...]) -> Backbone:
        strides = None if params.pooling == "mean" else recipes.DETAIL_STRIDES
        revision = recipes.REVISIONS.get(choice) if isinstance(choice, str) else None
        tiles = recipes.LONGEST_TILE, recipes.LONGEST_TRANSFORMER_TILE
        recipe = BackboneRecipe(choice, size, blocks, strides, *tiles, revision)  # type: ignore[arg-type]
        return load_backbone(recipe, form)

    is_auto = isinstance(params.backbone, str) and params.backbone == "auto"
    detail, whole = recipes.DETAIL_BLOCKS, recipes.WHOLE_BLOCKS
    if params.pooling == "mean":
        return {"only": load(recipes.DINO if is_auto else params.backbone, size, whole)}
    if params.pooling == "peak":
        return {"only": load(recipes.RESNET if is_auto else params.backbone, size, detail)}
    if not is_auto:
        return {"only": load(params.backbone, size, detail + whole)}
    # The two fail on different defects.
    dino_side = max(_stretched(recipes.DINO_SIDE, size), _side(size) / 2)
    return {
        "resnet": load(recipes.RESNET, size, detail),
        "dino": load(recipes.DINO, size_with_area(size, dino_side, 14), detail + whole),
    }


def choose_views(
    params: Parameters, form: InputFormat, n_samples: int, backbones: dict[str, Backbone]
) -> Views:
    """The views of `n_samples` in `form`, with the result of `choose_backbones`."""
    if form.size is None:
        return _of_table(params, form.shape[0])
    if params.backbone is not None:
        views, formula = _with_backbones(params, form.size, n_samples, backbones)
    elif backbones:
        views, formula = _with_edges(params, form)
    else:
        views, formula = _alone("pixels", _pixels(params, form.size, params.pooling))
    quality = recipes.QUALITY_CHECK if _has_several_views(params) else None
    return views, replace(formula, quality=quality)


def recipe_for(
    params: Parameters, form: InputFormat, views: dict[str, ViewRecipe], formula: Formula
) -> Recipe:
    """`views`, and the steps around them."""
    is_papers_score = _is_plain(params) and params.backbone is None
    search = recipes.ROW_PRODUCT_SEARCH if form.is_table else recipes.PRODUCT_SEARCH
    if params.contamination:
        search = replace(search, least_share=recipes.CONTAMINATED_LEAST_SHARE)
    if form.is_table:
        is_dictionary = views[formula.main_view].plan.architecture.is_dictionary
        return Recipe(
            views=views,
            formula=formula,
            summary=Features(),
            summary_scaling=_table_scaling(recipes.COLUMNS, form.shape[0]),
            look_alikes=recipes.ALIKE_ROWS,
            product_search=search,
            finds_products=not is_papers_score,
            isolation=None,
            splitting=recipes.DICTIONARY_SPLITTING if is_dictionary else recipes.SPLITTING,
            combining=recipes.ROW_COMBINING,
            drops_flagged=False,
            suspects=recipes.SUSPECTS,
        )
    has_positions = any(isinstance(view.sampling, PositionSampling) for view in views.values())
    return Recipe(
        views=views,
        formula=formula,
        summary=recipes.IMAGE_SUMMARY,
        summary_scaling=recipes.SUMMARY_UNITS,
        look_alikes=recipes.ALIKE_IMAGES,
        product_search=search,
        finds_products=not is_papers_score,
        isolation=recipes.ISOLATION,
        splitting=recipes.POSITION_SPLITTING if has_positions else recipes.SPLITTING,
        combining=recipes.IMAGE_COMBINING,
        drops_flagged=not is_papers_score,
        suspects=recipes.POSITION_SUSPECTS if has_positions else recipes.SUSPECTS,
    )


def choose_probing(views: dict[str, ViewRecipe], row_scaler: Scaler | None) -> Probing:
    """How to learn from known anomalies. A table's rows are scaled by `row_scaler` for that."""
    if row_scaler:
        return recipes.ROW_PROBING.of({RowClues(view="rows", scaler=row_scaler): recipes.ROW_PROBE})
    fittings: dict[Clues, ProbeFitting] = {}
    details = [name for name, view in views.items() if isinstance(view.sampling, PositionSampling)]
    if details:  # a transformer's, if there is one
        fittings[PeakClues(view=details[-1], count=recipes.N_PEAKS)] = recipes.PEAK_PROBE
    wholes = tuple(name for name, view in views.items() if isinstance(view.features, Pooled))
    if wholes:
        fittings[WholeClues(views=wholes)] = recipes.WHOLE_PROBE
    elif not details:
        fittings[WholeClues(views=(), summary=recipes.IMAGE_SUMMARY)] = recipes.WHOLE_PROBE
    return recipes.PROBING.of(fittings)


def _alone(name: str, view: ViewRecipe) -> Views:
    maps = MapProduct.of(name)
    reason: Reason = "detail" if isinstance(view.pooling, Peak) else "whole"
    factor = Factor(reason=reason, maps=maps, usual_spread=recipes.USUAL_SPREAD)
    return {name: view}, Formula(factors=(factor,), heat=maps, main_view=name)


def _of_table(params: Parameters, n_columns: int) -> Views:
    near = _rows(params, n_columns)
    views, formula = _alone("rows", near)
    formula = replace(formula, heat_pools_to_score=True)
    if params.pooling != "auto" or not near.plan.architecture.is_dictionary:
        return views, formula
    error = replace(recipes.DICTIONARY_ERROR, valleys=None)
    views["distance"] = replace(near, plan=recipes.LANDMARKS, error=error)
    far = recipes.CONTAMINATED_FAR_FACTOR if params.contamination else recipes.FAR_FACTOR
    return views, replace(formula, factors=(recipes.NEAR_FACTOR, far))


def _rows(params: Parameters, n_columns: int) -> ViewRecipe:
    """The rows of a table, over a dictionary or through a dense network."""
    scaling = _table_scaling(recipes.COLUMNS, n_columns)
    sampling = RowSampling(most_rows=None, limit=recipes.LARGEST_SCALED_CELL)
    plan, error = recipes.DENSE_ROWS, recipes.DENSE_ROW_ERROR
    if _is_plain(params):
        scaling = _table_scaling(recipes.PLAIN_COLUMNS, n_columns)
        sampling = RowSampling(most_rows=None)
        plan = recipes.THESIS if params.preset else recipes.DENSE_ROWS
        error = recipes.PLAIN_ROW_ERROR
    elif sparsity_of(params, is_table=True):
        sampling = replace(sampling, most_rows=recipes.MOST_DICTIONARY_ROWS)
        plan = replace(recipes.DICTIONARY, n_starting_rows=scaling.n_rows)
        error = recipes.DICTIONARY_ERROR
    return ViewRecipe(
        features=Features(),
        scaling=scaling,
        sampling=sampling,
        plan=plan,
        error=error,
        normalisation=None,
        pooling=_pooling(params.pooling, sigma=0),
    )


def _table_scaling(numbers: Blending, n_columns: int) -> TableScaling:
    n_rows = min(recipes.TABLE_SAMPLE_ROWS, max(256, recipes.TABLE_SAMPLE_VALUES // n_columns))
    return TableScaling(numbers=numbers, categories=recipes.LEVELS, n_rows=n_rows)


def _pixels(params: Parameters, size: Size, pooling: str) -> ViewRecipe:
    """The papers' convolutional autoencoder, which shrinks an image to one code."""
    scaling: Scaling = recipes.PIXEL_SCALING
    if _is_plain(params) or getattr(params, "loss", "") == "bce":
        scaling = UnitRange()
    error = ImageError()
    if not _is_plain(params):
        is_small = _side(size) <= recipes.SMALL_SIDE
        error = recipes.SMALL_PIXEL_ERROR if is_small else recipes.PIXEL_ERROR
        error = replace(error, halves=min(size) >= recipes.LEAST_HALVED_SIDE)
    map_side = math.ceil(max(size) / (1 + error.halves))
    return ViewRecipe(
        features=Pixels(size=size),
        scaling=scaling,
        sampling=Sampling(),
        plan=recipes.THESIS if params.preset else _pixel_plan(params, size),
        error=error,
        normalisation=None,
        pooling=_pooling(pooling, sigma=recipes.PIXEL_BLUR * map_side),
    )


def _pixel_plan(params: Parameters, size: Size) -> Plan:
    # Each layer shrinks the image fourfold, until it is at most 4×4.
    depth = max(1, math.ceil(math.log(max(size), 4) - 1e-9) - 1)
    widths = (*recipes.PIXEL_WIDTHS, *recipes.PIXEL_WIDTHS[-1:] * depth)[:depth]
    if depth == 1:
        widths = (recipes.SMALL_PIXEL_WIDTH,)
    is_large = _side(size) > recipes.LARGE_PIXEL_SIDE
    latent_dim = recipes.LARGE_PIXEL_CODE if is_large else recipes.PIXEL_CODE
    plan = recipes.PLAIN_PIXELS if _is_plain(params) else recipes.PIXELS
    plan = plan.with_network(channels=widths, latent_dim=latent_dim)
    # The papers' score, or a size for the code, asks for the papers' L1 penalty.
    if sparsity_of(params) and not _is_plain(params) and params.latent_dim == "auto":
        return plan.with_network(locality=recipes.CODE_LOCALITY, n_active=latent_dim)
    return plan


def _pooling(name: str, sigma: float) -> Pooling:
    return replace(recipes.PIXEL_PEAK, sigma=sigma) if name == "peak" else Mean(sigma=sigma)


def _with_edges(params: Parameters, form: InputFormat) -> Views:
    assert form.size is not None and form.values is not None
    pixels = _pixels(params, _at_most(form.size, recipes.WHOLE_SIDE, stretches=False), "mean")
    plan = replace(pixels.plan, step_growth=recipes.PIXEL_STEP_GROWTH_BESIDE_EDGES)
    views = {
        "pixels": replace(pixels, plan=plan),
        "edges": _with_user_options(recipes.edges(), params),
        "layout": _layout("edges", params),
        "texture": recipes.texture(),
    }
    if form.shape[0] == 3:
        views["colours"] = recipes.colours(*form.values.in_use)
    heat = MapProduct.of("edges")
    detail = Factor(reason="detail", maps=heat, usual_spread=recipes.EDGE_DETAIL_SPREAD)
    factors = (detail, *_beside_detail(recipes.BESIDE_EDGES, views, form.size))
    return views, Formula(factors=factors, heat=heat, main_view="pixels")


def _with_backbones(
    params: Parameters, size: Size, n_samples: int, backbones: dict[str, Backbone]
) -> Views:
    is_sparse = sparsity_of(params) > 0
    first, last = next(iter(backbones)), next(reversed(backbones))
    if params.pooling == "mean":
        plan = recipes.DICTIONARY if is_sparse else recipes.DENSE_POOLED
        return _alone("pooled", recipes.centre(last, None, plan))
    details = {}
    for name, backbone in backbones.items():
        if backbone.spec.is_transformer:
            layers = backbone.spec.maps_of_blocks(recipes.DETAIL_BLOCKS) or ()
            details["tokens"] = _with_user_options(recipes.tokens(name, layers), params)
        else:
            details["positions"] = _with_user_options(recipes.positions(name, max(size)), params)
    main_view = next(iter(details))
    if params.pooling == "peak":
        return _alone(main_view, details[main_view])

    powers = dict.fromkeys(details, 1 / len(details))
    if len(details) == 2:
        halved_at = recipes.RESNET_HALVED_AT * _whole_image_weight(size) ** 2
        powers[main_view] /= 1 + (halved_at / n_samples) ** 2
    plan = recipes.POOLED_DICTIONARY if is_sparse else recipes.DENSE_POOLED
    whole_layers = backbones[last].spec.maps_of_blocks(recipes.WHOLE_BLOCKS)
    views = {
        **details,
        "layout": _layout(first, params),
        "pooled": recipes.centre(last, whole_layers, plan),
        "subject": recipes.subject(last, plan),
    }
    heat = MapProduct(powers=powers, grid_view=main_view)
    detail = Factor(reason="detail", maps=heat, usual_spread=recipes.BACKBONE_DETAIL_SPREAD)
    factors = (detail, *_beside_detail(recipes.BESIDE_BACKBONES, views, size))
    return views, Formula(factors=factors, heat=heat, main_view=main_view)


def _with_user_options(view: ViewRecipe, params: Parameters) -> ViewRecipe:
    """A view by position, with a dense code or the plain error if `params` ask for that."""
    if not sparsity_of(params):
        view = replace(view, plan=recipes.DENSE_POSITIONS)
    if params.error == "plain":
        view = replace(view, error=replace(view.error, relative=0))  # type: ignore[call-arg]
    return view


def _layout(backbone: str, params: Parameters) -> ViewRecipe:
    plan = recipes.LAYOUT_DICTIONARY if sparsity_of(params) else recipes.DENSE_LAYOUT
    return recipes.layout(backbone, plan)


def _beside_detail(
    factors: tuple[Factor, ...], views: dict[str, ViewRecipe], size: Size
) -> list[Factor]:
    """Those of `factors` that are of `views`, with their weights for images of `size`."""
    share = _whole_image_weight(size)
    present = [factor for factor in factors if factor.maps.grid_view in views]
    return [
        replace(factor, weight=share * factor.weight, heat_power=share * factor.heat_power)
        for factor in present
    ]


def _whole_image_weight(size: Size) -> float:
    """A large size asks for small defects, which the views of the whole must not drown."""
    return min(1, recipes.RESNET_SIDE / _side(size))


def _is_plain(params: Parameters) -> bool:
    return params.error == "plain" or params.preset is not None


def _has_several_views(params: Parameters) -> bool:
    """The papers' own score is of the whole image's pixels alone."""
    return params.pooling == "auto" and not (_is_plain(params) and params.backbone is None)


def _side(size: Size) -> float:
    return math.sqrt(math.prod(size))


def _stretched(side: float, native: Size) -> float:
    """`side`, or more for a very long image."""
    aspect = min(max(native) / min(native), recipes.MOST_ASPECT)
    return side * math.sqrt(max(aspect / recipes.LONGEST_ASPECT, 1))


def _at_most(native: Size, side: int, stretches: bool = True) -> Size:
    """`native`, shrunk to the area of a square of `side`; if it `stretches`, a long one less."""
    most, longest = float(side), 8 * side  # a strip of one line must not grow without bound
    if stretches:
        most = _stretched(side, native)
        longest = max(longest, recipes.MOST_ASPECT * min(*native, side // 2))
    is_reduced = _side(native) > most
    return size_with_area(native, min(_side(native), most), 4 if is_reduced else 1, longest)
