"""A column's values read as numbers, as dates or as times."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.columns.blocks import Coded, ModelDates, in_use
from mtl_stream.errors import DataError
from mtl_stream.formula.model_dates import count_days, count_years, fields_of
from mtl_stream.formula.syntax import Node

_IN_PANDAS = {"order": "values", "dayofyear": "day_of_year", "weekday": "day_of_week"}
_DATED, _QUARTER = re.compile(r"\s*\d{4}[-Q]"), re.compile(r"^(\d{4})-?Q([1-4])$")
_RANGE_END = re.compile(r"/\d{4}-\d\d-\d\d$")  # as pandas spells a week
_QUOTE_IT = "Mend that value, or compare text with quoted text, as in I(answer == 'yes')."


def by_level(column: Coded, function: Callable[[np.ndarray], Any]) -> np.ndarray:
    """Apply `function` once to each value in use, and spread the results over the rows."""
    used, results = in_use(column), np.full(len(column.values) + 1, np.nan)
    if used.any():
        results[:-1][used] = function(column.values[used])
    return results[column.codes]


def from_text(
    values: Any, convert: Callable[[Any], Any], wanted: str, node: Node, remedy: str = _QUOTE_IT
) -> Any:
    try:
        return convert(values)
    except (ValueError, TypeError):
        for value in np.ravel(np.asarray(values, object)):
            try:
                convert(np.array([value], object))
            except (ValueError, TypeError):
                break
        raise DataError(f"{node.name} needs {wanted}, but meets {value!r}. {remedy}") from None


def numbers(value: Any, node: Node) -> Any:
    """Return `value` as numbers of any type. Text that spells numbers is read as such.

    A date is its days since 1970, and a duration its days.
    """
    if isinstance(value, Coded):
        return by_level(value, lambda levels: numbers(levels, node))
    kind = np.asarray(value).dtype.kind
    if kind in "Mm":
        return (value - np.datetime64(0, "D") if kind == "M" else value) / np.timedelta64(1, "D")
    if kind in "OUT":
        return from_text(value, lambda text: np.asarray(text, np.float64), "numbers", node)
    return value


def floats(value: Any, node: Node) -> Any:
    return np.asarray(numbers(value, node), np.float64)


def _dates(value: Any, node: Node) -> pd.DatetimeIndex:
    values = np.atleast_1d(value)
    if values.dtype.kind == "M":
        return pd.DatetimeIndex(values)
    if values.dtype.kind not in "OUT":
        raise DataError(f"{node.name} needs dates, but meets numbers.")

    def convert(text: np.ndarray) -> pd.DatetimeIndex:
        return pd.to_datetime(text, format="ISO8601", utc=True).tz_localize(None)

    return from_text(values.astype(object), convert, "dates written as 2020-01-31", node)


def date_field(values: list[Any], field: str, node: Node) -> list[np.ndarray]:
    """Return a field of each array of dates. The field "order" is one by which they compare."""
    try:
        name = _IN_PANDAS.get(field, field)
        return [np.asarray(getattr(_dates(value, node), name)) for value in values]
    except DataError:
        found = [(fields_of(value) or {}).get(field) for value in values]
        if any(each is None for each in found):
            raise
        return found  # type: ignore[return-value]


def calendar_field(value: Any, node: Node) -> np.ndarray:
    if isinstance(value, ModelDates) and node.value in ("dayofyear", "weekday"):
        return by_level(value, lambda days: count_days(days, value.calendar, node.value, node.name))
    if isinstance(value, Coded):
        return by_level(value, lambda levels: calendar_field(levels, node))
    return date_field([value], node.value, node)[0]


def _first_days(text: np.ndarray) -> np.ndarray:
    """Return the dates that text spells. A month, a quarter or a week stands for its first day."""
    dates = pd.Series(text, dtype=str).str.strip().str.replace(_RANGE_END, "", regex=True)
    dates = dates.str.replace(_QUARTER, lambda m: f"{m[1]}-{3 * int(m[2]) - 2:02}", regex=True)
    return pd.to_datetime(dates.to_numpy(), format="ISO8601", utc=True).tz_localize(None).to_numpy()


def times(value: Any, node: Node) -> np.ndarray:
    """Return times as numbers or as dates. Those of a model's calendar are in years."""
    if isinstance(value, Coded):
        used = in_use(value)
        levels = value.values[used]
        if isinstance(value, ModelDates):
            levels = count_years(levels, value.calendar, node.name)
        found = pd.Series(times(levels, node), np.flatnonzero(used))
        return found.reindex(range(len(used) + 1)).to_numpy()[value.codes]
    if value.dtype.kind in "OUT":
        is_dated = len(value) and _DATED.match(str(value[0]))
        convert = _first_days if is_dated else lambda text: np.asarray(text, np.float64)
        wanted = "numbers, or dates written as 2020-01-31, 2020-01 or 2020Q1"
        value = from_text(value, convert, wanted, node, "Mend that value, or convert the column.")
    return value.astype("M8[us]", copy=False) if value.dtype.kind == "M" else numbers(value, node)
