"""Which views an input gets, with every tuned value.

The parts' docstrings say what each value means. A saved detector keeps the values that it was
fitted with, so changing one here changes no old file's scores.
"""

import math
from dataclasses import dataclass, replace

from skad._parameters import Parameters, sparsity_of
from skad.features import (
    BackboneRecipe,
    Blending,
    EdgeEnergy,
    Features,
    Layout,
    LevelEmbedding,
    Pixels,
    PlaceComponents,
    Pooled,
    Positions,
    PositionSampling,
    Rotation,
    RowSampling,
    Sampling,
    Scaler,
    Scaling,
    Standardisation,
    Summary,
    SummaryUnits,
    TableScaling,
    Tokens,
    UnitRange,
    Whitening,
    edge_backbone,
    load_backbone,
    size_with_area,
)
from skad.inputs import InputFormat
from skad.nn import Architecture, Backbone, Objective, Plan
from skad.scoring import (
    Alignment,
    Clues,
    ColourVariety,
    Combining,
    Error,
    Factor,
    Formula,
    ImageError,
    ImageQuality,
    KnownAnomalies,
    MapProduct,
    Mean,
    MeanAbsolute,
    Normalisation,
    Peak,
    PeakClues,
    Pooling,
    PositionError,
    ProbeFitting,
    Probing,
    RowClues,
    RowError,
    Valleys,
    ViewRecipe,
    WholeClues,
)
from skad.splitting import Isolation, LookAlikes, ProductSearch, Splitting

Size = tuple[int, int]
Views = tuple[dict[str, ViewRecipe], Formula]

# Backbones

RESNET, DINO = "resnet18.tv_in1k", "vit_small_patch14_reg4_dinov2.lvd142m"
REVISIONS = {
    RESNET: "bbd144b3e5565108aad885f145491d11bc6ce807",
    DINO: "c04b5193082a8d5b0c4856c7937384a48136c5de",
}
# Of a transformer's twelve blocks, the middle ones see details, and the last ones the subject.
DETAIL_BLOCKS, WHOLE_BLOCKS = (6, 8, 9), (1, 2, 3, 8, 11, 12)
DETAIL_STRIDES = (4, 8, 16)  # coarser layers are too blurred for small defects
LONGEST_TILE, LONGEST_TRANSFORMER_TILE = 1024, 448
EDGE_FILTERS = {
    "kernels": (
        # A pixel's neighbour against the opposite one, in four directions,
        (-0.7, 0, 0, 0, 0, 0, 0, 0, 0.7),
        (0, -1, 0, 0, 0, 0, 0, 1, 0),
        (0, 0, -0.7, 0, 0, 0, 0.7, 0, 0),
        (0, 0, 0, -1, 0, 1, 0, 0, 0),
        # and both against the pixel.
        (1, 0, 0, 0, -2, 0, 0, 0, 1),
        (0, 1, 0, 0, -2, 0, 0, 1, 0),
        (0, 0, 1, 0, -2, 0, 1, 0, 0),
        (0, 0, 0, 1, -2, 1, 0, 0, 0),
    ),
    "n_scales": 4,
    "cell": 4,
    "colour_weight": 0.5,
    "noise_floor": 1e-3,
}

# Sizes, as the sides of squares of the same area

SMALL_SIDE = 32  # up to which pixels are the only view
PIXEL_SIDE, EDGE_SIDE, POOLED_SIDE, DINO_SIDE, RESNET_SIDE = 128, 256, 168, 252, 384
WHOLE_SIDE = 68  # of the pixels beside other views, which see the details
LEAST_BACKBONE_SIDE, MOST_ZOOM = 112, 2  # tiny images gain from enlarging
LONGEST_ASPECT = 4  # a longer image gets more area, or its short side would lose its details

# Networks


DENSE_POSITIONS = Plan(
    Architecture((), channels=(256,), latent_dim=32),
    Objective(focus=2.0),
    noise=0,
    batch_size=512,
    lr=3e-3,
    steps=256,
    step_growth=19,
)
SPARSE_POSITIONS = replace(
    DENSE_POSITIONS,
    architecture=Architecture((), channels=(), latent_dim=512, n_active=16),
    n_starting_rows=4096,
)
SPARSE_TOKENS = SPARSE_POSITIONS.with_network(n_active=8)
SPARSE_EDGES = replace(SPARSE_POSITIONS.with_network(latent_dim=256), n_starting_rows=2048)

