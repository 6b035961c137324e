"""The files that commands read and write."""

import itertools
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import joblib

from skad.detectors import AutoencoderDetector
from skad.inputs import Frame, is_video, list_images, list_one_folder

Item = str | Frame  # an image file, or one frame of a video


def path_of(item: Item) -> str:
    return item.path if isinstance(item, Frame) else item


def list_files(given: str) -> list[str]:
    """The images and videos in a folder and below it, or the one video that was given."""
    return [given] if is_video(given) and os.path.isfile(given) else list_images(given)


def list_normal(given: str, all_normal: bool) -> list[str]:
    """As `list_files`, but a tree of folders is refused unless it is `all_normal`."""
    if all_normal or not os.path.isdir(given):
        return list_files(given)
    remedy = "Name the folder of normal images, or add --all-normal if all are normal."
    return list_one_folder(given, remedy)


def check_apart(files: Mapping[str, Sequence[str]]) -> None:
    """No file may be given under two options, which are the keys."""
    for first, second in itertools.combinations(files, 2):
        if set(map(os.path.realpath, files[first])) & set(map(os.path.realpath, files[second])):
            raise ValueError(f"{first} and {second} have images in common.")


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
