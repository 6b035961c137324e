"""Reading any input in the format of the training input."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from skad.inputs._decode import UnreadableImageError, decode, detach, unreadable
from skad.inputs._format import InputFormat
from skad.inputs._pictures import Pictures
from skad.inputs._resize import resize
from skad.inputs._samples import ArraySamples, Rows, Samples, to_tensor

_LUMA = (0.299, 0.587, 0.114)


def samples_in(
    source: Any,
    form: InputFormat,
    on_unreadable: Callable[[int, UnreadableImageError], None] | None = None,
) -> Samples:
    """Read an opened input in the format `form`."""
    if isinstance(source, Pictures):
        return PictureSamples(source, form, on_unreadable)
    if form.is_table:
        return ArraySamples(source)
    return ImageSamples(form.images_in(source)[0], form)


class ImageSamples(ArraySamples):
    """An array of images, checked and resized as they are read."""

    def __init__(self, images: np.ndarray, form: InputFormat) -> None:
        super().__init__(images)
        self.form, self.shape = form, form.working_shape
        self.is_costly = images.shape[1:3] != form.size

    def read(self, rows: Rows) -> Tensor:
        # In pieces, since the originals may be far larger than what is kept of them.
        step = max(1, 2**22 // self.array[0].size)
        pieces = [
            _conform(to_tensor(self.array[rows[at : at + step]]), self.form)
            for at in range(0, len(rows), step)
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


class PictureSamples:
    """Pictures, decoded in parallel. With `on_unreadable`, a bad one is reported and blank.

    `sizes` has the upright (height, width), as stored, of each row that has been read.
    """

    def __init__(
        self,
        pictures: Pictures,
        form: InputFormat,
        on_unreadable: Callable[[int, UnreadableImageError], None] | None,
    ) -> None:
        self.pictures, self.form, self.on_unreadable = pictures, form, on_unreadable
        self.shape, self.is_costly = form.working_shape, True
        self.sizes: dict[int, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.pictures)

    def read(self, rows: Rows) -> Tensor:
        assert self.form.size is not None
        batch = np.zeros((len(rows), *self.form.size, self.form.shape[0]), np.float32)

        def fill(at: int) -> UnreadableImageError | None:
            try:
                image, size = self._read_one(rows[at])
            except UnreadableImageError as error:
                return error
            batch[at], self.sizes[int(rows[at])] = image[0].permute(1, 2, 0).numpy(), size
            return None

        # Frames are made from one another, so they are read in order, and on this thread.
        errors = {at: fill(at) for at in self.pictures.frames_in_order(rows)}
        stills = [at for at in range(len(rows)) if at not in errors]
        n_threads = min(torch.get_num_threads(), len(stills))
        if n_threads > 1:
            with ThreadPoolExecutor(n_threads) as pool:
                errors.update(zip(stills, pool.map(fill, stills), strict=True))
        else:
            errors.update({at: fill(at) for at in stills})
        for at, row in enumerate(rows):
            error = errors[at]
            if error and self.on_unreadable:
                self.on_unreadable(int(row), error)
            elif error:
                raise error
        return to_tensor(batch)

    def _read_one(self, row: int) -> tuple[Tensor, tuple[int, int]]:
        form = self.form
        assert form.size is not None
        # From one and a half times the size, a reduced JPEG is as good as a whole one.
        at_least = 3 * form.size[0] // 2, 3 * form.size[1] // 2
        with self._lock:  # neither a user's Dataset nor a PIL image is thread-safe
            item = detach(self.pictures[row])
            is_pil = isinstance(item, Image.Image)
            decoded = decode(item, at_least, form.background) if is_pil else None
        if isinstance(item, np.ndarray):
            image = to_tensor(form.images_in(item[None])[0])
            return _conform(image, form), (image.shape[2], image.shape[3])
        pixels, header = decoded or decode(item, at_least, form.background)
        image, size = to_tensor(pixels[None]), (header.height, header.width)
        if pixels.shape[:2] != size:  # a reduced JPEG is inexact anyway, and bytes resize faster
            image = F.interpolate(image, form.size, mode="bilinear", antialias=True)
        try:
            if header.white is None:
                image = _conform(image, form)
            else:  # the file states its scale, so however dark or bright, it is a picture
                factor = _scale_factor(pixels, header.white, form)
                image = resize(image, form.size)
                image = image if factor == 1 else image.float() * factor
            return _to_channels(image, form.shape[0]), size
        except ValueError as error:
            raise unreadable(item, str(error)) from error


def _conform(images: Tensor, form: InputFormat) -> Tensor:
    assert form.size is not None
    if form.values:
        form.values.check(images, is_flat=form.flat_shape is not None)
    images = resize(images, form.size)
    # Images are scaled in float32 anyway, and MPS cannot hold float64.
    return images.float() if images.is_floating_point() else images


def _scale_factor(pixels: np.ndarray, white: int, form: InputFormat) -> float:
    """What brings a file's pixels to the scale of the training images."""
    if white == form.file_white:
        return 1
    if form.file_white is None:
        raise ValueError("the detector was fitted on rescaled numbers; pass arrays scaled alike")
    # Cameras store 10 or 12 bits in 16-bit files without saying so, which then look dark.
    values = form.values
    if values and form.file_white == 65535 and white > 255 and values.nominal[1] <= white:
        return 1  # this file states the depth that the training images used
    peak = float(pixels.max()) / white
    if values and form.file_white == 255 and white > 255 and values.peak > 320 and peak < 1 / 16:
        return 1  # what looked like hot pixels in 8-bit data was the signal of deeper data
    trained_peak = values.high / form.file_white if values else 1
    deep, other = (peak, trained_peak) if white == 65535 else (trained_peak, peak)
    if 65535 in (white, form.file_white) and 0 < deep < 1 / 16 <= other:
        names = ["it", "the training images"]
        this, those = names if white == 65535 else reversed(names)
        raise ValueError(
            f"at most 12 of 16 bits are used in {this}, unlike in {those}, so their scales "
            "cannot be matched; save them all in the same way"
        )
    return form.file_white / white


def _to_channels(image: Tensor, channels: int) -> Tensor:
    if image.shape[1] == channels:
        return image
    if (image.shape[1], channels) == (3, 1):
        luma = image.new_tensor(_LUMA, dtype=torch.float32)
        return torch.einsum("nchw,c->nhw", image.float(), luma)[:, None]
    if (image.shape[1], channels) == (1, 3):
        return image.expand(-1, 3, -1, -1)
    raise ValueError(f"it has {image.shape[1]} channel(s), but the detector takes {channels}")