DENSE_LAYOUT = Plan(
    Architecture((), channels=(128,), latent_dim=32),
    Objective(),
    noise=1,
    batch_size=32,
    lr=3e-3,
    steps=384,
    blotches=24,
)
DENSE_POOLED = Plan(
    Architecture((), channels=(256,), latent_dim=48),
    Objective(),
    noise=2.5,
    batch_size=128,
    lr=3e-3,
    steps=300,
    step_growth=45,
)
DENSE_ROWS = Plan(
    Architecture((), channels=(256,), latent_dim=32),
    Objective(),
    noise=0.7,
    batch_size=256,
    lr=7e-3,
    steps=240,
    most_epochs=120,
)

DICTIONARY = Plan(
    Architecture((), channels=(), latent_dim=1024, n_active=20, locality=0.1),
    Objective(),
    noise=0,
    batch_size=256,
    lr=0.6,
    steps=4,
    most_epochs=4,
    n_starting_rows=4096,
)
# Beside another view, whose learning rate may not suit them, atoms stay the means that they are.
POOLED_DICTIONARY = replace(DICTIONARY, steps=0)
LAYOUT_DICTIONARY = replace(POOLED_DICTIONARY.with_network(latent_dim=128), n_starting_rows=384)
LANDMARKS = replace(POOLED_DICTIONARY.with_network(far_share=0.05), n_starting_rows=768)

PIXEL_WIDTHS, SMALL_PIXEL_WIDTH = (32, 64, 128), 64
PIXEL_CODE, LARGE_PIXEL_CODE, LARGE_PIXEL_SIDE = 24, 48, 64
PIXELS = Plan(
    Architecture((), PIXEL_WIDTHS, PIXEL_CODE),
    Objective(),
    noise=1,
    batch_size=64,
    lr=5e-3,
    steps=600,
    step_growth=40,
)
PLAIN_PIXELS = replace(PIXELS, noise=0.5, lr=3e-3)
CODE_LOCALITY = 0.01

# Shares of the steps. The learning rate rises over the first, and an L1 penalty over the next.
WARM_UP, PHASE_IN = 0.1, 0.3
PHASE_IN_STEPS = 1000  # a longer fit, which may well stop early, is no slower to get sparse

THESIS = Plan(
    Architecture((), (128, 512, 2048), 300, code="sigmoid", batch_norm=True, bounded=True),
    Objective(bounded_code=True),
    noise=0,
    batch_size=64,
    lr=2e-4,
    steps=2**62,
    most_epochs=70,
    anneal=False,
)

# Views

POSITION_SAMPLING = PositionSampling(most_rows=2**16, rows_per_image=512, n_images=320)
PEAK = Peak(sigma=0.6, share=0.005, most=32)


def _normalisation(power: float) -> Normalisation:
    return Normalisation(power=power, floor=0.1, sigma=2.0, n_samples=16)


def by_position(
    features: Features, plan: Plan, whitening_floor: float, relative: float, evening: float = 0.25
) -> ViewRecipe:
    """Each position's features are a row of their own, which one dense network reconstructs."""
    return ViewRecipe(
        features=features,
        scaling=Whitening(floor=whitening_floor, doubled_at=60, n_positions=2**14, n_images=96),
        sampling=POSITION_SAMPLING,
        plan=plan,
        error=PositionError(relative=relative, energy_floor=0.3),
        normalisation=_normalisation(evening),
        pooling=PEAK,
    )


def layout(backbone: str, is_sparse: bool) -> ViewRecipe:
    """The whole feature map, on a coarse grid. It finds missing and misplaced parts."""
    return ViewRecipe(
        features=Layout(backbone=backbone, side=12),
        scaling=PlaceComponents(n_components=64, floor=0.05, n_images=256),
        sampling=Sampling(),
        plan=LAYOUT_DICTIONARY if is_sparse else DENSE_LAYOUT,
        error=Error(),
        normalisation=_normalisation(0.5),
        pooling=Peak(share=0.02),
    )


