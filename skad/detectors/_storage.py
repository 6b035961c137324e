"""The saved form of a fitted detector: NumPy arrays and plain Python values, with a version."""

import copy
import functools
import io
import os
import pickle
import sys
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from skorch.callbacks import Callback
from skorch.history import History

from skad._labels import Coding
from skad._parameters import named_callbacks
from skad._parts import dump_parts, load_parts
from skad._warn import warn
from skad.detectors._version_1 import from_version_1
from skad.detectors._version_2 import from_version_2
from skad.features import Extractor, rebuild_backbone
from skad.inputs import InputFormat, Schema, ValueRange
from skad.nn import Architecture, Backbone, BackboneSpec
from skad.scoring import Formula, Reference, Scorer, Threshold, View, ViewRecipe
from skad.training import Hooks, Model, pick_device, place

FORMAT_VERSION = 3

_RECORDS = {"coding_": Coding, "_reference": Reference, "_threshold": Threshold}


def dump_state(attributes: dict[str, Any]) -> dict[str, Any]:
    state = {"format_version": FORMAT_VERSION, **attributes}
    on_cpu = functools.cache(_on_cpu)  # one copy, if the parameter is still the fitted module
    if isinstance(state.get("backbone"), torch.nn.Module):
        state["backbone"] = on_cpu(state["backbone"])
    if "_model" in state:
        state.pop("_net", None)
        state["_model"] = _dump_model(state["_model"], on_cpu(state["_model"].user_backbone))
        state["history_"] = [dict(row) for row in state["history_"]]
        state.update({name: asdict(state[name]) for name in _RECORDS})
        state["memory"] = getattr(state["memory"], "location", state["memory"])
        state["callbacks"] = _dump_callbacks(state["callbacks"])
        # As text, a path opens on any system.
        state.update({n: os.fspath(v) for n, v in state.items() if isinstance(v, os.PathLike)})
    return state


def load_state(detector: Hooks, state: dict[str, Any]) -> dict[str, Any]:
    """The attributes that `state` stands for. `detector` has its parameters already."""
    state = dict(state)
    saved_in = state.pop("format_version")
    if saved_in > FORMAT_VERSION:
        raise ValueError(
            f"This {type(detector).__name__} was saved in format version {saved_in}, but this "
            f"skad reads format versions up to {FORMAT_VERSION}. Upgrade skad."
        )
    if saved_in == 1:
        state = from_version_1(state)
    elif "_model" in state:
        state["callbacks"] = _load_callbacks(state["callbacks"])
    if saved_in <= 2:
        state = from_version_2(detector, state)
    if "_model" in state:
        with torch.inference_mode(False):  # or the weights could never be trained again
            state["_model"] = _load_model(detector, state["_model"])
        state["history_"] = History(state["history_"])
        state.update({name: record(**state[name]) for name, record in _RECORDS.items()})
    return state


def _dump_callbacks(callbacks: Any) -> list[dict[str, Any]] | None:
    """Each as its class's name and its attributes, so that a missing class blocks no file."""
    if callbacks is None:
        return None
    saved = [
        {
            "name": name,
            "class": (type(c).__module__, type(c).__qualname__),
            "state": c.__getstate__(),
        }
        for name, c in named_callbacks(callbacks)
    ]
    try:
        _PortablePickler(io.BytesIO()).dump([entry["state"] for entry in saved])
    except Exception as error:  # pickling runs other people's code
        warn(f"The detector goes without its callbacks, which only training uses: {error}")
        return None
    return saved


class _PortablePickler(pickle.Pickler):
    """Refuses what only the training script defines, since no other program could load it."""

    def reducer_override(self, value: object) -> Any:
        if getattr(value, "__module__", None) == "__main__":
            raise pickle.PicklingError("they hold something of the training script")
        return NotImplemented


def _load_callbacks(saved: list[dict[str, Any]] | None) -> list[Any] | None:
    """Only from classes that are imported already, and without running any of their code."""
    callbacks = []
    for entry in saved or ():
        module, name = entry["class"]
        kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if not (isinstance(kind, type) and issubclass(kind, Callback)):
            warn(f"The detector goes without its callbacks, since {module}.{name} is not imported.")
            return None
        callback: Any = object.__new__(kind)
        callback.__dict__.update(entry["state"] or {})
        callbacks.append((entry["name"], callback) if entry["name"] else callback)
    return None if saved is None else callbacks


