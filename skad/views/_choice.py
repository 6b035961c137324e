"""The one place that asks what kind of input there is, and picks the views for it."""

import math
from dataclasses import replace
from typing import Any

from skad._parameters import Parameters
from skad._warn import warn
from skad.inputs import InputFormat
from skad.views._backbones import load_backbone
from skad.views._extractor import Extractor, read_roi
from skad.views._pixels import PixelView
from skad.views._pooled import PooledView
from skad.views._positions import PositionView
from skad.views._scorer import Scorer
from skad.views._table import DictionaryView, TableView
from skad.views._view import Plan, View

RESNET, DINO = "resnet18.tv_in1k", "vit_small_patch14_dinov2.lvd142m"

_UNUSED = {
    "asymmetric": "There is no kernel to make asymmetric in {0}, so the network is dense. "
    "Flat images need image_shape, and a backbone needs pooling='auto'.",
    "channels": "channels has no effect on a table's dictionary. sparsity=0 gives a network.",
    "memory": "memory caches a backbone's features, so it has no effect on {0}.",
}
_PIXEL_SIDE = 128
_LONGEST = 8  # times the side of a square of the same area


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
    elif params.backbone is None:
        size = _at_most(native, _PIXEL_SIDE)
    else:
        # Multiples of the stride of the automatic backbones. Tiny images gain from enlarging.
        most, multiple = (168, 14) if params.pooling == "mean" else (384, 16)
        size = _with_side(native, min(max(2 * side, 112), most), multiple)
    return replace(form, size=size)


def pick_views(params: Parameters, form: InputFormat) -> Scorer:
    """An unfitted scorer with the views that `params` ask for."""
    pooling: Any = "peak" if params.pooling == "peak" else "mean"
    plain = params.error == "plain" or params.preset is not None
    if form.size is None:
        table = DictionaryView if getattr(params, "sparsity", 0) and not plain else TableView
        return Scorer(Extractor(form, []), [table(shape=form.shape, pooling=pooling, plain=plain)])
    roi = None if params.roi is None else read_roi(params.roi)
    views: list[View]
    if params.backbone is None:
        backbones = []
        views = [PixelView(shape=form.working_shape, pooling=pooling, plain=plain)]
    elif params.pooling == "mean":
        name = DINO if params.backbone == "auto" else params.backbone
        backbones = [load_backbone(name, form, form.size, (1, 2, 3, 8, 11, 12), pooled=True)]
        views = [PooledView(backbone=0)]
    else:
        name = RESNET if params.backbone == "auto" else params.backbone
        backbones = [load_backbone(name, form, form.size, (4, 8), pooled=False)]
        views = [PositionView(backbone=0, plain=plain)]
    return Scorer(Extractor(form, backbones, roi), views)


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
