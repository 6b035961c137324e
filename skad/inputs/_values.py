"""The scale of an image's numbers."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class ValueRange:
    """The extremes of the training images.

    Take the range `of` each batch, join the ranges with `|`, and finish with `without_outliers`.
    """

    low: float
    high: float
    dimmest: float  # the least maximum of any image that is not blank
    is_centred: bool = False  # some image has a negative mean, as after a StandardScaler
    peak: float = 0.0  # `high`, outliers included
    # Until `without_outliers`: each image's low and high without its hot and dead pixels.
    per_image: tuple[list[float], ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, images: Tensor) -> ValueRange:
        lows, highs = _extremes(images)
        low, high = float(lows.min()), float(highs.max())
        dimmest = min(highs[highs > lows].tolist(), default=math.inf)
        values = images.movedim(1, -1).flatten(1)
        values = values[:, :: 6 * (values.shape[1] // 2**15) + 1]  # a step that meets each channel
        is_centred = False
        if images.dtype != torch.uint8:
            values = values.float()
            # Whole numbers are not fractions of 1, however few of them are bright.
            is_whole = values.frac().abs().amax(1) == 0
            highs = _trimmed_max(values).maximum(highs.clamp(max=255).where(is_whole, -math.inf))
        if low < 0:
            lows = -_trimmed_max(-values)
            is_centred = bool(values.clamp(lows[:, None], highs[:, None]).sum(1).min() < 0)
        per_image = torch.stack([lows, highs], 1)[(lows != 0) | (highs != 0)].tolist()
        return cls(low, high, dimmest, is_centred, high, tuple(per_image))

    def __or__(self, other: ValueRange) -> ValueRange:
        return ValueRange(
            min(self.low, other.low),
            max(self.high, other.high),
            min(self.dimmest, other.dimmest),
            self.is_centred or other.is_centred,
            max(self.peak, other.peak),
            self.per_image + other.per_image,
        )

    def without_outliers(self) -> ValueRange:
        """Drop an extreme that lies far beyond nearly all pixels of nearly all images."""
        if not self.per_image:
            return self
        lows, highs = np.sort(self.per_image, axis=0).T.tolist()
        n_dropped = (len(lows) + 16) // 20  # one image in twenty, from four images on
        low, high = lows[n_dropped], highs[-1 - n_dropped]
        margin = 0.25 * max(-low, high)
        low = low if self.low < min(low, 0) - margin else self.low
        high = high if self.high > high + margin and high > low else self.high
        is_centred = self.is_centred and low < 0
        return replace(self, low=low, high=high, is_centred=is_centred, per_image=())

    @property
    def nominal(self) -> tuple[float, float]:
        """Black and white: 0 and 1, 255, 4095 and so on, or the extremes of signed data."""
        if self.is_centred or self.low < -0.25 * self.high:
            return self.low, max(self.high, self.low + 1e-6)
        if self.high <= 2:
            return 0.0, 1.0
        # Noise added to an image may overshoot its white.
        return 0.0, max(255.0, 2.0 ** math.ceil(math.log2(self.high / 1.25 + 1)) - 1)

    @property
    def in_use(self) -> tuple[float, float]:
        """As `nominal`, but closer together where the images fill under an eighth of that range.

        A thermal camera may use 300 counts of 65,535, which bfloat16 would round to a few levels.
        """
        black, white = self.nominal
        half_span = 4 * (self.high - self.low)
        if not 0 < 2 * half_span < white - black:
            return black, white
        middle = min(max((self.low + self.high) / 2, black + half_span), white - half_span)
        return middle - half_span, middle + half_span

    def check(self, images: Tensor, *, is_flat: bool = False) -> None:
        """Refuse what is plainly on another scale. Each image is judged on its own.

        Flat images may have been scaled column by column, after which an anomaly can have any
        values, except whole numbers throughout.
        """
        if images.dtype == torch.uint8 and self.nominal == (0, 255):
            return
        lows, highs = _extremes(images)
        if self.low == self.high:  # blank training images have no scale
            return
        black, white = self.nominal[0], max(map(abs, self.nominal))
        dimmest = min(self.dimmest, self.high)
        for at, (low, high) in enumerate(zip(lows.tolist(), highs.tolist(), strict=True)):
            if is_flat and black < 0 <= low and high > 2 * white:
                wrong = not _has_fractions(images[at])
            elif high > 16 * white:
                # Not just a few hot pixels, which are an anomaly like any other.
                wrong = bool((images[at] > white).sum() >= 0.9 * (images[at] != 0).sum())
                wrong &= not (is_flat and _has_fractions(images[at]))
                # Nor a saturated frame: a 12-bit camera may fill it with 65,535.
                wrong &= low < high and not (white > 255 and images[at].median() > 0.98 * high)
            elif self.high > 16 and dimmest > 1 and high <= 1:
                # A black image has no fractions, and a standardised one has negative values.
                wrong = low >= (0 if self.is_centred else -1) and _has_fractions(images[at])
            else:  # 8 bits after 12 or 16, but not a dark frame, which has no contrast
                wrong = dimmest > 1024 and 0 <= 2 * low < high and 64 <= high <= 255
            if wrong:
                raise ValueError(
                    f"An image with values from {low:.3g} to {high:.3g} is on another scale than "
                    f"the training images, whose range was {self.low:.5g} to {self.high:.5g}. "
                    "Scale it as they were scaled."
                )


def _trimmed_max(values: Tensor) -> Tensor:
    """Each row's maximum without its few highest values, but never most of a sparse image's."""
    n_dropped = (values.count_nonzero(1) // 10).clamp(max=max(12, values.shape[1] // 200))
    highest = values.topk(int(n_dropped.max()) + 1).values
    return highest.gather(1, n_dropped[:, None])[:, 0]


def _has_fractions(image: Tensor) -> bool:
    return image.is_floating_point() and bool((image - image.round()).abs().max() > 1e-4)


def _extremes(images: Tensor) -> tuple[Tensor, Tensor]:
    flat = images.permute(0, 2, 3, 1).flatten(1)
    if flat.dtype == torch.uint8:  # which NumPy compares many times faster
        lows, highs = (torch.from_numpy(f(flat.numpy(), axis=1)).float() for f in (np.min, np.max))
    else:
        lows, highs = flat.amin(1).float(), flat.amax(1).float()
    if not math.isfinite(lows.min() + highs.max()):
        raise ValueError("Input X contains NaN, infinity or a value too large for float32.")
    return lows, highs