def _on_cpu(module: torch.nn.Module | None) -> torch.nn.Module | None:
    """A user's module on a GPU would not open on a machine without one."""
    if module is None or all(value.is_cpu for value in module.state_dict().values()):
        return module
    return copy.deepcopy(module).cpu()


def _dump_model(model: Model, module: torch.nn.Module | None) -> dict[str, Any]:
    extractor, views = model.scorer.extractor, model.scorer.views
    return {
        "format": asdict(model.form),
        "fitted_with": model.fitted_with,
        "trained": model.trained,
        "roi": extractor.roi,
        "inside": None if extractor.inside is None else extractor.inside.numpy(force=True) > 0,
        "precision": extractor.precision,
        "module": module,
        "backbones": {name: _dump_backbone(b, module) for name, b in extractor.backbones.items()},
        "views": {name: _dump_view(view) for name, view in views.items()},
        "formula": dump_parts(model.scorer.formula),
    }


def _load_model(detector: Hooks, saved: dict[str, Any]) -> Model:
    form, module = _load_format(saved["format"]), saved["module"]
    device = pick_device(detector.device, needs_float64=form.is_table, strict=False)
    backbones = {name: _load_backbone(own, module) for name, own in saved["backbones"].items()}
    inside = None if saved["inside"] is None else torch.from_numpy(saved["inside"].astype("f"))
    # Without `memory`: a deployed detector should not fill a cache with all that it sees.
    extractor = place(Extractor(backbones, saved["roi"], inside, saved["precision"]), device)
    views = {name: _load_view(detector, own, device) for name, own in saved["views"].items()}
    scorer = Scorer(extractor, views, load_parts(saved["formula"], Formula).to(device))
    return Model(form, scorer, saved["fitted_with"], saved["trained"], module)


def _load_format(saved: dict[str, Any]) -> InputFormat:
    values = saved["values"] and ValueRange(**saved["values"])
    schema = saved["schema"] and Schema.from_saved(saved["schema"])
    return InputFormat(**{**saved, "values": values, "schema": schema})


def _dump_view(view: View) -> dict[str, Any]:
    return {
        "parts": dump_parts(view.parts),
        "architecture": dump_parts(view.network.architecture),
        "weights": _arrays(view.network),
    }


def _load_view(detector: Hooks, saved: dict[str, Any], device: torch.device) -> View:
    parts = load_parts(saved["parts"], ViewRecipe)
    architecture = load_parts(saved["architecture"], Architecture)
    network = detector._make_network(parts, architecture, torch.Generator())
    network.load_state_dict(_tensors(saved["weights"]))
    return View(parts, network.eval(), device)


def _dump_backbone(backbone: Backbone, module: torch.nn.Module | None) -> dict[str, Any]:
    # A user's module brings its own weights, except those that have changed since the fit.
    own = {} if module is None else module.state_dict()
    weights = {
        name: value
        for name, value in _arrays(backbone.network).items()
        if name not in own or not own[name].equal(torch.from_numpy(value))
    }
    timm_version = version("timm") if backbone.spec.is_timm else None
    return {"spec": dump_parts(backbone.spec), "weights": weights, "timm_version": timm_version}


def _load_backbone(saved: dict[str, Any], module: torch.nn.Module | None) -> Backbone:
    backbone = rebuild_backbone(load_parts(saved["spec"], BackboneSpec), module)
    try:
        backbone.network.load_state_dict(_tensors(saved["weights"]), strict=module is None)
    except RuntimeError as error:
        raise ValueError(
            f"timm now builds {backbone.spec.architecture} differently. This detector opens with "
            f"timm=={saved['timm_version']}."
        ) from error
    return backbone


def _arrays(module: torch.nn.Module) -> dict[str, np.ndarray]:
    return {name: value.numpy(force=True).copy() for name, value in module.state_dict().items()}


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(np.array(value)) for name, value in arrays.items()}
