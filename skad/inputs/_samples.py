"""Batches of numbers, by row, wherever they are kept."""

import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

Rows = np.ndarray  # integer positions

_CHUNK_VALUES, _CHUNK_ROWS = 2**20, 2048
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


class TensorSamples:
    """Rows that are a tensor already, in any of torch's dtypes."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.is_costly = tensor, tuple(tensor.shape[1:]), False

    def __len__(self) -> int:
        return len(self.tensor)

    def read(self, rows: Rows) -> Tensor:
        return self.tensor.index_select(0, torch.from_numpy(rows))


class Subset:
    """Some rows of other samples."""

    def __init__(self, samples: Samples, rows: Rows) -> None:
        self.samples, self.rows = samples, rows
        self.shape, self.is_costly = samples.shape, samples.is_costly

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, rows: Rows) -> Tensor:
        return self.samples.read(self.rows[rows])


class Chained:
    """The rows of some samples, and then those of others of the same shape."""

    def __init__(self, first: Samples, second: Samples) -> None:
        self.first, self.second = first, second
        self.shape, self.is_costly = first.shape, first.is_costly or second.is_costly

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def read(self, rows: Rows) -> Tensor:
        is_first = rows < len(self.first)
        if is_first.all():
            return self.first.read(rows)
        later = self.second.read(rows[~is_first] - len(self.first))
        if not is_first.any():
            return later
        batch = torch.cat([self.first.read(rows[is_first]), later])
        return batch[np.argsort(np.argsort(~is_first, kind="stable"))]


class Computed:
    """A function of other samples, which runs each time that they are read."""

    def __init__(self, samples: Samples, function: Callable[[Tensor], Tensor]) -> None:
        self.samples, self.function, self.is_costly = samples, function, False
        self.shape = tuple(self.read(np.arange(1)).shape[1:])

    def __len__(self) -> int:
        return len(self.samples)

    def read(self, rows: Rows) -> Tensor:
        return self.function(self.samples.read(rows))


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
        self._dtype = batch.dtype
        try:
            self._file.seek(0, os.SEEK_END)
            self._file.write(batch.view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            reason = f"{error.strerror}. fit keeps its samples here; set TMPDIR to another folder"
            raise OSError(error.errno, reason, tempfile.gettempdir()) from error
        self._length += len(batch)

    def read(self, rows: Rows) -> Tensor:
        shape = (len(rows), *self.shape[1:], self.shape[0])
        batch = torch.empty(shape, dtype=self._dtype, device="cpu")
        memory, file = batch.view(torch.uint8).numpy().data.cast("B"), self._file.raw
        size = batch[0].nbytes
        for at, row in enumerate(rows.tolist()):
            file.seek(row * size)
            file.readinto(memory[at * size : (at + 1) * size])
        return batch.movedim(-1, 1)

    def close(self) -> None:
        with suppress(OSError):  # closing tries again to write what did not fit
            self._file.close()


def to_tensor(batch: np.ndarray) -> Tensor:
    """Channels move to torch's axis but stay last in memory, where convolutions want them."""
    wide_enough = np.float64 if batch.ndim == 2 else np.float32  # a column may hold timestamps
    dtype = batch.dtype if batch.dtype in _TORCH_READY else wide_enough
    if batch.ndim == 4 and batch.strides[3] > batch.strides[2] and batch.shape[3] > 1:
        batch = np.stack(list(np.moveaxis(batch, 3, 0)), axis=3)  # thrice as fast as a plain copy
    tensor = torch.from_numpy(np.require(batch, dtype, ["C", "W", "E"]))
    return tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor


def chunk_length(shape: tuple[int, ...]) -> int:
    """How many samples of `shape` fit a processor's caches."""
    return max(1, min(_CHUNK_VALUES // math.prod(shape), _CHUNK_ROWS))


def read_chunks(
    samples: Samples, rows: Rows, progress: str | None = None, device: torch.device | None = None
) -> Iterator[Tensor]:
    """Read `rows` in pieces that suit `device`, with a bar if `progress` names it."""
    step = chunk_length(samples.shape)
    # Decoding threads and torch's take a while to hand the cores over, so they do it seldom.
    at_once = 6 * step if samples.is_costly and math.prod(samples.shape) < 2**22 else step
    if device is not None and device.type != "cpu":
        step = at_once = 8 * step  # pieces that fit a processor's caches would leave a GPU idle
    with progress_bar(progress, "sample", len(rows)) if progress else nullcontext() as bar:
        for start in range(0, len(rows), at_once):
            batch = samples.read(rows[start : start + at_once])
            yield from batch.split(step) if len(batch) > step else [batch]
            if bar is not None:
                bar.update(len(batch))


def progress_bar(title: str, unit: str, total: int | None = None) -> tqdm:
    """A bar in a terminal or a notebook, one closing line in a log, and silent without either."""
    if sys.stderr is None:
        return tqdm(disable=True)
    is_notebook = "ipykernel" in sys.modules  # whose output is no terminal, but is redrawn as one
    if is_notebook or sys.stderr.isatty():
        return tqdm(desc=title, unit=unit, total=total)
    return _ClosingLine(desc=title, unit=unit, total=total, delay=math.inf, ascii=True)


class _ClosingLine(tqdm):
    """Prints its last state. With an endless `delay`, it is never drawn before."""

    def close(self) -> None:
        if not self.disable:  # as it is once it has been closed
            print(self, file=sys.stderr)
        super().close()
