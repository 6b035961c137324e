"""A video's frames as moments, so that a list of the worst is not one event many times over."""

from collections.abc import Mapping

import numpy as np

from skad.inputs import Frame

_APART = 1.0  # seconds between moments


def rows_by_video(frames: Mapping[int, Frame]) -> dict[str, np.ndarray]:
    videos: dict[str, list[int]] = {}
    for row, frame in frames.items():
        videos.setdefault(frame.path, []).append(row)
    return {path: np.array(rows) for path, rows in videos.items()}


def one_per_moment(
    order: np.ndarray, count: int, frames: Mapping[int, Frame], flags: np.ndarray
) -> list[int]:
    """The first `count` rows of `order`, without frames from the moment of an earlier one.

    A moment is a frame that passed or an unbroken run of flagged ones, and a second on each side.
    """
    videos = rows_by_video(frames)
    times = np.zeros(len(flags))
    times[list(frames)] = [frame.time for frame in frames.values()]
    is_covered = np.zeros(len(flags), bool)
    chosen: list[int] = []
    for row in order.tolist():
        if len(chosen) == count:
            break
        if is_covered[row]:
            continue
        chosen.append(row)
        if row in frames:
            rows = videos[frames[row].path]
            run = times[_run_around(row, rows, flags)]
            is_covered[rows] |= (run[0] - _APART < times[rows]) & (times[rows] < run[-1] + _APART)
    return chosen


def _run_around(row: int, rows: np.ndarray, flags: np.ndarray) -> np.ndarray:
    if not flags[row]:
        return np.array([row])
    n_passed = np.cumsum(~flags[rows])  # it stays the same along a run of flagged frames
    return rows[flags[rows] & (n_passed == n_passed[rows == row])]
