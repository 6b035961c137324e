"""Reading the input of a fit, once, into the features that its parts learn from."""

import functools
import hashlib
import math
import operator
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skad._parameters import Parameters
from skad._warn import warn
from skad.choosing import working_size
from skad.features import Extractor, Features, TrainingSet, rotated
from skad.inputs import (
    Chained,
    Computed,
    InputFormat,
    Pictures,
    Rows,
    Samples,
    Spool,
    Subset,
    ValueRange,
    read_chunks,
    samples_in,
)
from skad.splitting import fingerprints
from skad.training._distributed import Processes


@dataclass(frozen=True)
class Survey:
    """The samples of a fit, and what one pass over them shows.

    Attributes
    ----------
    samples : Samples
        Quick to read. The `n_normal` normal ones come first, and then any known anomalies.
    n_normal : int
    form : InputFormat
        With the range of the images' values.
    fingerprints : ndarray
        Of the normal samples.
    digest : str
        A hash of all the values, if a checkpoint needs one.
    """

    samples: Samples
    n_normal: int
    form: InputFormat
    fingerprints: np.ndarray
    digest: str


@dataclass(frozen=True)
class FeatureStore:
    """The features of the samples of a fit.

    Attributes
    ----------
    features : dict of Samples
        By name. The rows of any augmented copies follow, copy by copy.
    n_samples, n_normal : int
        The normal samples come first, and then any known anomalies.
    """

    features: dict[str, Samples]
    n_samples: int
    n_normal: int
    form: InputFormat
    extractor: Extractor
    device: torch.device

    def training_set(
        self, name: str, rows: Rows, seed: int, augmented: bool = False
    ) -> TrainingSet:
        """The features of `rows`; if `augmented`, with those of their copies."""
        samples = self.features[name]
        if augmented:
            rows = np.add.outer(rows, np.arange(0, len(samples), self.n_samples)).ravel()
        return TrainingSet(
            Subset(samples, rows), self.form, self.extractor.inside, self.device, seed
        )


