"""Optional dependencies."""

import sys
from importlib import import_module
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra of skad installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        # This Python's own pip sees the installed skad, and so fetches only what the extra adds.
        raise ImportError(
            f"This needs {module}, from skad's '{extra}' extra. "
            f'Run: {sys.executable} -m pip install "skad[{extra}]"'
        ) from error
