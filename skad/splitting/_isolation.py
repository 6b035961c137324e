"""Images that are like no others, such as a black frame or a wrong file."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skad.nn import squared_distances


@dataclass(frozen=True, kw_only=True)
class Isolation:
    """Finds the images that would upset the scaling of any network that trained on them.

    They are still scored, and count among the reference scores.

    Parameters
    ----------
    n_neighbours : int
        An image goes by its squared distance from the last of this many neighbours.
    least_ratio : float
        That must be this many times the upper quartile of such distances.
    least_distance : float
        And at least this, in the units of the summaries.
    most_share : float
        Of the images.
    n_compared : int
        Among how many images neighbours are sought.
    """

    n_neighbours: int
    least_ratio: float
    least_distance: float
    most_share: float
    n_compared: int

    def find(self, summaries: Tensor) -> np.ndarray:
        """A mask of the isolated images, among those of one product."""
        step = len(summaries) // self.n_compared + 1
        others = summaries[::step].unique(dim=0)  # copies lend each other no support
        rank = min(self.n_neighbours, len(others) // 3)
        if not rank:
            return np.zeros(len(summaries), bool)
        pieces = [
            squared_distances(piece, others).topk(rank + 1, largest=False).values[:, -1]
            for piece in summaries.split(1024)
        ]
        distances = torch.cat(pieces).numpy()
        usual, cap = np.quantile(distances, [0.75, 1 - self.most_share], method="lower")
        return distances > max(self.least_ratio * usual, self.least_distance, cap)
