"""The sentences that both the terminal and the report use."""

from collections.abc import Iterable

import numpy as np

from skad._display import clock
from skad.cli._files import Item
from skad.detectors import AutoencoderDetector, Drift
from skad.inputs import Frame

_DRIFT_LEVEL = 0.01


def share(flags: np.ndarray) -> str:
    return f"{flags.sum():,} of {len(flags):,} ({flags.mean():.1%})"


def noun(items: Iterable[object]) -> str:
    """What to call the items, in the plural."""
    kinds = {"frames" if isinstance(item, Frame) else "images" for item in items}
    return " and ".join(sorted(kinds, reverse=True))


def name_of(item: Item) -> str:
    if isinstance(item, Frame):
        return f"{item.path} at {clock(item.time)} (frame {item.index})"
    return item


def false_alarms(detector: AutoencoderDetector) -> str:
    reference = detector._reference
    if not reference.unseen:
        return (
            "The false-alarm rate is unknown, and may be high: the threshold comes from training "
            "errors, which run low. Run 'skad calibrate' on other normal images."
        )
    rate, low, high = detector._threshold.false_alarm_rate(reference.errors)
    sentence = (
        f"Expect about {_percent(rate)} false alarms (95% interval: {_percent(low)} to "
        f"{_percent(high)}), going by {len(reference.errors):,} images scored as unseen."
    )
    if detector.contamination:
        sentence += " Any anomalies among those count too, so expect fewer."
    return sentence


def has_drifted(drift: Drift) -> bool:
    return drift.p_value < _DRIFT_LEVEL


def describe_drift(drift: Drift, normal_only: bool) -> str:
    subject = "The normal images of this batch have" if normal_only else "This batch has"
    figures = (
        f"the median score is {drift.ratio:,.2f} times that of the images that set the threshold "
        f"(p = {drift.p_value:.2g})"
    )
    if not has_drifted(drift):
        return f"{subject} no drift that a test can tell from chance: {figures}."
    advice = "Check" if normal_only else "Unless many of them are anomalies, check"
    return (
        f"{subject} drifted as a whole: {figures}. Reason: {drift.reason}. {advice} the camera "
        "and the light, or fit again on images like these."
    )


def _percent(share: float) -> str:
    return np.format_float_positional(100 * share, 2, fractional=False, trim="-") + "%"
