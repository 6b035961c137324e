"""What a fit produces, and running it over an input in chunks."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skad.inputs import InputFormat, Samples, read_chunks
from skad.nn import Ensemble
from skad.scoring import Formula, Measurements, OneRowScorer, Scorer, View
from skad.splitting import fingerprints, were_trained_on

ViewMethod = Callable[[View, Tensor, Tensor | None], Tensor]


@dataclass
class Model:
    """A fitted detector without its threshold.

    Attributes
    ----------
    form : InputFormat
    scorer : Scorer
    fitted_with : dict
        The parameters that define its networks and its score, as `defining_parameters` gives them.
    trained : ndarray
        The sorted fingerprints of the samples that it has trained on.
    user_backbone : torch.nn.Module, optional
        The module that was the `backbone` parameter.
    """

    form: InputFormat
    scorer: Scorer
    fitted_with: dict[str, object]
    trained: np.ndarray
    user_backbone: torch.nn.Module | None = None

    @property
    def device(self) -> torch.device:
        return self.scorer.main_view.device

    @functools.cached_property
    def ensemble(self) -> Ensemble:
        """The networks as they were trained, from the main view's on."""
        return Ensemble([view.network for view in self.scorer.views.values()]).eval()

    @functools.cached_property
    def score_one_row(self) -> OneRowScorer | None:
        return OneRowScorer.of(self.scorer)

    @functools.cached_property
    def formula(self) -> Formula:
        """On the CPU, where measurements are kept."""
        return self.scorer.formula.to(torch.device("cpu"))

    def by_main_view(self, method: ViewMethod, x: Tensor) -> Tensor:
        """A `method` of the main view, on a batch of the input."""
        view, extractor = self.scorer.main_view, self.scorer.extractor
        batch = extractor(x, [view.parts.features.backbone])
        return method(view, view.parts.features(batch), batch.inside)

    def run[T](
        self, function: Callable[[Tensor], T], samples: Samples, verbose: int = 0
    ) -> Iterator[T]:
        """`function` of each chunk of `samples`."""
        title = "Scoring" if verbose and len(samples) > 256 else None
        device = self.device
        for batch in read_chunks(samples, np.arange(len(samples)), title, device):
            with torch.inference_mode(), torch.autocast(device.type, enabled=False):
                result = function(batch.to(device))
            yield result

    def apply(
        self, function: Callable[[Tensor], Tensor], samples: Samples, verbose: int = 0
    ) -> np.ndarray:
        """As `run`, into one array, without ever holding all the pieces beside it."""
        whole, at = np.empty(0), 0
        for piece in self.run(function, samples, verbose):
            values = piece.numpy(force=True)
            if at == 0:
                whole = np.empty((len(samples), *values.shape[1:]), values.dtype)
            whole[at : at + len(values)] = values
            at += len(values)
        return whole

    def measure(self, samples: Samples, verbose: int) -> tuple[Measurements, np.ndarray]:
        """The measurements, with the heat maps' peaks; and which samples were trained on."""

        prints = []

        def measure(x: Tensor) -> Measurements:
            prints.extend(fingerprints(x.cpu()).tolist())
            features = self.scorer.extractor.extract(x, self.scorer.features)
            return self.scorer.measure(features, with_heat=True).with_peaks()

        found = Measurements.concatenate(self.run(measure, samples, verbose))
        return found, self.has_trained_on(np.array(prints, np.uint32))

    def has_trained_on(self, prints: np.ndarray) -> np.ndarray:
        return were_trained_on(prints, self.trained, may_recur=self.form.is_table)
