"""One encoder and any number of decoders, built from a description."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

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

    # "dense" for vectors; "pyramid" shrinks an image to one code; "local" codes each position.
    kind: Literal["dense", "pyramid", "local"]
    shape: tuple[int, ...]  # (features,) or (channels, height, width)
    channels: tuple[int, ...]
    latent_dim: int
    code: Literal["linear", "sigmoid", "gaussian"] = "linear"
    n_hypotheses: int = 1
    asymmetric: bool = False
    batch_norm: bool = False
    bounded: bool = False  # ends in tanh, for inputs in [-1, 1]


class Output(NamedTuple):
    reconstructions: list[Tensor]  # one for each decoder
    code: Tensor
    log_variance: Tensor | None  # of a Gaussian code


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


class Rectifier(nn.Module):
    """The identity at first, and a ReLU once `slope` has been lowered to 0.

    A sparse code needs exact zeros, but a ReLU that is there from the start can silence every
    unit before the decoder has learned to use any, and they never wake again.
    """

    def __init__(self) -> None:
        super().__init__()
        self.slope = nn.Buffer(torch.ones((), dtype=torch.float32, device="cpu"))

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and self.slope.item() == 1:  # on a card, asking would cost more than it saves
            return x
        return F.prelu(x, self.slope.to(x.dtype))


class _BatchNorm2d(nn.BatchNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        # On MPS, channels-last input can get wrong gradients: pytorch/pytorch#175189.
        return super().forward(input.contiguous() if input.is_mps else input)


class _Stage(NamedTuple):
    """One encoder layer, which a decoder layer undoes."""

    outer: int
    inner: int
    kernel: tuple[int, int]
    padding: tuple[int, int] = (0, 0)  # rows and columns that fill up the last patch


def _stages(architecture: Architecture) -> list[_Stage]:
    widths = list(
        pairwise([architecture.shape[0], *architecture.channels, architecture.latent_dim])
    )
    if architecture.kind != "pyramid":
        return [_Stage(*pair, (1, 1)) for pair in widths]
    _, height, width = architecture.shape
    stages = []
    for pair in widths[:-1]:
        kh, kw = min(PATCH, height), min(PATCH, width)
        stages.append(_Stage(*pair, (kh, kw), (-height % kh, -width % kw)))
        height, width = math.ceil(height / kh), math.ceil(width / kw)
    return [*stages, _Stage(*widths[-1], (height, width))]


def _encoder(architecture: Architecture, generator: Generator) -> nn.Sequential:
    *hidden, last = _stages(architecture)
    layers: list[nn.Module] = []
    for depth, stage in enumerate(hidden):
        if any(stage.padding):
            layers.append(nn.ZeroPad2d((0, stage.padding[1], 0, stage.padding[0])))
        layers.append(_linear(architecture, stage, generator, decodes=False))
        layers += _activation(architecture, stage.inner, normalise=depth > 0)
    if architecture.code == "gaussian":
        last = last._replace(inner=2 * last.inner)
    layers.append(_linear(architecture, last, generator, decodes=False))
    # No batch norm before the code: it would undo whatever the sparsity penalty does.
    endings = {"linear": Rectifier, "sigmoid": nn.Sigmoid, "gaussian": nn.Identity}
    return nn.Sequential(*layers, endings[architecture.code]())


def _decoder(architecture: Architecture, generator: Generator) -> nn.Sequential:
    layers: list[nn.Module] = []
    for depth, stage in reversed(list(enumerate(_stages(architecture)))):
        layers.append(_linear(architecture, stage, generator, decodes=True))
        if depth > 0:
            layers += _activation(architecture, stage.outer, normalise=True)
        if any(stage.padding):
            layers.append(nn.ZeroPad2d((0, -stage.padding[1], 0, -stage.padding[0])))
    return nn.Sequential(*layers)


def _activation(architecture: Architecture, width: int, normalise: bool) -> list[nn.Module]:
    dense = architecture.kind == "dense"
    leaky = architecture.kind == "pyramid"
    activation = nn.LeakyReLU(SLOPE) if leaky else nn.ReLU()
    if not (architecture.batch_norm and normalise):
        return [activation]
    norm = nn.BatchNorm1d if dense else _BatchNorm2d
    return [norm(width, device="cpu", dtype=torch.float32), activation]


def _linear(
    architecture: Architecture, stage: _Stage, generator: Generator, decodes: bool
) -> nn.Module:
    n_in, n_out = (stage.inner, stage.outer) if decodes else (stage.outer, stage.inner)
    # Built on the meta device, because torch's own initialisation draws on the global generator.
    layer: nn.Linear | nn.Conv2d | nn.ConvTranspose2d
    if architecture.kind == "dense":
        layer, fan_in = nn.Linear(n_in, n_out, device="meta"), n_in
    elif decodes:
        layer, fan_in = PatchConvTranspose2d(n_in, n_out, stage.kernel), n_in
    else:
        layer, fan_in = PatchConv2d(n_in, n_out, stage.kernel), n_in * math.prod(stage.kernel)
    layer.weight = _uniform(layer.weight.shape, fan_in**-0.5, generator)
    layer.bias = _uniform((n_out,), fan_in**-0.5, generator)
    return ACB(layer) if architecture.asymmetric and has_cross(layer) else layer  # type: ignore[arg-type]


def _uniform(shape: tuple[int, ...], bound: float, generator: Generator) -> nn.Parameter:
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    values = torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=layout)
    return nn.Parameter(values.uniform_(-bound, bound, generator=generator))
