"""The features that a part learns from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skad.features._roi import positions_inside
from skad.inputs import InputFormat, Rows, Samples, read_chunks


@dataclass(frozen=True)
class TrainingSet:
    """One kind of features, of the samples that a part may learn from. They are read on the CPU.

    Attributes
    ----------
    samples : Samples
    form : InputFormat
        Of the detector's input.
    inside : Tensor or None
        Ones at the pixels in the region of interest.
    device : torch.device
        Where the fitted parts compute.
    seed : int
        For every random choice.
    """

    samples: Samples
    form: InputFormat
    inside: Tensor | None
    device: torch.device
    seed: int

    def __len__(self) -> int:
        return len(self.samples)

    def some_rows(self, most: int) -> Rows:
        """At most `most` rows, in order. At random, since a stride could fall on a period."""
        if len(self) <= most:
            return np.arange(len(self))
        rng = np.random.default_rng(self.seed)
        return np.sort(rng.choice(len(self), most, replace=False))

    def chunks(self, most: int) -> Iterator[Tensor]:
        """At most `most` samples, in pieces."""
        return read_chunks(self.samples, self.some_rows(most))

    def sample(self, most: int) -> Tensor:
        """At most `most` samples, as one tensor."""
        return self.samples.read(self.some_rows(most))

    def positions(self, count: int, n_images: int) -> Tensor:
        """About `count` positions in the region of interest, as rows, from at most `n_images`."""
        grid = self.samples.shape[1:]
        usable = np.arange(math.prod(grid))
        if self.inside is not None:
            usable = np.flatnonzero(positions_inside(self.inside.cpu(), grid))
        each = min(math.ceil(count / min(len(self), n_images)), len(usable))
        rng = np.random.default_rng(self.seed)
        drawn = []
        for chunk in self.chunks(n_images):
            for image in chunk.movedim(1, -1).flatten(1, 2):
                drawn.append(image[rng.choice(usable, each, replace=False)])
        return torch.cat(drawn)
