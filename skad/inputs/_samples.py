"""Batches of numbers, by row, wherever they are kept."""

import math
import tempfile
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

Rows = np.ndarray  # integer positions

_TORCH_READY = (np.uint8, np.float32, np.float64)


class Samples(Protocol):
    shape: tuple[int, ...]  # of one sample as it is read
    is_costly: bool  # to read: it has to be decoded or resized

    def __len__(self) -> int: ...

    def read(self, rows: Rows) -> Tensor:
        """`(n, features)` or `(n, channels, height, width)`; read-only, in any real dtype."""


class ArraySamples:
    """A table, or `(n, height, width, channels)` images. Nothing is converted until it is read."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.is_costly = array, array.shape[1:], False

    def __len__(self) -> int:
        return len(self.array)

    def read(self, rows: Rows) -> Tensor:
        return to_tensor(self.array[rows])


class Subset:
    """Some rows of other samples."""

    def __init__(self, samples: Samples, rows: Rows) -> None:
        self.samples, self.rows = samples, rows
        self.shape, self.is_costly = samples.shape, samples.is_costly

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, rows: Rows) -> Tensor:
        return self.samples.read(self.rows[rows])


class Spool:
    """Samples that were costly to make, in a temporary file, so that memory stays flat."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (lives until `close`)
        self._length = 0
        self.shape: tuple[int, ...] = ()
        self.is_costly = False

    def __len__(self) -> int:
        return self._length

    def append(self, batch: Tensor) -> None:
        self.shape = tuple(batch.shape[1:])
        batch = batch.movedim(1, -1).cpu().contiguous()
        self._shape, self._dtype = batch.shape[1:], batch.dtype
        self._file.write(batch.view(torch.uint8).numpy().data)
        self._length += len(batch)

    def read(self, rows: Rows) -> Tensor:
        batch = torch.empty((len(rows), *self._shape), dtype=self._dtype, device="cpu")
        for row, target in zip(rows, batch.view(torch.uint8).numpy(), strict=True):
            self._file.seek(int(row) * target.nbytes)
            self._file.readinto(target.data)
        return batch.movedim(-1, 1)

    def close(self) -> None:
        self._file.close()


def to_tensor(batch: np.ndarray) -> Tensor:
    """Channels move to torch's axis but stay last in memory, where convolutions want them."""
    dtype = batch.dtype if batch.dtype in _TORCH_READY else np.float32
    tensor = torch.from_numpy(np.require(batch, dtype, ["C", "W", "E"]))
    return tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor


def chunks(rows: Rows, shape: tuple[int, ...], values: int = 2**20) -> Iterator[Rows]:
    """Split `rows` into pieces of about `values` numbers, for samples of `shape`."""
    step = max(1, min(values // math.prod(shape), 2048))
    return (rows[start : start + step] for start in range(0, len(rows), step))
