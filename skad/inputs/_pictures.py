"""Images that come one by one: files, frames, PIL images and the items of a Dataset."""

import math
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from skad.inputs._decode import Header, detach, read_header
from skad.inputs._layout import Shape, as_images
from skad.inputs._samples import Rows
from skad.inputs._video import Frame, real_path

_DATASET_HEADERS, _ALPHA_CHECKS = 64, 8


class Pictures:
    """A sequence whose items are paths, frames, PIL images or arrays, of any sizes."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, row: int) -> Any:
        return unwrap(self.items[int(row)])

    @cached_property
    def sources(self) -> np.ndarray:
        """For each row, the number of its video, from 0, or -1 for a still image."""
        sources = np.full(len(self), -1)
        if not isinstance(self.items, list):  # a Dataset would have to decode its items
            return sources
        numbers: dict[str, int] = {}
        for row, item in enumerate(self.items):
            if isinstance(item, Frame):
                sources[row] = numbers.setdefault(real_path(item), len(numbers))
        return sources

    def frames_in_order(self, rows: Rows) -> list[int]:
        """The places in `rows` that hold frames, video by video and from first to last."""
        sources = self.sources[rows]
        places = np.flatnonzero(sources >= 0).tolist()
        return sorted(places, key=lambda at: (sources[at], self[rows[at]].index))

    def headers(self, rows: Rows, image_shape: Shape | None) -> list[Header]:
        step = max(1, len(rows) // _ALPHA_CHECKS)  # examining transparency costs a decoding
        return [self._header(row, image_shape, at % step == 0) for at, row in enumerate(rows)]

    def survey(self, rows: Rows, image_shape: Shape | None) -> list[Header]:
        """Headers to learn a format from. A Dataset decodes its items, so it is only sampled."""
        step = 1 if isinstance(self.items, list) else math.ceil(len(rows) / _DATASET_HEADERS)
        return self.headers(rows[::step], image_shape)

    def _header(self, row: int, image_shape: Shape | None, examine_alpha: bool) -> Header:
        item = self[row]
        if isinstance(item, np.ndarray):
            height, width, channels = as_images(item[None], image_shape)[0].shape[1:]
            return Header(height, width, channels, None)
        return read_header(detach(item), examine_alpha)


def unwrap(item: Any) -> Any:
    """The image in an item such as `(image, label)`, with tensors as arrays."""
    if isinstance(item, Mapping) and "image" in item:
        item = item["image"]
    elif isinstance(item, tuple | list):
        item = item[0]
    if isinstance(item, torch.Tensor):
        return (item.float() if item.dtype == torch.bfloat16 else item).numpy(force=True)
    if isinstance(item, np.ndarray | str | os.PathLike | Image.Image | Frame):
        return item
    raise TypeError(
        f"Expected a path, a frame, a PIL image, an array or a tensor, not {type(item)}."
    )
