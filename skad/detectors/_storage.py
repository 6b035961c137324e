"""The saved form of a fitted detector: NumPy arrays and plain Python values, with a version."""

import copy
import functools
import os
import pickle
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from skorch.history import History

from skad._labels import Coding
from skad._warn import warn
from skad.detectors._features import Extractor
from skad.detectors._model import Model
from skad.detectors._plan import Design, make_schedule
from skad.detectors._pretrained import rebuild_backbone
from skad.detectors._threshold import Reference, Threshold
from skad.inputs import InputFormat, ValueRange
from skad.nn import Architecture, Backbone, BackboneSpec, ErrorRule, Scaler, Scorer
from skad.training import AutoencoderNet, make_net, pick_device

FORMAT_VERSION = 1

_RECORDS = {"coding_": Coding, "_reference": Reference, "_threshold": Threshold}
# Only training needs these, so a lambda or a class of the training script must not block a file.
_DISPENSABLE = ("callbacks", "memory")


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
        # As text, a path opens on any system.
        state.update({n: os.fspath(v) for n, v in state.items() if isinstance(v, os.PathLike)})
        state.update({name: _spare(pickle.dumps, name, state[name]) for name in _DISPENSABLE})
    return state


def load_state(detector: Design, state: dict[str, Any]) -> dict[str, Any]:
    """The attributes that `state` stands for. `detector` has its parameters already."""
    attributes = dict(state)
    if (saved_in := attributes.pop("format_version")) > FORMAT_VERSION:
        raise ValueError(
            f"This {type(detector).__name__} was saved in format version {saved_in}, but this "
            f"skad reads format versions up to {FORMAT_VERSION}. Upgrade skad."
        )
    if "_model" in state:
        with torch.inference_mode(False):  # or the weights could never be trained again
            attributes["_model"] = _load_model(detector, state["_model"])
        attributes["history_"] = History(state["history_"])
        attributes.update({name: record(**state[name]) for name, record in _RECORDS.items()})
        attributes.update({name: _spare(pickle.loads, name, state[name]) for name in _DISPENSABLE})
    return attributes


def rebuild_net(detector: Design, model: Model, history: History) -> AutoencoderNet:
    """The net of a loaded detector: the weights and the history, with a new optimiser."""
    plan = detector._plan(model.network.architecture.shape)
    device = next(model.network.parameters()).device
    schedule = make_schedule(detector, plan, len(model.trained), device)
    loss = detector._make_loss(plan.objective)
    return make_net(model.network, loss, schedule, device=device, history=history)


def _spare(convert: Callable[[Any], Any], name: str, value: Any) -> Any:
    try:
        return None if value is None else convert(value)
    except Exception as error:  # pickling runs other people's code
        warn(f"The detector goes without its {name}, which only training uses: {error}")
        return None


def _on_cpu(module: torch.nn.Module | None) -> torch.nn.Module | None:
    """A user's module on a card would not open on a machine without one."""
    if module is None or all(value.is_cpu for value in module.state_dict().values()):
        return module
    return copy.deepcopy(module).cpu()


def _dump_model(model: Model, module: torch.nn.Module | None) -> dict[str, Any]:
    return {
        "format": asdict(model.form),
        "architecture": asdict(model.network.architecture),
        "weights": _arrays(model.network),
        "scaler": _arrays(model.scorer.scaler),
        "rule": asdict(model.scorer.rule),
        "trained": model.trained,
        "backbone": model.extractor and _dump_extractor(model.extractor, module),
    }


def _load_model(detector: Design, saved: dict[str, Any]) -> Model:
    values = saved["format"]["values"]
    form = InputFormat(**{**saved["format"], "values": values and ValueRange(**values)})
    network = detector._make_network(Architecture(**saved["architecture"]), torch.Generator())
    network.load_state_dict(_tensors(saved["weights"]))
    backbone = module = extractor = None
    if stored := saved["backbone"]:
        backbone, module = _load_backbone(stored), stored["module"]
        # Without `memory`: a deployed detector should not fill a cache with all that it sees.
        extractor = Extractor(backbone, stored["bfloat16"])
    scaler = Scaler(**_tensors(saved["scaler"]))
    scorer = Scorer(backbone, scaler, network.eval(), ErrorRule(**saved["rule"]))
    scorer.to(pick_device(detector.device, needs_float64=form.is_table, strict=False))
    return Model(form, network, scorer, saved["trained"], module, extractor)


def _dump_extractor(extractor: Extractor, module: torch.nn.Module | None) -> dict[str, Any]:
    # A user's module brings its own weights, except those that have changed since the fit.
    own = {} if module is None else module.state_dict()
    weights = {
        name: value
        for name, value in _arrays(extractor.backbone.network).items()
        if name not in own or not own[name].equal(torch.from_numpy(value))
    }
    return {
        "spec": asdict(extractor.backbone.spec),
        "bfloat16": extractor.bfloat16,
        "weights": weights,
        "module": module,
        "timm_version": version("timm") if module is None else None,
    }


def _load_backbone(saved: dict[str, Any]) -> Backbone:
    backbone = rebuild_backbone(BackboneSpec(**saved["spec"]), saved["module"])
    try:
        backbone.network.load_state_dict(_tensors(saved["weights"]), saved["module"] is None)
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
