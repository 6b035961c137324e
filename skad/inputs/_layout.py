"""Which axis of an array holds the channels."""

import math

import numpy as np

Shape = tuple[int, ...]
# An array viewed as (n, height, width, channels), and whether its channels came first.
Layout = tuple[np.ndarray, bool]


def _channel_axis(shape: Shape) -> int | None:
    """0 or 2 for the shape of one image, or None where it could be either."""
    first, middle, last = shape
    if (first <= 4) != (last <= 4):
        return 0 if first <= 4 else 2
    if (first == middle) != (middle == last):  # square images
        return 2 if first == middle else 0
    if min(first, last) > 4 and 2 * min(first, last) <= min(middle, max(first, last)):
        return 0 if first < last else 2
    return None


def as_images(array: np.ndarray, image_shape: Shape | None) -> Layout:
    """Find the layout of a training array."""
    if image_shape is not None:
        wanted = (*image_shape, 1)[:3]
        is_first = len(image_shape) == 3 and _channel_axis(wanted) == 0
        wanted = (*wanted[1:], wanted[0]) if is_first else wanted
        for images, channels_first in layouts(array, image_shape, is_first):
            if images.shape[1:] == wanted:
                return images, channels_first
        raise ValueError(
            f"image_shape={image_shape} does not fit images of shape {array.shape[1:]}."
        )
    axis = 2 if array.ndim == 3 else _channel_axis(array.shape[1:])
    if axis is None:
        raise ValueError(
            f"Cannot tell the channel axis of images of shape {array.shape[1:]}. "
            "Pass image_shape=(height, width, channels)."
        )
    return layouts(array, None, prefer_first=axis == 0)[0]


def layouts(array: np.ndarray, flat_shape: Shape | None, prefer_first: bool) -> list[Layout]:
    """Each way to read `array` as images, the preferred one first."""
    if array.ndim == 2:
        array = _unflatten(array, flat_shape)
    if array.ndim != 4:
        return [(array[..., None], False)]
    last, first = (array, False), (array.transpose(0, 2, 3, 1), True)
    return [first, last] if prefer_first else [last, first]


def _unflatten(rows: np.ndarray, image_shape: Shape | None) -> np.ndarray:
    if image_shape is None:
        raise ValueError(
            f"The detector was fitted on images, but X has shape {rows.shape}. A single image "
            "needs a first axis, X[None]; flat rows need image_shape."
        )
    if rows.shape[1] != math.prod(image_shape):
        raise ValueError(
            f"X has {rows.shape[1]} features, but image_shape={tuple(image_shape)} needs "
            f"{math.prod(image_shape)}."
        )
    return rows.reshape(len(rows), *image_shape)
