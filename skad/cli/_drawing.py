"""The report's pictures, as HTML that needs no other file and no plotting library."""

import base64
import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from skad._display import LEFT_OUT, Preview, bin_edges, clock, outline

# Evenly spaced stops along matplotlib's "inferno", which `skad.plot` uses.
_HEAT = np.array(
    [(0, 0, 4), (66, 10, 104), (147, 38, 103), (221, 81, 58), (252, 165, 10), (252, 255, 164)]
)
HEAT_GRADIENT = ", ".join(f"rgb({red} {green} {blue})" for red, green, blue in _HEAT)

_LARGEST_PNG = 64
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 860, 30, 200  # of a chart's axes
_TICK_SECONDS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)
_MOST_TICKS = 10


def figure(shown: Preview, top: float, caption: str) -> str:
    """An image with its regions outlined, and its heat map on a scale up to `top`."""
    height, width = shown.mask.shape
    lines = "".join("M{} {}L{} {}".format(*line.flat) for line in outline(shown.mask))
    # Twice, so that a dark edge sets the line off from any picture.
    paths = "".join(f'<path class="{name}" d="{lines}"/>' for name in ("edge", "outline"))
    overlay = f'<svg viewBox="0 0 {width} {height}">{paths}</svg>' if lines else ""
    heat = _heat_colours(shown.heat, top)
    heat[shown.outside] = LEFT_OUT
    layout = "strip" if width > 4 * height else "wide" if width > 1.5 * height else "upright"
    return (
        f'<figure class="{layout}"><div>{_image_tag(shown.picture, "Image")}{overlay}</div>'
        f"{_image_tag(heat, 'Heat map')}<figcaption>{caption}</figcaption></figure>"
    )


def _heat_colours(errors: np.ndarray, top: float) -> np.ndarray:
    stops = np.linspace(0, top or 1, len(_HEAT))
    channels = [np.interp(np.nan_to_num(errors, nan=top), stops, values) for values in _HEAT.T]
    return np.stack(channels, axis=-1).round().astype(np.uint8)


def _image_tag(pixels: np.ndarray, alt: str) -> str:
    # JPEG keeps photographs small, but would smear an image whose every pixel shows.
    kind = "png" if max(pixels.shape[:2]) <= _LARGEST_PNG else "jpeg"
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, kind, quality=85)
    data = base64.b64encode(encoded.getvalue()).decode()
    return f'<img class="{kind}" alt="{alt}" src="data:image/{kind};base64,{data}">'


def histogram(groups: Mapping[str, np.ndarray], thresholds: Sequence[float]) -> str:
    """An SVG of the share of each group's scores in each bin. The keys are CSS classes."""
    edges, is_logarithmic = bin_edges(np.concatenate([*groups.values()]), thresholds)
    xs = np.linspace(_LEFT, _RIGHT, len(edges))
    counts = {name: np.histogram(scores, edges)[0] for name, scores in groups.items()}
    tallest = max(found.max() / found.sum() for found in counts.values())
    shapes = [f'<path class="axis" d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}"/>']
    for name, found in counts.items():
        for at in np.flatnonzero(found):
            # One image in 100,000 is what the reader is looking for, so no bar is too low to see.
            height = max(2, found[at] / found.sum() / tallest * (_BOTTOM - _TOP))
            shapes.append(
                f'<rect class="{name}" x="{xs[at]:.1f}" y="{_BOTTOM - height:.1f}" '
                f'width="{xs[1] - xs[0] - 1:.1f}" height="{height:.1f}"><title>{found[at]:,} '
                f"from {edges[at]:.3g} to {edges[at + 1]:.3g}</title></rect>"
            )
    for bound, anchor in zip(thresholds[::-1], ("start", "end"), strict=False):
        x = float(np.interp(bound, edges, xs))
        shapes.append(f'<path class="threshold" d="M{x:.1f} {_TOP - 8}V{_BOTTOM}"/>')
        shapes.append(_text(x, _TOP - 14, f"{bound:.4g}", anchor if thresholds[1:] else "middle"))
    for x, edge in zip(xs[::5], edges[::5], strict=True):
        shapes.append(_text(x, _BOTTOM + 18, _short(edge)))
    title = "Anomaly score (logarithmic)" if is_logarithmic else "Anomaly score"
    shapes.append(_text((_LEFT + _RIGHT) / 2, _BOTTOM + 40, title))
    shapes.append(_text(_LEFT - 6, _TOP + 5, f"{tallest:.0%}", "end"))
    shapes.append(_text(_LEFT - 6, _BOTTOM, "0%", "end"))
    return f'<svg viewBox="0 0 900 250" role="img" aria-label="Histogram">{"".join(shapes)}</svg>'


