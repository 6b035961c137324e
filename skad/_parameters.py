"""The parameters that all detectors share, and their checks."""

import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import torch

Auto = Literal["auto"]


@dataclass(kw_only=True, eq=False, repr=False)
class Parameters:
    """The parameters of every detector. `"auto"` values are chosen in `fit`, from the input.

    Input parameters
    ----------------
    backbone : "auto", str, path or torch.nn.Module, optional
        Reconstruct a pretrained network's features instead of pixels: a timm name, a hub id of a
        timm model, a folder that holds one, or your own module.
    pooling : {"auto", "mean", "peak"}, default "auto"
        "auto" judges an image both in detail and as a whole. "mean" judges only the whole and
        "peak" only the details, which is cheaper.
    image_size : int, (height, width) or "auto"
        Size that images are brought to. A larger one finds smaller defects.
    image_shape : tuple of int, optional
        Shape of one image, where rows arrive flat or the channel axis is ambiguous.
    roi : 2-D array or path of an image, optional
        The region of interest, at any size: non-zero where the image counts.
    normal_label : label or "auto"
        Which value of `y` is normal.
    use_anomalies : bool, default False
        Also learn from the rows that `y` marks as anomalies.

    Threshold parameters
    --------------------
    n_sigma : float, default 1.5
        The threshold is the mean of normal errors plus this many standard deviations.
    false_alarm_rate : float, optional
        Set the threshold by conformal calibration, to flag this share of unseen normal samples.
    confidence : float, optional
        With `false_alarm_rate`: how sure it must be that this detector's own rate is no higher.
    contamination : float or "auto", optional
        Share of anomalies in the training data, or "auto" if that is unknown. The worst samples
        are kept out of training, and the threshold flags this share.
    tail : {"upper", "both"}, default "upper"
        "both" also flags errors that are as far below the mean.
    validation_fraction : float or "auto"
        Share of the normal samples that is kept out of training, to set the threshold. "auto"
        scores every sample out of fold instead, unless the set is large. 0 uses training errors.

    Network parameters
    ------------------
    latent_dim : int or "auto"
        Size of the code.
    channels : sequence of int or "auto"
        Widths of the encoder's hidden layers. The decoder mirrors them.
    error : {"auto", "plain"}, default "auto"
        "plain" is the papers' score, the mean squared error of the input scaled to [-1, 1].
        "auto" whitens colours, ignores the finest detail and allows for each image's contrast.
    preset : "thesis", optional
        The thesis's network, score and training settings, for every parameter left at "auto".

    Training parameters
    -------------------
    max_epochs, batch_size : int or "auto"
        "auto" trains for several hundred steps, and for fewer on a small set.
    lr : float or "auto"
        Adam's peak learning rate.
    noise : float or "auto"
        Strength of the noise that the network learns to remove. 0 is a plain autoencoder.
    callbacks : list, optional
        skorch callbacks. An `LRScheduler` replaces skad's own schedule.
    warm_start : bool, default False
        Go on from the fitted weights, with the first fit's scaling and labels.
    checkpoint_dir : path, optional
        Save after each epoch, and resume a killed fit of the same data and parameters.
    random_state : int or numpy.random.RandomState, optional
        Seeds the weights, the split, the batches and the noise.

    Running parameters
    ------------------
    device : str or torch.device, default "auto"
        "auto" takes CUDA or MPS if there is one.
    precision : {"auto", "float32", "bfloat16"}, default "auto"
        "auto" trains, and runs a timm backbone, in bfloat16 where the hardware has it.
    memory : path or joblib.Memory, optional
        Cache the backbone's features, for searches.
    verbose : int, default 0
        Show progress bars.
    """

    latent_dim: int | Auto = "auto"
    channels: tuple[int, ...] | Auto = "auto"
    image_size: int | tuple[int, int] | Auto = "auto"
    image_shape: tuple[int, ...] | None = None
    backbone: Any = None
    pooling: Literal["auto", "mean", "peak"] = "auto"
    roi: Any = None
    error: Literal["auto", "plain"] = "auto"
    noise: float | Auto = "auto"
    preset: Literal["thesis"] | None = None
    n_sigma: float = 1.5
    tail: Literal["upper", "both"] = "upper"
    false_alarm_rate: float | None = None
    confidence: float | None = None
    contamination: float | Auto | None = None
    validation_fraction: float | Auto = "auto"
    normal_label: Any = "auto"
    use_anomalies: bool = False
    max_epochs: int | Auto = "auto"
    batch_size: int | Auto = "auto"
    lr: float | Auto = "auto"
    callbacks: list[Any] | None = None
    warm_start: bool = False
    checkpoint_dir: str | os.PathLike[str] | None = None
    memory: Any = None
    device: str | torch.device = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    verbose: int = 0
    random_state: int | np.random.RandomState | None = None


def chosen(value: Any, default: Any) -> Any:
    """A parameter's value, or `default` if it is "auto"."""
    return default if isinstance(value, str) else value


def sparsity_of(params: Parameters, is_table: bool = False) -> float:
    """λ, or 0 for a detector that has none."""
    return float(chosen(getattr(params, "sparsity", 0), 0.1 if is_table else 0))


_DEFINING = """
    backbone pooling image_size image_shape roi use_anomalies latent_dim channels error preset
    sparsity n_hypotheses asymmetric loss
""".split()  # noqa: SIM905


def defining_parameters(params: Parameters) -> dict[str, object]:
    """The parameters that decide the networks and the score, as plain values to compare."""
    return {name: _plain(getattr(params, name)) for name in _DEFINING if hasattr(params, name)}


