"""The files that commands read and write."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path

import joblib

from skad.detectors import AutoencoderDetector


def subfolders(paths: Sequence[str], folder: str, depth: int = 1) -> list[str]:
    """The subfolder of `folder` that holds each of its `paths`, `depth` levels down at most."""
    start = len(os.path.join(folder, ""))
    return [os.sep.join(path[start:].split(os.sep)[:-1][:depth]) or "." for path in paths]


def check_output(output: str, inputs: Sequence[str] = ()) -> None:
    """Fail now rather than after a long run."""
    target = Path(os.path.realpath(output))
    if output.endswith(os.sep) or (target.exists() and not target.is_file()):
        raise ValueError(f"Cannot write {output!r}: it must name a regular file.")
    if target.exists():
        if any(os.path.exists(path) and target.samefile(path) for path in inputs):
            raise ValueError(f"Cannot write {output!r}: it is also an input.")
        if not os.access(target, os.W_OK):
            raise ValueError(f"Cannot write {output!r}: it is read-only.")
    # A real attempt: on Windows, `os.access` ignores ACLs and `tempfile` retries.
    probe = target.with_name(f".{uuid.uuid4().hex}")
    try:
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        raise ValueError(f"Cannot write {output!r}: {error.strerror}.") from error


def load_detector(path: str) -> AutoencoderDetector:
    if os.path.isdir(path):
        raise ValueError(f"{path!r} is a folder. The detector's file comes first, then the images.")
    with open(path, "rb") as file:
        try:
            detector = joblib.load(file)
        except Exception as error:  # unpickling the wrong file raises exceptions of any type
            raise ValueError(f"Cannot load {path!r} as a detector: {error!r}") from error
    if not isinstance(detector, AutoencoderDetector):
        raise ValueError(f"{path!r} holds a {type(detector).__name__}, not a skad detector.")
    if not detector.__sklearn_is_fitted__():
        raise ValueError(f"The detector in {path!r} has not been fitted.")
    return detector