def pooled(features: Pooled, plan: Plan) -> ViewRecipe:
    """One vector for each image. It finds another subject."""
    return ViewRecipe(
        features=features,
        scaling=Standardisation(prior_samples=8, n_samples=8192),
        sampling=RowSampling(most_rows=1024) if plan.architecture.is_dictionary else Sampling(),
        plan=plan,
        error=Error(),
        normalisation=None,
        pooling=Mean() if plan.architecture.is_dictionary else MeanAbsolute(),
    )


def pixels(params: Parameters, size: Size, pooling: str) -> ViewRecipe:
    """The papers' convolutional autoencoder, which shrinks an image to one code."""
    is_plain = _is_plain(params)
    error = ImageError()
    if not is_plain:
        error = ImageError(halves=min(size) >= 16, relative=0.75, variance_floor=0.05)
    colours = Whitening(floor=0.003, doubled_at=0, n_positions=2**15, n_images=128)
    return ViewRecipe(
        features=Pixels(size=size),
        scaling=UnitRange() if is_plain or getattr(params, "loss", "") == "bce" else colours,
        sampling=Sampling(),
        plan=THESIS if params.preset else _pixel_plan(params, size),
        error=error,
        normalisation=None,
        pooling=_pooling(pooling, sigma=math.ceil(max(size) / (1 + error.halves)) / 80),
    )


def _pixel_plan(params: Parameters, size: Size) -> Plan:
    # Each layer shrinks the image fourfold, until it is at most 4×4.
    depth = max(1, math.ceil(math.log(max(size), 4) - 1e-9) - 1)
    widths = (*PIXEL_WIDTHS, *PIXEL_WIDTHS[-1:] * depth)[:depth]
    latent_dim = LARGE_PIXEL_CODE if math.prod(size) > LARGE_PIXEL_SIDE**2 else PIXEL_CODE
    plan = PLAIN_PIXELS if _is_plain(params) else PIXELS
    plan = plan.with_network(channels=widths if depth > 1 else (SMALL_PIXEL_WIDTH,))
    plan = plan.with_network(latent_dim=latent_dim)
    # The papers' score, or a size for the code, asks for the papers' L1 penalty.
    if sparsity_of(params) and not _is_plain(params) and params.latent_dim == "auto":
        return plan.with_network(locality=CODE_LOCALITY, n_active=latent_dim)
    return plan


COLUMNS = Blending(rank_share=0.6, trimmed=0.05, n_knots=32, cells_per_knot=3, linear_range=6.0)
PLAIN_COLUMNS = replace(COLUMNS, rank_share=0, trimmed=0, linear_range=None)
LEVELS = LevelEmbedding(
    rarity_weight=0.3,
    n_components=3,
    component_weight=0.4,
    prior_rows=5,
    unseen_rarity=4,
    halved_at=0.01,
    n_common=16,
)
DENSE_ROW_ERROR = RowError(
    n_passes=2, n_filling_passes=6, valleys=Valleys(deepest=5.0), rarity_power=0.8, usual_floor=0.1
)
PLAIN_ROW_ERROR = replace(DENSE_ROW_ERROR, n_passes=1, valleys=None)
DICTIONARY_ERROR = replace(DENSE_ROW_ERROR, n_passes=1, n_filling_passes=0)
TABLE_SAMPLE_ROWS, TABLE_SAMPLE_VALUES = 4096, 2**23


