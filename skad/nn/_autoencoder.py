"""One encoder and any number of decoders, built from a description."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from skad.nn._acb import ACB, has_cross
from skad.nn._patch import PatchConv2d, PatchConvTranspose2d

PATCH = 4
SLOPE = 0.2


@dataclass(frozen=True)
class Architecture:
    """Everything that decides an autoencoder's layers."""

    shape: tuple[int, ...]  # (features,) for dense layers, (channels, height, width) for patches
    channels: tuple[int, ...]
    latent_dim: int
    code: Literal["linear", "sigmoid", "gaussian"] = "linear"
    n_active: int | None = None  # about how many units of the code a sample uses, if not all
    locality: float = 0.0  # of a dictionary: the weight of its penalty on far atoms
    n_hypotheses: int = 1
    asymmetric: bool = False
    batch_norm: bool = False
    bounded: bool = False  # ends in tanh, for inputs in [-1, 1]


class Output(NamedTuple):
    reconstructions: list[Tensor]  # one for each decoder
    code: Tensor
    log_variance: Tensor | None  # of a Gaussian code
    penalties: Tensor | None = None  # of a dictionary, in place of the L1: by decoder and sample


class Autoencoder(nn.Module):
    """The network that `architecture` describes, initialised from `generator` alone."""

    def __init__(self, architecture: Architecture, generator: Generator) -> None:
        super().__init__()
        self.architecture = architecture
        self.encoder = _encoder(architecture, generator)
        self.decoders = nn.ModuleList(
            _decoder(architecture, generator) for _ in range(architecture.n_hypotheses)
        )

    def forward(self, x: Tensor, generator: Generator | None = None) -> Output:
        """Encode and decode. A Gaussian code is sampled only if `generator` is given."""
        code, log_variance = self.encode(x)
        sample = code
        if log_variance is not None and generator is not None:
            noise = torch.randn(code.shape, generator=generator, dtype=code.dtype, device="cpu")
            noise = noise.pin_memory() if x.is_cuda else noise
            sample = code + noise.to(x.device, non_blocking=x.is_cuda) * (log_variance / 2).exp()
        return Output([self.decode(one, sample) for one in self.decoders], code, log_variance)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The code, and if it is Gaussian, its log variance."""
        code = self.encoder(x)
        if self.architecture.code != "gaussian":
            return code, None
        mean, log_variance = code.chunk(2, dim=1)
        return mean, log_variance.clamp(-20, 10)

    def decode(self, decoder: nn.Module, code: Tensor) -> Tensor:
        output = decoder(code)
        if not self.architecture.bounded:
            return output
        # In half precision, a tanh saturates early.
        return output.to(torch.promote_types(output.dtype, torch.float32)).tanh()

    def rectify(self, share: float) -> None:
        """Take a linear code at least `share` of the way to a ReLU."""
        if isinstance(self.encoder[-1], Rectifier):
            self.encoder[-1].slope.clamp_(max=1 - share)


class Ensemble(nn.Module):
    """The autoencoders of a detector's views, as one module, so that they train together."""

    def __init__(self, members: Sequence[Autoencoder]) -> None:
        super().__init__()
        self.members = tuple(members)
        # Registered by halves, so that a pattern such as "encoder*" names that half of them all.
        self.encoder = nn.ModuleList(member.encoder for member in members)
        self.decoders = nn.ModuleList(member.decoders for member in members)
        self.register_state_dict_post_hook(_make_contiguous)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The first autoencoder's best reconstruction of a scaled batch, and its code."""
        candidates, code, *_ = self.members[0](x := x.float())
        errors = torch.stack([(r - x).square().flatten(1).sum(1) for r in candidates])
        return pick(candidates, errors.argmin(0)), code


