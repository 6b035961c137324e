"""`skad score`."""

import csv
import json
import math
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from skad._atomic import atomic_path
from skad._display import printable
from skad.cli import say
from skad.cli._files import check_output, load_detector, subfolders
from skad.cli._report import write_report
from skad.cli._results import Results
from skad.detectors import AutoencoderDetector, Inspection
from skad.inputs import UnreadableImageError, open_input, read_header

_SOME_UNREADABLE = 3
_MOST_WARNINGS = 10
_CHUNK_PIXELS, _CHUNK_IMAGES = 2**24, 256
_FORMULA_STARTS = tuple("=+-@\t\r\n ")


def score(args: Namespace) -> int:
    detector = load_detector(args.detector).set_params(verbose=int(not args.quiet))
    paths, root = _images(args.inputs)
    normal = args.normal and _normal_class(args.normal, root)
    depth = len(Path(normal).parts) if normal else 1
    classes = subfolders(list(map(os.path.abspath, paths)), os.path.abspath(root), depth)
    if normal and normal not in classes:
        raise ValueError(f"Found no images in {args.normal!r}.")
    masks = {}
    if args.masks is not None:  # the old suffix stays, or a.jpg and a.png would share a mask
        masks = {p: os.path.join(args.masks, f"{os.path.relpath(p, root)}.png") for p in paths}
    outputs = _check_outputs(args, paths, masks)

    unreadable: dict[str, str] = {}

    def note_unreadable(error: UnreadableImageError) -> None:
        unreadable[error.path] = error.reason  # the error itself would keep its pixels alive
        if len(unreadable) <= _MOST_WARNINGS:
            say("warning", error)

    if masks or args.regions:
        scores = _inspect(detector, paths, masks, args.regions, note_unreadable)
    else:
        scores = detector.anomaly_score(paths, on_unreadable=note_unreadable)
    results = Results(detector, paths, paths, scores, classes, normal, unreadable)
    _write_csv(results, args.output)  # first, so that it outlasts a report that fails
    if args.report:
        more = f" and {len(args.inputs) - 1:,} more" if len(args.inputs) > 1 else ""
        write_report(results, args.inputs[0] + more, args.report)
    if not args.quiet:
        auc = "" if math.isnan(results.auc) else f" AUC {results.auc:.3f}."
        print(f"{results.headline}.{auc} Wrote {' and '.join(map(repr, outputs))}.")
    if unreadable:
        say(
            "warning",
            f"{len(unreadable):,} of {len(paths):,} files could not be read. "
            f"{args.output!r} lists them as unreadable.",
        )
    return _SOME_UNREADABLE if unreadable else 0


def _images(inputs: list[str]) -> tuple[list[str], str]:
    """The images in some files and folders, and the nearest folder that holds them all."""
    paths = [path for given in inputs for path in open_input(given).items]
    folders = [path if os.path.isdir(path) else os.path.dirname(path) or "." for path in inputs]
    root = os.path.commonpath(map(os.path.abspath, folders)) if folders[1:] else folders[0]
    return list(dict.fromkeys(paths)), root


def _normal_class(normal: str, folder: str) -> str:
    """`normal` as a path from `folder`, whether it was given from there or from here."""
    for candidate in (os.path.join(folder, normal), normal):
        # As written first: a subfolder may be a link to some other place.
        for full_path in (os.path.abspath, os.path.realpath):
            path, root = Path(full_path(candidate)), Path(full_path(folder))
            if path.is_dir() and root in path.parents:
                return str(path.relative_to(root))
    raise ValueError(f"--normal must name a subfolder of {folder!r}, which {normal!r} is not.")


def _check_outputs(args: Namespace, paths: list[str], masks: dict[str, str]) -> list[str]:
    """Returns the outputs that were asked for, having made the masks' folders."""
    named = {f"--{name}": getattr(args, name) for name in ("output", "report", "regions", "masks")}
    named = {option: path for option, path in named.items() if path is not None}
    for option in named.keys() - {"--masks"}:
        check_output(named[option], [args.detector, *paths])
    uses = list(named.items())  # no file may have two
    if masks:
        for folder in filter(os.path.isdir, args.inputs):
            if Path(os.path.realpath(args.masks)).is_relative_to(os.path.realpath(folder)):
                raise ValueError(f"--masks is inside {folder!r}, where masks would be scored too.")
        uses += [("an input", path) for path in (args.detector, *paths)]
        uses += [(f"the mask of {os.path.realpath(p)!r}", mask) for p, mask in masks.items()]
    first_use: dict[str, str] = {}
    for use, path in uses:
        if (other := first_use.setdefault(os.path.realpath(path), use)) != use:
            raise ValueError(f"Cannot write {path!r}: {other} and {use} are the same file.")
    for mask in masks.values():
        os.makedirs(os.path.dirname(mask) or os.curdir, exist_ok=True)
        check_output(mask)
    return list(named.values())


