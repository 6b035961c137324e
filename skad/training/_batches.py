"""Getting scaled and noisy batches onto the device."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torch.utils.data import IterableDataset

from skad.features import TrainingRows
from skad.inputs import Subset, read_chunks
from skad.nn import Plan

_RESIDENT_CPU_BYTES = 2**25  # of images; of rows, which are slower to stream, four times that
_PIECE_VALUES = 2**19


class ScaledRows:
    """A `share` of a view's scaled rows. They stay on the device if they fit."""

    def __init__(
        self, training: TrainingRows, share: slice, device: torch.device, dtype: torch.dtype
    ) -> None:
        every_row = np.arange(len(training.samples))
        # With more processes than rows, some take them all.
        rows = Subset(training.samples, every_row[share] if every_row[share].size else every_row)
        self._source = rows
        self._scaler = training.scale
        self.device = device
        self.dtype = dtype
        self.shape = tuple(training.scale(rows.read(np.arange(1)).to(device)).shape[1:])
        self._resident: Tensor | None = None
        room = torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else 0
        room = max(room, _RESIDENT_CPU_BYTES * (1 if self.shape[1:] else 4))
        if dtype.itemsize * len(rows) * math.prod(self.shape) <= room:
            shape = (len(rows), *self.shape[1:], self.shape[0])
            self._resident, at = torch.empty(shape, dtype=dtype, device=device), 0
            for chunk in read_chunks(rows, np.arange(len(rows)), device=device):
                self._resident[at : at + len(chunk)] = self._scale(chunk).movedim(1, -1)
                at += len(chunk)

    def __len__(self) -> int:
        return len(self._source)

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
        """Reads each batch into pinned memory while the GPU works on the one before."""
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
        shape = (len(batch), *self.shape[1:], self.shape[0])
        scaled = torch.empty(shape, dtype=self.dtype, device=self.device).movedim(-1, 1)
        step = max(1, _PIECE_VALUES // math.prod(self.shape))
        for piece, target in zip(batch.split(step), scaled.split(step), strict=True):
            target.copy_(self._scaler(piece))
        return scaled


class Noise:
    """What the network learns to remove, so that it cannot just copy its input.

    Images get Gaussian blotches, and rows Gaussian noise whose strength varies by row. Drawing
    it afresh would cost more than the training step, so each batch takes a window, at a
    random offset, of noise that was drawn once.
    """

    def __init__(self, plan: Plan, rows: ScaledRows, batch_size: int, seed: int) -> None:
        shape, device, dtype = rows.shape, rows.device, rows.dtype
        generator = Generator().manual_seed(seed)
        count = batch_size + max(16, 2**18 // math.prod(shape))
        cells = (shape[0], *(min(side, plan.blotches) for side in shape[1:]))
        bank = torch.randn(count, *cells, generator=generator, dtype=torch.float32, device="cpu")
        if len(shape) == 3:
            bank = bank.contiguous(memory_format=torch.channels_last)
            bank = F.interpolate(bank, shape[1:], mode="bilinear")
        self._bank = bank.mul_(plan.noise).movedim(1, -1).flatten().to(device, dtype)

    def __call__(self, x: Tensor, generator: Generator) -> Tensor:
        clean = x.movedim(1, -1)
        room = len(self._bank) - x.numel()
        start = int(torch.randint(room, (), generator=generator, device="cpu"))
        noise = self._bank[start : start + x.numel()].view(clean.shape)
        if x.ndim == 4:
            return (clean + noise).movedim(-1, 1)
        levels = torch.linspace(0, 1, len(x) + 2, dtype=x.dtype, device=x.device)[1:-1, None]
        # Mostly faint, or the network would blur the fine structure away.
        return torch.addcmul(clean, noise, levels.square(), value=2.5)


class Batch(tuple):
    """The main view's `(input, target)`, as callbacks expect it. `pairs` has every view's."""

    pairs: dict[int, tuple[Tensor, Tensor]]  # by the index of the view's network
    generator: Generator | None


class Batches(IterableDataset):
    """An epoch of `count` batches. It passes over the main view's rows, and samples the others'.

    Parameters
    ----------
    rows : sequence of ScaledRows
        Of each view that trains, from the main one on.
    members, sizes : sequence of int
        The index of each one's network, and its batch size.
    count : int
    plans : sequence of Plan
        With these, it is for training: noisy, and shuffled anew in each `epoch`.
    seed : sequence of int
    """

    def __init__(
        self,
        rows: Sequence[ScaledRows],
        members: Sequence[int],
        sizes: Sequence[int],
        count: int,
        plans: Sequence[Plan] = (),
        seed: Sequence[int] = (0,),
    ) -> None:
        self._rows = rows
        self._members = members
        self._seed = seed
        self._trains = bool(plans)
        self.count = count
        self._totals = [count * min(size, len(own)) for own, size in zip(rows, sizes, strict=True)]
        # All processes must take the same number of steps, however few rows they have.
        self._totals[0] = max(len(rows[0]), 2 * count * self._trains)
        self._noises = {
            at: Noise(plan, rows[at], math.ceil(self._totals[at] / count), seed[0])
            for at, plan in enumerate(plans)
            if plan.noise
        }
        self.epoch = 0
        self.valid: Batches | None = None

    def __len__(self) -> int:
        return self._totals[0]

    def __iter__(self) -> Iterator[Batch]:
        # Seeded by epoch, so that a resumed fit draws what an unbroken one would have.
        entropy = np.random.SeedSequence([*self._seed, self.epoch])
        generator = Generator().manual_seed(int(entropy.generate_state(1)[0]))
        streams = []
        for rows, total in zip(self._rows, self._totals, strict=True):
            passes = range(math.ceil(total / len(rows)))
            order = [torch.randperm(len(rows), generator=generator, device="cpu") for _ in passes]
            # In even sizes, so that there is no last batch of one.
            streams.append(rows.batches(torch.cat(order)[:total].tensor_split(self.count)))
        for targets in zip(*streams, strict=True):
            pairs = [
                (self._noises[at](x, generator) if at in self._noises else x, x)
                for at, x in enumerate(targets)
            ]
            batch = Batch(pairs[0])
            batch.pairs = dict(zip(self._members, pairs, strict=True))
            batch.generator = generator if self._trains else None
            yield batch
