"""Writing a file whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block succeeds.

    A file that is replaced keeps its permissions. A failed write raises an OSError naming `path`.
    """
    target = Path(os.path.realpath(path))
    # Same folder, so the rename is atomic; same suffix, which some writers go by.
    scratch = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        scratch.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            with suppress(OSError, AttributeError):  # not a member of that group, or Windows
                os.chown(scratch, -1, target.stat().st_gid)
            with suppress(OSError):  # FAT has no modes
                shutil.copymode(target, scratch)
        scratch.replace(target)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # as torch wraps it
        if not isinstance(cause, OSError) or str(cause.filename or scratch) != str(scratch):
            raise
        raise OSError(cause.errno, cause.strerror or str(cause), os.fspath(path)) from error
    finally:
        with suppress(OSError):  # it has been renamed, or could not be created
            scratch.unlink()
