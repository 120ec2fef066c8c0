"""The exceptions that a user's mistake raises. Each names the cause and the remedy."""

import inspect
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any


class MtlError(ValueError):
    """Base of every error that mtl_stream raises on purpose."""


class FormulaError(MtlError):
    """A formula or a row filter cannot be read, or names something that is not there."""


class DataError(MtlError):
    """The rows cannot be read, or hold a value that cannot be used."""


class ModelError(MtlError):
    """The model cannot be fitted to these data with these options."""


class StoreError(MtlError):
    """A Zarr store or a saved result is missing, damaged or in the way."""


class LimitError(MtlError):
    """The job is past a stated limit."""


class ConvergenceWarning(UserWarning):
    """An iteration reached its cap before its tolerance."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of `choices`, or lists the first few.

    >>> suggest("prise", ["price", "store"])
    "Did you mean 'price'?"
    """
    names = list(choices)
    folded = {choice.casefold(): choice for choice in names}
    if nearest := get_close_matches(name.casefold(), folded, n=1):
        return f"Did you mean {folded[nearest[0]]!r}?"
    listed = ", ".join(map(repr, names[:12]))
    return f"Choose from {listed}{', ...' if len(names) > 12 else '.'}"


def keywords(function: Callable[..., Any]) -> set[str]:
    """Return the names of the options that `function` has defaults for."""
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.default is not inspect.Parameter.empty}


def check_options(options: Iterable[str], caller: str, *takers: Callable[..., Any]) -> None:
    """Refuse an option of `caller` that none of the functions `takers` has."""
    known = sorted(set().union(*map(keywords, takers)))
    for name in options:
        if name not in known:
            raise MtlError(f"{caller} has no option {name!r}. {suggest(name, known)}")
