"""Reading the input of a fit, once, into the features of each view."""

import functools
import hashlib
import math
import operator
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skad._parameters import Parameters
from skad.inputs import (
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
from skad.training._copies import fingerprints, recur_by_chance, thumbnails
from skad.training._device import runs_in_bfloat16
from skad.training._distributed import Processes
from skad.training._model import Model
from skad.training._turns import count_turns, turned
from skad.views import Extractor, Scorer, needs_value_range, pick_views, read_roi, with_working_size

_MOST_KEPT = 1000  # images whose every position goes to disk, at up to 5 MB each


class TrainingData(ExitStack):
    """This process's share of the input. What is costly to make again is kept in temporary files.

    Attributes
    ----------
    form : the input's format
    scorer : the extractor, and the views before they are fitted
    features : the share, as each view sees it
    turns : for each view, how many turned copies of the whole share follow it there
    prints, thumbnails : of all the rows
    rows_recur : whether two equal rows may be different samples, as with a few categories
    digest : a hash of all the data, if a checkpoint needs one
    """

    def __init__(self, params: Parameters, processes: Processes, device: torch.device) -> None:
        super().__init__()
        self.params, self.processes, self.device = params, processes, device

    def read(self, source: Any, rows: Rows, previous: Model | None) -> None:
        rows = rows[self.processes.share]
        self.form = previous.form if previous else self._learn_format(source, rows)
        samples: Samples = Subset(samples_in(source, self.form), rows)
        roi = previous.scorer.extractor.roi if previous else self.params.roi
        batches = self._survey(samples, roi, "Reading" if samples.is_costly else None)
        is_surveyed_first = needs_value_range(self.params, self.form)
        if is_surveyed_first:
            [samples] = self._keep(samples, ((batch, [batch]) for batch in batches))
            self._conclude_survey(previous)
            batches = self._chunks(samples, "Extracting features")
        self._choose(previous)
        self.features = self._extract(samples, batches)
        if not is_surveyed_first:
            self._conclude_survey(previous)
        self._samples, self.turns = samples, [0] * len(self.features)
        self.rows_recur = self.form.is_table and recur_by_chance(self.thumbnails)
        names = getattr(self.params, "feature_names_in_", None)
        self.features[0] = self.scorer.views[0].screen(self.features[0], rows, names)

    def _learn_format(self, source: Any, rows: Rows) -> InputFormat:
        if isinstance(source, Pictures):
            with self.processes.failing_together():
                headers = source.survey(rows, self.params.image_shape)
            shares = self.processes.gather(headers)
            form = InputFormat.of_headers([header for share in shares for header in share])
        else:
            form = InputFormat.of_array(source, self.params.image_shape)
        return with_working_size(self.params, form)

    def _choose(self, previous: Model | None) -> None:
        if previous:
            views = [replace(view) for view in previous.scorer.views]
            self.scorer = Scorer(previous.scorer.extractor.copy(), views)
        else:
            self.scorer = pick_views(self.params, self.form)
        extractor = self.scorer.extractor.to(self.device)
        extractor.precision = extractor.precision if previous else self.params.precision
        extractor.use_bfloat16(runs_in_bfloat16(extractor, self.device))
        extractor.cache_in(self.params.memory)

    @torch.no_grad()
    def _extract(self, samples: Samples, batches: Iterable[Tensor]) -> list[Samples]:
        """Each view's features. Of many images, those by position are made only when read."""
        views = self.scorer.views
        is_many = len(samples) > _MOST_KEPT and not self.params.contamination
        at_once = [at for at, view in enumerate(views) if not (is_many and view.is_local)]
        if self.scorer.extractor.backbones:
            batches = (batch.to(self.device) for batch in batches)
        made = ((batch, self.scorer.features(batch, at_once)) for batch in batches)
        kept = dict(zip(at_once, self._keep(samples, made), strict=True))
        for at, view in enumerate(views):
            if at not in kept:
                kept[at] = Computed(samples, functools.partial(self._features_of, at))
            view.shape = kept[at].shape
        return [kept[at] for at in range(len(views))]

    def _keep(self, samples: Samples, made: Iterable[tuple[Tensor, list[Tensor]]]) -> list[Samples]:
        """Spool each part that is `made` of the batches, unless it is a cheap batch itself."""
        kept: dict[int, Spool] = {}
        with self.processes.failing_together():
            for batch, parts in made:
                for at, part in enumerate(parts):
                    if samples.is_costly or part is not batch:
                        kept[at] = kept.get(at) or self.enter_context(closing(Spool()))
                        kept[at].append(part)
        return [kept.get(at, samples) for at in range(len(parts))]

    @torch.no_grad()
    def _features_of(self, view: int, batch: Tensor) -> Tensor:
        return self.scorer.features(batch.to(self.device), [view])[0].cpu()

    @torch.no_grad()
    def add_turns(self, training: np.ndarray) -> None:
        """Rotated copies for the local views, if the `training` images call for them."""
        local = [at for at, view in enumerate(self.scorer.views) if view.is_local]
        is_fixed = self.scorer.extractor.roi is not None  # a region means a fixed place
        if is_fixed or not local or len(training) > _MOST_KEPT:
            return
        count = count_turns(self.thumbnails[training], self._samples.shape[1:])
        self.turns = [count if at in local else 0 for at in range(len(self.features))]
        spools: list[Any] = [self.features[at] for at in local]
        with self.processes.failing_together():
            for turn in range(1, count + 1):
                for batch in self._chunks(self._samples, None):
                    images = turned(batch.to(self.device), 2 * math.pi * turn / (count + 1))
                    parts = self.scorer.features(images, local)
                    for spool, part in zip(spools, parts, strict=True):
                        spool.append(part)

    def _survey(self, samples: Samples, roi: Any, title: str | None) -> Iterator[Tensor]:
        """Yield the samples, and note on the way what is needed of the input itself."""
        blanking = Extractor(self.form, [], None if self.form.is_table else read_roi(roi))
        self._ranges, self._digest, at = [], hashlib.sha256(), 0
        # Filled in place: small arrays that outlive large ones would fragment the heap.
        self.prints = np.empty(len(samples), np.uint32)
        for batch in self._chunks(samples, title):
            sketches = thumbnails(blanking(batch)[0])
            if at == 0:
                self.thumbnails = np.empty((len(samples), sketches.shape[1]), np.float32)
            self.prints[at : at + len(batch)] = fingerprints(batch)
            self.thumbnails[at : at + len(batch)] = sketches
            at += len(batch)
            if not self.form.is_table:
                self._ranges.append(ValueRange.of(batch))
            if self.params.checkpoint_dir is not None:
                self._digest.update(batch.movedim(1, -1).double().contiguous().numpy().data)
            yield batch

    def _conclude_survey(self, previous: Model | None) -> None:
        gather, interleave = self.processes.gather, self.processes.interleave
        if self._ranges and not previous:
            shares = gather(functools.reduce(operator.or_, self._ranges))
            self.form = self.form.with_values(functools.reduce(operator.or_, shares))
        self.prints, self.thumbnails = interleave(self.prints), interleave(self.thumbnails)
        self.digest = gather(self._digest.hexdigest())

    def _chunks(self, samples: Samples, title: str | None) -> Iterator[Tensor]:
        shown = self.params.verbose and self.processes.rank == 0
        return read_chunks(samples, np.arange(len(samples)), title if shown else None, self.device)
