"""The processes that train one detector together: one, unless a launcher started several."""

import atexit
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "Team":
        """The team that `torchrun` or `accelerate launch` has started, or a team of one."""
        if not dist.is_available():
            return cls()
        # A search's workers inherit the launcher's variables, but were not launched by it.
        launched = "LOCAL_RANK" in os.environ and multiprocessing.parent_process() is None
        if launched and int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            # Imported later, by DDP, it would keep the group in its default arguments. The group's
            # threads would then outlive `destroy_process_group`, and can abort Python's exit.
            import_module("torch.distributed.nn")
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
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

    def interleave(self, mine: np.ndarray) -> np.ndarray:
        """From a value for each row of this process's share to one for each of all the rows."""
        shares = self.gather(mine)
        whole = np.empty((sum(map(len, shares)), *mine.shape[1:]), mine.dtype)
        for rank, share in enumerate(shares):
            whole[rank :: self.size] = share
        return whole

    def gather(self, value: T) -> list[T]:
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

    def parallel(self, module: nn.Module) -> nn.Module:
        """`module`, with its gradients averaged over the team."""
        return module if self.size == 1 else nn.parallel.DistributedDataParallel(module)

    def agree_on_buffers(self, module: nn.Module) -> None:
        """Batch norm's statistics differ after the last step, until all take the first's."""
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, src=0)
