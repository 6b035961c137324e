"""One encoder and any number of decoders, built from a description."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from skad._parts import Part
from skad.nn._acb import ACB, has_cross
from skad.nn._patch import PatchConv2d, PatchConvTranspose2d


@dataclass(frozen=True)
class Architecture(Part):
    """Everything that decides a network's layers.

    Parameters
    ----------
    shape : tuple of int
        Of its input: `(features,)` for dense layers, `(channels, height, width)` for convolutions.
    channels : tuple of int
        The widths of the encoder's hidden layers. The decoders mirror them.
    latent_dim : int
        The size of the code; of a dictionary, the most atoms.
    code : {"linear", "sigmoid", "gaussian"}
    n_active : int, optional
        About how many units of the code, or atoms, a sample uses. By default, all.
    locality : float
        If above 0, the weight of a dictionary's penalty on far atoms. Without `channels`, that
        dictionary is the network; with them, the code is rewritten over one.
    n_hypotheses : int
        The number of decoders.
    asymmetric : bool
        Whether the convolutions are asymmetric blocks.
    batch_norm : bool
    bounded : bool
        Whether the decoders end in tanh, for inputs in [-1, 1].
    patch : int
        The kernel and the stride of the convolutions.
    negative_slope : float
        Of the leaky ReLUs between convolutions.
    n_code_atoms : int
        The most atoms in the dictionary of an image's codes.
    repeat_reach : float
        How far from an atom, in its radii, a dictionary lowers errors for rows that recur.
    far_share : float
        If above 0, the dictionary is one of `Landmarks`.
    """

    shape: tuple[int, ...]
    channels: tuple[int, ...]
    latent_dim: int
    code: Literal["linear", "sigmoid", "gaussian"] = "linear"
    n_active: int | None = None
    locality: float = 0.0
    n_hypotheses: int = 1
    asymmetric: bool = False
    batch_norm: bool = False
    bounded: bool = False
    patch: int = 4
    negative_slope: float = 0.2
    n_code_atoms: int = 256
    repeat_reach: float = 4.0
    far_share: float = 0.0

    @property
    def is_dictionary(self) -> bool:
        return self.locality > 0 and not self.channels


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
        self.encoder = self._make_encoder(generator)
        self.decoders = nn.ModuleList(
            self._make_decoder(generator) for _ in range(architecture.n_hypotheses)
        )

    def _make_encoder(self, generator: Generator) -> nn.Sequential:
        return _encoder(self.architecture, generator)

    def _make_decoder(self, generator: Generator) -> nn.Module:
        return _decoder(self.architecture, generator)

    def forward(self, x: Tensor, generator: Generator | None = None) -> Output:
        """Encode and decode. A Gaussian code is sampled only if `generator` is given."""
        code, log_variance = self.encode(x)
        sample = code
        if log_variance is not None and generator is not None:
            noise = torch.randn(code.shape, generator=generator, dtype=code.dtype, device="cpu")
            noise = noise.pin_memory() if x.is_cuda else noise
            sample = code + noise.to(x.device, non_blocking=x.is_cuda) * (log_variance / 2).exp()
        return Output([self.decode(one, sample) for one in self.decoders], code, log_variance)

    def reconstruct(self, x: Tensor) -> list[Tensor]:
        """Each decoder's reconstruction of `x`, as it is scored."""
        return self.forward(x).reconstructions

    def errors(self, x: Tensor) -> list[Tensor]:
        """For each decoder, the error of each value of `x`."""
        return [(x - reconstruction).square() for reconstruction in self.reconstruct(x)]

    def code_of(self, x: Tensor) -> Tensor:
        """The code that users see, with one row for each sample."""
        return self.encode(x)[0].flatten(1)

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

    def start_from(self, rows: Tensor, generator: Generator) -> None:
        """Start a single sparse layer from scaled `rows`, which saves most of its training steps.

        The rows that are furthest from the mean are the likeliest to be taken, since a background
        needs few units.
        """
        encoder, *decoders = (next(chain.children()) for chain in (self.encoder, *self.decoders))
        assert isinstance(encoder, nn.Linear)
        odds = rows.square().mean(1) + 1e-9
        count = encoder.out_features
        picks = torch.multinomial(odds, count, len(rows) < count, generator=generator)
        atoms = F.normalize(rows[picks]).to(encoder.weight)
        _blend_in(encoder, atoms)
        for decoder in decoders:
            _blend_in(decoder, atoms.T / 2)

    def finish(self, chunks: Iterable[Tensor], generator: Generator) -> None:
        """Called once after training, with scaled samples, for what gradients do not learn."""

    def rectify(self, share: float) -> None:
        """Take a linear code at least `share` of the way to a ReLU."""
        for layer in self.encoder:
            if isinstance(layer, Rectifier):
                layer.slope.clamp_(max=1 - share)


def _blend_in(layer: nn.Module, weights: Tensor) -> None:
    """What is left of the random weights sets the decoders apart."""
    assert isinstance(layer, nn.Linear)
    layer.weight.data.mul_(0.1).add_(weights)
    nn.init.zeros_(layer.bias)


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
        x = x.float()
        candidates, code, *_ = self.members[0](x)
        errors = torch.stack([(r - x).square().flatten(1).sum(1) for r in candidates])
        return pick(candidates, errors.argmin(0)), code


def _make_contiguous(module: nn.Module, state: dict[str, Tensor], *_: object) -> None:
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
        if x.is_mps:  # where the other way's backward pass can abort: pytorch/pytorch#175190
            maxima = groups.amax(2, keepdim=True)
        else:
            maxima = F.max_pool2d(groups, (size, 1))  # seven times as fast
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
        kernel = tuple(min(architecture.patch, side) for side in size)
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
        layers += _activation(architecture, stage, stage.inner, may_normalise=depth > 0)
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
            layers += _activation(architecture, stage, stage.outer, may_normalise=True)
        if any(stage.padding):
            layers.append(nn.ZeroPad2d((0, -stage.padding[1], 0, -stage.padding[0])))
    return nn.Sequential(*layers)


def _activation(
    architecture: Architecture, stage: _Stage, width: int, may_normalise: bool
) -> list[nn.Module]:
    activation = nn.LeakyReLU(architecture.negative_slope) if stage.kernel else nn.ReLU()
    if not (architecture.batch_norm and may_normalise):
        return [activation]
    norm = _BatchNorm2d if stage.kernel else nn.BatchNorm1d
    return [norm(width, device="cpu", dtype=torch.float32), activation]


def _linear(
    architecture: Architecture, stage: _Stage, generator: Generator, decodes: bool
) -> nn.Module:
    n_in, n_out = (stage.inner, stage.outer) if decodes else (stage.outer, stage.inner)
    # Built on the meta device, because torch's own initialisation draws on the global generator.
    layer: nn.Linear | PatchConv2d | PatchConvTranspose2d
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
