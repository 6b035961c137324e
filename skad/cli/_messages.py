"""Warnings and errors, on one line each."""

import sys
from typing import Any


def say(kind: str, message: object) -> None:
    if isinstance(message, OSError) and message.filename:
        message = f"{message.strerror}: {message.filename!r}"
    print(f"skad: {kind}:", *str(message).splitlines(), file=sys.stderr)


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """A stand-in for `warnings.showwarning`."""
    say("warning", message)
