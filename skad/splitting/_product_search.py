"""Finding the products among the training samples, and the prototypes that tell them apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, ward
from scipy.spatial.distance import squareform
from torch import Tensor

from skad.features import Features, Scaler
from skad.nn import squared_distances
from skad.scoring import ProductName, Products

_FEWEST_PER_PROTOTYPE = 3  # so that none is a sample


@dataclass(frozen=True, kw_only=True)
class ProductSearch:
    """Takes a few groups of samples that lie far apart for products.

    Parameters
    ----------
    most_products : int
        More groups than this are likelier to be sources, of which new samples show new ones.
    separation : float
        How many times further the other samples must be than a group's own are from each other.
    least_separation : float
        The same for the loosest product. It may hold a part that turns, or several products that
        cannot be told apart, and that must not hide those that can.
    fewest_samples : int
        The fewest distinct samples of a product.
    fewest_sources : int
        The fewest of the user's groups that it must span, if there are any.
    least_share : float
        Its least size beside the largest product. A smaller group may well be anomalies.
    coverage : float
        The share of the samples that the products must hold together.
    n_compared : int
        How many samples it looks at.
    samples_per_prototype, most_prototypes : int
        For each product.
    reach : float
        A sample is of no known product at this many times the squared distance from a prototype
        that the product's furthest sample has, and `least_reach`.
    least_reach : float
        As a share of the squared distance between that product and the next.
    """

    most_products: int
    separation: float
    least_separation: float
    fewest_samples: int
    fewest_sources: int
    least_share: float
    coverage: float
    n_compared: int
    samples_per_prototype: int
    most_prototypes: int
    reach: float
    least_reach: float

    def find(self, vectors: Tensor, groups: np.ndarray | None) -> list[np.ndarray]:
        """The rows of each product among scaled `vectors`, or an empty list if there is one."""
        if len(vectors) < 2 * self.fewest_samples:
            return []
        distances = _distances(vectors)
        tree = ward(squareform(distances, checks=False))
        identities = np.unique(vectors.numpy(), axis=0, return_inverse=True)[1].ravel()
        separations: dict[tuple[int, int], float] = {}  # by a cluster's first row and size
        best: list[np.ndarray] = []
        # A few more cuts than products, since outliers get clusters of their own.
        for clusters in _cuts(tree, 3 * self.most_products // 2):
            largest = max(map(len, clusters))
            found, loose = [], []
            for rows in clusters:
                key = int(rows[0]), len(rows)
                if key not in separations:
                    separations[key] = self._separation(rows, distances, identities, groups)
                if len(rows) < self.least_share * largest:
                    continue
                if separations[key] > self.separation:
                    found.append(rows)
                elif separations[key] > self.least_separation:
                    loose.append(rows)
            found += sorted(loose, key=len)[-1:]
            is_complete = sum(map(len, found)) >= self.coverage * len(vectors)
            if is_complete and max(len(best), 1) < len(found) <= self.most_products:
                best = found
        return sorted(best, key=lambda rows: rows[0])

    def _separation(
        self,
        rows: np.ndarray,
        distances: np.ndarray,
        identities: np.ndarray,
        groups: np.ndarray | None,
    ) -> float:
        """Of a cluster from the other samples, or 0 if it is too small for a product."""
        if len(set(identities[rows].tolist())) < self.fewest_samples:
            return 0
        if groups is not None and len(set(groups[rows].tolist())) < self.fewest_sources:
            return 0
        to_others = np.delete(distances[rows], rows, axis=1)
        # Not the very nearest, which may be an outlier of its own.
        rank = min(_FEWEST_PER_PROTOTYPE, to_others.shape[1]) - 1
        gap = np.quantile(np.partition(to_others, rank)[:, rank], 0.05)
        within = distances[np.ix_(rows[:: len(rows) // 32 + 1], rows)]
        return float(gap / np.median(within[within > 0]))

    def describe(
        self,
        members: Sequence[Tensor],
        names: Sequence[ProductName],
        features: Features,
        scaler: Scaler,
    ) -> Products:
        """The part that recognises products, from the scaled `features` of each one's `members`."""
        prototypes = [self._prototypes(own) for own in members]
        reaches = []
        for at, own in enumerate(prototypes):
            furthest = torch.cdist(members[at], own).amin(1).square().quantile(0.98)
            others = prototypes[:at] + prototypes[at + 1 :]
            gaps = [float(torch.cdist(own, other).min()) ** 2 for other in others]
            least = self.least_reach * min(gaps, default=math.inf)
            reaches.append(max(self.reach * float(furthest), least) + 1e-12)
        owners = np.repeat(np.arange(len(members)), [len(own) for own in prototypes])
        return Products(
            names=tuple(names),
            features=features,
            scaler=scaler,
            prototypes=torch.cat(prototypes),
            owners=torch.from_numpy(owners),
            reaches=torch.from_numpy(np.array(reaches)),
        )

    def _prototypes(self, vectors: Tensor) -> Tensor:
        count = min(len(vectors) // self.samples_per_prototype, self.most_prototypes)
        tree = ward(squareform(_distances(vectors), checks=False))
        labels = fcluster(tree, max(count, 1), "maxclust")
        clusters = [vectors[labels == label] for label in np.unique(labels)]
        large = [own for own in clusters if len(own.unique(dim=0)) >= _FEWEST_PER_PROTOTYPE]
        return torch.stack([own.mean(0) for own in large or [vectors]])


def _distances(vectors: Tensor) -> np.ndarray:
    centred = (vectors - vectors.mean(0)).double()
    return squared_distances(centred, centred).clamp(min=0).fill_diagonal_(0).sqrt().numpy()


def _cuts(tree: np.ndarray, most: int) -> list[list[np.ndarray]]:
    """The rows of each cluster, where a linkage `tree` is cut into 2 clusters, 3, and so on."""
    n = len(tree) + 1
    members = [[row] for row in range(n)]
    children = tree[:, :2].astype(int).tolist()
    for left, right in children:
        members.append(members[left] + members[right])
    clusters, cuts = {2 * n - 2: np.arange(n)}, []
    for node in range(2 * n - 2, max(2 * n - 1 - most, n - 1), -1):
        del clusters[node]
        clusters.update({child: np.sort(members[child]) for child in children[node - n]})
        cuts.append(list(clusters.values()))
    return cuts
