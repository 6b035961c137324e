"""Migrating a saved detector of format version 2 to version 3.

Version 2 left many constants to the code. Each that decides a score is written out here, and must
never change. Only the settings for a warm start's training come from today's recipes.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from skad import recipes
from skad._parameters import Parameters, defining_parameters
from skad._parts import dump_parts
from skad.features import (
    Affine,
    ColumnMap,
    EdgeEnergy,
    Features,
    Layout,
    Pixels,
    Pooled,
    Positions,
    RowSampling,
    Sampling,
    Scaler,
    TableScaler,
    Tokens,
    pixels_inside,
)
from skad.inputs import InputFormat
from skad.nn import Architecture, BackboneSpec, Plan
from skad.scoring import (
    Combination,
    Error,
    Factor,
    Formula,
    ImageError,
    ImageQuality,
    MapProduct,
    Mean,
    MeanAbsolute,
    Normalisation,
    Peak,
    Pooling,
    PositionError,
    Reason,
    RowError,
    Valleys,
    ViewRecipe,
)

Saved = dict[str, Any]

_NAMES = {
    "PixelView": "pixels",
    "SparsePixelView": "pixels",
    "PositionView": "positions",
    "TokenView": "tokens",
    "EdgeView": "edges",
    "LayoutView": "layout",
    "PooledView": "pooled",
    "TableView": "rows",
    "DictionaryView": "rows",
}
# For the settings that the migration from version 1 leaves out.
_SETTINGS = {
    "backbone": None,
    "weight": 1.0,
    "in_map": True,
    "floor": 0.0,
    "evening": 0.0,
    "sigma": None,
    "peak_share": 0.005,
    "most_peaks": None,
    "largest_grid": 64,
    "relative": 0.4,
    "absolute": False,
    "valleys": (),
    "gap_power": 1.0,
}
_ARCHITECTURE: Saved = {
    "patch": 4,
    "negative_slope": 0.2,
    "n_code_atoms": 256,
    "repeat_reach": 4.0,
    "far_share": 0.0,
}
_TILES: Saved = {"overlap": 0.2, "fade_power": 4.0}
_EDGE_FILTERS = {
    "kernels": (
        (-0.7, 0, 0, 0, 0, 0, 0, 0, 0.7),
        (0, -1, 0, 0, 0, 0, 0, 1, 0),
        (0, 0, -0.7, 0, 0, 0, 0.7, 0, 0),
        (0, 0, 0, -1, 0, 1, 0, 0, 0),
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


def from_version_2(params: Parameters, state: Saved) -> Saved:
    """The state of version 3. `params` is the detector, which has its parameters already."""
    state = {"confidence": None, "use_anomalies": False, **state}
    if "_model" not in state:
        return state
    old = state["_model"]
    networks = iter(old["networks"])
    views, settings, quality = {}, {}, None
    for view in old["views"]:
        if view["class"] == "ContrastView":
            quality = _quality(view["scaler"])
            continue
        name = _NAMES[view["class"]]
        settings[name] = {**_SETTINGS, **view["settings"], "usual": view["usual"]}
        views[name] = _view(view, settings[name], next(networks), old["backbones"], params)
    usual_score = float(np.median(state["_reference"]["errors"]))
    model = {
        "format": {**old["format"], "schema": None},
        "fitted_with": {**defining_parameters(params), **old["structure"]},
        "trained": old["trained"],
        "roi": old["roi"],
        "inside": _inside(old["roi"], old["format"]),
        "precision": old["precision"],
        "module": old["module"],
        "backbones": {str(at): _backbone(own) for at, own in enumerate(old["backbones"])},
        "views": views,
        "formula": dump_parts(_formula(settings, quality, usual_score)),
    }
    return {**state, "_model": model}


def _inside(roi: np.ndarray | None, saved: Saved) -> np.ndarray | None:
    if roi is None:
        return None
    form = InputFormat(saved["shape"], saved["size"])
    is_resized = form.shape[1:] != form.size or saved["array_shape"] is None
    return pixels_inside(roi, form, margin=int(is_resized)).numpy() > 0


def _backbone(saved: Saved) -> Saved:
    spec = BackboneSpec(**saved["spec"], **_TILES)
    if not spec.is_pretrained:
        spec = replace(spec, arguments=_EDGE_FILTERS)
    return {**saved, "spec": dump_parts(spec)}


def _view(
    view: Saved, settings: Saved, network: Saved, backbones: list[Saved], params: Parameters
) -> Saved:
    kind, weights = view["class"], dict(network["weights"])
    architecture = Architecture(**network["architecture"], **_ARCHITECTURE)
    if kind == "DictionaryView":
        architecture = replace(architecture, channels=())
    for name in [name for name in weights if name.endswith(".copies")]:
        weights[name.replace(".copies", ".counts")] = np.ones_like(weights[name])
    error = _error(kind, settings)
    sampling, plan = _training(kind, architecture, params)
    parts = ViewRecipe(
        features=_features(kind, settings, backbones),
        scaling=_scaler(kind, view["scaler"]),
        sampling=sampling,
        plan=plan,
        error=error,
        normalisation=_normalisation(settings),
        pooling=_pooling(kind, settings, error),
    )
    return {
        "parts": dump_parts(parts),
        "architecture": dump_parts(architecture),
        "weights": weights,
    }


def _features(kind: str, settings: Saved, backbones: list[Saved]) -> Features:
    backbone = None if settings["backbone"] is None else str(settings["backbone"])
    match _NAMES[kind]:
        case "pixels":
            return Pixels(size=tuple(settings["shape"][1:]))
        case "positions":
            grid = settings["largest_grid"]
            return Positions(backbone=backbone, largest_grid=grid, neighbourhood=3)
        case "edges":
            return Positions(backbone=backbone, largest_grid=None, neighbourhood=1)
        case "tokens":
            count = len(backbones[settings["backbone"]]["spec"]["layers"])
            return Tokens(backbone=backbone, layers=tuple(range(count // 2, count)), centring=0.7)
        case "layout":
            return Layout(backbone=backbone, side=12)
        case "pooled":
            return Pooled(backbone=backbone, radius=0.12, layers=None)
    return Features()


def _scaler(kind: str, saved: Saved) -> Scaler:
    mean, weight = _tensor(saved["mean"]), _tensor(saved["weight"])
    if _NAMES[kind] != "rows":
        return Affine(mean=mean, weight=weight)
    linear_range = 6.0 if kind == "DictionaryView" else None
    return TableScaler(numbers=ColumnMap(mean=mean, weight=weight, linear_range=linear_range))


def _error(kind: str, settings: Saved) -> Error:
    is_plain, is_dictionary = settings["plain"], kind == "DictionaryView"
    relative = 0 if is_plain else settings["relative"]
    match _NAMES[kind]:
        case "pixels":
            halves = not is_plain and min(settings["shape"][1:]) >= 16
            return ImageError(halves=halves, relative=relative, variance_floor=0.05)
        case "positions" | "tokens" | "edges":
            return PositionError(relative=relative, energy_floor=0.3)
        case "rows":
            found = _tensor(settings["valleys"]) if settings["valleys"] else None
            return RowError(
                n_passes=1 if is_plain or is_dictionary else 2,
                n_filling_passes=0 if is_dictionary else 6,
                valleys=None if is_plain else Valleys(deepest=5.0, found=found),
                rarity_power=0.0,
                usual_floor=0.1,
                usual=None if settings["usual"] is None else _tensor(settings["usual"]),
                missing_power=settings["gap_power"],
            )
    return Error()


def _normalisation(settings: Saved) -> Normalisation | None:
    if settings["usual"] is None or not (settings["floor"] or settings["evening"]):
        return None
    part = Normalisation(
        power=settings["evening"], floor=settings["floor"], sigma=2.0, n_samples=16
    )
    return part.fit(_tensor(settings["usual"]))


def _pooling(kind: str, settings: Saved, error: Error) -> Pooling:
    if kind == "PooledView":
        return MeanAbsolute() if settings["absolute"] else Mean()
    sigma = settings["sigma"]
    if _NAMES[kind] == "rows":
        sigma = 0.0
    elif sigma is None:  # it grew with the map
        halves = isinstance(error, ImageError) and error.halves
        sigma = math.ceil(max(settings["shape"][1:]) / (1 + halves)) / 80
    if settings["pooling"] == "mean":
        return Mean(sigma=sigma)
    return Peak(sigma=sigma, share=settings["peak_share"], most=settings["most_peaks"])


def _training(kind: str, network: Architecture, params: Parameters) -> tuple[Sampling, Plan]:
    sampling, plan = Sampling(), recipes.PIXELS
    match _NAMES[kind]:
        case "positions" | "tokens" | "edges":
            sampling, plan = recipes.POSITION_SAMPLING, recipes.DENSE_POSITIONS
        case "layout":
            plan = recipes.DENSE_LAYOUT
        case "pooled":
            plan = (
                replace(recipes.DENSE_POOLED, noise=0) if network.n_active else recipes.DENSE_POOLED
            )
        case "rows" if network.locality:
            return RowSampling(most_rows=1024), recipes.DICTIONARY
        case "rows":
            sampling, plan = RowSampling(most_rows=None), recipes.DENSE_ROWS
    plan = recipes.THESIS if params.preset else plan
    return sampling, plan.with_network(
        channels=network.channels,
        latent_dim=network.latent_dim,
        n_active=network.latent_dim if network.locality else network.n_active,
        locality=recipes.CODE_LOCALITY if network.locality else 0.0,
    )


def _quality(scaler: Saved) -> ImageQuality:
    return ImageQuality(
        features=EdgeEnergy(n_scales=5, norm=2, with_ratios=False),
        tolerance=4.0,
        least_spread=0.15,
        least_ratio_spread=0.0,
        doubled_at=4,
        medians=_tensor(scaler["mean"])[None],
        weights=_tensor(scaler["weight"])[None],
    )


def _formula(views: dict[str, Saved], quality: ImageQuality | None, usual_score: float) -> Formula:
    """The maps by position were multiplied and pooled, and then multiplied by the other errors."""
    main_view = next(iter(views))
    if len(views) == 1:
        maps = MapProduct.of(main_view)
        reason: Reason = "detail" if views[main_view]["pooling"] == "peak" else "whole"
        factors = [Factor(reason=reason, maps=maps)]
        return Formula(factors=tuple(factors), heat=maps, main_view=main_view, quality=quality)
    powers = {name: own["weight"] for name, own in views.items() if own["in_map"]}
    grid_view = next(iter(powers))
    detail = MapProduct(powers=powers, grid_view=grid_view)
    factors = [Factor(reason="detail", maps=detail, usual_spread=0.15)]
    for name in [name for name in views if name not in powers]:
        reason = "layout" if name == "layout" else "whole"
        maps, weight = MapProduct.of(name), views[name]["weight"]
        factors.append(Factor(reason=reason, maps=maps, weight=weight, usual_spread=0.3))
    shown = {name: own["weight"] for name, own in views.items() if name != "pooled"}
    shares = {name: weight / sum(shown.values()) for name, weight in shown.items()}
    return Formula(
        factors=tuple(factors),
        heat=MapProduct(powers=shares, grid_view=grid_view),
        main_view=main_view,
        quality=quality,
        combination=_product_of(factors, views, usual_score),
    )


def _product_of(factors: list[Factor], views: dict[str, Saved], usual_score: float) -> Combination:
    """Its centres cancel in the score. They are estimates, for the sake of `reasons`."""
    levels = {name: math.log(own["usual"].mean()) for name, own in views.items()}
    centres = np.array([sum(p * levels[n] for n, p in f.maps.powers.items()) for f in factors])
    weights = np.array([factor.weight for factor in factors])
    centres += (math.log(max(usual_score, 1e-30)) - centres @ weights) / weights.sum()
    return Combination(
        weights=_tensor(weights),
        order=0.0,
        centres=_tensor(centres)[None],
        gains=_tensor(np.ones_like(centres))[None],
        level=float(centres @ weights),
    )


def _tensor(values: object) -> torch.Tensor:
    return torch.from_numpy(np.array(values))
