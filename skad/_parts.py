"""The base of everything that a fitted detector is made of, and its saved form."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

_PARTS: dict[str, type[Part]] = {}  # by the name that a saved file gives them


@dataclass(frozen=True, eq=False)
class Part:
    """A step of a detector, as a frozen dataclass.

    Its fields hold every constant and every array that it computes with, so saving them fixes its
    results for good. They are plain values, tensors, other parts, and tuples or dicts of those.
    A part that learns has a `fit` method, which returns a new part.
    """

    def __init_subclass__(cls) -> None:
        earlier = _PARTS.get(cls.__name__, cls)
        if earlier.__module__ != cls.__module__:  # within one module, it is only defined anew
            raise TypeError(
                f"Saved files name a part by its class, and {earlier.__module__} already has a "
                f"{cls.__name__}. Choose another name."
            )
        _PARTS[cls.__name__] = cls

    def to(self, device: torch.device) -> Self:
        """The same part, with its tensors on `device`."""

        def move(value: object) -> object:
            return value.to(device) if isinstance(value, Tensor | Part) else value

        moved = {name: _map_nested(move, value) for name, value in fields_of(self).items()}
        return replace(self, **moved)


def fields_of(part: Part) -> dict[str, object]:
    """The values that `part` was made with, by name."""
    return {field.name: getattr(part, field.name) for field in fields(part) if field.init}


def dump_parts(value: object) -> object:
    """`value` with a dict for each part and an array for each tensor."""

    def dump(item: object) -> object:
        if isinstance(item, Part):
            return {"part": type(item).__name__, "fields": dump_parts(fields_of(item))}
        if isinstance(item, Tensor):
            return item.numpy(force=True).copy()
        return item

    return _map_nested(dump, value)


def load_parts[T](saved: object, expected: type[T]) -> T:
    """Undo `dump_parts`, for a result of the `expected` type."""
    return cast(T, _load(saved))


def _load(saved: object) -> object:
    if isinstance(saved, np.ndarray):
        return torch.from_numpy(np.array(saved))
    if isinstance(saved, tuple | list):
        return tuple(_load(item) for item in saved)
    if not isinstance(saved, dict):
        return saved
    if saved.keys() != {"part", "fields"}:
        return {name: _load(item) for name, item in saved.items()}
    if saved["part"] not in _PARTS:
        raise ValueError(f"This detector has a {saved['part']}. Import that class before loading.")
    return _PARTS[saved["part"]](**load_parts(saved["fields"], dict))


def _map_nested(function: Callable[[object], object], value: object) -> object:
    if isinstance(value, dict):
        return {name: _map_nested(function, item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_map_nested(function, item) for item in value)
    return function(value)