def changed_parameters(params: Parameters, fitted_with: dict[str, object]) -> list[str]:
    """Those of the `defining_parameters` that differ from the ones of a fit."""
    now = defining_parameters(params)
    return [name for name in now if now[name] != fitted_with.get(name, now[name])]


def _plain(value: object) -> object:
    if isinstance(value, torch.nn.Module):
        return type(value).__name__
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    array = np.asarray(value)
    if array.ndim == 2:  # a region of interest
        return hashlib.sha256(str(array.shape).encode() + (array != 0).tobytes()).hexdigest()
    return array.tolist()


def named_callbacks(callbacks: Any) -> list[tuple[str | None, Any]]:
    """skorch takes a callback alone, or after its name."""
    return [item if isinstance(item, tuple) else (None, item) for item in callbacks or ()]


Check = tuple[str, Callable[[Any], bool]]


def _choice(*options: Any) -> Check:
    return " or ".join(map(repr, options)), lambda v: isinstance(v, str | None) and v in options


def _number(low: float, high: float = math.inf, *, zero: bool = False) -> Check:
    words = f"a number {'from' if zero else 'above'} {low}"
    words += f" to below {high}" if high < math.inf else ""
    return words, lambda v: isinstance(v, Real) and (low < float(v) < high or (zero and v == low))


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _counts(*lengths: int) -> Check:
    def check(v: Any) -> bool:
        sized = isinstance(v, tuple | list) and (len(v) in lengths if lengths else len(v) > 0)
        return sized and all(map(_is_count, v))

    return f"a tuple of {' or '.join(map(str, lengths)) or 'some'} positive integers", check


def _instance(words: str, *types: Any) -> Check:
    return words, lambda v: isinstance(v, types)


def _is_device(value: Any) -> bool:
    try:
        torch.device(value)
    except RuntimeError, TypeError:
        return False
    return True


_AUTO, _NONE, _COUNT = _choice("auto"), _choice(None), ("a positive integer", _is_count)
_FLAG = _instance("True or False", bool, np.bool_)
_PATH = _instance("a path", str, os.PathLike)
_CHECKS: dict[str, list[Check]] = {
    "latent_dim": [_COUNT, _AUTO],
    "channels": [_counts(), _AUTO],
    "image_size": [_COUNT, _counts(2), _AUTO],
    "image_shape": [_counts(2, 3), _NONE],
    "backbone": [
        _instance("a name, a folder or a module", str, os.PathLike, torch.nn.Module),
        _NONE,
    ],
    "pooling": [_choice("auto", "mean", "peak")],
    "roi": [_PATH, ("a 2-D array", lambda v: np.ndim(v) == 2), _NONE],
    "error": [_choice("auto", "plain")],
    "noise": [_number(0, zero=True), _AUTO],
    "preset": [_choice("thesis", None)],
    "n_sigma": [_number(0, zero=True)],
    "tail": [_choice("upper", "both")],
    "false_alarm_rate": [_number(0, 1), _NONE],
    "confidence": [_number(0, 1), _NONE],
    "use_anomalies": [_FLAG],
    "contamination": [
        ("a number above 0, up to 0.5", lambda v: isinstance(v, Real) and 0 < float(v) <= 0.5),
        _AUTO,
        _NONE,
    ],
    "validation_fraction": [_number(0, 1, zero=True), _AUTO],
    "normal_label": [("one label", lambda v: np.ndim(v) == 0 and v is not None)],
    "max_epochs": [_COUNT, _AUTO],
    "batch_size": [_COUNT, _AUTO],
    "lr": [_number(0), _AUTO],
    "callbacks": [_instance("a list of skorch callbacks", list, tuple), _NONE],
    "warm_start": [_FLAG],
    "checkpoint_dir": [_PATH, _NONE],
    "memory": [_PATH, ("a joblib.Memory", lambda v: hasattr(v, "cache")), _NONE],
    "device": [_AUTO, ("a torch device", _is_device)],
    "precision": [_choice("auto", "float32", "bfloat16")],
    "verbose": [_instance("an integer", Integral)],
    "random_state": [
        _instance("an integer or a RandomState", Integral, np.random.RandomState),
        _NONE,
    ],
    "sparsity": [_number(0, zero=True), _AUTO],
    "n_hypotheses": [_COUNT],
    "training": [_choice("independent", "winner_takes_all")],
    "asymmetric": [_FLAG],
    "loss": [_choice("mse", "bce")],
    "beta": [_number(0, zero=True)],
}


def check_parameters(params: Parameters) -> None:
    """Raise a `ValueError` that names a bad parameter, or two that contradict each other."""
    for name, value in vars(params).items():
        checks = _CHECKS.get(name, [])
        if checks and not any(accepts(value) for _, accepts in checks):
            expected = " or ".join(words for words, _ in checks)
            raise ValueError(f"The {name!r} parameter must be {expected}, not {value!r}.")
    rules = [name for name in ("false_alarm_rate", "contamination") if getattr(params, name)]
    rules += ["n_sigma"] * (params.n_sigma != Parameters.n_sigma)
    if len(rules) > 1:
        raise ValueError(f"{' and '.join(rules)} each set the threshold. Give only one of them.")
    if params.confidence and not params.false_alarm_rate:
        raise ValueError("confidence is of a false_alarm_rate. Give that too.")
    if params.preset and params.backbone is not None:
        raise ValueError("preset='thesis' reconstructs pixels, so it cannot have a backbone.")
