"""Locality-constrained coding (Wang et al., CVPR 2010) over a dictionary of averaged rows."""

import copy
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from skad.nn._atoms import Atoms
from skad.nn._autoencoder import Architecture, Autoencoder, Output

_PIECE_VALUES = 2**19  # which stay in a processor's cache


class _Solution(NamedTuple):
    """The codes of `n` vectors of `d` values, over `k` atoms each."""

    nearest: Tensor  # (n, k): the atoms, from the nearest on
    weights: Tensor  # (n, 1, k)
    offsets: Tensor  # (n, k, d): from the vector to each atom


class Dictionary(Autoencoder):
    """Reconstructs a sample from its `n_active` nearest atoms, of `latent_dim` at most.

    The weights sum to 1, and minimise ‖x - Σ wᵢaᵢ‖² + λ Σ wᵢ² ‖x - aᵢ‖², where λ is `locality`.
    Each decoder is a set of atoms. Until `start_from` gives it some rows, its one atom is the
    origin. Missing values (NaN) are left out.
    """

    def _make_encoder(self, generator: Generator) -> nn.Sequential:
        return nn.Sequential()  # the code is solved for, so there is nothing to learn

    def _make_decoder(self, generator: Generator) -> nn.Module:
        return Atoms(math.prod(self.architecture.shape))

    @property
    def atom_sets(self) -> list[Atoms]:
        return cast(list[Atoms], list(self.decoders))

    def start_from(self, rows: Tensor, generator: Generator) -> None:
        """Make atoms of `rows`, a few thousand at most. Earlier atoms stay while there is room."""
        vectors = _as_vectors(rows).float()
        for atoms in self.atom_sets:
            order = torch.randperm(len(vectors), generator=generator, device="cpu")
            atoms.add(vectors[order], self.architecture.latent_dim, generator)

    def forward(self, x: Tensor, generator: Generator | None = None) -> Output:
        vectors = _as_vectors(x).to(self.atom_sets[0].anchors.dtype)
        reconstructions, codes, penalties = [], [], []
        with torch.autocast(x.device.type, enabled=False):
            for atom_set in self.atom_sets:
                atoms = atom_set()
                nearest, weights, offsets = self._solve(vectors, atoms)
                code = vectors.new_zeros(vectors.shape[0], len(atoms))
                codes.append(code.scatter_(1, nearest, weights[:, 0]))
                reconstructions.append(self._as_samples(code @ atoms))
                penalty = (weights.square() @ offsets.square()).mean((1, 2))
                penalties.append(penalty * self.architecture.locality)
        return Output(reconstructions, codes[0], None, torch.stack(penalties))

    def encode(self, x: Tensor) -> tuple[Tensor, None]:
        """The weight of each of the first decoder's atoms."""
        return self.forward(x).code, None

    def errors(self, x: Tensor) -> list[Tensor]:
        """For each decoder, each value's share of the residual and the penalty."""
        vectors = _as_vectors(x)
        pieces = [vectors]
        if vectors.is_cpu and not torch.compiler.is_exporting():
            n_values = vectors.shape[1] * (self.architecture.n_active or 1)
            pieces = list(vectors.split(max(1, _PIECE_VALUES // max(n_values, 2048))))
        maps = [[self._errors(piece, atoms) for piece in pieces] for atoms in self.atom_sets]
        return [self._as_samples(torch.cat(own)) for own in maps]

    def frozen(self) -> Dictionary:
        """A copy for scoring."""
        frozen = copy.deepcopy(self).requires_grad_(False)
        for atoms in frozen.atom_sets:
            atoms.freeze()
        return frozen

    def _errors(self, x: Tensor, atoms: Atoms) -> Tensor:
        solution = self._solve(x, atoms())
        squares = solution.offsets.square()
        residuals = solution.weights @ solution.offsets
        penalties = (solution.weights.square() * self.architecture.locality) @ squares
        errors = (residuals.square() + penalties)[:, 0]
        to_nearest = squares[:, 0].sum(1, keepdim=True)
        reach = self.architecture.repeat_reach
        return errors / atoms.repeats_near(solution.nearest[:, 0], to_nearest, reach)

    def _solve(self, x: Tensor, atoms: Tensor) -> _Solution:
        nearest = _nearest(x, atoms.detach(), min(self.architecture.n_active or 1, len(atoms)))
        offsets = _offsets(x, atoms, nearest)
        # The weights are optimal, so no gradient flows through them.
        gram = offsets.detach() @ offsets.detach().mT
        weights = _solve_for_ones(gram, max(self.architecture.locality, 1e-5))
        weights = weights / weights.sum(1, keepdim=True)
        return _Solution(nearest, weights[:, None], offsets)

    def _as_samples(self, vectors: Tensor) -> Tensor:
        channels, *grid = self.architecture.shape
        return vectors.unflatten(1, (*grid, channels)).movedim(-1, 1)


class Landmarks(Dictionary):
    """Its error is the squared distance within which `far_share` of the training rows lie.

    A few outliers reconstruct each other, but they stay far from the rest.
    """

    def _errors(self, x: Tensor, atoms: Atoms) -> Tensor:
        share, places = self.architecture.far_share, atoms()
        nearest = _nearest(x, places, min(math.ceil(2 * share * len(places)) + 1, len(places)))
        ends = torch.cat([nearest[:, :1], atoms.reaching(nearest, share)], dim=1)
        to_nearest, to_far = _offsets(x, places, ends).square().unbind(1)
        reach = self.architecture.repeat_reach
        return to_far / atoms.repeats_near(nearest[:, 0], to_nearest.sum(1, keepdim=True), reach)


class CodedAutoencoder(Autoencoder):
    """An autoencoder whose code is rewritten as a blend of a few atoms, before it is decoded.

    An L1 penalty on the code itself would cost accuracy: it models smooth changes, of colour or
    of pose, badly. The dictionary takes no part in training.
    """

    def __init__(self, architecture: Architecture, generator: Generator) -> None:
        super().__init__(architecture, generator)
        self.dictionary = self._empty_dictionary()

    def finish(self, chunks: Iterable[Tensor], generator: Generator) -> None:
        """Called once after training, to build the dictionary of codes."""
        codes = [self.encode(x)[0].flatten(1).cpu() for x in chunks]
        self.dictionary = self._empty_dictionary()
        self.dictionary.start_from(torch.cat(codes), generator)

    def reconstruct(self, x: Tensor) -> list[Tensor]:
        code = self.encode(x)[0]
        code = self.dictionary.reconstruct(code.flatten(1))[0].view_as(code)
        return [self.decode(decoder, code) for decoder in self.decoders]

    def code_of(self, x: Tensor) -> Tensor:
        weights = self.dictionary.code_of(super().code_of(x))
        n_missing = self.architecture.n_code_atoms - weights.shape[1]  # few images give few atoms
        return F.pad(weights, (0, n_missing))

    def _empty_dictionary(self) -> Dictionary:
        own = self.architecture
        sizes = replace(own, shape=(own.latent_dim,), channels=(), latent_dim=own.n_code_atoms)
        return Dictionary(replace(sizes, n_hypotheses=1), Generator())


def make_network(architecture: Architecture, generator: Generator) -> Autoencoder:
    """The network that `architecture` describes, initialised from `generator` alone."""
    if architecture.far_share:
        return Landmarks(architecture, generator)
    if architecture.is_dictionary:
        return Dictionary(architecture, generator)
    if architecture.locality:
        return CodedAutoencoder(architecture, generator)
    return Autoencoder(architecture, generator)


def has_missing(x: Tensor) -> bool:
    """Whether to take the path that allows for NaN, as an exported graph always must."""
    return torch.compiler.is_exporting() or math.isnan(x.sum().item())


def _nearest(x: Tensor, atoms: Tensor, count: int) -> Tensor:
    """The `count` nearest atoms of each vector, by the values that it has."""
    lengths = atoms.square().sum(1)
    if has_missing(x):
        lengths = (~x.isnan()).to(x.dtype) @ atoms.square().T
        x = torch.where(x.isnan(), 0, x)
    return torch.addmm(lengths, x * -2, atoms.T).topk(count, largest=False).indices


def _offsets(x: Tensor, atoms: Tensor, chosen: Tensor) -> Tensor:
    """From each vector to each of its `chosen` atoms, and zero where a value is missing."""
    offsets = atoms.index_select(0, chosen.flatten()).view(-1, chosen.shape[1], x.shape[1])
    offsets = offsets.sub_(x[:, None])
    return torch.where(x.isnan()[:, None], 0, offsets) if has_missing(x) else offsets


def _as_vectors(x: Tensor) -> Tensor:
    return x.movedim(1, -1).flatten(1)


def _solve_for_ones(gram: Tensor, locality: float) -> Tensor:
    """Solves `(gram + locality * diag(gram)) @ w = 1` for each matrix."""
    count = gram.shape[1]
    eye = torch.eye(count, device=gram.device).to(gram.dtype)
    matrices = torch.addcmul(eye * 1e-12, gram, 1 + eye * locality)
    if not torch.compiler.is_exporting():
        return torch.linalg.solve_ex(matrices, torch.ones_like(gram[:, :, :1])).result[:, :, 0]
    # ONNX has no solver. Each Newton-Schulz step squares an error of 1 - locality / count at first.
    inverse = eye / (count * (matrices * eye).sum(2, keepdim=True))
    twice = 2 * eye
    for _ in range(math.ceil(math.log2(count + count / locality)) + 5):
        inverse = inverse.bmm(twice - matrices.bmm(inverse))
    return inverse.sum(2)
