"""Loading a backbone, through timm."""

import copy
import json
import math
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from skad._extras import import_extra
from skad.inputs import InputFormat
from skad.nn import Backbone, BackboneSpec, EdgeFilters, block_layers

Choice = str | os.PathLike[str] | nn.Module
Statistics = Mapping[str, Sequence[float]]  # "mean" and "std" of each channel, from black to white

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_CREATING = threading.Lock()


@dataclass(frozen=True)
class BackboneRecipe:
    """A pretrained network, and which of its layers to take.

    Parameters
    ----------
    choice : str, path or torch.nn.Module
        As the `backbone` parameter.
    size : (height, width)
        About the size at which it sees the images.
    blocks : tuple of int
        Of a transformer, the blocks to take, counted in twelfths of its depth.
    strides : tuple of int, optional
        Of a convolutional network, the strides of the layers to take. By default, its last four.
    longest_tile, longest_transformer_tile : int
        Longer images are cut into overlapping tiles.
    revision : str, optional
        The commit of the weights on the hub, for a model that is named as timm does.
    """

    choice: Choice
    size: Sequence[float]
    blocks: tuple[int, ...]
    strides: tuple[int, ...] | None
    longest_tile: int
    longest_transformer_tile: int
    revision: str | None = None


def load_backbone(recipe: BackboneRecipe, form: InputFormat) -> Backbone:
    """The backbone that `recipe` describes, for images in `form`."""
    if isinstance(recipe.choice, nn.Module):
        return _own_module(recipe.choice, form, recipe.size)
    model, arguments = _pretrained(os.fspath(recipe.choice), recipe.revision)
    strides = [info["reduction"] for info in model.feature_info]
    is_transformer = len(set(strides)) == 1
    layers = _layers(recipe, strides, is_transformer)
    stride = strides[layers[-1]]
    longest = recipe.longest_transformer_tile if is_transformer else recipe.longest_tile
    size = _multiples(recipe.size, stride)
    tile = tuple(min(side, longest // stride * stride) for side in size)
    fixed_size = _fixed_size(model)
    if fixed_size and not (is_transformer and hasattr(model, "set_input_size")):
        size = tile = fixed_size
    spec = BackboneSpec(
        *_normalisation(model.pretrained_cfg, form),
        size,
        tile,
        stride,
        architecture=model.pretrained_cfg["architecture"],
        is_transformer=is_transformer,
        arguments=arguments,
        layers=layers,
        depth=len(strides),
    )
    network: nn.Module = _Tapped(model, spec)
    if recipe.revision is None:  # pinned weights are known to open
        # Built as a saved detector will build it, so that one that would not open fails here.
        weights = network.state_dict()
        network = rebuild_backbone(spec, None).network
        network.load_state_dict(weights)
    return _checked(Backbone(network, spec), form)


def _layers(recipe: BackboneRecipe, strides: list[int], is_transformer: bool) -> tuple[int, ...]:
    depth = len(strides)
    if is_transformer:
        return block_layers(recipe.blocks, depth)
    if recipe.strides is None:
        return tuple(range(depth))[-4:]
    wanted = tuple(at for at, stride in enumerate(strides) if stride in recipe.strides)
    return wanted or (depth - 1,)


def edge_backbone(
    arguments: dict[str, Any], form: InputFormat, size: Sequence[float], longest_tile: int
) -> Backbone:
    """`EdgeFilters(**arguments)`, for images in `form`, which it sees at about `size`."""
    stride = 2 * arguments["cell"]
    size = _multiples(size, stride)
    tile = tuple(min(side, longest_tile) for side in size)
    channels = form.shape[0]
    mean, std = _normalisation({"mean": (0,) * channels, "std": (1,) * channels}, form)
    spec = BackboneSpec(mean, std, size, tile, stride, architecture="edges", arguments=arguments)
    return rebuild_backbone(spec, None)


def rebuild_backbone(spec: BackboneSpec, module: nn.Module | None) -> Backbone:
    """A copy of the user's `module`, or the architecture in `spec` without its weights."""
    if spec.architecture is None:
        assert module is not None
        return Backbone(copy.deepcopy(module).cpu().float(), spec)
    if not spec.is_pretrained:
        return Backbone(EdgeFilters(**spec.arguments), spec)
    return Backbone(_Tapped(_create(spec.architecture, **spec.arguments), spec), spec)


def for_bfloat16(backbone: Backbone) -> Backbone:
    """A copy of a timm model with bfloat16 weights and batch norm folded in, for autocast."""
    if not backbone.spec.is_timm:
        return backbone
    timm = import_extra("timm", "backbone")
    backbone = copy.deepcopy(backbone)
    if type(backbone.network.model) is timm.models.ResNet:  # whose layers run in order
        _fold_batch_norm(backbone)
    is_cpu = next(backbone.parameters()).is_cpu
    for module in backbone.modules():
        if type(module) is nn.Conv2d:
            module.bfloat16().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        elif type(module) is nn.Linear:
            module.weight.data = module.weight.T.contiguous().T.bfloat16()  # multiplies faster
        elif is_cpu and hasattr(module, "fused_attn"):
            module.fused_attn = False  # type: ignore[assignment]  # fused takes twice as long there
    return backbone


def _fold_batch_norm(network: nn.Module) -> None:
    for module in list(network.modules()):
        for (first, conv), (second, norm) in pairwise(list(module.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(module, first, fuse_conv_bn_eval(conv, norm))
                setattr(module, second, nn.Identity())


def _own_module(module: nn.Module, form: InputFormat, size: Sequence[float]) -> Backbone:
    first = next((m for m in module.modules() if isinstance(m, nn.Conv2d)), None)
    width = first.in_channels if first else max(form.shape[0], 3)
    config = _IMAGENET if width == 3 else {"mean": (0.5,) * width, "std": (0.25,) * width}
    # A layer that cuts the image into patches never sees what is left over at the edges.
    patch = first.stride[0] if first and first.stride == first.kernel_size else 1
    size = _fixed_size(module) or _multiples(size, patch)
    spec = BackboneSpec(*_normalisation(config, form), size, size)
    return _checked(rebuild_backbone(spec, module), form)


def _checked(backbone: Backbone, form: InputFormat) -> Backbone:
    """Run it once, to name a size that it cannot take, and to see where it puts its channels."""
    height, width = backbone.spec.tile
    probe = Backbone(backbone.network, replace(backbone.spec, size=(height, width)))
    try:
        with torch.no_grad():
            maps = probe(torch.zeros(1, form.shape[0], height, width, dtype=torch.float32))
    except (AssertionError, RuntimeError) as error:
        raise ValueError(
            f"The backbone cannot take images of {height}×{width} ({error}). If it has a fixed "
            "input size, pass that as image_size."
        ) from error

    def misfit(axis: int) -> float:
        """How far two neighbouring axes are from having the images' proportions."""
        ratios = (m.shape[axis] * width / (m.shape[axis + 1] * height) for m in maps)
        return sum(abs(math.log(ratio)) for ratio in ratios)

    looks_last = misfit(1) < 0.1 * len(maps) < misfit(2)
    if looks_last or getattr(backbone.network, "output_fmt", "") == "NHWC":
        backbone.spec = replace(backbone.spec, channels_last=True)
    return backbone


def _multiples(size: Sequence[float], step: int) -> tuple[int, ...]:
    return tuple(max(1, round(side / step)) * step for side in size)


def _fixed_size(model: nn.Module) -> tuple[int, ...] | None:
    config = getattr(model, "pretrained_cfg", {})
    patches = getattr(model, "patch_embed", None)
    if not config.get("fixed_input_size") or getattr(patches, "strict_img_size", None) is False:
        return None
    return tuple(getattr(patches, "img_size", None) or config["input_size"][1:])


def _normalisation(
    config: Statistics, form: InputFormat
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    assert form.values is not None
    if form.shape[0] not in (1, len(config["mean"])):
        raise ValueError(
            f"The backbone takes {len(config['mean'])} channel(s), but the images have "
            f"{form.shape[0]}."
        )
    black, white = form.values.in_use
    mean = tuple(black + (white - black) * value for value in config["mean"])
    return mean, tuple((white - black) * value for value in config["std"])


def _pretrained(name: str, revision: str | None) -> tuple[Any, dict[str, Any]]:
    """The model, and the arguments that its configuration builds it with."""
    timm = import_extra("timm", "backbone")
    try:
        if os.path.isdir(name):
            config = json.loads(Path(name, "config.json").read_bytes())
            source, arguments = f"local-dir:{name}", config.get("model_args")
        elif "/" in name:
            hub_id = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
            source, arguments = f"hf-hub:{hub_id}", timm.models.load_model_config_from_hf(hub_id)[2]
        else:
            source, arguments = name, {}
        pinned = {"hf_hub_id": f"timm/{name}@{revision}"} if revision else None
        model = _create(source, pretrained=True, pretrained_cfg_overlay=pinned)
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
    return model, arguments or {}


def _create(name: str, **arguments: Any) -> Any:
    timm = import_extra("timm", "backbone")
    # timm draws initial weights from the global generator, which belongs to the user.
    with _CREATING, torch.random.fork_rng(devices=[]):
        return timm.create_model(name, **arguments).float()


class _Tapped(nn.Module):
    """A timm model, cut after its last used layer, that returns the used layers' maps."""

    def __init__(self, model: Any, spec: BackboneSpec) -> None:
        super().__init__()
        if hasattr(model, "set_input_size") and spec.tile != _fixed_size(model):
            with _CREATING, torch.random.fork_rng(devices=[]):
                model.set_input_size(img_size=spec.tile)
        self.layers = list(spec.layers)
        model.prune_intermediate_layers(self.layers, prune_norm=True, prune_head=True)
        self.model = model.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        return self.model.forward_intermediates(
            images, indices=self.layers, intermediates_only=True
        )


def size_with_area(
    native: Sequence[int], side: float, multiple: int, longest: float | None = None
) -> tuple[int, int]:
    """A size of the proportions of `native`, with about the area of a square of `side`.

    Its sides are multiples of `multiple`, and at most `longest`: by default, eight times `side`.
    """
    factor = min(side / math.sqrt(math.prod(native)), (longest or 8 * side) / max(native))
    height, width = _multiples([length * factor for length in native], multiple)
    return height, width
