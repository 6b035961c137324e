"""One self-contained page about a scoring run. Each list is capped, so its size is too."""

import html
import math
from collections import Counter
from importlib.resources import files
from itertools import compress, islice
from string import Template

import numpy as np

from skad._atomic import atomic_path
from skad._evidence import bounds, pictures_and_maps, printable, take, worst_rows
from skad.cli._drawing import HEAT_GRADIENT, heat_colours, histogram, image_tag
from skad.cli._findings import Findings

_MOST_IMAGES, _MOST_CLASSES, _MOST_UNREADABLE = 24, 30, 50


def write_report(findings: Findings, title: str, output: str) -> None:
    sections = [_unreadable(findings)]
    if findings.is_scored.any():
        sections += [_distribution(findings), _classes(findings), _worst(findings)]
    page = Template(files("skad.cli").joinpath("report.html").read_text("utf-8")).substitute(
        title=_text(title),
        headline=findings.headline,
        summary=_summary(findings),
        sections="\n".join(sections),
        heat_gradient=HEAT_GRADIENT,
    )
    with atomic_path(output) as scratch:
        scratch.write_text(page, encoding="utf-8")


def _summary(findings: Findings) -> str:
    *lower, upper = bounds(findings.detector)
    rule = f"above {upper:.4g}" + "".join(f" or below {bound:.4g}" for bound in lower)
    summary = f"{type(findings.detector).__name__} flags scores {rule}."
    if not math.isnan(findings.auc):
        summary += f" The AUC of all other classes against the normal one is {findings.auc:.3f}."
    return summary


def _unreadable(findings: Findings) -> str:
    if not findings.unreadable:
        return ""
    items = "".join(
        f"<li><code>{_text(name)}</code>: {_text(reason)}</li>"
        for name, reason in islice(findings.unreadable.items(), _MOST_UNREADABLE)
    )
    return (
        f'<details id="unreadable"><summary>Unreadable files, which have no score: '
        f"{len(findings.unreadable):,}</summary><ul>{items}</ul>"
        f"{_more(len(findings.unreadable) - _MOST_UNREADABLE)}</details>"
    )


def _distribution(findings: Findings) -> str:
    masks = {"all": findings.is_scored}
    if not math.isnan(findings.auc):
        masks = {"normal": findings.is_normal, "other": findings.is_scored & ~findings.is_normal}
    groups = {name: findings.scores[mask] for name, mask in masks.items()}
    keys = "".join(f'<span class="key {name}"></span>share of {name} images ' for name in groups)
    return (
        f"<h2>Scores</h2>{histogram(groups, bounds(findings.detector))}"
        f'<p class="note">{keys}<span class="key threshold"></span>threshold</p>'
    )


def _classes(findings: Findings) -> str:
    sizes = Counter(compress(findings.classes, findings.is_scored))
    if len(sizes) < 2:
        return ""
    shown = sorted(sizes, key=lambda name: (name != findings.normal, -sizes[name]))[:_MOST_CLASSES]
    header = ["Class", "Images", "Flagged", "Share"] + ["AUC"] * bool(findings.normal)
    rows = [_row("th", header)]
    for name in sorted(shown, key=lambda name: (name != findings.normal, name)):
        members = findings.in_class(name)
        flags, auc = findings.flags[members], findings.auc_of(members)
        verdict = "normal" if name == findings.normal else "" if math.isnan(auc) else f"{auc:.3f}"
        cells = [name, f"{len(flags):,}", f"{flags.sum():,}", f"{flags.mean():.1%}", verdict]
        rows.append(_row("td", cells[: len(header)]))
    return f"<h2>Classes</h2><table>{''.join(rows)}</table>{_more(len(sizes) - len(shown))}"


def _worst(findings: Findings) -> str:
    rows = worst_rows(findings.detector, findings.scores, _MOST_IMAGES)
    pictures, maps = pictures_and_maps(findings.detector, take(findings.X, rows))
    top = float(maps[np.isfinite(maps)].max(initial=0))
    figures = [
        f"<figure>{image_tag(picture, 'Image')}{image_tag(heat_colours(errors, top), 'Heat map')}"
        f"<figcaption>{'<b>Flagged</b>' if findings.flags[row] else 'Not flagged'}, score "
        f"{findings.scores[row]:.4g}<br><code>{_text(findings.names[row])}</code></figcaption>"
        "</figure>"
        for row, picture, errors in zip(rows, pictures, maps, strict=True)
    ]
    return (
        f'<h2>Worst images</h2><p class="note">Error in every heat map: 0 <span class="scale">'
        f'</span> {top:.3g}</p><div class="gallery">{"".join(figures)}</div>'
    )


def _row(tag: str, cells: list[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"


def _more(count: int) -> str:
    return f'<p class="note">And {count:,} more, in the CSV file.</p>' if count > 0 else ""


def _text(name: str) -> str:
    return html.escape(printable(name))
