"""The noise that the network learns to remove, so that it cannot just copy its input."""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

_CELLS = 8


class Noise:
    """Gaussian noise: blotches for images, and for rows, of a strength that varies by row.

    Drawing it afresh would cost more than the training step, so each batch takes a window, at a
    random offset, of noise that was drawn once.
    """

    def __init__(
        self,
        strength: float,
        shape: tuple[int, ...],
        batch_size: int,
        seed: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        generator = Generator().manual_seed(seed)
        count = batch_size + max(16, 2**18 // math.prod(shape))
        cells = shape if len(shape) == 1 else (shape[0], *(min(n, _CELLS) for n in shape[1:]))
        bank = torch.randn(count, *cells, generator=generator, dtype=torch.float32, device="cpu")
        if len(shape) == 3:
            bank = bank.contiguous(memory_format=torch.channels_last)
            bank = F.interpolate(bank, shape[1:], mode="bilinear")
        self._bank = bank.mul_(strength).movedim(1, -1).flatten().to(device, dtype)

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
