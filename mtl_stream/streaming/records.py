"""Results other than summaries, as a shelf keeps them: arrays and JSON, and no code."""

import hashlib
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from mtl_stream.io.bundle import Bundle, pack, unpack
from mtl_stream.summaries.summaries import Summaries

Kind = TypeVar("Kind", bound=type)

_KINDS: dict[str, type] = {}  # the only classes that a file can name


def storable(kind: Kind) -> Kind:
    """Let a checkpoint keep this dataclass or named tuple, of arrays, numbers, lists and others."""
    _KINDS[f"{kind.__module__}.{kind.__name__}"] = kind
    return kind


def _members(record: Any) -> list[Any]:
    return [getattr(record, f.name) for f in fields(record)] if is_dataclass(record) else [*record]


def contents(result: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return what `Shelf.save` takes."""
    arrays: dict[str, Any] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, Summaries):
            return {"summaries": describe(np.frombuffer(pack(*value.contents()), np.uint8))}
        if isinstance(value, np.ndarray):
            arrays[name := str(len(arrays))] = (), value
            return {"array": name}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, list):
            return [*map(describe, value)]
        name = {kind: name for name, kind in _KINDS.items()}[type(value)]
        return {"kind": name, "members": describe(_members(value))}

    return arrays, {}, {"record": describe(result)}


def from_contents(found: Bundle) -> Any:
    def build(entry: Any) -> Any:
        match entry:
            case {"summaries": packed}:
                return Summaries.from_contents(unpack(build(packed).tobytes()))
            case {"array": name}:
                return found[name].data
            case {"kind": name, "members": members}:
                return _KINDS[name](*build(members))
            case list():
                return [*map(build, entry)]
        return entry

    return build(found.attrs["record"])


def facts(value: Any) -> Any:
    """Return the numbers and text in a task's arguments, in a form that `hashed` takes."""
    if isinstance(value, pd.Index):
        value = pd.util.hash_pandas_object(value).to_numpy()
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, partial):
        value = [value.func.__name__, value.args]
    elif type(value).__module__.startswith("mtl_stream.") and not isinstance(value, tuple):
        value = _members(value) if is_dataclass(value) else [*vars(value).values()]
    if isinstance(value, list | tuple):
        return [*map(facts, value)]
    return value if isinstance(value, int | float | str) else None
