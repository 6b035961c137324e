"""`skad score`."""

import csv
import math
import os
from argparse import Namespace
from pathlib import Path

from skad._atomic import atomic_path
from skad._evidence import printable
from skad.cli import say
from skad.cli._files import check_output, load_detector, subfolders
from skad.cli._findings import Findings
from skad.cli._report import write_report
from skad.inputs import UnreadableImageError, list_images

_SOME_UNREADABLE = 3
_MOST_WARNINGS = 10
_FORMULA_STARTS = tuple("=+-@\t\r\n ")


def run(args: Namespace) -> int:
    detector = load_detector(args.detector).set_params(verbose=int(not args.quiet))
    paths = list_images(args.folder)
    normal = args.normal and _normal_class(args.normal, args.folder)
    classes = subfolders(paths, args.folder, len(Path(normal).parts) if normal else 1)
    if normal and normal not in classes:
        raise ValueError(f"Found no images in {args.normal!r}.")
    outputs = [args.output] if args.report is None else [args.output, args.report]
    for output in outputs:
        check_output(output, [args.detector, *paths])
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise ValueError("--output and --report name the same file.")

    unreadable: dict[str, str] = {}

    def note(error: UnreadableImageError) -> None:
        unreadable[error.path] = error.reason  # the error itself would keep its pixels alive
        if len(unreadable) <= _MOST_WARNINGS:
            say("warning", error)

    scores = detector.anomaly_score(paths, on_unreadable=note)
    findings = Findings(detector, paths, paths, scores, classes, normal, unreadable)
    _write_csv(findings, args.output)  # first, so that it outlasts a report that fails
    if args.report:
        write_report(findings, args.folder, args.report)
    if not args.quiet:
        auc = "" if math.isnan(findings.auc) else f" AUC {findings.auc:.3f}."
        print(f"{findings.headline}.{auc} Wrote {' and '.join(map(repr, outputs))}.")
    if unreadable:
        say(
            "warning",
            f"{len(unreadable):,} of {len(paths):,} files could not be read. "
            f"{args.output!r} lists them as unreadable.",
        )
    return _SOME_UNREADABLE if unreadable else 0


def _normal_class(normal: str, folder: str) -> str:
    """`normal` as a path from `folder`, whether it was given from there or from here."""
    for candidate in (os.path.join(folder, normal), normal):
        # As written first: a subfolder may be a link to some other place.
        for full_path in (os.path.abspath, os.path.realpath):
            path, root = Path(full_path(candidate)), Path(full_path(folder))
            if path.is_dir() and root in path.parents:
                return str(path.relative_to(root))
    raise ValueError(f"--normal must name a subfolder of {folder!r}, which {normal!r} is not.")


def _write_csv(findings: Findings, output: str) -> None:
    # Excel garbles accents without a byte-order mark. Other readers trip on one, so only if needed.
    encoding = "utf-8" if all(map(str.isascii, findings.names)) else "utf-8-sig"
    with atomic_path(output) as scratch, scratch.open("w", encoding=encoding, newline="") as file:
        file.write("path,anomaly_score,is_anomaly\r\n")
        # Paths are always quoted: some spreadsheets also start a cell at a semicolon or a tab.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for path, score, flag in zip(findings.names, findings.scores, findings.flags, strict=True):
            verdict = ("", "unreadable") if math.isnan(score) else (float(score), bool(flag))
            writer.writerow([_as_text(path), *verdict])


def _as_text(path: str) -> str:
    """The same file, by a name that a spreadsheet does not take for a formula."""
    return printable(os.path.join(os.curdir, path) if path.startswith(_FORMULA_STARTS) else path)
