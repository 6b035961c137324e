"""The saved form of a fitted detector: NumPy arrays and plain Python values, with a version."""

import copy
import functools
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from skorch.history import History

from skad._labels import Coding
from skad.detectors._features import Extractor
from skad.detectors._model import Model
from skad.detectors._plan import Design, make_schedule
from skad.detectors._pretrained import rebuild_backbone
from skad.detectors._threshold import Reference, Threshold
from skad.inputs import InputFormat, ValueRange
from skad.nn import Architecture, BackboneSpec, ErrorRule, Scaler, Scorer
from skad.training import AutoencoderNet, make_net, pick_device

FORMAT_VERSION = 1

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
    return state


def load_state(detector: Design, state: dict[str, Any]) -> dict[str, Any]:
    """The attributes that `state` stands for. `detector` has its parameters already."""
    attributes = dict(state)
    version = attributes.pop("format_version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This {type(detector).__name__} was saved in format version {version}, but this skad "
            f"reads format versions up to {FORMAT_VERSION}. Upgrade skad."
        )
    if "_model" in state:
        with torch.inference_mode(False):  # or the weights could never be trained again
            attributes["_model"] = _load_model(detector, state["_model"])
        attributes["history_"] = History(state["history_"])
        attributes.update({name: record(**state[name]) for name, record in _RECORDS.items()})
    return attributes


def rebuild_net(detector: Design, model: Model, history: History) -> AutoencoderNet:
    """The net of a loaded detector: the weights and the history, with a new optimiser."""
    plan = detector._plan(model.network.architecture.shape)
    device = next(model.network.parameters()).device
    schedule = make_schedule(detector, plan, len(model.trained), device)
    loss = detector._make_loss(plan.objective)
    return make_net(model.network, loss, schedule, device=device, history=history)


def _on_cpu(module: torch.nn.Module | None) -> torch.nn.Module | None:
    """A user's module on a card would not open on a machine without one."""
    if module is None or all(value.is_cpu for value in module.state_dict().values()):
        return module
    return copy.deepcopy(module).cpu()


def _dump_model(model: Model, module: torch.nn.Module | None) -> dict[str, Any]:
    backbone = model.scorer.backbone
    return {
        "format": asdict(model.form),
        "architecture": asdict(model.network.architecture),
        "weights": _arrays(model.network),
        "scaler": _arrays(model.scorer.scaler),
        "rule": asdict(model.scorer.rule),
        "trained": model.trained,
        "backbone": None
        if backbone is None
        else {
            "spec": asdict(backbone.spec),
            "weights": _arrays(backbone),
            "module": module,
        },
    }


def _load_model(detector: Design, saved: dict[str, Any]) -> Model:
    values = saved["format"]["values"]
    form = InputFormat(**{**saved["format"], "values": values and ValueRange(**values)})
    network = detector._make_network(Architecture(**saved["architecture"]), torch.Generator())
    network.load_state_dict(_tensors(saved["weights"]))
    backbone = module = extractor = None
    if stored := saved["backbone"]:
        module = stored["module"]
        backbone = rebuild_backbone(BackboneSpec(**stored["spec"]), module)
        backbone.load_state_dict(_tensors(stored["weights"]))
        # Without `memory`: a deployed detector should not fill a cache with all that it sees.
        extractor = Extractor(backbone, detector.precision == "bfloat16")
    scaler = Scaler(**_tensors(saved["scaler"]))
    scorer = Scorer(backbone, scaler, network.eval(), ErrorRule(**saved["rule"]))
    scorer.to(pick_device(detector.device, needs_float64=form.is_table, strict=False))
    return Model(form, network, scorer, saved["trained"], module, extractor)


def _arrays(module: torch.nn.Module) -> dict[str, np.ndarray]:
    return {name: value.numpy(force=True).copy() for name, value in module.state_dict().items()}


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(np.array(value)) for name, value in arrays.items()}
