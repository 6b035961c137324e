"""`skad score`."""

import math
import os
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from skad._atomic import atomic_path
from skad.cli import say
from skad.cli._files import Item, check_output, load_detector, path_of, subfolders
from skad.cli._measuring import read_batch, split
from skad.cli._outputs import columns_for, mask_path, region_entries, write_csv, write_masks
from skad.cli._results import Results, Unreadable
from skad.cli._wording import describe_drift, has_drifted, noun
from skad.detectors import AutoencoderDetector
from skad.inputs import Frame, UnreadableImageError, open_input, progress_bar
from skad.scoring import Measurements

_SOME_UNREADABLE = 3
_MOST_WARNINGS = 10
_MOST_WITHOUT_BAR = 256


def score(args: Namespace) -> int:
    detector = load_detector(args.detector).set_params(verbose=0)
    items, root = _images(args.inputs)
    paths = [path_of(item) for item in items]
    normal = _normal_class(args.normal, root) if args.normal else None
    depth = len(Path(normal).parts) if normal else 1
    classes = subfolders(list(map(os.path.abspath, paths)), os.path.abspath(root), depth)
    if normal and normal not in classes:
        raise ValueError(f"Found no images in {args.normal!r}.")
    masks = {}
    if args.masks is not None:
        masks = {item: mask_path(item, root, args.masks) for item in items}
    outputs = _check_outputs(args, list(dict.fromkeys(paths)), masks)

    columns = columns_for(detector, items)
    found, is_read, unreadable = _read_all(detector, items, columns, masks, args)
    results = Results.of(detector, items, paths, found, is_read)
    results = replace(results, classes=classes, normal=normal, unreadable=unreadable)
    results.drift = results.drift_in(found)
    write_csv(results, columns, args.output)  # first, so that it outlasts a report that fails
    if args.report:
        from skad.cli._report import write_report  # most runs need none

        more = f" and {len(args.inputs) - 1:,} more" if len(args.inputs) > 1 else ""
        write_report(results, args.inputs[0] + more, args.report)

    if not args.quiet:
        auc = "" if math.isnan(results.auc) else f" AUC {results.auc:.3f}."
        print(f"{results.headline}.{auc} Wrote {' and '.join(map(repr, outputs))}.")
    if results.drift and has_drifted(results.drift):
        say("warning", describe_drift(results.drift, normal_only=normal is not None))
    if unreadable:
        say(
            "warning",
            f"{len(unreadable):,} of {len(items):,} {noun(items)} could not be read. "
            f"{args.output!r} lists them as unreadable.",
        )
    return _SOME_UNREADABLE if unreadable else 0


def _read_all(
    detector: AutoencoderDetector,
    items: list[Item],
    columns: list[str],
    masks: dict[Item, str],
    args: Namespace,
) -> tuple[Measurements, np.ndarray, Unreadable]:
    """Write masks and regions as they come. Returns what was measured, and of which items."""
    unreadable: dict[tuple[str, int | None], str] = {}

    def note_unreadable(error: UnreadableImageError) -> None:
        # The error itself would keep its pixels alive.
        unreadable[error.path, error.frame] = error.reason
        if len(unreadable) <= _MOST_WARNINGS:
            say("warning", error)

    defects = bool(masks or args.regions)
    pieces: list[Measurements] = []
    are_read: list[np.ndarray] = []
    with ExitStack() as stack:
        regions = bar = None
        if args.regions:
            scratch = stack.enter_context(atomic_path(args.regions))
            regions = stack.enter_context(open(scratch, "w", encoding="utf-8"))
        if not args.quiet and (defects or len(items) > _MOST_WITHOUT_BAR):
            bar = stack.enter_context(progress_bar("Scoring", "image", len(items)))
        for some in split(detector, items, defects):
            batch = read_batch(detector, some, defects, note_unreadable)
            if masks:
                write_masks(batch, masks)
            if regions:
                regions.write(",\n" if pieces else "[\n")
                regions.write(",\n".join(region_entries(detector, batch, columns, masks)))
            pieces.append(batch.found)
            are_read.append(batch.is_read)
            del batch  # before the next one's maps are made
            if bar is not None:
                bar.update(len(some))
        if regions:
            regions.write("\n]\n")
    return Measurements.concatenate(pieces), np.concatenate(are_read), unreadable


def _images(inputs: list[str]) -> tuple[list[Item], str]:
    """The images and frames in `inputs`, and the nearest folder that holds them all."""
    items = [item for given in inputs for item in open_input(given).items]
    folders = [path if os.path.isdir(path) else os.path.dirname(path) or "." for path in inputs]
    root = os.path.commonpath(map(os.path.abspath, folders)) if folders[1:] else folders[0]
    return list(dict.fromkeys(items)), root


def _normal_class(normal: str, folder: str) -> str:
    """`normal` as a path from `folder`, whether it was given from there or from here."""
    for candidate in (os.path.join(folder, normal), normal):
        # As written first: a subfolder may be a link to some other place.
        for full_path in (os.path.abspath, os.path.realpath):
            path, root = Path(full_path(candidate)), Path(full_path(folder))
            if path.is_dir() and root in path.parents:
                return str(path.relative_to(root))
    raise ValueError(f"--normal must name a subfolder of {folder!r}, which {normal!r} is not.")


def _check_outputs(args: Namespace, paths: list[str], masks: dict[Item, str]) -> list[str]:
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
        uses += [(_mask_of(item), mask) for item, mask in masks.items()]
    first_use: dict[str, str] = {}
    for use, path in uses:
        other = first_use.setdefault(os.path.realpath(path), use)
        if other != use:
            raise ValueError(f"Cannot write {path!r}: {other} and {use} are the same file.")
    for mask in masks.values():
        os.makedirs(os.path.dirname(mask) or os.curdir, exist_ok=True)
        check_output(mask)
    return list(named.values())


def _mask_of(item: Item) -> str:
    if isinstance(item, Frame):
        return f"the mask of frame {item.index} of {os.path.realpath(item.path)!r}"
    return f"the mask of {os.path.realpath(item)!r}"
