"""Locality-constrained coding (Wang et al., CVPR 2010) over a dictionary of averaged rows."""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn

from skad.nn._autoencoder import Architecture, Output

ROWS_PER_ATOM = 3
_SAME = 1e-4  # the mean squared difference below which two scaled rows count as one
_REACH = 4
_PIECE_VALUES = 2**19


class Dictionary(nn.Module):
    """Reconstructs a vector from its `n_active` nearest atoms, of `latent_dim` at most.

    The weights sum to 1, and minimise ‖x - Σ wᵢaᵢ‖² + λ Σ wᵢ² ‖x - aᵢ‖², where λ is `locality`.
    It stands in for an `Autoencoder`, with a set of atoms for each decoder. Until `add` gives it
    some rows, its one atom is the origin. NaN in a vector is a gap, which is left out.
    """

    def __init__(self, architecture: Architecture, generator: Generator) -> None:
        super().__init__()
        self.architecture = architecture
        self.encoder = nn.Identity()  # the code is solved for, so there is nothing to learn
        self.decoders: Any = nn.ModuleList(
            Atoms(architecture.shape[0]) for _ in range(architecture.n_hypotheses)
        )

    def add(self, rows: Tensor, generator: Generator) -> None:
        """Make atoms of `rows`, a few thousand at most. Earlier atoms stay while there is room."""
        for atoms in self.decoders:
            shuffled = rows[torch.randperm(len(rows), generator=generator, device="cpu")]
            atoms.add(shuffled.float(), self.architecture.latent_dim, generator)

    def forward(self, x: Tensor, generator: Generator | None = None) -> Output:
        x = x.to(self.decoders[0].anchors.dtype)
        with torch.autocast(x.device.type, enabled=False):
            parts = [self._reconstruct(x, atoms()) for atoms in self.decoders]
        reconstructions, codes, penalties = zip(*parts, strict=True)
        return Output(list(reconstructions), codes[0], None, torch.stack(penalties))

    def encode(self, x: Tensor) -> tuple[Tensor, None]:
        """The weight of each of the first decoder's atoms."""
        return self(x).code, None

    def errors(self, x: Tensor) -> list[Tensor]:
        """For each decoder, each column's share of the residual and the penalty."""

        def by_column(part: Tensor, atoms: Atoms) -> Tensor:
            nearest, weights, offsets = self._solve(part, atoms())
            squares = offsets.square()
            penalty = (weights.square() * self.architecture.locality) @ squares
            errors = ((weights @ offsets).square() + penalty)[:, 0]
            return errors / atoms.commonness(nearest[:, 0], squares[:, 0].sum(1, keepdim=True))

        # In pieces that stay in the cache.
        step = max(1, _PIECE_VALUES // max(x.shape[1] * (self.architecture.n_active or 1), 2048))
        parts = [x] if torch.compiler.is_exporting() or not x.is_cpu else x.split(step)
        return [torch.cat([by_column(part, atoms) for part in parts]) for atoms in self.decoders]

    def folded(self, like: Tensor) -> "Dictionary":
        """A copy for scoring, in the dtype and on the device of `like`."""
        folded = copy.deepcopy(self).requires_grad_(False).to(like)
        for atoms in folded.decoders:
            atoms.frozen = atoms()
        return folded

    def _reconstruct(self, x: Tensor, atoms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad():  # the weights are optimal, so no gradient flows through them
            nearest, weights, _ = self._solve(x, atoms)
        code = x.new_zeros(x.shape[0], len(atoms)).scatter_(1, nearest, weights[:, 0])
        distances = _squared_distances(x, atoms).gather(1, nearest)
        penalty = (weights[:, 0].square() * distances).sum(1) / x.shape[1]
        return code @ atoms, code, penalty * self.architecture.locality

    def _solve(self, x: Tensor, atoms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The nearest atoms `(n, k)`, their weights `(n, 1, k)` and offsets from x `(n, k, d)`."""
        count, known = min(self.architecture.n_active or 1, len(atoms)), None
        if has_gaps(x):
            known, x = (~x.isnan()).to(x.dtype), torch.where(x.isnan(), 0, x)
        lengths = atoms.square().sum(1) if known is None else known @ atoms.square().T
        nearest = torch.addmm(lengths, x * -2, atoms.T).topk(count, largest=False).indices
        offsets = atoms.index_select(0, nearest.flatten()).view(-1, count, x.shape[1])
        offsets = offsets.sub_(x[:, None])
        offsets = offsets if known is None else offsets * known[:, None]
        weights = _solve_for_ones(offsets @ offsets.mT, max(self.architecture.locality, 1e-5))
        return nearest, (weights / weights.sum(1, keepdim=True))[:, None], offsets


class Atoms(nn.Module):
    """Each is anchored near the mean of three rows or more, and no row is in two of the means.

    Training moves it within a radius that ends short of the nearest row. So however long that
    goes on, no atom becomes a row, and a saved dictionary holds none.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.anchors = nn.Buffer(torch.zeros(1, width, dtype=torch.float32, device="cpu"))
        self.radii = nn.Buffer(self.anchors.new_zeros(1, 1))
        self.copies = nn.Buffer(self.anchors.new_ones(1, 1))  # of each row near it, on average
        self.shifts = nn.Parameter(torch.zeros_like(self.anchors))
        self.frozen: Tensor | None
        self.register_buffer("frozen", None, persistent=False)
        self.register_load_state_dict_pre_hook(_resize_for)

    def forward(self) -> Tensor:
        if self.frozen is not None:
            return self.frozen
        lengths = self.shifts.square().sum(1, keepdim=True) + self.shifts.shape[1]
        return torch.addcmul(self.anchors, self.shifts, self.radii / lengths.sqrt())

    def commonness(self, nearest: Tensor, squared_distances: Tensor) -> Tensor:
        """A row that recurs is more normal than its place says. That fades fast with distance."""
        reach = (_REACH * self.radii[nearest]).square() + 1e-12
        return 1 + (self.copies[nearest] - 1) * (-squared_distances / reach).exp()

    def add(self, rows: Tensor, most: int, generator: Generator) -> None:
        distances = _squared_distances(rows, rows)
        is_original = _to_earlier(distances) > _SAME * rows.shape[1]
        groups, is_first = rows[_groups(distances, is_original, most)], not self.radii.any()
        if groups.shape[1] < ROWS_PER_ATOM and not is_first:
            return
        # On a grid of values, the plain mean of three rows is often a fourth.
        noise = torch.randn(groups[:, 0].shape, generator=generator, dtype=rows.dtype, device="cpu")
        means = groups.mean(1)
        anchors = means + 0.1 * noise * (groups - means[:, None]).abs().mean(1)
        distances = _squared_distances(rows, anchors)
        radii = distances.amin(0).clamp(min=0).sqrt()[:, None]
        radii *= torch.empty_like(radii).uniform_(0.4, 0.6, generator=generator)
        homes = torch.from_numpy(distances.numpy().argmin(1))
        counts = [part.bincount(minlength=len(anchors)) + 1 for part in (homes, homes[is_original])]
        copies, shifts = (counts[0] / counts[1])[:, None], torch.zeros_like(anchors)
        new = {"anchors": anchors, "radii": radii, "copies": copies, "shifts": shifts}
        if not is_first:
            new = {n: torch.cat([old.cpu(), new[n]]) for n, old in self.state_dict().items()}
            # Those that are nearest to an earlier one add the least.
            kept = _to_earlier(_squared_distances(new["anchors"], new["anchors"]))
            kept = kept.argsort(descending=True)[:most].sort().values
            new = {name: values[kept] for name, values in new.items()}
        self.load_state_dict(new)


def has_gaps(x: Tensor) -> bool:
    """Whether to take the path that allows for NaN, as an exported graph always must."""
    return torch.compiler.is_exporting() or math.isnan(x.sum().item())


def _resize_for(atoms: Atoms, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """The number of atoms depends on the data."""
    for name, own in atoms.state_dict(keep_vars=True).items():
        if own.shape != (shape := state.get(prefix + name, own).shape):
            own.data = own.new_empty(shape)


def _groups(distances: Tensor, usable: Tensor, most: int) -> Tensor:
    """The row numbers of at most `most` groups of neighbours, all of one size."""
    n = int(usable.sum())
    size = min(max(ROWS_PER_ATOM, n // most), n)
    count, groups = min(most, n // size), list[np.ndarray]()
    taken = np.where(usable.numpy(), 0, np.inf).astype(np.float32)
    for row, to_others in enumerate(distances.numpy()):
        if not taken[row] and len(groups) < count:
            groups.append(np.argpartition(to_others + taken, size - 1)[:size].copy())
            taken[groups[-1]] = np.inf
    return torch.from_numpy(np.array(groups))


def _squared_distances(x: Tensor, others: Tensor) -> Tensor:
    products = torch.addmm(others.square().sum(1), x, others.T, alpha=-2)
    return products.add_(x.square().sum(1, keepdim=True))


def _to_earlier(distances: Tensor) -> Tensor:
    """For each row of a square matrix, its least value left of the diagonal."""
    rows = enumerate(distances.numpy())
    return distances.new_tensor([row[:at].min(initial=np.inf) for at, row in rows])


def _solve_for_ones(gram: Tensor, locality: float) -> Tensor:
    """Solves `(gram + locality * diag(gram)) @ w = 1` for each matrix."""
    count = gram.shape[1]
    eye = torch.eye(count, device=gram.device).to(gram.dtype)
    matrices = torch.addcmul(eye * 1e-12, gram, 1 + eye * locality)
    if not torch.compiler.is_exporting():
        return torch.linalg.solve_ex(matrices, torch.ones_like(gram[:, :, :1])).result[:, :, 0]
    # ONNX has no solver. Each Newton-Schulz step squares an error of 1 - locality / count at first.
    inverse, twice = eye / (count * (matrices * eye).sum(2, keepdim=True)), 2 * eye
    for _ in range(math.ceil(math.log2(count + count / locality)) + 5):
        inverse = inverse.bmm(twice - matrices.bmm(inverse))
    return inverse.sum(2)
