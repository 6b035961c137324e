"""Reading columns of text from a CSV file."""

import csv
from pathlib import Path

import numpy as np


def read_columns(path: Path, *names: str) -> list[np.ndarray]:
    """The columns `names`, none of whose cells may be empty."""
    # The columns that are used are ASCII, whatever the encoding of the others.
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.reader(file, skipinitialspace=True)
        lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    lines = [(number, cells) for number, cells in lines if any(cells)]
    header = [cell.lower() for cell in lines[0][1]] if lines else []
    if any(header.count(name) != 1 for name in names):
        raise ValueError(
            f"'{path}' must be comma-separated UTF-8 that starts with a header with each of "
            f"{', '.join(names)} once, but it starts with {','.join(header)[:80]!r}."
        )
    rows = []
    for number, cells in lines[1:]:
        row = dict(zip(header, cells, strict=False))
        if missing := [name for name in names if not row.get(name)]:
            raise ValueError(f"Line {number} of '{path}' has no {missing[0]}.")
        rows.append(row)
    return [np.array([row[name] for row in rows], dtype=str) for name in names]
