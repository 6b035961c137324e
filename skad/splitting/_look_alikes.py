"""Samples that come from one source: frames of a video, shots of a part, copies of a row."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from skad.nn import squared_distances

_N_PROBES = 200


@dataclass(frozen=True, kw_only=True)
class LookAlikes:
    """Groups the samples that are far closer to each other than to the next ones.

    A sample's look-alikes in another fold would make its score too low, and so the threshold.

    Parameters
    ----------
    tightness : float
        Look-alikes lie within this share of the distance to the first neighbour that is too far
        down the list to be of the same source.
    growth : float
        Two may form a group at that share, and more as the share falls, with this power. Only the
        very alike are surely of one source: a pose or a shade that recurs is none.
    largest : int
        The most samples in a group.
    fewest_groups : int
        No group has more than the samples divided by this.
    most_dispersion : float, optional
        If given, groups count only where the variance of the samples' numbers of look-alikes is
        below this share of its mean. Independent rows repeat too, but by chance, which gives 1.
    most_samples : int
        Among more, it seeks none, since the time grows with their square.
    """

    tightness: float
    growth: float
    largest: int
    fewest_groups: int
    most_dispersion: float | None
    most_samples: int

    def group(self, vectors: Tensor, rng: np.random.Generator) -> np.ndarray:
        """For each sample, the row of one that stands for its group."""
        n = len(vectors)
        largest = min(self.largest, n // self.fewest_groups)
        if largest < 2 or n > self.most_samples:
            return np.arange(n)
        vectors = vectors - vectors.mean(0)  # which keeps the distances exact
        if n > _N_PROBES or self.most_dispersion:
            probes = rng.permutation(n)[:_N_PROBES]
            if not self._are_in_evidence(self._links(vectors, probes, largest)[0], len(probes)):
                return np.arange(n)
        groups = DisjointSet(range(n))
        for row, other, share in zip(*self._links(vectors, np.arange(n), largest), strict=True):
            limit = min(2 * (self.tightness / share) ** self.growth, largest)
            if groups.subset_size(row) + groups.subset_size(other) <= limit:
                groups.merge(row, other)
        return np.array([groups[row] for row in range(n)])

    def _links(
        self, vectors: Tensor, rows: np.ndarray, largest: int
    ) -> tuple[list[int], list[int], list[float]]:
        """Each of `rows`, a look-alike and their relative distance, the closest pair first."""
        found = [
            squared_distances(piece, vectors).topk(largest + 1, largest=False)
            for piece in vectors[rows].split(128)
        ]
        distances = torch.cat([piece.values for piece in found]).numpy()
        neighbours = torch.cat([piece.indices for piece in found]).numpy()
        # Rounding leaves exact copies slightly apart.
        rounding = 1e-5 * float(vectors.square().sum(1).mean()) + 1e-30
        shares = np.sqrt(distances.clip(min=rounding) / distances[:, -1:].clip(min=rounding))
        is_link = (shares < self.tightness) & (neighbours != rows[:, None])
        order = np.argsort(shares[is_link], kind="stable")
        first, second = rows[is_link.nonzero()[0]], neighbours[is_link]
        return first[order].tolist(), second[order].tolist(), shares[is_link][order].tolist()

    def _are_in_evidence(self, linked_rows: list[int], n_probes: int) -> bool:
        counts: np.ndarray = np.unique(linked_rows, return_counts=True)[1]
        if len(counts) < n_probes / 20:
            return False
        counts = np.pad(counts, (0, n_probes - len(counts)))
        return not self.most_dispersion or counts.var() < self.most_dispersion * counts.mean()


def sketch(features: Tensor, width: int) -> Tensor:
    """At most `width` numbers for each sample, at about the same distances: a count sketch."""
    flat = features.movedim(1, -1).flatten(1).float().nan_to_num(0, 0, 0)
    if flat.shape[1] <= width:
        return flat
    rng = np.random.default_rng(0)
    signs = torch.from_numpy(rng.choice(np.array([-1, 1], np.float32), flat.shape[1]))
    padded = torch.nn.functional.pad(flat * signs, (0, -flat.shape[1] % width))
    return padded.unflatten(1, (-1, width)).sum(1)
