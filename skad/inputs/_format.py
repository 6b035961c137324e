"""What `fit` learns about its input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from skad.inputs._decode import Header
from skad.inputs._layout import Layout, Shape, as_images, layouts
from skad.inputs._schema import Schema
from skad.inputs._tables import EncodedFrame
from skad.inputs._values import ValueRange


@dataclass(frozen=True)
class InputFormat:
    """The training input's form. A table has only `shape`, and a data frame also `schema`."""

    shape: Shape  # (features,), or a typical image's (channels, height, width)
    size: tuple[int, int] | None = None  # what images are resized to
    channels_first: bool = False
    flat_shape: Shape | None = None  # how a flat row folds into an image
    file_white: int | None = None  # what a file's full brightness becomes
    values: ValueRange | None = None
    array_shape: Shape | None = None  # of one image as it was given, if they came in an array
    background: float = 1.0  # what shows through transparent pixels: 1 is white, 0 is black
    schema: Schema | None = None

    @property
    def is_table(self) -> bool:
        return len(self.shape) == 1

    @property
    def n_levels(self) -> tuple[int, ...]:
        """For each column of a table, how many levels it has: 0 unless it is a category."""
        return self.schema.n_levels if self.schema else (0,) * self.shape[0]

    @property
    def working_shape(self) -> Shape:
        return (self.shape[0], *(self.size or ()))

    @classmethod
    def of_array(cls, array: np.ndarray | EncodedFrame, image_shape: Shape | None) -> InputFormat:
        if isinstance(array, EncodedFrame):
            return cls(array.shape[1:], schema=array.schema)
        if array.ndim == 2 and image_shape is None:
            return cls(array.shape[1:])
        images, channels_first = as_images(array, image_shape)
        _, height, width, channels = images.shape
        flat_shape = None if image_shape is None else tuple(map(int, image_shape))
        shape = (channels, height, width)
        return cls(shape, None, channels_first, flat_shape, array_shape=array.shape[1:])

    @classmethod
    def of_headers(cls, headers: Sequence[Header]) -> InputFormat:
        heights, widths, channels, whites, are_white = zip(*headers, strict=True)
        typical = sorted(zip(heights, widths, strict=True))[len(headers) // 2]
        # The least, so that 12-bit files among 8-bit ones are noticed as they are scaled down.
        white = min(filter(None, whites), default=None)
        background = float(are_white.count(True) <= are_white.count(False))
        return cls((max(channels), *typical), file_white=white, background=background)

    def with_values(self, values: ValueRange) -> InputFormat:
        values = values.without_outliers()
        black, white = values.nominal
        # Signed data has been through a scaler: no file is on its scale.
        guess = None if black else int(white) if white in (1, 255) else 65535
        return replace(self, values=values, file_white=self.file_white or guess)

    def images_in(self, array: np.ndarray) -> Layout:
        """`array` as `(n, height, width, channels)`; True if its channels come first."""
        channels, shape = self.shape[0], array.shape
        hint = " A single image needs a first axis: X[None]."
        if array.ndim == 3 and shape[2] in (3, 4) and self.shape[2] > 4:
            raise ValueError(f"X has shape {shape}, like one colour image.{hint}")
        for images, channels_first in layouts(array, self.flat_shape, self.channels_first):
            if images.shape[3:] == (channels,):
                return images, channels_first
        hint = hint if array.ndim == 3 and channels in (shape[0], shape[2]) else ""
        raise ValueError(
            f"Expected images with {channels} channel(s), but X has shape {shape}.{hint}"
        )
