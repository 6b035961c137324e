"""The tuned values, as data. `skad.choosing` picks among them for an input.

The parts' docstrings say what each value means. A saved detector keeps the values that it was
fitted with, so changing one here changes no old file's scores.
"""

import math
from dataclasses import replace

from skad.features import (
    Blending,
    Colours,
    EdgeEnergy,
    Features,
    Layout,
    LevelEmbedding,
    PlaceComponents,
    Pooled,
    Positions,
    PositionSampling,
    Rotation,
    RowSampling,
    Sampling,
    Standardisation,
    Summary,
    SummaryUnits,
    Texture,
    Tokens,
    Whitening,
)
from skad.nn import Architecture, Objective, Plan
from skad.scoring import (
    Alignment,
    ColourVariety,
    Combining,
    Error,
    Factor,
    ImageError,
    ImageQuality,
    KnownAnomalies,
    MapProduct,
    Mean,
    MeanAbsolute,
    Normalisation,
    Peak,
    PositionError,
    ProbeFitting,
    Probing,
    RowError,
    Valleys,
    ViewRecipe,
)
from skad.splitting import Isolation, LookAlikes, ProductSearch, Splitting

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
MOST_ASPECT = 64  # beyond which it gets no more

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
STATISTICS_DICTIONARY = replace(POOLED_DICTIONARY.with_network(latent_dim=256), n_starting_rows=768)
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

# Views of images

PIXEL_SCALING = Whitening(floor=0.003, doubled_at=0, n_positions=2**15, n_images=128)
PIXEL_ERROR = ImageError(halves=True, relative=0.75, variance_floor=0.05)
# In a small image, edges are outlines. In a larger one they are texture, which may be the anomaly.
SMALL_PIXEL_ERROR = replace(PIXEL_ERROR, relative=0.25, edge_relative=0.5, edge_floor=0.01)
LEAST_HALVED_SIDE = 16
PIXEL_BLUR = 1 / 80  # of the error map's longer side
PIXEL_PEAK = Peak(share=0.005)
PIXEL_STEP_GROWTH_BESIDE_EDGES = 19

POSITION_SAMPLING = PositionSampling(most_rows=2**16, rows_per_image=512, n_images=320)
NORMALISATION = Normalisation(power=0.25, floor=0.1, sigma=2.0, n_samples=16)


def by_position(
    features: Features, plan: Plan, whitening_floor: float, relative: float
) -> ViewRecipe:
    """Each position's features are a row of their own, which one dense network reconstructs."""
    return ViewRecipe(
        features=features,
        scaling=Whitening(floor=whitening_floor, doubled_at=60, n_positions=2**14, n_images=96),
        sampling=POSITION_SAMPLING,
        plan=plan,
        error=PositionError(relative=relative, energy_floor=0.3),
        normalisation=NORMALISATION,
        pooling=Peak(sigma=0.6, share=0.005, most=32),
    )


def positions(backbone: str, longest_side: int) -> ViewRecipe:
    """A convolutional backbone's maps, of images whose longer side is `longest_side`."""
    grid = math.ceil(max(RESNET_SIDE, longest_side) / 8)
    features = Positions(backbone=backbone, largest_grid=grid, neighbourhood=3)
    return by_position(features, SPARSE_POSITIONS, whitening_floor=0.05, relative=0.7)


def tokens(backbone: str, layers: tuple[int, ...]) -> ViewRecipe:
    """A transformer's tokens."""
    features = Tokens(backbone=backbone, layers=layers, centring=0.7)
    return by_position(features, SPARSE_TOKENS, whitening_floor=0.15, relative=0.4)


def edges() -> ViewRecipe:
    """The responses of `EDGE_FILTERS`."""
    features = Positions(backbone="edges", largest_grid=None, neighbourhood=1)
    view = by_position(features, SPARSE_EDGES, whitening_floor=0.01, relative=0.5)
    return replace(view, normalisation=replace(NORMALISATION, power=0.15))


def layout(backbone: str, plan: Plan) -> ViewRecipe:
    """The whole feature map, on a coarse grid. It finds missing and misplaced parts."""
    return ViewRecipe(
        features=Layout(backbone=backbone, side=12),
        scaling=PlaceComponents(n_components=64, floor=0.05, n_images=256),
        sampling=Sampling(),
        plan=plan,
        error=Error(),
        normalisation=replace(NORMALISATION, power=0.5),
        pooling=Peak(share=0.02),
    )


def pooled(features: Features, plan: Plan, prior_samples: float = 8) -> ViewRecipe:
    """One vector for each image. It finds another subject."""
    is_dictionary = plan.architecture.is_dictionary
    return ViewRecipe(
        features=features,
        scaling=Standardisation(prior_samples=prior_samples, n_samples=8192),
        sampling=RowSampling(most_rows=1024) if is_dictionary else Sampling(),
        plan=plan,
        error=Error(),
        normalisation=None,
        pooling=Mean() if is_dictionary else MeanAbsolute(),
    )


def centre(backbone: str, layers: tuple[int, ...] | None, plan: Plan) -> ViewRecipe:
    """Some layers, averaged with most weight at the centre."""
    return pooled(Pooled(backbone=backbone, radius=0.12, layers=layers), plan)


def subject(backbone: str, plan: Plan) -> ViewRecipe:
    """The last layer, averaged evenly."""
    return pooled(Pooled(backbone=backbone, radius=10.0, layers=(-1,)), plan)


