"""What a fit produces, and running it over an input in chunks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skad.inputs import InputFormat, Rows, Samples, read_chunks
from skad.nn import Ensemble
from skad.training._copies import among, fingerprints
from skad.views import Scorer


@dataclass
class Model:
    form: InputFormat
    network: Ensemble  # as trained, for a warm start; `scorer` has a folded copy
    scorer: Scorer
    structure: dict[str, Any]  # the parameters that a warm start cannot change
    trained: np.ndarray  # sorted fingerprints of the rows it has trained on
    rows_recur: bool = False  # as in a table of a few categories: an equal row may still be new
    user_backbone: torch.nn.Module | None = None

    def __post_init__(self) -> None:
        self.first_view = self.scorer.views[0]  # a module's attributes are slow to look up

    @property
    def device(self) -> torch.device:
        return self.first_view.scaler.mean.device

    def run(
        self, function: Callable[[Tensor], Any], samples: Samples, verbose: int = 0
    ) -> Iterator:
        """`function` of each chunk of `samples`."""
        progress, device = "Scoring" if verbose and len(samples) > 256 else None, self.device
        for batch in read_chunks(samples, np.arange(len(samples)), progress, device):
            with torch.inference_mode(), torch.autocast(device.type, enabled=False):
                result = function(batch.to(device))
            yield result

    def apply(
        self, function: Callable[[Tensor], Tensor], samples: Samples, verbose: int = 0
    ) -> np.ndarray:
        return joined(self.run(function, samples, verbose), len(samples))

    def measure(self, samples: Samples, verbose: int) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's score and heat map's peak; and whether it has been trained on."""

        def measure(x: Tensor) -> Tensor:
            prints = torch.from_numpy(fingerprints(x.cpu()).astype(float))
            return torch.column_stack([self.scorer.measure(self.scorer.features(x)).cpu(), prints])

        results = self.apply(measure, samples, verbose)
        return results[:, :2], self.has_trained_on(results[:, 2].astype(np.uint32))

    def has_trained_on(self, prints: Rows) -> np.ndarray:
        if not self.rows_recur:
            return np.isin(prints, self.trained)
        known = among(prints, self.trained)
        return known & (known.mean() > 0.85)  # only nearly all at once cannot be chance


def joined(parts: Iterator[Tensor], length: int) -> np.ndarray:
    """As `np.concatenate`, without holding all the parts."""
    whole, at = np.empty(0), 0
    for part in parts:
        values = part.numpy(force=True)
        if at == 0:
            whole = np.empty((length, *values.shape[1:]), values.dtype)
        whole[at : at + len(values)] = values
        at += len(values)
    return whole