def _make_contiguous(module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
    """Kernels are channels-last, which safetensors cannot write."""
    state.update({name: value.contiguous() for name, value in state.items()})


def pick(candidates: Sequence[Tensor], winner: Tensor) -> Tensor:
    """For each sample, its row of the candidate that `winner` names."""
    picked, winner = candidates[0], winner.view(-1, *[1] * (candidates[0].ndim - 1))
    for index, candidate in enumerate(candidates[1:], start=1):
        picked = torch.where(winner == index, candidate, picked)
    return picked


class Rectifier(nn.Module):
    """The identity at first, and a ReLU once `slope` has been lowered to 0.

    A sparse code needs exact zeros, but a ReLU that is there from the start can silence every
    unit before the decoder has learned to use any, and they never wake again.
    """

    def __init__(self) -> None:
        super().__init__()
        self.slope = nn.Buffer(torch.ones((), dtype=torch.float32, device="cpu"))

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and self.slope.item() == 1:  # on a GPU, asking would cost more than it saves
            return x
        return F.prelu(x, self.slope.to(x.dtype))


class KeepLargest(nn.Module):
    """Soft thresholding, at a level that leaves about `count` units of each sample's code active.

    The level is the mean of the maxima of twice as many groups, which is far faster than a sort.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.groups = 2 * count

    def forward(self, x: Tensor) -> Tensor:
        size = x.shape[1] // self.groups
        groups = x[:, : size * self.groups].reshape(-1, size, 1, self.groups).permute(0, 3, 1, 2)
        maxima = F.max_pool2d(groups, (size, 1))  # seven times as fast as `amax`
        return (x - maxima.mean(1).view(-1, *[1] * (x.ndim - 1))).relu_()


class _BatchNorm2d(nn.BatchNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        # On MPS, channels-last input can get wrong gradients: pytorch/pytorch#175189.
        return super().forward(input.contiguous() if input.is_mps else input)


class _Stage(NamedTuple):
    """One encoder layer, which a decoder layer undoes. A dense one has no kernel."""

    outer: int
    inner: int
    kernel: tuple[int, ...]
    padding: tuple[int, ...] = ()  # rows and columns that fill up the last patch


def _stages(architecture: Architecture) -> list[_Stage]:
    width, *size = architecture.shape
    *hidden, last = pairwise([width, *architecture.channels, architecture.latent_dim])
    stages = []
    for pair in hidden:
        kernel = tuple(min(PATCH, side) for side in size)
        sides = list(zip(size, kernel, strict=True))
        stages.append(_Stage(*pair, kernel, tuple(-side % step for side, step in sides)))
        size = [math.ceil(side / step) for side, step in sides]
    return [*stages, _Stage(*last, tuple(size))]


def _encoder(architecture: Architecture, generator: Generator) -> nn.Sequential:
    *hidden, last = _stages(architecture)
    layers: list[nn.Module] = []
    for depth, stage in enumerate(hidden):
        if any(stage.padding):
            layers.append(nn.ZeroPad2d((0, stage.padding[1], 0, stage.padding[0])))
        layers.append(_linear(architecture, stage, generator, decodes=False))
        layers += _activation(stage, stage.inner, architecture.batch_norm and depth > 0)
    if architecture.code == "gaussian":
        last = last._replace(inner=2 * last.inner)
    layers.append(_linear(architecture, last, generator, decodes=False))
    if architecture.n_active and not architecture.locality:
        return nn.Sequential(*layers, KeepLargest(architecture.n_active))
    # No batch norm before the code: it would undo whatever the sparsity penalty does.
    endings = {"linear": Rectifier, "sigmoid": nn.Sigmoid, "gaussian": nn.Identity}
    return nn.Sequential(*layers, endings[architecture.code]())


def _decoder(architecture: Architecture, generator: Generator) -> nn.Sequential:
    layers: list[nn.Module] = []
    for depth, stage in reversed(list(enumerate(_stages(architecture)))):
        layers.append(_linear(architecture, stage, generator, decodes=True))
        if depth > 0:
            layers += _activation(stage, stage.outer, architecture.batch_norm)
        if any(stage.padding):
            layers.append(nn.ZeroPad2d((0, -stage.padding[1], 0, -stage.padding[0])))
    return nn.Sequential(*layers)


def _activation(stage: _Stage, width: int, normalise: bool) -> list[nn.Module]:
    activation = nn.LeakyReLU(SLOPE) if stage.kernel else nn.ReLU()
    norm = _BatchNorm2d if stage.kernel else nn.BatchNorm1d
    return [norm(width, device="cpu", dtype=torch.float32)] * normalise + [activation]


def _linear(
    architecture: Architecture, stage: _Stage, generator: Generator, decodes: bool
) -> nn.Module:
    n_in, n_out = (stage.inner, stage.outer) if decodes else (stage.outer, stage.inner)
    # Built on the meta device, because torch's own initialisation draws on the global generator.
    layer: Any
    if not stage.kernel:
        layer = nn.Linear(n_in, n_out, device="meta")
    else:
        layer = (PatchConvTranspose2d if decodes else PatchConv2d)(n_in, n_out, stage.kernel)
    bound = (n_in if decodes else n_in * math.prod(stage.kernel)) ** -0.5
    layer.weight = _uniform(layer.weight.shape, bound, generator)
    layer.bias = _uniform((n_out,), bound, generator)
    return ACB(layer) if architecture.asymmetric and has_cross(layer) else layer


def _uniform(shape: tuple[int, ...], bound: float, generator: Generator) -> nn.Parameter:
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    values = torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=layout)
    return nn.Parameter(values.uniform_(-bound, bound, generator=generator))
