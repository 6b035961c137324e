"""Which axis of an array holds the channels."""

import math

import numpy as np

Shape = tuple[int, ...]


def channel_axis(shape: Shape) -> int | None:
    """0 or 2 for the shape of one image, or None where it could be either."""
    first, middle, last = shape
    if (first <= 4) != (last <= 4):
        return 0 if first <= 4 else 2
    if (first == middle) != (middle == last):  # square images
        return 2 if first == middle else 0
    if min(first, last) > 4 and 2 * min(first, last) <= min(middle, max(first, last)):
        return 0 if first < last else 2
    return None


def as_images(array: np.ndarray, image_shape: Shape | None) -> tuple[np.ndarray, bool]:
    """View a training array as `(n, height, width, channels)`; True if channels came first."""
    if array.ndim == 2:
        array = _unflatten(array, image_shape)
    shape = array.shape[1:]
    if image_shape is not None:
        wanted = tuple(image_shape)
        first = len(wanted) == 3 and channel_axis(wanted) == 0
        wanted = (*wanted[1:], wanted[0]) if first else (*wanted, 1)[:3]
        images, first = as_fitted_images(array, None, wanted[2], first)
        if images.shape[1:] != wanted:
            if len(shape) < 3 or (*shape[1:], shape[0]) != wanted:
                raise ValueError(f"image_shape={image_shape} does not fit images of shape {shape}.")
            return array.transpose(0, 2, 3, 1), True
        return images, first
    if array.ndim == 3:
        return array[..., None], False
    axis = channel_axis(shape)
    if axis is None:
        raise ValueError(
            f"Cannot tell the channel axis of images of shape {shape}. "
            "Pass image_shape=(height, width, channels)."
        )
    return (array.transpose(0, 2, 3, 1), True) if axis == 0 else (array, False)


def as_fitted_images(
    array: np.ndarray, flat_shape: Shape | None, channels: int, prefer_first: bool
) -> tuple[np.ndarray, bool]:
    """Like `as_images`, once the number of channels is known."""
    if array.ndim == 2:
        array = _unflatten(array, flat_shape)
    shape = array.shape[1:]
    if array.ndim == 3 and channels == 1:
        return array[..., None], False
    if array.ndim == 4 and channels in (shape[0], shape[2]):
        first = shape[0] == channels and (prefer_first or shape[2] != channels)
        return (array.transpose(0, 2, 3, 1), True) if first else (array, False)
    is_single = array.ndim == 3 and channels in (array.shape[0], array.shape[2])
    hint = " A single image needs a first axis: X[None]." if is_single else ""
    raise ValueError(
        f"Expected images with {channels} channel(s), but X has shape {array.shape}.{hint}"
    )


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
