"""A fitted pipeline from input to errors, run in chunks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skad.detectors._features import Extractor
from skad.inputs import InputFormat, Rows, Samples, UnreadableImageError, read_chunks, samples_in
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

    def apply(
        self,
        function: Callable[[Tensor], Tensor],
        source: Any,
        verbose: int = 0,
        on_unreadable: Callable[[int, UnreadableImageError], None] | None = None,
    ) -> np.ndarray:
        """`function` of the features of an opened input."""
        samples, device = samples_in(source, self.form, on_unreadable), self.device
        extract = self.extractor or Tensor.to
        progress = "Scoring" if verbose and len(samples) > 256 else None
        return in_chunks(lambda x: function(extract(x, device)), samples, device, None, progress)

    def errors(
        self,
        source: Any,
        verbose: int = 0,
        on_unreadable: Callable[[UnreadableImageError], None] | None = None,
    ) -> np.ndarray:
        """The score of each sample; NaN for those that were passed to `on_unreadable`."""
        unreadable = []

        def report(row: int, error: UnreadableImageError) -> None:
            assert on_unreadable is not None
            on_unreadable(error)
            unreadable.append(row)

        errors = self.apply(
            lambda x: self.scorer(x).score, source, verbose, on_unreadable and report
        )
        errors = errors.astype(float, copy=False)
        errors[unreadable] = np.nan
        return errors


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
        for batch in read_chunks(samples, rows, progress, device):
            result = function(batch).numpy(force=True)
            if at == 0:
                joined = np.empty((len(rows), *result.shape[1:]), result.dtype)
            joined[at : at + len(result)] = result
            at += len(result)
    return joined