def _inspect(
    detector: AutoencoderDetector,
    paths: list[str],
    masks: dict[str, str],
    regions: str | None,
    on_unreadable: Callable[[UnreadableImageError], None],
) -> np.ndarray:
    """Write masks and regions as they come, and keep only the scores."""
    scores: list[float] = []
    with (
        atomic_path(regions) if regions else nullcontext(os.devnull) as scratch,
        open(scratch, "w", encoding="utf-8") as file,
        tqdm(desc="Scoring", unit="image", total=len(paths), disable=not detector.verbose) as bar,
    ):
        detector.set_params(verbose=0)
        for chunk in _chunks(paths, math.prod(detector.image_size_ or ())):
            found = detector.inspect(chunk, on_unreadable=on_unreadable)
            for row, path in enumerate(chunk):
                entry = _entry(detector, found, row, path, masks.get(path))
                file.write(f"{',' if scores else '['}\n{json.dumps(entry)}")
                scores.append(found.scores[row])
                if entry["mask"]:
                    _write_mask(found.masks[row], masks[path])
                elif masks:  # an unreadable file must not keep the mask of an earlier run
                    Path(masks[path]).unlink(missing_ok=True)
            del found  # before the next chunk's maps are made
            bar.update(len(chunk))
        file.write("\n]\n")
    return np.array(scores)


def _chunks(paths: list[str], working_pixels: int) -> Iterator[list[str]]:
    """As many images at a time as have heat maps that fit in a fixed amount of memory."""
    chunk: list[str] = []
    total = 0
    for path in paths:
        try:
            pixels = math.prod(read_header(path)[:2])
        except UnreadableImageError:  # `inspect` reports it
            pixels = 0
        pixels = max(pixels, working_pixels, _CHUNK_PIXELS // _CHUNK_IMAGES)
        if chunk and total + pixels > _CHUNK_PIXELS:
            yield chunk
            chunk, total = [], 0
        chunk.append(path)
        total += pixels
    yield chunk


def _entry(
    detector: AutoencoderDetector, found: Inspection, row: int, path: str, mask_path: str | None
) -> dict[str, Any]:
    """An image's entry in the regions file."""
    score, mask = found.scores[row], found.masks[row]
    is_read = not math.isnan(score)
    return {
        "path": printable(path),
        "anomaly_score": _number(score),
        "is_anomaly": bool(detector.is_anomalous(score)),
        "p_value": _number(found.p_values[row]),
        "size": mask.shape if is_read else None,
        "mask": printable(mask_path) if mask_path and is_read else None,
        "regions": [
            {name: getattr(region, name) for name in ("box", "area", "centroid", "score")}
            for region in found.regions[row]
        ],
    }


def _write_mask(mask: np.ndarray, output: str) -> None:
    with atomic_path(output) as scratch:
        Image.fromarray(mask * np.uint8(255)).save(scratch, "png")


def _write_csv(results: Results, output: str) -> None:
    columns = results.scores, results.flags, results.detector._p_values_of(results.scores)
    # Excel garbles accents without a byte-order mark. Other readers trip on one, so only if needed.
    encoding = "utf-8" if all(map(str.isascii, results.names)) else "utf-8-sig"
    with atomic_path(output) as scratch, scratch.open("w", encoding=encoding, newline="") as file:
        file.write("path,anomaly_score,is_anomaly,p_value\r\n")
        # Paths are always quoted: some spreadsheets also start a cell at a semicolon or a tab.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for path, score, flag, p_value in zip(results.names, *columns, strict=True):
            verdict = "unreadable" if math.isnan(score) else bool(flag)
            writer.writerow([_as_text(path), _number(score), verdict, _number(p_value)])


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _as_text(path: str) -> str:
    """The same file, by a name that a spreadsheet does not take for a formula."""
    return printable(os.path.join(os.curdir, path) if path.startswith(_FORMULA_STARTS) else path)
