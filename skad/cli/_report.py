"""One self-contained page about a scoring run. Each list is capped, so its size is too."""

import html
import math
from collections import Counter
from importlib.resources import files
from itertools import compress, islice
from string import Template

import numpy as np

from skad._atomic import atomic_path
from skad._display import (
    LEFT_OUT,
    OUTLINE,
    bounds,
    clock,
    deviation,
    preview,
    printable,
    worst_rows,
)
from skad.cli._drawing import HEAT_GRADIENT, figure, histogram, timeline
from skad.cli._moments import one_per_moment, rows_by_video
from skad.cli._results import Results
from skad.cli._wording import describe_drift, false_alarms, has_drifted, noun, share
from skad.inputs import Pictures

_MOST_IMAGES, _MOST_MISTAKES, _MOST_CLASSES, _MOST_UNREADABLE = 24, 6, 30, 50
_MOST_VIDEOS = 8
_WORST = {"images": "images", "frames": "moments", "images and frames": "images and moments"}
_FALSE_ALARM_RATES = (0, 0.001, 0.01, 0.02, 0.05, 0.1, 0.2)


def write_report(results: Results, title: str, output: str) -> None:
    sections = [_drift(results), _unreadable(results)]
    if results.is_scored.any():
        order = worst_rows(results.detector, results.scores, len(results.scores))
        worst = one_per_moment(order, _MOST_IMAGES, results.frames, results.flags)
        sections += [_timelines(results, worst), _distribution(results)]
        sections += [_reasons(results), _products(results), _classes(results)]
        if not math.isnan(results.auc):
            sections.append(_thresholds(results))
        sections += _mistakes(results, order)
        sections.append(f"<h2>Worst {_WORST[noun(results.X)]}</h2>{_gallery(results, worst)}")
    page = Template(files("skad.cli").joinpath("report.html").read_text("utf-8")).substitute(
        title=_escape(title),
        headline=results.headline,
        summary=_summary(results),
        sections="\n".join(sections),
        heat_gradient=HEAT_GRADIENT,
        left_out=f"rgb{LEFT_OUT}",
        outline=OUTLINE,
    )
    with atomic_path(output) as scratch:
        scratch.write_text(page, encoding="utf-8")


def _summary(results: Results) -> str:
    *lower, upper = bounds(results.detector)
    rule = f"above {upper:.4g}" + "".join(f" or below {bound:.4g}" for bound in lower)
    summary = f"{type(results.detector).__name__} flags scores {rule}."
    if not math.isnan(results.auc):
        summary += f" The AUC of all other classes against the normal one is {results.auc:.3f}."
    return f"{summary} {_escape(false_alarms(results.detector))}"


def _drift(results: Results) -> str:
    if results.drift is None:
        return ""
    style = "alert" if has_drifted(results.drift) else "note"
    sentence = describe_drift(results.drift, normal_only=results.normal is not None)
    return f'<p id="drift" class="{style}">{_escape(sentence)}</p>'


def _unreadable(results: Results) -> str:
    if not results.unreadable:
        return ""
    items = ""
    for (path, frame), reason in islice(results.unreadable.items(), _MOST_UNREADABLE):
        place = "" if frame is None else f", frame {frame}"
        items += f"<li><code>{_escape(path)}</code>{place}: {_escape(reason)}</li>"
    return (
        f'<details id="unreadable"><summary>Unreadable {noun(results.X)}, which have no score: '
        f"{len(results.unreadable):,}</summary><ul>{items}</ul>"
        f"{_more(len(results.unreadable) - _MOST_UNREADABLE)}</details>"
    )


def _timelines(results: Results, worst: list[int]) -> str:
    """The videos with the highest scores first."""
    deviations = deviation(results.detector, results.scores)
    videos = rows_by_video(results.frames)
    paths = [path for path, rows in videos.items() if results.is_scored[rows].any()]
    if not paths:
        return ""
    paths.sort(key=lambda path: -np.nanmax(deviations[videos[path]]))
    charts = ""
    for path in paths[:_MOST_VIDEOS]:
        rows = videos[path]
        times = np.array([results.frames[row].time for row in rows])
        is_marked = np.isin(rows, worst) & results.flags[rows]
        flagged = share(results.flags[rows][results.is_scored[rows]])
        charts += f"<p><code>{_escape(path)}</code>: {flagged} frames flagged</p>"
        charts += timeline(times, results.scores[rows], is_marked, bounds(results.detector))
    return (
        f'<h2>Score over time</h2>{charts}<p class="note"><span class="key threshold"></span>'
        'threshold <span class="key moment"></span>flagged moment that is shown below</p>'
        f"{_more(len(paths) - _MOST_VIDEOS)}"
    )


def _distribution(results: Results) -> str:
    masks = {"all": results.is_scored}
    if not math.isnan(results.auc):
        masks = {"normal": results.is_normal, "other": results.is_anomaly}
    groups = {name: results.scores[mask] for name, mask in masks.items()}
    keys = "".join(f'<span class="key {name}"></span>share of {name} images ' for name in groups)
    return (
        f"<h2>Scores</h2>{histogram(groups, bounds(results.detector))}"
        f'<p class="note">{keys}<span class="key threshold"></span>threshold</p>'
    )


def _reasons(results: Results) -> str:
    counts = Counter(compress(results.reasons, results.flags))
    if not counts:
        return ""
    rows = [_row("th", ["Reason", "Flagged"])]
    rows += [_row("td", [reason, f"{count:,}"]) for reason, count in counts.most_common()]
    return f"<h2>Reasons</h2><table>{''.join(rows)}</table>"


