"""The one place that asks what kind of input there is, and picks the views for it."""

import math
from dataclasses import replace
from typing import Any

from skad._parameters import Parameters, sparsity_of
from skad._warn import warn
from skad.inputs import InputFormat
from skad.nn import Backbone
from skad.views._backbones import DINO, RESNET, edge_backbone, load_backbone
from skad.views._contrast import ContrastView
from skad.views._extractor import Extractor, read_roi
from skad.views._layout import LayoutView
from skad.views._pixels import PixelView, SparsePixelView
from skad.views._pooled import PooledView
from skad.views._positions import EdgeView, PositionView, TokenView
from skad.views._scorer import Scorer
from skad.views._table import DictionaryView, TableView, locality
from skad.views._view import Plan, View

_UNUSED = {
    "asymmetric": "There is no kernel to make asymmetric in {0}, so the network is dense. "
    "Flat images need image_shape, and a backbone needs pooling='auto'.",
    "channels": "channels has no effect on a table's dictionary. sparsity=0 gives a network.",
    "memory": "memory caches a backbone's features, so it has no effect on {0}.",
}
# Sides of squares with the largest area that each is given by default.
_SMALL_SIDE, _PIXEL_SIDE, _EDGE_SIDE, _DINO_SIDE, _RESNET_SIDE = 32, 128, 256, 252, 384
# Of a transformer's twelve blocks. The last ones see the subject, and not its details.
_BLOCKS, _POOLED_BLOCKS = (1, 2, 3, 6, 8, 9), (1, 2, 3, 8, 11, 12)
_FLOOR = 0.1
_DETAIL: dict[str, Any] = {"floor": _FLOOR, "sigma": 0.6, "most_peaks": 32}
_LONGEST = 8  # times the side of a square of the same area

_Choice = tuple[list[Backbone], list[View]]


def with_working_size(params: Parameters, form: InputFormat) -> InputFormat:
    """`form`, with the size that its images are brought to."""
    if form.is_table:
        if params.backbone is not None:
            raise ValueError("A backbone needs images. For flat images, pass image_shape.")
        return form
    native = form.shape[1:]
    if not isinstance(params.image_size, str):
        size: Any = params.image_size
        height, width = size if isinstance(size, tuple | list) else (size, size)
        return replace(form, size=(int(height), int(width)))
    side = math.sqrt(math.prod(native))
    if params.preset:
        size = _PIXEL_SIDE, _PIXEL_SIDE
    elif params.backbone is not None:
        # Multiples of the stride of the automatic backbones. Tiny images gain from enlarging.
        most, multiple = (168, 14) if params.pooling == "mean" else (_RESNET_SIDE, 16)
        size = _with_side(native, min(max(2 * side, 112), most), multiple)
    else:
        size = _at_most(native, _EDGE_SIDE if _is_composite(params) else _PIXEL_SIDE)
    if (factor := side / math.sqrt(math.prod(size))) > 4 and not params.preset:
        warn(
            f"Images of {native[0]}×{native[1]} are reduced to {size[0]}×{size[1]}, so defects "
            f"under about {round(2 * factor)} pixels across may be lost. To keep them, set "
            f"image_size={native}; time grows with the area."
        )
    return replace(form, size=size)


def pick_views(params: Parameters, form: InputFormat) -> Scorer:
    """An unfitted scorer with the views that `params` ask for."""
    pooling: Any = "peak" if params.pooling == "peak" else "mean"
    plain = params.error == "plain" or params.preset is not None
    if form.size is None:
        table = DictionaryView if locality(params) and not plain else TableView
        return Scorer(Extractor(form, []), [table(shape=form.shape, pooling=pooling, plain=plain)])
    # The papers' score, or a size for the code, asks for the papers' L1 penalty.
    is_coded = sparsity_of(params) and not plain and params.latent_dim == "auto"
    pixels = SparsePixelView if is_coded else PixelView
    if params.backbone is not None:
        backbones, views = _on_features(params, form, form.size)
    elif _takes_edges(params, form):
        backbones, views = _on_pixels_and_edges(pixels, form, form.size)
    else:
        backbones, views = [], [pixels(shape=form.working_shape, pooling=pooling, plain=plain)]
    if _is_composite(params):
        views.append(ContrastView())
    for view in views:
        view.dense = not sparsity_of(params)
    return Scorer(Extractor(form, backbones, read_roi(params.roi)), views)


def needs_value_range(params: Parameters, form: InputFormat) -> bool:
    """Whether `pick_views` needs the range of the images' values, for a backbone's input."""
    return params.backbone is not None or _takes_edges(params, form)


def _takes_edges(params: Parameters, form: InputFormat) -> bool:
    return _is_composite(params) and math.prod(form.size or ()) > _SMALL_SIDE**2


