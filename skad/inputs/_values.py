"""The scale of an image's numbers."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ValueRange:
    """The extremes of the training images."""

    low: float
    high: float
    dimmest: float  # the least maximum of any image that is not blank

    @classmethod
    def of(cls, images: Tensor) -> "ValueRange":
        lows, highs = _extremes(images)
        peaks = highs[highs > lows]
        dimmest = peaks.min().item() if len(peaks) else math.inf
        return cls(float(lows.min()), float(highs.max()), float(dimmest))

    def __or__(self, other: "ValueRange") -> "ValueRange":
        return ValueRange(
            min(self.low, other.low), max(self.high, other.high), min(self.dimmest, other.dimmest)
        )

    @property
    def nominal(self) -> tuple[float, float]:
        """Black and white: 0 and 1, 255, 4095 and so on, or the extremes of signed data."""
        if self.low < -0.25 * self.high:
            return self.low, max(self.high, self.low + 1e-6)
        if self.high <= 2:
            return 0.0, 1.0
        # Noise added to an image may overshoot its white.
        return 0.0, max(255.0, 2.0 ** math.ceil(math.log2(self.high / 1.25 + 1)) - 1)

    def check(self, images: Tensor) -> None:
        """Refuse what is plainly on another scale. Each image is judged on its own."""
        lows, highs = _extremes(images)
        white = max(map(abs, self.nominal))
        dimmest = min(self.dimmest, self.high)
        for at, (low, high) in enumerate(zip(lows.tolist(), highs.tolist(), strict=True)):
            if high > 16 * white:
                # Not just a few hot pixels, which are an anomaly like any other.
                wrong = (images[at] > white).sum() >= 0.9 * (images[at] != 0).sum()
            elif self.high > 16 and dimmest > 1 and low >= -1 and high <= 1:
                wrong = (images[at] % 1).any()  # a blank or black image has no fractions
            else:
                wrong = torch.tensor(dimmest > 1024 and low < high and 64 <= high <= 255)
            if wrong:
                raise ValueError(
                    f"An image with values from {low:.3g} to {high:.3g} is on another scale than "
                    f"the training images, whose range was {self.low:.5g} to {self.high:.5g}. "
                    "Scale it as they were scaled."
                )


def _extremes(images: Tensor) -> tuple[Tensor, Tensor]:
    flat = images.permute(0, 2, 3, 1).flatten(1)
    lows, highs = flat.amin(1).float(), flat.amax(1).float()
    if not math.isfinite(lows.min() + highs.max()):
        raise ValueError("Input X contains NaN, infinity or a value too large for float32.")
    return lows, highs