def _products(results: Results) -> str:
    sizes = Counter(compress(results.products, results.is_scored))
    if not sizes:
        return ""
    n_flagged = Counter(compress(results.products, results.flags))
    rows = [_row("th", ["Judged as", "Images", "Flagged", "Share"])]
    for name, size in sorted(sizes.most_common(_MOST_CLASSES)):
        count = n_flagged[name]
        rows.append(_row("td", [str(name), f"{size:,}", f"{count:,}", f"{count / size:.1%}"]))
    return f"<h2>Products</h2><table>{''.join(rows)}</table>{_more(len(sizes) - _MOST_CLASSES)}"


def _classes(results: Results) -> str:
    sizes = Counter(compress(results.classes, results.is_scored))
    if len(sizes) < 2:
        return ""
    shown = sorted(sizes, key=lambda name: (name != results.normal, -sizes[name]))[:_MOST_CLASSES]
    header = ["Class", "Images", "Flagged", "Share"] + (["AUC"] if results.normal else [])
    rows = [_row("th", header)]
    for name in sorted(shown, key=lambda name: (name != results.normal, name)):
        members = results.in_class(name)
        flags, auc = results.flags[members], results.auc_of(members)
        verdict = "normal" if name == results.normal else "" if math.isnan(auc) else f"{auc:.3f}"
        cells = [name, f"{len(flags):,}", f"{flags.sum():,}", f"{flags.mean():.1%}", verdict]
        rows.append(_row("td", cells[: len(header)]))
    return f"<h2>Classes</h2><table>{''.join(rows)}</table>{_more(len(sizes) - len(shown))}"


def _thresholds(results: Results) -> str:
    """The threshold in use, one for each of some false-alarm rates, and one that misses nothing."""
    detector = results.detector
    # The value of `threshold_` below which each image is flagged, with one tail or two.
    levels = deviation(detector, results.scores) + (detector.threshold_ + detector.offset_)
    normal, anomalies = np.sort(levels[results.is_normal])[::-1], levels[results.is_anomaly]
    steps = np.unique([0, *levels[results.is_scored], 2 * np.nanmax(levels)])
    choices = {detector.threshold_: f"{detector.threshold_:.4g} (in use)"}
    for rate in (*_FALSE_ALARM_RATES, 1):
        # The highest threshold that catches as many as this rate allows.
        caught = anomalies[anomalies > (normal[int(rate * len(normal))] if rate < 1 else 0)]
        at = np.searchsorted(steps, caught.min()) if len(caught) else len(steps) - 1
        value = _round_between(steps[at - 1], steps[at])
        choices.setdefault(value, repr(value))
    rows = [_row("th", ["Threshold", "Anomalies caught", "False alarms"])]
    for value in sorted(choices, reverse=True):
        rows.append(_row("td", [choices[value], share(anomalies > value), share(normal > value)]))
    return (
        f'<h2>Other thresholds</h2><table id="thresholds">{"".join(rows)}</table><p class="note">'
        "They were chosen on these images, and will do a little worse on others. To set one:<br>"
        "<code>skad calibrate DETECTOR -o FILE --threshold VALUE</code></p>"
    )


def _round_between(low: float, high: float) -> float:
    """A number near the middle, with few digits, that flags `high` and passes `low`."""
    rounded = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(3, 17))
    return next((value for value in rounded if low < value < high), float(low))


def _mistakes(results: Results, order: np.ndarray) -> list[str]:
    if results.normal is None:
        return []
    sections = []
    for title, rows, among, wrong, verb in [
        ("Worst misses", order[::-1], results.is_anomaly, ~results.flags, "Anomalies passed"),
        ("Worst false alarms", order, results.is_normal, results.flags, "Normal images flagged"),
    ]:
        if among.any():
            mistakes = rows[(among & wrong)[rows]]
            shown = one_per_moment(mistakes, _MOST_MISTAKES, results.frames, results.flags)
            gallery = _gallery(results, shown)
            sections.append(f"<h2>{title}</h2><p>{verb}: {share(wrong[among])}.</p>{gallery}")
    return sections


def _gallery(results: Results, rows: list[int]) -> str:
    if not rows:
        return ""
    source = results.X if isinstance(results.X, np.ndarray) else Pictures(results.X)
    previews = [preview(results.detector, source, row) for row in rows]
    top = max(float(p.heat[np.isfinite(p.heat)].max(initial=0)) for p in previews)
    figures = [
        figure(shown, top, _caption(results, row, shown.n_regions))
        for row, shown in zip(rows, previews, strict=True)
    ]
    keys = '<span class="key region"></span>region ' if results.flags[rows].any() else ""
    if any(shown.outside.any() for shown in previews):
        keys += '<span class="key left-out"></span>left out by the region of interest'
    return (
        f'<p class="note">Error in these heat maps: 0 <span class="scale"></span> {top:.3g} {keys}'
        f'</p><div class="gallery">{"".join(figures)}</div>'
    )


def _caption(results: Results, row: int, n_regions: int) -> str:
    facts = ["Not flagged"]
    if results.flags[row]:
        reason = f": {results.reason(row)}" if results.reasons else ""
        facts = [f"<b>Flagged{reason}</b>", f"{n_regions:,} region{'s' * (n_regions != 1)}"]
    facts.append(f"score {results.scores[row]:.4g}")
    if results.products:
        facts.append(f"product {_escape(str(results.products[row]))}")
    caption = f"{', '.join(facts)}<br><code>{_escape(results.names[row])}</code>"
    if row in results.frames:
        frame = results.frames[row]
        caption += f" at {clock(frame.time)} (frame {frame.index})"
    return caption


def _row(tag: str, cells: list[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{_escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _more(count: int) -> str:
    return f'<p class="note">And {count:,} more, in the CSV file.</p>' if count > 0 else ""


def _escape(name: str) -> str:
    return html.escape(printable(name))
