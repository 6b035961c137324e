"""From a batch of the input to its backbones' maps, within the region of interest."""

import copy
import os
from collections.abc import Container, Sequence
from contextlib import nullcontext
from typing import Any

import joblib
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from sklearn.utils.validation import check_memory
from torch import Tensor, nn

from skad.inputs import InputFormat
from skad.nn import Backbone, rescale
from skad.views._backbones import for_bfloat16


class Extractor(nn.Module):
    """Blanks what lies outside `roi`, and runs the backbones. After `cache_in`, once an image."""

    def __init__(
        self, form: InputFormat, backbones: Sequence[Backbone], roi: np.ndarray | None = None
    ) -> None:
        super().__init__()
        self.backbones: Any = nn.ModuleList(backbones)
        self.roi, self.inside = roi, None
        self.precision, self._store = "float32", None
        # A plain list, so that only the originals count as its modules.
        self._bfloat16_backbones: list[Backbone] = []
        if roi is not None:
            self.inside = _untouched(roi, form)

    @property
    def is_pretrained(self) -> bool:
        """Whether it has a backbone other than the edge filters."""
        return any(backbone.spec.is_pretrained for backbone in self.backbones)

    @property
    def in_bfloat16(self) -> bool:
        return bool(self._bfloat16_backbones)

    def use_bfloat16(self, wanted: bool) -> None:
        """To be called once it is on its device."""
        self._bfloat16_backbones = list(map(for_bfloat16, self.backbones)) if wanted else []

    def copy(self) -> "Extractor":
        """One that can move to another device. It is in float32, and has no cache."""
        return copy.deepcopy(self, {id(self._store): None, id(self._bfloat16_backbones): []})

    def cache_in(self, memory: Any) -> None:
        self._store = None
        if memory is not None and self.is_pretrained:
            memory = memory if hasattr(memory, "cache") else str(memory)
            self._store = check_memory(memory).cache(_stored, ignore=["compute"], verbose=0)
            self._key = joblib.hash((list(map(identity_of, self.backbones)), self.in_bfloat16))

    def forward(
        self, x: Tensor, only: Container[int | None] | None = None
    ) -> tuple[Tensor, list[list[Tensor]]]:
        """The batch as the views see it, and the maps of each backbone, or of `only` some."""
        if self.inside is not None:
            inside = self.inside.to(x.device)
            colour = (x * inside).sum((2, 3), keepdim=True) / inside.sum()
            x = torch.where(inside > 0, x, colour)
        if self._store is None:
            return x, self._run(x, only)
        # By image and not by batch, so that the folds of a search share them too.
        each = [self._cached(image[None]) for image in x]
        return x, [
            [torch.cat(parts).to(x.device) for parts in zip(*maps, strict=True)]
            for maps in zip(*each, strict=True)
        ]

    def _run(self, x: Tensor, only: Container[int | None] | None = None) -> list[list[Tensor]]:
        dtype = torch.bfloat16 if self.in_bfloat16 else torch.float32
        with torch.autocast(x.device.type, dtype) if self.in_bfloat16 else nullcontext():
            return [
                [m.to(dtype) for m in backbone(x)] if only is None or at in only else []
                for at, backbone in enumerate(self._bfloat16_backbones or self.backbones)
            ]

    def _cached(self, image: Tensor) -> list[list[Tensor]]:
        def compute() -> list[list[np.ndarray]]:
            # NumPy has no bfloat16, so its bits go as integers.
            dtype = torch.int16 if self.in_bfloat16 else torch.float32
            return [[m.view(dtype).numpy(force=True) for m in ms] for ms in self._run(image)]

        assert self._store is not None
        key = joblib.hash((self._key, image.float().contiguous().numpy(force=True)))
        dtype = torch.bfloat16 if self.in_bfloat16 else torch.float32
        return [[torch.tensor(m).view(dtype) for m in maps] for maps in self._store(key, compute)]


def _stored(key: str, compute: Any) -> Any:
    """Makes `joblib.Memory` a store, which calls this again if an entry is damaged."""
    return compute()


def identity_of(module: nn.Module) -> str:
    """A hash of a module's classes, weights and plain attributes."""
    standard = vars(nn.Module())
    parts: list[Any] = [
        (type(m).__qualname__, {k: _plain(v) for k, v in vars(m).items() if k not in standard})
        for m in module.modules()
    ]
    return joblib.hash((parts, list(map(_plain, [*module.parameters(), *module.buffers()]))))


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.numpy(force=True)
    if isinstance(value, list | tuple | dict):
        return [_plain(item) for item in (value.items() if isinstance(value, dict) else value)]
    # The text of an object with no `repr` of its own holds its address, so it matches no other.
    return value if isinstance(value, np.ndarray) else repr(value)


def read_roi(roi: Any) -> np.ndarray | None:
    """The `roi` parameter as a boolean mask."""
    if roi is None:
        return None
    if isinstance(roi, str | os.PathLike):
        with Image.open(roi) as image:
            is_lossy, upright = image.format == "JPEG", ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):
            roi = np.asarray(upright)
        else:  # what is transparent counts as black
            pixels = np.asarray(upright.convert("RGBA"))
            roi = pixels[..., :3].max(2) * (pixels[..., 3] > 0)
            roi = roi > roi.max() / 2 if is_lossy else roi
    mask = np.nan_to_num(np.asarray(roi, float)) != 0
    if not mask.any():
        raise ValueError("roi is zero everywhere, so no part of the image would count.")
    return mask


def roi_at(roi: np.ndarray, size: Sequence[int]) -> Tensor:
    """The region as zeros and ones, at another size."""
    mask = torch.from_numpy(roi.astype(np.float32))[None, None]
    return F.interpolate(mask, tuple(size), mode="nearest-exact")[0, 0]


def _untouched(roi: np.ndarray, form: InputFormat) -> Tensor:
    """The pixels at the working size that nothing outside the region reaches through resizing."""
    assert form.size is not None
    reached = rescale(1 - roi_at(roi, form.shape[1:])[None], form.size)
    if form.shape[1:] != form.size or form.array_shape is None:  # files differ in size
        reached = F.max_pool2d(reached, 3, 1, 1)
    if not (inside := reached[0] == 0).any():
        raise ValueError(f"roi is too thin for images of {form.size}. Raise image_size.")
    return inside.float()