def timeline(
    times: np.ndarray, scores: np.ndarray, is_marked: np.ndarray, thresholds: Sequence[float]
) -> str:
    """An SVG of a video's scores over time. It has a gap where they are NaN."""
    edges, is_logarithmic = bin_edges(scores[~np.isnan(scores)], thresholds)
    heights = np.linspace(_BOTTOM, _TOP, len(edges))
    duration = max(float(times[-1]), _TICK_SECONDS[0])
    xs = np.interp(times, [0, duration], [_LEFT, _RIGHT])
    ys = np.interp(scores, edges, heights)
    shapes = [
        f'<path class="axis" d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}"/>',
        f'<path class="curve" d="{_curve(xs, ys)}"/>',
    ]
    for bound in thresholds:
        y = round(float(np.interp(bound, edges, heights)), 1)
        shapes.append(f'<path class="threshold" d="M{_LEFT} {y}H{_RIGHT}"/>')
        shapes.append(_text(_RIGHT + 4, y + 4, _short(bound), "start"))
    for at in np.flatnonzero(is_marked):
        shapes.append(
            f'<circle class="moment" cx="{xs[at]:.1f}" cy="{ys[at]:.1f}" r="4">'
            f"<title>{clock(times[at])}, score {scores[at]:.4g}</title></circle>"
        )
    for time in _ticks(duration):
        x = float(np.interp(time, [0, duration], [_LEFT, _RIGHT]))
        shapes.append(_text(x, _BOTTOM + 18, clock(time).removesuffix(".00")))
    for y, edge in zip(heights[::10], edges[::10], strict=True):
        shapes.append(_text(_LEFT - 6, y + 4, _short(edge), "end"))
    title = "Anomaly score (logarithmic)" if is_logarithmic else "Anomaly score"
    shapes.append(_text(_LEFT, _TOP - 14, title, "start"))
    return f'<svg viewBox="0 0 900 225" role="img" aria-label="Timeline">{"".join(shapes)}</svg>'


def _curve(xs: np.ndarray, ys: np.ndarray) -> str:
    """Through each pixel column's extremes, so that it stays small and loses no peak."""
    columns, starts = np.unique(xs.round().astype(int), return_index=True)
    tops, bottoms = np.fmin.reduceat(ys, starts), np.fmax.reduceat(ys, starts)
    path, command = "", "M"
    for x, top, bottom in zip(columns, tops, bottoms, strict=True):
        if np.isnan(top):
            command = "M"
        else:
            path += f"{command}{x} {top:.0f}V{bottom:.0f}"
            command = "L"
    return path


def _ticks(duration: float) -> np.ndarray:
    least = duration / _MOST_TICKS
    whole_hours = 3600 * math.ceil(least / 3600)
    step = next((step for step in _TICK_SECONDS if step >= least), whole_hours)
    return np.arange(0, duration + 1e-9, step)


def _short(value: float) -> str:
    """Three digits, in a form that fits beside an axis: 1140, and then 1.14e5."""
    if 100 <= value < 99_950:
        return f"{float(f'{value:.3g}'):.0f}"
    return f"{value:.3g}".replace("e+0", "e").replace("e-0", "e-")


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{text}</text>'
