"""The keywords of public functions: refuse a misspelt one, and gather the rest in records."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from functools import wraps
from typing import Any, TypeVar, cast

from mtl_stream.errors import LimitError, ModelError, MtlError, suggest

Function = TypeVar("Function", bound=Callable[..., Any])
Record = TypeVar("Record")


def checked(function: Function) -> Function:
    """Raise an `MtlError` for an unknown keyword, with the nearest one, and if memory runs out."""
    known = list(inspect.signature(function).parameters)

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords.keys() - known:
            raise MtlError(f"{function.__name__} has no option {name!r}. {suggest(name, known)}")
        try:
            return function(*arguments, **keywords)
        except MemoryError:
            raise LimitError("Memory ran out. Use fewer terms, levels or threads.") from None

    return cast(Function, call)


def check_choice(option: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ModelError(f"There is no {option} {value!r}. {suggest(str(value), choices)}")


def pick(kind: type[Record], values: Mapping[str, Any]) -> Record:
    """Return the dataclass `kind` with those of its fields that `values` has."""
    names = {field.name for field in fields(cast(Any, kind))}
    return kind(**{name: values[name] for name in names & values.keys()})
