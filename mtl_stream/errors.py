"""The exceptions that a user's mistake raises. Each names the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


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


class CrowdedError(LimitError):
    """Memory is short in a pass, and may do with fewer threads."""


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
