"""The `skad` command. Each subcommand is the `run` function of the module named after it."""

import gc
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from skad.cli._messages import say, show_warning
from skad.cli._parser import make_parser

__all__ = ["main"]

_FAILED, _INTERRUPTED = 1, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        args = make_parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        command = _load(args.command)
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            return command.run(args) or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        if args.traceback:
            raise
        say("error", error)
        return _FAILED


def _load(command: str) -> ModuleType:
    """Imported only now: torch takes seconds to load, and help does not need it."""
    # A fifth of that time, and most of the exit, would go on searching its modules for garbage.
    gc.disable()
    try:
        return import_module(f"skad.cli._{command}")
    finally:
        gc.freeze()
        gc.enable()
