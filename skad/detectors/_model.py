"""A fitted pipeline from input to errors, run in chunks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skad.detectors._features import Extractor
from skad.inputs import InputFormat, Rows, Samples, read_chunks
from skad.nn import Autoencoder, Scorer


@dataclass
class Model:
    """Everything that training produced."""

    form: InputFormat
    network: Autoencoder  # as trained, for a warm start; `scorer` has a folded copy
    scorer: Scorer
    trained: np.ndarray  # sorted fingerprints of the rows it has trained on
    user_backbone: torch.nn.Module | None = None
    extractor: Extractor | None = None

    @property
    def device(self) -> torch.device:
        return self.scorer.scaler.mean.device

    def features(self, batch: Tensor) -> Tensor:
        return self.extractor(batch, self.device) if self.extractor else batch.to(self.device)


def in_chunks(
    function: Callable[[Tensor], Tensor],
    samples: Samples,
    device: torch.device,
    rows: Rows | None = None,
    progress: str | None = None,
) -> np.ndarray:
    """`function` of each chunk of `samples`, joined."""
    rows = np.arange(len(samples)) if rows is None else rows
    joined, at = np.empty(0), 0
    with torch.inference_mode(), torch.autocast(device.type, enabled=False):
        for batch in read_chunks(samples, rows, progress):
            result = function(batch).numpy(force=True)
            if at == 0:
                joined = np.empty((len(rows), *result.shape[1:]), result.dtype)
            joined[at : at + len(result)] = result
            at += len(result)
    return joined