class Reader(ExitStack):
    """Decodes and extracts, each process its share. What is costly goes to temporary files."""

    def __init__(self, params: Parameters, processes: Processes, device: torch.device) -> None:
        super().__init__()
        self.params = params
        self.processes = processes
        self.device = device
        for kind in ("cpu", device.type):  # the caller's would round the scaling and the errors
            self.enter_context(torch.autocast(kind, enabled=False))

    def learn_format(self, source: Any, rows: Rows) -> InputFormat:
        """The form of `rows` of `source`, with the size that its images are brought to."""
        params = self.params
        if isinstance(source, Pictures):
            with self.processes.failing_together():
                headers = source.survey(rows[self.processes.share], params.image_shape)
            shares = self.processes.gather(headers)
            form = InputFormat.of_headers([header for share in shares for header in share])
        else:
            form = InputFormat.of_array(source, params.image_shape)
        if not form.is_table:
            return replace(form, size=_image_size(params, (form.shape[1], form.shape[2])))
        if params.backbone is not None:
            raise ValueError("A backbone needs images. For flat images, pass image_shape.")
        return form

    def survey(self, source: Any, normal: Rows, anomalies: Rows, form: InputFormat) -> Survey:
        """Read some rows of `source`. Without one, `form` gets the range of the `normal` ones."""
        survey = self._survey(source, normal, form)
        if not len(anomalies):
            return survey
        others = self._survey(source, anomalies, survey.form)
        samples = Chained(survey.samples, others.samples)
        return replace(survey, samples=samples, digest=survey.digest + others.digest)

    def _survey(self, source: Any, rows: Rows, form: InputFormat) -> Survey:
        samples: Samples = Subset(samples_in(source, form), rows)
        ranges, digest = [], hashlib.sha256()

        def look_at(batch: Tensor) -> dict[str, Tensor]:
            if not (form.is_table or form.values):
                ranges.append(ValueRange.of(batch))
            if self.params.checkpoint_dir is not None:
                digest.update(batch.movedim(1, -1).double().contiguous().numpy().data)
            prints = torch.from_numpy(fingerprints(batch).astype(np.int64))
            return {"samples": batch, "fingerprints": prints[:, None]}

        kept = self._map(look_at, samples, "Reading" if samples.is_costly else None)
        if ranges:
            shares = self.processes.gather(functools.reduce(operator.or_, ranges))
            form = form.with_values(functools.reduce(operator.or_, shares))
        prints = kept["fingerprints"].read(np.arange(len(rows)))[:, 0].numpy().astype(np.uint32)
        digests = self.processes.gather(digest.hexdigest())
        return Survey(kept["samples"], len(rows), form, prints, "".join(digests))

    @torch.no_grad()
    def extract(
        self,
        survey: Survey,
        extractor: Extractor,
        stored: Mapping[str, Features],
        on_demand: Mapping[str, Features],
    ) -> FeatureStore:
        """The `stored` features of all the samples. Those `on_demand` are made when read."""
        features = dict.fromkeys(stored, survey.samples)
        if not survey.form.is_table:
            extract = functools.partial(self._extract, extractor, stored)
            title = "Extracting features" if extractor.backbones else None
            features = self._map(extract, survey.samples, title)
        for name, part in on_demand.items():
            features[name] = Computed(survey.samples, self._extraction_of(extractor, part))
        return FeatureStore(
            features, len(survey.samples), survey.n_normal, survey.form, extractor, self.device
        )

    @torch.no_grad()
    def add_rotations(
        self,
        store: FeatureStore,
        survey: Survey,
        parts: Mapping[str, Features],
        angles: list[float],
    ) -> None:
        """Append the features of rotated copies of all the images to those named in `parts`."""
        for angle in angles:
            for batch in read_chunks(survey.samples, np.arange(store.n_samples)):
                copies = self._extract(store.extractor, parts, rotated(batch, angle))
                for name, values in copies.items():
                    spool = store.features[name]
                    assert isinstance(spool, Spool)
                    spool.append(values)

    def _extract(
        self, extractor: Extractor, parts: Mapping[str, Features], batch: Tensor
    ) -> dict[str, Tensor]:
        return extractor.extract(batch.to(self.device) if extractor.backbones else batch, parts)

    def _extraction_of(self, extractor: Extractor, part: Features) -> Callable[[Tensor], Tensor]:
        @torch.no_grad()
        def extract(batch: Tensor) -> Tensor:
            return self._extract(extractor, {"": part}, batch)[""].cpu()

        return extract

    def _map(
        self, function: Callable[[Tensor], dict[str, Tensor]], samples: Samples, title: str | None
    ) -> dict[str, Samples]:
        """Keep each result of `function` over all `samples`, unless it is a cheap batch itself."""
        spools: dict[str, Spool] = {}
        is_shared = self.processes.size > 1 and len(samples) >= self.processes.size
        rows = np.arange(len(samples))[self.processes.share if is_shared else slice(None)]
        is_shown = self.params.verbose and self.processes.rank == 0
        with self.processes.failing_together():
            for batch in read_chunks(samples, rows, title if is_shown else None, self.device):
                results = function(batch)
                for name, values in results.items():
                    if samples.is_costly or values is not batch:
                        if name not in spools:
                            spools[name] = self._new_spool()
                        spools[name].append(values)
        if is_shared:
            spools = {name: self._exchanged(own, len(samples)) for name, own in spools.items()}
        return {name: spools.get(name, samples) for name in results}

    def _exchanged(self, own: Spool, n_samples: int) -> Spool:
        """All the processes' shares, in the order of the rows."""
        whole = self._new_spool()
        for chunk in self.processes.exchange(own, n_samples):
            whole.append(chunk)
        own.close()
        return whole

    def _new_spool(self) -> Spool:
        return self.enter_context(closing(Spool()))


def _image_size(params: Parameters, native: tuple[int, int]) -> tuple[int, int]:
    given = params.image_size
    if not isinstance(given, str):
        height, width = given if isinstance(given, tuple | list) else (given, given)
        return int(height), int(width)
    size = working_size(params, native)
    reduction = math.sqrt(math.prod(native) / math.prod(size))
    if reduction > 4 and not params.preset:
        warn(
            f"Images of {native[0]}×{native[1]} are reduced to {size[0]}×{size[1]}, so defects "
            f"under about {round(2 * reduction)} pixels across may be lost. To keep them, set "
            f"image_size={native}; time grows with the area."
        )
    return size
