"""The one pass that `fit` makes over its input."""

import functools
import hashlib
import operator
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skad.detectors._features import Extractor
from skad.detectors._parameters import Parameters
from skad.detectors._plan import image_size
from skad.detectors.fitting._fingerprints import fingerprints
from skad.inputs import (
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
from skad.training import Team


class Intake(ExitStack):
    """Reads this process's share of `rows`. What is costly to make again is kept in a spool.

    Attributes
    ----------
    form : the input's format: `known`, or else learned here
    samples : the share; after `extract`, its features
    prints : a fingerprint of each of all the rows
    digest : a hash of all the data, if a checkpoint needs one
    """

    def __init__(self, params: Parameters, team: Team) -> None:
        super().__init__()
        self.params, self.team = params, team

    def read(self, source: Any, rows: Rows, known: InputFormat | None) -> None:
        rows = rows[self.team.share]
        self.form = known or self._learn_format(source, rows)
        self.samples: Samples = Subset(samples_in(source, self.form), rows)
        spool = self._spool() if self.samples.is_costly else None
        ranges, digest = [], hashlib.sha256()
        # Filled in place: small arrays that outlive large ones would fragment the heap.
        prints, at = np.empty(len(rows), np.uint32), 0
        with self.team.failing_together():
            for batch in self._chunks(None if spool is None else "Reading"):
                if not self.form.is_table:
                    ranges.append(ValueRange.of(batch))
                prints[at : at + len(batch)] = fingerprints(batch)
                at += len(batch)
                if self.params.checkpoint_dir is not None:
                    digest.update(batch.movedim(1, -1).double().contiguous().numpy().data)
                if spool is not None:
                    spool.append(batch)
        if ranges and not known:
            shares = self.team.gather(functools.reduce(operator.or_, ranges))
            self.form = self.form.with_values(functools.reduce(operator.or_, shares))
        self.samples = self.samples if spool is None else spool
        self.prints = self.team.interleave(prints)
        self.digest = self.team.gather(digest.hexdigest())

    def extract(self, extractor: Extractor, device: torch.device) -> None:
        features = self._spool()
        for batch in self._chunks("Extracting features", device):
            features.append(extractor(batch, device))
        self.samples = features

    def _learn_format(self, source: Any, rows: Rows) -> InputFormat:
        if isinstance(source, Pictures):
            with self.team.failing_together():
                headers = source.survey(rows, self.params.image_shape)
            shares = self.team.gather(headers)
            form = InputFormat.of_headers([header for share in shares for header in share])
        else:
            form = InputFormat.of_array(source, self.params.image_shape)
        if not form.is_table:
            return replace(form, size=image_size(self.params, form.shape[1:]))
        if self.params.backbone is not None:
            raise ValueError("A backbone needs images. For flat images, pass image_shape.")
        return form

    def _chunks(self, title: str | None, device: torch.device | None = None) -> Iterator[Tensor]:
        shown = self.params.verbose and self.team.rank == 0
        rows = np.arange(len(self.samples))
        return read_chunks(self.samples, rows, title if shown else None, device)

    def _spool(self) -> Spool:
        return self.enter_context(closing(Spool()))
