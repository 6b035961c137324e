"""A dictionary's atoms, none of which is a training row."""

import numpy as np
import torch
from torch import Generator, Tensor, nn

ROWS_PER_ATOM = 3
_SAME = 1e-4  # the mean squared difference below which two scaled rows count as one


class Atoms(nn.Module):
    """Each is anchored near the mean of three distinct rows or more, and no row is in two means.

    Training moves it within a radius that ends short of the nearest row. So however long that
    goes on, no atom becomes a row, and a saved dictionary holds none.

    Attributes
    ----------
    anchors, shifts, radii : Tensor
        An atom lies from its anchor in the direction of its shift, within its radius.
    counts : Tensor
        How many rows are nearest to each.
    copies : Tensor
        How often those rows recur, on average.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.anchors = nn.Buffer(torch.zeros(1, width, dtype=torch.float32, device="cpu"))
        self.radii = nn.Buffer(self.anchors.new_zeros(1, 1))
        self.counts = nn.Buffer(self.anchors.new_ones(1, 1))
        self.copies = nn.Buffer(self.anchors.new_ones(1, 1))
        self.shifts = nn.Parameter(torch.zeros_like(self.anchors))
        self.frozen: Tensor | None
        self.register_buffer("frozen", None, persistent=False)
        self.register_load_state_dict_pre_hook(_resize_for)

    def forward(self) -> Tensor:
        """The atoms, as rows."""
        if self.frozen is not None:
            return self.frozen
        lengths = self.shifts.square().sum(1, keepdim=True) + self.shifts.shape[1]
        return torch.addcmul(self.anchors, self.shifts, self.radii / lengths.sqrt())

    def freeze(self) -> None:
        """Compute the atoms once, for scoring."""
        self.frozen = self.forward()

    def repeats_near(self, nearest: Tensor, distances: Tensor, reach: float) -> Tensor:
        """How often the rows recur that lie at squared `distances` from the `nearest` atoms.

        A row that recurs is more normal than its place says. That fades beyond `reach` radii.
        """
        squared_reach = (reach * self.radii[nearest]).square() + 1e-12
        return 1 + (self.copies[nearest] - 1) * (-distances / squared_reach).exp()

    def reaching(self, nearest: Tensor, share: float) -> Tensor:
        """The first of the `nearest` atoms by which they hold `share` of the rows, or the last."""
        counts = self.counts[:, 0]
        # An export would round a plain number to float32, and so break a tie the other way.
        needed = counts.new_tensor(share) * counts.sum()
        is_short = counts[nearest].cumsum(1) < needed
        at = is_short.long().sum(1, keepdim=True).clamp(max=nearest.shape[1] - 1)
        return nearest.gather(1, at)

    def add(self, rows: Tensor, most: int, generator: Generator) -> None:
        """Make atoms of `rows`. Of those and the earlier ones, it keeps `most`."""
        is_first = not self.radii.any()
        distances = squared_distances(rows, rows)
        is_original = _distances_to_earlier(distances) > _SAME * rows.shape[1]
        groups = rows[_group_neighbours(distances, is_original, most)]
        if groups.shape[1] < ROWS_PER_ATOM and not is_first:
            return
        means = groups.mean(1)
        # On a grid of values, the plain mean of three rows is often a fourth.
        noise = torch.randn(means.shape, generator=generator, dtype=rows.dtype, device="cpu")
        anchors = means + 0.1 * noise * (groups - means[:, None]).abs().mean(1)

        distances = squared_distances(rows, anchors)
        radii = distances.amin(0).clamp(min=0).sqrt()[:, None]
        radii *= torch.empty_like(radii).uniform_(0.4, 0.6, generator=generator)
        homes = torch.from_numpy(distances.numpy().argmin(1))
        counts = homes.bincount(minlength=len(anchors))[:, None]
        n_originals = homes[is_original].bincount(minlength=len(anchors))[:, None]
        new = {
            "anchors": anchors,
            "radii": radii,
            "counts": counts.float(),
            "copies": (counts + 1) / (n_originals + 1),
            "shifts": torch.zeros_like(anchors),
        }
        self.load_state_dict(new if is_first else self._merged_with(new, most))

    def _merged_with(self, new: dict[str, Tensor], most: int) -> dict[str, Tensor]:
        """The atoms that are nearest to an earlier one add the least, so they are dropped."""
        both = {name: torch.cat([old.cpu(), new[name]]) for name, old in self.state_dict().items()}
        novelty = _distances_to_earlier(squared_distances(both["anchors"], both["anchors"]))
        kept = novelty.argsort(descending=True)[:most].sort().values
        return {name: values[kept] for name, values in both.items()}


def _resize_for(atoms: Atoms, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """The number of atoms depends on the data."""
    for name, own in atoms.state_dict(keep_vars=True).items():
        shape = state.get(prefix + name, own).shape
        if own.shape != shape:
            own.data = own.new_empty(shape)


def _group_neighbours(distances: Tensor, usable: Tensor, most: int) -> Tensor:
    """The row numbers of at most `most` groups of neighbours, all of one size."""
    n_usable = int(usable.sum())
    size = min(max(ROWS_PER_ATOM, n_usable // most), n_usable)
    count = min(most, n_usable // size)
    taken = np.where(usable.numpy(), 0, np.inf).astype(np.float32)  # infinite once a row is
    groups: list[np.ndarray] = []
    for row, to_others in enumerate(distances.numpy()):
        if not taken[row] and len(groups) < count:
            groups.append(np.argpartition(to_others + taken, size - 1)[:size].copy())
            taken[groups[-1]] = np.inf
    return torch.from_numpy(np.array(groups))


def squared_distances(rows: Tensor, others: Tensor) -> Tensor:
    """From each of `rows` to each of `others`. Rounding can make one slightly negative."""
    products = torch.addmm(others.square().sum(1), rows, others.T, alpha=-2)
    return products.add_(rows.square().sum(1, keepdim=True))


def _distances_to_earlier(distances: Tensor) -> Tensor:
    """For each row of a square matrix, its least value left of the diagonal."""
    rows = enumerate(distances.numpy())
    return distances.new_tensor([row[:at].min(initial=np.inf) for at, row in rows])