def texture() -> ViewRecipe:
    """Which edges occur together. Its values share one unit, so they get one scale."""
    features = Texture(backbone="edges", radius=0.4, n_cells=4, n_octaves=17)
    return pooled(features, STATISTICS_DICTIONARY, prior_samples=math.inf)


def colours(black: float, white: float) -> ViewRecipe:
    """How much of each colour an RGB image has. As in `texture`, its values get one scale."""
    features = Colours(
        radius=0.3, black=black, white=white, side=32, n_levels=6, n_tints=12, dark_floor=0.15
    )
    return pooled(features, STATISTICS_DICTIONARY, prior_samples=math.inf)


# Factors of an image's score. The detail has a weight of 1.

ALIGNMENT = Alignment(least=0.2, n_images=128)
VARIETY = ColourVariety(least=0.004, halved_at=0.003, n_images=48)
BACKBONE_VARIETY = replace(VARIETY, least=0.25)
USUAL_SPREAD, EDGE_DETAIL_SPREAD, BACKBONE_DETAIL_SPREAD = 0.3, 0.12, 0.1
LAYOUT_HEAT_POWER = 0.3  # a missing part has no odd detail, so only the layout shows its place
RESNET_HALVED_AT = 12  # images. Of a few small ones, the transformer learns more.


def _factor(
    view: str, weight: float, usual_spread: float, relevance: Alignment | ColourVariety | None
) -> Factor:
    return Factor(
        reason="layout" if view == "layout" else "whole",
        maps=MapProduct.of(view),
        weight=weight,
        usual_spread=usual_spread,
        relevance=relevance,
        heat_power=LAYOUT_HEAT_POWER if view == "layout" else 0.0,
    )


BESIDE_EDGES = (
    _factor("layout", weight=2, usual_spread=0.25, relevance=ALIGNMENT),
    _factor("pixels", weight=5, usual_spread=0.3, relevance=VARIETY),
    _factor("texture", weight=0.7, usual_spread=0.3, relevance=None),
    _factor("colours", weight=4, usual_spread=0.7, relevance=VARIETY),
)
BESIDE_BACKBONES = (
    _factor("layout", weight=1.5, usual_spread=0.25, relevance=ALIGNMENT),
    _factor("pooled", weight=1.6, usual_spread=0.3, relevance=BACKBONE_VARIETY),
    _factor("subject", weight=1.6, usual_spread=0.4, relevance=BACKBONE_VARIETY),
)

# Views of tables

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
LARGEST_SCALED_CELL, MOST_DICTIONARY_ROWS = 10, 1024
NEAR_FACTOR = Factor(reason="detail", maps=MapProduct.of("rows"), weight=1, usual_spread=1.0)
FAR_FACTOR = Factor(reason="whole", maps=MapProduct.of("distance"), weight=0.25, usual_spread=0.5)
# The more outliers there are to reconstruct each other, the more their distance counts.
CONTAMINATED_FAR_FACTOR = replace(FAR_FACTOR, weight=4.0)

# The steps around the views

IMAGE_SUMMARY = Summary(
    side=16, energy=EdgeEnergy(n_scales=4, norm=1, with_ratios=False), energy_side=48
)
SUMMARY_UNITS = SummaryUnits(summary=IMAGE_SUMMARY, brightness_step=0.05)
QUALITY_CHECK = ImageQuality(
    features=EdgeEnergy(n_scales=5, norm=1, with_ratios=True),
    tolerance=4.0,
    least_spread=0.15,
    least_ratio_spread=0.05,
    doubled_at=4,
)
IMAGE_COMBINING = Combining(order=5.0, spread=0.15, prior_samples=10, most_gain=3.0)
ROW_COMBINING = Combining(order=12.0, spread=0.15, prior_samples=3, most_gain=20.0)
PRODUCT_SEARCH = ProductSearch(
    most_products=24,
    separation=1.8,
    least_separation=1.2,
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
ROW_PRODUCT_SEARCH = replace(PRODUCT_SEARCH, least_separation=1.8, least_share=0.06, n_compared=384)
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
MOST_IMAGES_KEPT = 1000  # images whose every position goes to disk, at up to 5 MB each
POSITION_SPLITTING = replace(SPLITTING, n_held_out=MOST_IMAGES_KEPT / 4)
DICTIONARY_SPLITTING = replace(SPLITTING, n_held_out=math.inf)  # which is cheap at any size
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
MOST_CODED = 2048  # images whose codes make a dictionary
MOST_VALIDATED = 256  # rows that give the held-out loss of an epoch
N_LEVELLED = 16  # samples of each product on which the final fit is compared with the folds
FEWEST_NEW = 20  # samples that a warm start needs for its threshold
# Images that lie this many σ above the others out of fold, up to this share, miss the final fit.
FLAGGED_SIGMA, MOST_FLAGGED = 4.5, 0.15
# What `contamination` keeps out of the folds and then out of the final fit, in multiples of it.
# That is more than its share, because some anomalies hide among hard normal samples.
SUSPECTS, MOST_SUSPECTS, AUTO_CONTAMINATION = (6, 3), 0.6, 0.07
# A network by position hardly learns a defect, and an untrained one would suspect whole poses.
POSITION_SUSPECTS = 0, 2
