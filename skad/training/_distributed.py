"""The processes that train one detector together: one, unless a launcher started several."""

import atexit
import math
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import joblib
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from skad.inputs import Frame, Pictures, Rows, Samples, chunk_length

_PROBED = 32


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> Processes:
        """The processes that `torchrun` or `accelerate launch` has started, or this one alone."""
        if not dist.is_available():
            return cls()
        # A search's workers inherit the launcher's variables, but were not launched by it.
        launched = "LOCAL_RANK" in os.environ and multiprocessing.parent_process() is None
        if launched and int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            # Imported later, it would keep the group in its default arguments. The group's
            # threads would then outlive `destroy_process_group`, and can abort Python's exit.
            import_module("torch.distributed.nn")
            has_nccl = device.type == "cuda" and dist.is_nccl_available()
            dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        if not dist.is_initialized():
            return cls()
        if device.type == "cuda":
            torch.cuda.set_device(device)  # where NCCL gathers
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def share(self) -> slice:
        """This process's part of any list of rows."""
        return slice(self.rank, None, self.size)

    def map[S, T](self, function: Callable[[S], T], items: Sequence[S]) -> list[T]:
        """`function` of each of `items`, of which each process does its share."""
        shares = self.gather([function(item) for item in items[self.share]])
        return [shares[at % self.size][at // self.size] for at in range(len(items))]

    def exchange(self, own: Samples, n_samples: int) -> Iterator[Tensor]:
        """All `n_samples` in order and in chunks, where each process has its `own` share."""
        step = chunk_length(own.shape)
        for start in range(0, math.ceil(n_samples / self.size), step):
            rows = np.arange(start, min(start + step, len(own)))
            shares = self.gather(own.read(rows) if len(rows) else ())
            places = range(len(shares[0]))
            yield torch.stack([share[at] for at in places for share in shares if at < len(share)])

    def agree[T](self, value: T) -> T:
        """The first process's `value`, where rounding might lead the others to another."""
        return self.gather(value)[0]

    def gather[T](self, value: T) -> list[T]:
        """Every process's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Bad input in one process's share raises in all, or the others would wait for ever."""
        try:
            yield
        except (ValueError, OSError) as error:
            self.gather(str(error))
            raise
        for message in filter(None, self.gather("")):
            raise ValueError(message)

    def follow_the_first(self, module: nn.Module) -> None:
        """Give every process the first one's weights and statistics."""
        if self.size > 1:
            state = {name: value.cpu() for name, value in module.state_dict().items()}
            module.load_state_dict(self.agree({} if self.rank else state))

    def check_shares(self, source: Any, rows: Rows, groups: np.ndarray | None) -> None:
        """With `X` in another order, one process would train on the rows that another holds out."""
        if self.size > 1:
            names, values = _probe(source, rows[:: max(1, len(rows) // _PROBED)])
            numbering = None if groups is None else np.unique(groups, return_inverse=True)[1]
            digests = self.gather(joblib.hash((rows, numbering, names, values.shape)))
            # Not exactly: earlier steps of a pipeline may round differently on another machine.
            if len(set(digests)) > 1 or not _agree(self.gather(values)):
                raise ValueError(
                    "Every process must be given the same X, y and groups, in the same order; each "
                    "reads its own share. Seed any shuffle, and sort any list of files."
                )
        if len(rows) < 2 * self.size:
            raise ValueError(
                f"Training needs at least {2 * self.size} normal samples, "
                f"but got {len(rows)} sample(s)."
            )


def _probe(source: Any, rows: Rows) -> tuple[list[str], np.ndarray]:
    """What tells these samples apart without decoding them: names, or a few numbers."""
    if not isinstance(source, Pictures):
        return [], _sizes(source[row : row + 1] for row in rows)
    if not isinstance(source.items, list):  # a Dataset; `random_split` gives it indices
        return [], np.asarray(getattr(source.items, "indices", []), float)
    items = [source[row] for row in rows]
    names = [os.path.basename(item) for item in items if isinstance(item, str | os.PathLike)]
    names += [str(item.index) for item in items if isinstance(item, Frame)]
    return names, _sizes(item for item in items if isinstance(item, np.ndarray))


def _sizes(samples: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([np.nansum(np.abs(sample, dtype=float)) / sample.size for sample in samples])


def _agree(probes: list[np.ndarray]) -> bool:
    tolerance = 1e-3 * probes[0].std() if probes[0].size else 0
    return all(np.allclose(probe, probes[0], rtol=1e-12, atol=tolerance) for probe in probes)