def _is_composite(params: Parameters) -> bool:
    """The papers' own score is of the whole image's pixels alone."""
    is_plain = params.preset or (params.error == "plain" and params.backbone is None)
    return params.pooling == "auto" and not is_plain


def _on_pixels_and_edges(pixels: type[View], form: InputFormat, size: tuple[int, int]) -> _Choice:
    shape = (form.shape[0], *_at_most(size, _PIXEL_SIDE))
    # Small images are enlarged, or a few positions would cover all of them.
    zoom = min(max(_EDGE_SIDE / math.sqrt(math.prod(size)), 1), 2)
    edges = edge_backbone(form, [max(zoom * side, 16) for side in size])
    detail = {"evening": 0.15, "relative": 0.5, "varied_at": (0.007, 0.014), **_DETAIL}
    whole: Any = {"floor": _FLOOR, "in_map": False, "needs_alignment": True}
    return [edges], [
        pixels(shape=shape, weight=0.02, weight_if_varied=0.85, **whole),
        EdgeView(backbone=0, weight=1.0, weight_if_varied=0.15, **detail),
        LayoutView(backbone=0, weight=0.3 * _whole_share(size), weight_if_varied=0.03, **whole),
    ]


def _on_features(params: Parameters, form: InputFormat, size: tuple[int, int]) -> _Choice:
    is_auto = isinstance(params.backbone, str) and params.backbone == "auto"
    if params.pooling == "mean":
        name = DINO if is_auto else params.backbone
        backbone = load_backbone(name, form, size, _POOLED_BLOCKS, pooled=True)
        return [backbone], [PooledView(backbone=0, absolute=True)]
    side = math.sqrt(math.prod(size))
    backbones = [load_backbone(RESNET if is_auto else params.backbone, form, size, _BLOCKS)]
    if is_auto and params.pooling == "auto":  # the two fail on different defects
        smaller = _with_side(size, max(min(side, _DINO_SIDE), side / 2), 14)
        backbones.append(load_backbone(DINO, form, smaller, _BLOCKS))
    views: list[View] = []
    for at, backbone in enumerate(backbones):
        common = {"backbone": at, "plain": params.error == "plain", "evening": 0.25, **_DETAIL}
        grid = max(_RESNET_SIDE // 8, math.ceil(max(size) / 8))
        is_tokens = backbone.spec.is_transformer
        views.append(
            TokenView(**common)
            if is_tokens
            else PositionView(relative=0.7, largest_grid=grid, **common)
        )
    if params.pooling == "peak":
        return backbones, views
    for view in views:
        view.weight, view.weight_if_varied = 1 / len(views), 0.25 / len(views)
    share = _whole_share(size)
    if len(views) == 2:  # of a few small images, the transformer learns more
        views[0].halved_at = 12 * share**2
    views[-1].varied_at = (0.033, 0.048)
    whole: Any = {"floor": _FLOOR, "in_map": False}
    layout: Any = {"weight": 0.3 * share, "weight_if_varied": 0.03, "needs_alignment": True}
    pooled: Any = {"weight": 0.05 * share, "weight_if_varied": 0.75, "absolute": True}
    return backbones, [
        *views,
        LayoutView(backbone=0, **layout, **whole),
        PooledView(backbone=len(backbones) - 1, **pooled, **whole),
    ]


def _whole_share(size: tuple[int, int]) -> float:
    """A large size asks for small defects, which the views of the whole must not drown."""
    return min(1, _RESNET_SIDE / math.sqrt(math.prod(size)))


def warn_of_unused(params: Parameters, plans: list[Plan], views: list[View]) -> None:
    """Name each parameter that was given, but that none of `views` has a use for."""
    given = {
        "image_size": not isinstance(params.image_size, str),
        "channels": not isinstance(params.channels, str),
        "error": params.error != "auto",
        "memory": params.memory is not None,
        "roi": params.roi is not None,
        "asymmetric": plans[0].architecture.asymmetric,
    }
    for name in given:
        if given[name] and all(name in view.unused for view in views):
            warn(_UNUSED.get(name, "{1} has no effect on {0}.").format(views[0].name, name))


def _at_most(native: tuple[int, ...], side: int) -> tuple[int, int]:
    own = math.sqrt(math.prod(native))
    return _with_side(native, min(own, side), 4 if own > side else 1, _LONGEST * side)


def _with_side(
    native: tuple[int, ...], side: float, multiple: int, longest: float | None = None
) -> tuple[int, int]:
    """A size of the same proportions, with about the area of a square of `side`."""
    factor = min(side / math.sqrt(math.prod(native)), (longest or _LONGEST * side) / max(native))
    height, width = (max(1, round(n * factor / multiple)) * multiple for n in native)
    return height, width
