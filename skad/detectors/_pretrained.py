"""Loading a backbone, through timm."""

import copy
import os
import threading
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from skad._extras import import_extra
from skad.inputs import InputFormat
from skad.nn import Backbone, BackboneSpec

AUTO = {"mean": "vit_small_patch14_dinov2.lvd142m", "peak": "resnet18.tv_in1k"}

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_CREATING = threading.Lock()


def load_backbone(choice: Any, pooling: str, form: InputFormat) -> Backbone | None:
    """The backbone that the `backbone` parameter names, for images in `form`."""
    if choice is None:
        return None
    assert form.size is not None
    if isinstance(choice, nn.Module):
        first = next((m for m in choice.modules() if isinstance(m, nn.Conv2d)), None)
        width = first.in_channels if first else max(form.shape[0], 3)
        config = _IMAGENET if width == 3 else {"mean": (0.5,) * width, "std": (0.25,) * width}
        return rebuild_backbone(_spec(config, pooling, form), choice)
    model = _pretrained(AUTO[pooling] if choice == "auto" else os.fspath(choice))
    spec = replace(
        _spec(model.pretrained_cfg, pooling, form),
        architecture=model.pretrained_cfg["architecture"],
        layers=_layers([info["reduction"] for info in model.feature_info], pooling),
        size=form.size,
    )
    # Built as a saved detector will build it, so that one that would not open fails here.
    backbone = rebuild_backbone(spec, None)
    backbone.network.load_state_dict(_Tapped(model, spec).state_dict())
    return backbone


def rebuild_backbone(spec: BackboneSpec, module: nn.Module | None) -> Backbone:
    """A copy of the user's `module`, or the architecture in `spec` without its weights."""
    if spec.architecture is None:
        assert module is not None
        return Backbone(copy.deepcopy(module).cpu().float(), spec)
    network = _Tapped(_create(spec.architecture, pretrained=False), spec)
    return Backbone(network.to(memory_format=torch.channels_last), spec)  # type: ignore[call-overload]


def _spec(config: Any, pooling: str, form: InputFormat) -> BackboneSpec:
    assert form.values is not None
    if form.shape[0] not in (1, len(config["mean"])):
        raise ValueError(
            f"The backbone takes {len(config['mean'])} channel(s), but the images have "
            f"{form.shape[0]}."
        )
    black, white = form.values.nominal
    mean = tuple(black + (white - black) * value for value in config["mean"])
    std = tuple((white - black) * value for value in config["std"])
    return BackboneSpec(mean, std, pooled=pooling == "mean")


def _layers(strides: list[int], pooling: str) -> tuple[int, ...]:
    depth = len(strides)
    if len(set(strides)) == 1:  # a transformer's blocks
        # Early ones see colour and texture, late ones what the subject is.
        twelfths = (1, 2, 3, 8, 11, 12) if pooling == "mean" else (4, 8)
        return tuple(sorted({max(round(depth * n / 12) - 1, 0) for n in twelfths}))
    if pooling == "mean":
        return tuple(range(depth))[-4:]
    # Coarser layers are too blurred for small defects.
    return tuple(at for at, stride in enumerate(strides) if stride in (4, 8, 16)) or (depth - 1,)


def _pretrained(name: str) -> Any:
    source = f"local-dir:{name}" if os.path.isdir(name) else name
    source = f"hf-hub:{name}" if "/" in name and source == name and ":" not in name else source
    try:
        model = _create(source, pretrained=True)
    except ImportError:
        raise
    except Exception as error:  # timm and the hub's client share no base class
        raise OSError(
            f"Could not load the backbone {name!r} ({type(error).__name__}: {error}). It must be "
            "a timm model. Without a network, download its config.json and model.safetensors from "
            "huggingface.co/timm on another machine, and pass their folder as backbone."
        ) from error
    if not hasattr(model, "forward_intermediates"):
        raise ValueError(
            f"timm offers no inner layers of {name!r}. Pass a torch.nn.Module instead."
        )
    return model


def _create(name: str, pretrained: bool) -> Any:
    timm = import_extra("timm", "backbone")
    # timm draws initial weights from the global generator, which belongs to the user.
    with _CREATING, torch.random.fork_rng(devices=[]):
        return timm.create_model(name, pretrained=pretrained).float()


class _Tapped(nn.Module):
    """A timm model, cut after its last used layer, that returns the used layers' maps."""

    def __init__(self, model: Any, spec: BackboneSpec) -> None:
        super().__init__()
        if hasattr(model, "set_input_size"):
            with _CREATING, torch.random.fork_rng(devices=[]):
                model.set_input_size(img_size=spec.size)
        model.prune_intermediate_layers(list(spec.layers), prune_norm=True, prune_head=True)
        self.model: Any = model
        self.layers = list(spec.layers)

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        return self.model.forward_intermediates(
            images, indices=self.layers, intermediates_only=True
        )
