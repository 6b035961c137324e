"""Whether a team's processes can split one input among them."""

import os
from collections.abc import Iterable
from typing import Any

import joblib
import numpy as np

from skad.inputs import Pictures, Rows
from skad.training import Team

_PROBED = 32


def check_shares(team: Team, source: Any, rows: Rows, groups: np.ndarray | None) -> None:
    """With `X` in another order, one process would train on the rows that another holds out."""
    if team.size > 1:
        names, values = _probe(source, rows[:: max(1, len(rows) // _PROBED)])
        numbering = None if groups is None else np.unique(groups, return_inverse=True)[1]
        digests = team.gather(joblib.hash((rows, numbering, names, values.shape)))
        # Not exactly: earlier steps of a pipeline may round differently on another machine.
        if len(set(digests)) > 1 or not _agree(team.gather(values)):
            raise ValueError(
                "Every process must be given the same X, y and groups, in the same order; each "
                "reads its own share. Seed any shuffle, and sort any list of files."
            )
    if len(rows) < 2 * team.size:
        raise ValueError(
            f"Training needs at least {2 * team.size} normal samples, "
            f"but got {len(rows)} sample(s)."
        )


def _probe(source: Any, rows: Rows) -> tuple[list[str], np.ndarray]:
    """What tells these samples apart without decoding them: names, or a few numbers."""
    if not isinstance(source, Pictures):
        return [], _sizes(source[row] for row in rows)
    if not isinstance(source.items, list):  # a Dataset; `random_split` gives it indices
        return [], np.asarray(getattr(source.items, "indices", []), float)
    items = [source[row] for row in rows]
    names = [os.path.basename(item) for item in items if isinstance(item, str | os.PathLike)]
    return names, _sizes(item for item in items if isinstance(item, np.ndarray))


def _sizes(samples: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([np.abs(sample, dtype=float).mean() for sample in samples])


def _agree(probes: list[np.ndarray]) -> bool:
    tolerance = 1e-3 * probes[0].std() if probes[0].size else 0
    return all(np.allclose(probe, probes[0], rtol=1e-12, atol=tolerance) for probe in probes)
