"""Getting batches onto the device."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Generator, Tensor

from skad.inputs import Rows, Samples, chunks
from skad.nn import Scaler
from skad.training._noise import Noise

_RESIDENT_CPU_BYTES = 2**25


class Feed:
    """Scaled float32 samples. They stay on the device if they fit, else are made by the batch."""

    def __init__(self, samples: Samples, scaler: Scaler, device: torch.device) -> None:
        self._samples, self._scaler, self.device = samples, scaler, device
        self._resident: Tensor | None = None
        self.example = self._load(np.arange(1))
        room = torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else 0
        if len(samples) * self.example.nbytes <= max(room, _RESIDENT_CPU_BYTES):
            shape = self.example.movedim(1, -1).shape[1:]
            self._resident = self.example.new_empty((len(samples), *shape))
            for rows in chunks(np.arange(len(samples)), shape):
                self._resident[rows[0] : rows[-1] + 1] = self._load(rows).movedim(1, -1)

    def batches(self, rows: Rows, count: int) -> Iterator[Tensor]:
        """`rows`, in `count` batches whose sizes differ by one at most."""
        if self._resident is not None:
            for part in torch.from_numpy(rows).to(self.device).tensor_split(count):
                yield self._resident.index_select(0, part).movedim(-1, 1)
        elif self.device.type != "cuda":
            yield from map(self._load, np.array_split(rows, count))
        else:
            first, *later = np.array_split(rows, count)
            with ThreadPoolExecutor(1) as reader:
                ahead = reader.submit(self._pinned, first)
                for following in later:
                    batch, ahead = ahead.result(), reader.submit(self._pinned, following)
                    yield self._scale(batch)
                yield self._scale(ahead.result())

    def _pinned(self, rows: Rows) -> Tensor:
        return self._samples.read(rows).pin_memory()

    def _load(self, rows: Rows) -> Tensor:
        return self._scale(self._samples.read(rows))

    def _scale(self, batch: Tensor) -> Tensor:
        return self._scaler(batch.to(self.device, non_blocking=self.device.type == "cuda")).float()


class Batches:
    """An epoch of `(input, target)` pairs. skorch takes this as both data set and loader."""

    def __init__(self, feed: Feed, rows: Rows, count: int, noise: float = 0, seed: int = 0) -> None:
        self._feed, self._rows, self.count = feed, rows, count
        batch_size = math.ceil(len(rows) / max(count, 1))
        self._noise = Noise(noise, feed.example, batch_size, seed) if noise else None

    def __len__(self) -> int:
        return len(self._rows)

    def epoch(self, generator: Generator | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Shuffled and noisy with a `generator`; in order and clean without."""
        rows = self._rows
        if generator is not None:
            rows = rows[torch.randperm(len(rows), generator=generator, device="cpu").numpy()]
        for x in self._feed.batches(rows, self.count) if self.count else ():
            yield self._noise(x, generator) if self._noise and generator else x, x
