"""Finding the images in a folder."""

import codecs
import os
import re
import stat
from collections.abc import Iterator

from skad.inputs._tables import refuse_table_file
from skad.inputs._video import VIDEO_SUFFIXES

StrPath = str | os.PathLike[str]

_IMAGES = """
    avif bmp gif heic heif jfif jp2 jpe jpeg jpg jxl pbm pgm png pnm ppm svg tif tiff webp dcm
    dicom eps fit fits raw
""".split()  # noqa: SIM905
_DOCUMENTS = """
    csv tsv txt md rst rtf log json xml xmp yaml yml toml ini cfg html htm pdf doc docx odt xls
    xlsx ods ppt pptx pages numbers parquet db sqlite lnk url webloc py pyc ipynb joblib pkl pt onnx
    zip tar tgz 7z rar
""".split()  # noqa: SIM905
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})
_NOT_IMAGE_STARTS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"book\0\0\0\0mark")  # a Mac alias
_NOT_TEXT = re.compile(rb"[\x00-\x06\x0e-\x19]")


def list_images(folder: StrPath) -> list[str]:
    """List the images in `folder` and below it, in the order in which detectors score them.

    The order is that of `sorted(pathlib.Path)` on Linux: name by name, by code point. Hidden
    files and folders, documents and text files are passed over. Any other file is listed, so
    that an image in a format that skad cannot read is an error later and not a gap.

    A video is listed once, and is scored as its frames: see `skad.inputs.list_frames`.

    Parameters
    ----------
    folder : str or path-like

    Returns
    -------
    list of str
        Paths that start with `folder`.
    """
    refuse_table_file(folder)
    paths = list(_walk(os.fspath(folder), frozenset()))
    if not paths:
        raise ValueError(f"Found no images in {os.fspath(folder)!r}.")
    return paths


def _walk(folder: str, parents: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # a link back up the tree
        return
    with os.scandir(folder) as entries:
        # `is_dir` saves a system call, but raises for a link that points at itself.
        names = sorted(
            (entry.name, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir())
            for entry in entries
        )
    for name, is_folder in names:
        if name.startswith(".") or name in _SYSTEM_FOLDERS:
            continue
        path = os.path.join(folder, name)
        if is_folder:
            yield from _walk(path, parents | {real})
        elif _may_be_image(path):
            yield path


def _may_be_image(path: str) -> bool:
    suffix = os.path.splitext(path)[1][1:].lower()
    if suffix in _IMAGES or suffix in _DOCUMENTS:
        return suffix in _IMAGES
    if suffix in VIDEO_SUFFIXES and suffix not in ("ts", "mts"):  # those may be TypeScript
        return True
    # DICOM and camera raw files go by many names, or none. Unlike text, they hold control codes.
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return False
        with open(path, "rb") as file:
            start = file.read(1024)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return not start.startswith(_NOT_IMAGE_STARTS) and bool(_NOT_TEXT.search(start))


def list_one_folder(root: StrPath, remedy: str) -> list[str]:
    """As `list_images`, but refuse a tree of folders, which usually means classes or masks."""
    paths = list_images(root)
    folders = sorted({os.path.dirname(path) for path in paths})
    if len(folders) > 1:
        names = ", ".join(repr(os.path.relpath(folder, root)) for folder in folders[:6])
        raise ValueError(
            f"{os.fspath(root)!r} has images in {len(folders)} folders ({names}), so it may hold "
            f"anomalies or masks. {remedy}"
        )
    return paths
