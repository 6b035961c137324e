"""The CSV file, the regions file and the masks of `skad score`."""

import csv
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from skad._atomic import atomic_path
from skad._display import printable
from skad.cli._files import Item, path_of
from skad.cli._measuring import Batch
from skad.cli._results import Results
from skad.detectors import AutoencoderDetector
from skad.inputs import Frame

_FORMULA_STARTS = tuple("=+-@\t\r\n ")


def columns_for(detector: AutoencoderDetector, items: Sequence[Item]) -> list[str]:
    """The facts that are written of each image, without those that would say nothing."""
    columns = ["path", "anomaly_score", "is_anomaly", "p_value", "reason"]
    if detector._fitted().formula.products:
        columns.append("product")
    if any(isinstance(item, Frame) for item in items):
        columns += ["frame", "time"]
    return columns


def mask_path(item: Item, root: str, folder: str) -> str:
    """The old suffix stays, or a.jpg and a.png would share a mask."""
    name = os.path.relpath(path_of(item), root)
    if isinstance(item, Frame):
        name += f".{item.index:06}"
    return os.path.join(folder, f"{name}.png")


def write_csv(results: Results, columns: list[str], output: str) -> None:
    texts = [*results.names, *map(str, set(results.products))]
    # Excel garbles accents without a byte-order mark. Other readers trip on one, so only if needed.
    encoding = "utf-8" if all(map(str.isascii, texts)) else "utf-8-sig"
    with atomic_path(output) as scratch, scratch.open("w", encoding=encoding, newline="") as file:
        file.write(",".join(columns) + "\r\n")
        # Text is always quoted: some spreadsheets also start a cell at a semicolon or a tab.
        writer = csv.DictWriter(file, columns, quoting=csv.QUOTE_NONNUMERIC)
        for facts in _facts(results, columns):
            if facts["anomaly_score"] is None:
                facts["is_anomaly"] = "unreadable"
            # So that a spreadsheet takes neither for a formula. The path still names the same file.
            for column, prefix in [("path", os.curdir + os.sep), ("product", "'")]:
                cell = facts.get(column)
                if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS):
                    facts[column] = prefix + cell
            writer.writerow(facts)


def region_entries(
    detector: AutoencoderDetector, batch: Batch, columns: list[str], masks: Mapping[Item, str]
) -> Iterator[str]:
    """Each image's entry in the regions file."""
    names = [path_of(item) for item in batch.items]
    results = Results.of(detector, batch.items, names, batch.found, batch.is_read)
    for row, entry in enumerate(_facts(results, columns)):
        entry.update(size=None, mask=None)
        if batch.is_read[row]:
            entry["size"] = batch.masks[row].shape
        if batch.is_read[row] and masks:
            entry["mask"] = printable(masks[batch.items[row]])
        entry["regions"] = [
            {name: getattr(region, name) for name in ("box", "area", "centroid", "score")}
            for region in batch.regions[row]
        ]
        yield json.dumps(entry)


def write_masks(batch: Batch, masks: Mapping[Item, str]) -> None:
    for item, mask, is_read in zip(batch.items, batch.masks, batch.is_read, strict=True):
        if is_read:
            with atomic_path(masks[item]) as scratch:
                Image.fromarray(mask * np.uint8(255)).save(scratch, "png")
        else:  # it must not keep the mask of an earlier run
            Path(masks[item]).unlink(missing_ok=True)


def _facts(results: Results, columns: list[str]) -> Iterator[dict[str, object]]:
    flags = results.detector.is_anomalous(results.scores)  # an unreadable file never passes
    p_values = results.detector._p_values_of(results.scores)
    for row, name in enumerate(results.names):
        facts: dict[str, object] = {
            "path": printable(name),
            "anomaly_score": _number(results.scores[row]),
            "is_anomaly": bool(flags[row]),
            "p_value": _number(p_values[row]),
            "reason": results.reason(row),
        }
        if results.products and results.is_scored[row]:
            product = results.products[row]
            facts["product"] = printable(product) if isinstance(product, str) else product
        if row in results.frames:
            frame = results.frames[row]
            facts.update(frame=frame.index, time=round(frame.time, 6))
        yield {column: facts.get(column) for column in columns}


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