def rows(params: Parameters, n_columns: int) -> ViewRecipe:
    """The rows of a table, over a dictionary or through a dense network."""
    scaling = _table_scaling(COLUMNS, n_columns)
    sampling = RowSampling(most_rows=None, limit=10)
    plan, error = DENSE_ROWS, DENSE_ROW_ERROR
    if _is_plain(params):
        scaling = _table_scaling(PLAIN_COLUMNS, n_columns)
        sampling = RowSampling(most_rows=None)
        plan, error = THESIS if params.preset else DENSE_ROWS, PLAIN_ROW_ERROR
    elif sparsity_of(params, is_table=True):
        sampling = replace(sampling, most_rows=1024)
        plan, error = replace(DICTIONARY, n_starting_rows=scaling.n_rows), DICTIONARY_ERROR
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
    n_rows = min(TABLE_SAMPLE_ROWS, max(256, TABLE_SAMPLE_VALUES // n_columns))
    return TableScaling(numbers=numbers, categories=LEVELS, n_rows=n_rows)


def _pooling(name: str, sigma: float) -> Pooling:
    return Peak(sigma=sigma, share=0.005) if name == "peak" else Mean(sigma=sigma)


# The steps around the views

IMAGE_SUMMARY = Summary(
    side=16, energy=EdgeEnergy(n_scales=4, norm=1, with_ratios=False), energy_side=48
)
QUALITY_CHECK = ImageQuality(
    features=EdgeEnergy(n_scales=5, norm=1, with_ratios=True),
    tolerance=4.0,
    least_spread=0.15,
    least_ratio_spread=0.05,
    doubled_at=4,
)
ALIGNMENT = Alignment(least=0.2, n_images=128)
IMAGE_COMBINING = Combining(order=5.0, spread=0.15, prior_samples=10, most_gain=3.0)
ROW_COMBINING = Combining(order=12.0, spread=0.15, prior_samples=3, most_gain=20.0)
PRODUCT_SEARCH = ProductSearch(
    most_products=24,
    separation=1.8,
    fewest_samples=6,
    fewest_sources=3,
    least_share=0.02,
    coverage=0.9,
    n_compared=512,
    samples_per_prototype=8,
    most_prototypes=16,
    reach=4.0,
    least_reach=0.1,
)
ROW_PRODUCT_SEARCH = replace(PRODUCT_SEARCH, least_share=0.06, n_compared=384)
# Where the data holds anomalies, a small group that lies apart is likelier to be those.
CONTAMINATED_LEAST_SHARE = 0.3
ALIKE_IMAGES = LookAlikes(
    tightness=0.6,
    growth=1.3,
    largest=30,
    fewest_groups=6,
    most_dispersion=None,
    most_samples=20_000,
)
ALIKE_ROWS = replace(ALIKE_IMAGES, tightness=1 / 3, growth=10, most_dispersion=1 / 3)
ISOLATION = Isolation(
    n_neighbours=3, least_ratio=25, least_distance=1, most_share=0.15, n_compared=1000
)
SPLITTING = Splitting(
    n_folds=3,
    one_more_below=16,
    n_held_out=500,
    most_share=0.25,
    least_share=0.1,
    most_held_out=5000,
)
ROTATION = Rotation(
    enough_images=64,
    usual_area=RESNET_SIDE**2,
    most_copies=15,
    n_angles=24,
    clearly_closer=0.45,  # by chance alone, the best angle brings two textures to about 0.6
    least_oblique=0.15,
)
PEAK_PROBE = ProbeFitting(
    n_candidates=6, n_highest=3, n_hidden=0, whitening_floor=1, penalty=0.25, jitter=0.1
)
WHOLE_PROBE = replace(PEAK_PROBE, whitening_floor=10, penalty=0.7)
ROW_PROBE = replace(PEAK_PROBE, n_hidden=256, whitening_floor=10, penalty=0.7, jitter=0.2)
N_PEAKS = 24
PROBING = Probing(
    known=KnownAnomalies(clues=(), onset=0.5),
    fittings=(),
    n_folds=5,
    most_samples=400,
    usual_trust=0.4,
    trust_prior=0.5,
    novel_share=0.3,
    novel_rise=2.5,
)
ROW_PROBING = replace(PROBING, known=KnownAnomalies(clues=(), onset=-1.0), most_samples=2000)
# How many numbers samples are compared by. The time for that grows with the square of the samples.
WIDE_SKETCH, NARROW_SKETCH, MOST_WIDE_SKETCHES = 512, 64, 2000
MOST_FRAMES = 1000  # of each video
N_STRETCHES = 6  # that a product's only video is cut into
MOST_KEPT = 1000  # images whose every position goes to disk, at up to 5 MB each
MOST_CODED = 2048  # images whose codes make a dictionary
MOST_VALIDATED = 256  # rows that give the held-out loss of an epoch
N_LEVELLED = 16  # samples of each product on which the final fit is compared with the folds
FEWEST_NEW = 20  # samples that a warm start needs for its threshold
# Images that lie this many σ above the others out of fold, up to this share, miss the final fit.
FLAGGED_SIGMA, MOST_FLAGGED = 4.5, 0.15
# What `contamination` keeps out of the folds and then out of the final fit, in multiples of it.
# That is more than its share, because some anomalies hide among hard normal samples.
SUSPECTS, MOST_SUSPECTS, AUTO_CONTAMINATION = (6, 3), 0.6, 0.07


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
    probing: Probing | None = None


def working_size(params: Parameters, native: Size) -> Size:
    """The size that images are brought to under `image_size="auto"`."""
    if params.preset:
        return PIXEL_SIDE, PIXEL_SIDE
    if params.backbone is None:
        return _at_most(native, EDGE_SIDE if _is_composite(params) else PIXEL_SIDE)
    # In multiples of the stride of the automatic backbones.
    most, multiple = (POOLED_SIDE, 14) if params.pooling == "mean" else (RESNET_SIDE, 16)
    side = min(max(MOST_ZOOM * _side(native), LEAST_BACKBONE_SIDE), _stretched(most, native))
    return size_with_area(native, side, multiple)


def choose_views(
    params: Parameters, form: InputFormat, n_samples: int, backbones: dict[str, Backbone]
) -> Views:
    """The views of `n_samples` in `form`, with the result of `choose_backbones`."""
    if form.size is None:
        return _of_table(params, form.shape[0])
    if params.backbone is not None:
        views, formula = _with_backbones(params, form.size, n_samples, backbones)
    elif backbones:
        views, formula = _with_edges(params, form.size, n_samples)
    else:
        views, formula = _alone("pixels", pixels(params, form.size, params.pooling))
    return views, replace(formula, quality=QUALITY_CHECK if _is_composite(params) else None)


def recipe_for(
    params: Parameters, form: InputFormat, views: dict[str, ViewRecipe], formula: Formula
) -> Recipe:
    """`views`, and the steps around them."""
    is_papers_score = _is_plain(params) and params.backbone is None
    search = ROW_PRODUCT_SEARCH if form.is_table else PRODUCT_SEARCH
    if params.contamination:
        search = replace(search, least_share=CONTAMINATED_LEAST_SHARE)
    if form.is_table:
        is_cheap = views[formula.main_view].plan.architecture.is_dictionary  # at any size
        return Recipe(
            views=views,
            formula=formula,
            summary=Features(),
            summary_scaling=_table_scaling(COLUMNS, form.shape[0]),
            look_alikes=ALIKE_ROWS,
            product_search=search,
            finds_products=not is_papers_score,
            isolation=None,
            splitting=replace(SPLITTING, n_held_out=math.inf) if is_cheap else SPLITTING,
            combining=ROW_COMBINING,
            drops_flagged=False,
        )
    is_costly = any(isinstance(view.sampling, PositionSampling) for view in views.values())
    return Recipe(
        views=views,
        formula=formula,
        summary=IMAGE_SUMMARY,
        summary_scaling=SummaryUnits(summary=IMAGE_SUMMARY, brightness_step=0.05),
        look_alikes=ALIKE_IMAGES,
        product_search=search,
        finds_products=not is_papers_score,
        isolation=ISOLATION,
        splitting=replace(SPLITTING, n_held_out=MOST_KEPT / 4) if is_costly else SPLITTING,
        combining=IMAGE_COMBINING,
        drops_flagged=not is_papers_score,
    )


def choose_probing(views: dict[str, ViewRecipe], row_scaler: Scaler | None) -> Probing:
    """How to learn from known anomalies. A table's rows are scaled by `row_scaler` for that."""
    if row_scaler:
        return ROW_PROBING.of({RowClues(view="rows", scaler=row_scaler): ROW_PROBE})
    fittings: dict[Clues, ProbeFitting] = {}
    details = [name for name, view in views.items() if isinstance(view.sampling, PositionSampling)]
    if details:  # a transformer's, if there is one
        fittings[PeakClues(view=details[-1], count=N_PEAKS)] = PEAK_PROBE
    wholes = [name for name, view in views.items() if isinstance(view.features, Pooled)]
    if wholes or not details:
        fittings[WholeClues(views=tuple(wholes), summary=None if wholes else IMAGE_SUMMARY)] = (
            WHOLE_PROBE
        )
    return PROBING.of(fittings)


def choose_backbones(params: Parameters, form: InputFormat) -> dict[str, Backbone]:
    """The backbones that `params` ask for, by name."""
    size = form.size
    if size is None:
        return {}
    if params.backbone is None:
        if not _is_composite(params) or _side(size) <= SMALL_SIDE:
            return {}
        # Small images are enlarged, or a few positions would cover all of them.
        zoom = min(max(EDGE_SIDE / _side(size), 1), MOST_ZOOM)
        zoomed = [max(zoom * side, 16) for side in size]
        return {"edges": edge_backbone(EDGE_FILTERS, form, zoomed, LONGEST_TILE)}

    def load(choice: object, size: Size, blocks: tuple[int, ...]) -> Backbone:
        strides = None if params.pooling == "mean" else DETAIL_STRIDES
        revision = REVISIONS.get(choice) if isinstance(choice, str) else None
        tiles = LONGEST_TILE, LONGEST_TRANSFORMER_TILE
        recipe = BackboneRecipe(choice, size, blocks, strides, *tiles, revision)  # type: ignore[arg-type]
        return load_backbone(recipe, form)

    is_auto = isinstance(params.backbone, str) and params.backbone == "auto"
    if params.pooling == "mean":
        return {"only": load(DINO if is_auto else params.backbone, size, WHOLE_BLOCKS)}
    if params.pooling == "peak":
        return {"only": load(RESNET if is_auto else params.backbone, size, DETAIL_BLOCKS)}
    if not is_auto:
        return {"only": load(params.backbone, size, DETAIL_BLOCKS + WHOLE_BLOCKS)}
    # The two fail on different defects.
    dino_size = size_with_area(size, max(_stretched(DINO_SIDE, size), _side(size) / 2), 14)
    return {
        "resnet": load(RESNET, size, DETAIL_BLOCKS),
        "dino": load(DINO, dino_size, DETAIL_BLOCKS + WHOLE_BLOCKS),
    }


def _alone(name: str, view: ViewRecipe) -> Views:
    maps = MapProduct.of(name)
    factor = Factor(reason="detail" if isinstance(view.pooling, Peak) else "whole", maps=maps)
    return {name: view}, Formula(factors=(factor,), heat=maps, main_view=name)


def _of_table(params: Parameters, n_columns: int) -> Views:
    near = rows(params, n_columns)
    views, formula = _alone("rows", near)
    formula = replace(formula, heat_pools_to_score=True)
    if params.pooling != "auto" or not near.plan.architecture.is_dictionary:
        return views, formula
    views["distance"] = replace(near, plan=LANDMARKS, error=replace(DICTIONARY_ERROR, valleys=None))
    # The more outliers there are to reconstruct each other, the more their distance counts.
    weight = 4.0 if params.contamination else 0.25
    factors = (
        Factor(reason="detail", maps=MapProduct.of("rows"), weight=1, usual_spread=1.0),
        Factor(reason="whole", maps=MapProduct.of("distance"), weight=weight, usual_spread=0.5),
    )
    return views, replace(formula, factors=factors)


def _with_edges(params: Parameters, size: Size, n_samples: int) -> Views:
    is_sparse = sparsity_of(params) > 0
    whole = pixels(params, _at_most(size, WHOLE_SIDE, stretches=False), "mean")
    edges = Positions(backbone="edges", largest_grid=None, neighbourhood=1)
    views = {
        "pixels": replace(whole, plan=replace(whole.plan, step_growth=19)),
        "edges": by_position(
            edges, SPARSE_EDGES if is_sparse else DENSE_POSITIONS, 0.01, 0.5, 0.15
        ),
        "layout": layout("edges", is_sparse),
        "pooled": pooled(Pooled(backbone="edges", radius=0.12), POOLED_DICTIONARY),
    }
    share = _share_of_wholes(size)
    factors = (
        Factor(reason="detail", maps=MapProduct.of("edges"), weight=1, usual_spread=0.12),
        _layout_factor(3 * share),
        _whole_factor("pixels", 5 * share, usual_spread=0.3, least_share=0.004),
        _whole_factor("pooled", 0.25 * share, usual_spread=0.5, least_share=1),
    )
    return views, Formula(factors=factors, heat=MapProduct.of("edges"), main_view="pixels")


def _with_backbones(
    params: Parameters, size: Size, n_samples: int, backbones: dict[str, Backbone]
) -> Views:
    is_sparse = sparsity_of(params) > 0
    first, last = next(iter(backbones)), next(reversed(backbones))
    if params.pooling == "mean":
        features = Pooled(backbone=last, radius=0.12)
        return _alone("pooled", pooled(features, DICTIONARY if is_sparse else DENSE_POOLED))
    details = dict(_detail(params, size, *pair) for pair in backbones.items())
    main_view = next(iter(details))
    if params.pooling == "peak":
        return _alone(main_view, details[main_view])

    share = _share_of_wholes(size)
    powers = dict.fromkeys(details, 1 / len(details))
    if len(details) == 2:  # of a few small images, the transformer learns more
        powers[main_view] /= 1 + (12 * share**2 / n_samples) ** 2
    whole_plan = POOLED_DICTIONARY if is_sparse else DENSE_POOLED
    layers = backbones[last].spec.maps_of_blocks(WHOLE_BLOCKS)
    views = {
        **details,
        "layout": layout(first, is_sparse),
        "pooled": pooled(Pooled(backbone=last, radius=0.12, layers=layers), whole_plan),
        "subject": pooled(Pooled(backbone=last, radius=10.0, layers=(-1,)), whole_plan),
    }
    detail = MapProduct(powers=powers, grid_view=main_view)
    factors = (
        Factor(reason="detail", maps=detail, weight=1, usual_spread=0.1),
        _layout_factor(1.5 * share),
        _whole_factor("pooled", 1.6 * share, usual_spread=0.3, least_share=0.25),
        _whole_factor("subject", 1.6 * share, usual_spread=0.4, least_share=0.25),
    )
    return views, Formula(factors=factors, heat=detail, main_view=main_view)


def _detail(
    params: Parameters, size: Size, name: str, backbone: Backbone
) -> tuple[str, ViewRecipe]:
    is_sparse, is_plain = sparsity_of(params) > 0, params.error == "plain"
    if backbone.spec.is_transformer:
        layers = backbone.spec.maps_of_blocks(DETAIL_BLOCKS) or ()
        tokens = Tokens(backbone=name, layers=layers, centring=0.7)
        plan = SPARSE_TOKENS if is_sparse else DENSE_POSITIONS
        return "tokens", by_position(tokens, plan, 0.15, relative=0 if is_plain else 0.4)
    grid = math.ceil(max(RESNET_SIDE, *size) / 8)
    positions = Positions(backbone=name, largest_grid=grid, neighbourhood=3)
    plan = SPARSE_POSITIONS if is_sparse else DENSE_POSITIONS
    return "positions", by_position(positions, plan, 0.05, relative=0 if is_plain else 0.7)


def _whole_factor(view: str, weight: float, usual_spread: float, least_share: float) -> Factor:
    variety = ColourVariety(least=least_share, halved_at=0.003, n_images=48)
    maps = MapProduct.of(view)
    return Factor(
        reason="whole", maps=maps, weight=weight, usual_spread=usual_spread, relevance=variety
    )


def _layout_factor(weight: float) -> Factor:
    maps = MapProduct.of("layout")
    return Factor(reason="layout", maps=maps, weight=weight, usual_spread=0.25, relevance=ALIGNMENT)


def _share_of_wholes(size: Size) -> float:
    """A large size asks for small defects, which the views of the whole must not drown."""
    return min(1, RESNET_SIDE / _side(size))


def _is_plain(params: Parameters) -> bool:
    return params.error == "plain" or params.preset is not None


def _is_composite(params: Parameters) -> bool:
    """The papers' own score is of the whole image's pixels alone."""
    return params.pooling == "auto" and not (_is_plain(params) and params.backbone is None)


def _side(size: Size) -> float:
    return math.sqrt(math.prod(size))


def _stretched(side: float, native: Size) -> float:
    aspect = min(max(native) / min(native), 16 * LONGEST_ASPECT)
    return side * math.sqrt(max(aspect / LONGEST_ASPECT, 1))


def _at_most(native: Size, side: int, stretches: bool = True) -> Size:
    most = _stretched(side, native) if stretches else side
    is_reduced = _side(native) > most
    longest = max(8 * side, 64 * min(*native, side // 2) * stretches)
    return size_with_area(native, min(_side(native), most), 4 if is_reduced else 1, longest)
