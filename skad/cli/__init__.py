"""The `skad` command. Its parser names the function that runs each subcommand."""

import gc
import io
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pkgutil import resolve_name

from skad.cli._parser import make_parser

__all__ = ["main"]

_FAILED, _INTERRUPTED = 1, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    # Without a console, as under pythonw, both streams are None.
    with redirect_stdout(sys.stdout or io.StringIO()), redirect_stderr(sys.stderr or io.StringIO()):
        return _run(argv)


def say(kind: str, message: object) -> None:
    """Print a warning or an error on one line."""
    if isinstance(message, OSError) and message.filename:
        message = f"{message.strerror}: {message.filename!r}"
    print(f"skad: {kind}:", *str(message).splitlines(), file=sys.stderr)


def _run(argv: Sequence[str] | None) -> int:
    try:
        args = make_parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        command = _load(args.function)
        with warnings.catch_warnings(), _exit_on_sigterm():
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            return command(args) or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        if args.traceback:
            raise
        say("error", error)
        return _FAILED


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """By default, SIGTERM ends Python without removing its scratch files."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _load(function: str) -> Callable[..., int | None]:
    """Imported only now: torch takes seconds to load, and help does not need it."""
    # Garbage collection over torch's modules would take a fifth of that time, and slow the exit.
    gc.disable()
    try:
        return resolve_name(function)
    finally:
        gc.freeze()
        gc.enable()
