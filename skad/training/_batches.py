"""Getting batches onto the device."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Generator, Tensor

from skad.inputs import Rows, Samples, read_chunks
from skad.nn import Scaler
from skad.training._noise import Noise

_RESIDENT_CPU_BYTES = 2**25
_PIECE_VALUES = 2**19


class Feed:
    """Scaled rows. They stay on the device if they fit, and else are made by the batch."""

    def __init__(self, rows: Samples, scaler: Scaler, dtype: torch.dtype, n_samples: int) -> None:
        self._source, self._scaler, self.dtype = rows, scaler, dtype
        self.device = device = scaler.mean.device
        self.shape, self.rows_per_sample = rows.shape, len(rows) // n_samples
        self._resident: Tensor | None = None
        room = torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else 0
        if dtype.itemsize * len(rows) * math.prod(self.shape) <= max(room, _RESIDENT_CPU_BYTES):
            shape = (len(rows), *self.shape[1:], self.shape[0])
            self._resident, at = torch.empty(shape, dtype=dtype, device=device), 0
            for chunk in read_chunks(rows, np.arange(len(rows)), device=device):
                self._resident[at : at + len(chunk)] = self._scale(chunk).movedim(1, -1)
                at += len(chunk)

    def batches(self, parts: Sequence[Tensor]) -> Iterator[Tensor]:
        """A batch for each of `parts`, which are row numbers on the CPU."""
        if self._resident is not None:
            # One copy to the device for the whole epoch, since each would wait for it.
            for rows in torch.cat([*parts]).to(self.device).split(list(map(len, parts))):
                yield self._resident.index_select(0, rows).movedim(-1, 1)
        elif self.device.type == "cuda":
            yield from map(self._scale, self._prefetched(parts))
        else:
            yield from (self._scale(self._source.read(part.numpy())) for part in parts)

    def _prefetched(self, parts: Sequence[Tensor]) -> Iterator[Tensor]:
        """Reads each batch into pinned memory while the card works on the one before."""
        with ThreadPoolExecutor(1) as reader:
            ahead = None
            for part in parts:
                ready = ahead
                ahead = reader.submit(
                    lambda rows: self._source.read(rows).pin_memory(), part.numpy()
                )
                if ready:
                    yield ready.result()
            if ahead:
                yield ahead.result()

    def _scale(self, batch: Tensor) -> Tensor:
        if self.device.type != "cpu":
            batch = batch.to(self.device, non_blocking=self.device.type == "cuda")
            return self._scaler(batch).to(self.dtype)
        # In pieces that stay in the cache: large temporaries cost more than the arithmetic.
        scaled = torch.empty_like(batch, dtype=self.dtype)
        step = max(1, _PIECE_VALUES // math.prod(self.shape))
        for piece, target in zip(batch.split(step), scaled.split(step), strict=True):
            target.copy_(self._scaler(piece))
        return scaled


class Batches:
    """An epoch of `(input, target)` pairs. skorch takes this as both data set and loader."""

    def __init__(self, feed: Feed, rows: Rows, count: int, noise: float = 0, seed: int = 0) -> None:
        self._feed, self._rows, self.count = feed, torch.from_numpy(rows), count
        self._size = math.ceil(len(rows) / max(count, 1)) * feed.rows_per_sample
        self._noise = (
            Noise(noise, feed.shape, self._size, seed, feed.device, feed.dtype) if noise else None
        )

    def __len__(self) -> int:
        return len(self._rows)

    def epoch(self, generator: Generator | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Shuffled and noisy with a `generator`; the same and clean each time without."""
        for x in self._feed.batches(self._parts(generator)) if self.count else ():
            yield self._noise(x, generator) if self._noise and generator else x, x

    def _parts(self, generator: Generator | None) -> Sequence[Tensor]:
        rows = self._rows
        if generator is not None:
            rows = rows[torch.randperm(len(rows), generator=generator, device="cpu")]
        return rows.tensor_split(self.count)  # even sizes, so no last batch of one


class PositionBatches(Batches):
    """Positions drawn from all images at once. Those of one image are too alike to learn from."""

    def _parts(self, generator: Generator | None) -> Sequence[Tensor]:
        generator, per_image = generator or Generator().manual_seed(0), self._feed.rows_per_sample
        shape = (self.count, self._size)
        draws = torch.randint(len(self) * per_image, shape, generator=generator, device="cpu")
        return (self._rows[draws // per_image] * per_image + draws % per_image).unbind()
