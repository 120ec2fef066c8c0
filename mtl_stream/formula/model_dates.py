"""Dates of climate models' calendars, which come as text and may be such as 30 February."""

import re
from typing import Any

import numpy as np

from mtl_stream.errors import DataError

_DATE = r"(\d{4})-(0?[1-9]|1[0-2])-(0?[1-9]|[12]\d|3[01])"
_SECONDS = r"(\d\d(?:\.\d+)?)"
# A column counts only if it is spelt in full, so that a mistyped day in a table stays an error.
_IN_COLUMN = re.compile(rf"{_DATE} (\d\d):(\d\d):{_SECONDS}")
_IN_FILTER = re.compile(rf"{_DATE}(?:[T ](\d\d)(?::(\d\d)(?::{_SECONDS})?)?)?")
_DAYS_BEFORE = np.cumsum([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30])  # each month
_DAY = 86400 * 10**6  # in the steps of `order`


def fields_of(value: Any) -> dict[str, np.ndarray] | None:
    """Return the calendar fields of such dates, and `order`, or None if some value is no date.

    >>> fields_of("2001-02-30")["day"].tolist()
    [30]
    """
    pattern = _IN_FILTER if isinstance(value, str) else _IN_COLUMN
    found = [pattern.fullmatch(str(text)) for text in np.atleast_1d(value)]
    if not all(found):
        return None
    parts = np.array([match.groups("0") for match in found if match], float).reshape(-1, 6)
    year, month, day, hour, minute = parts[:, :5].astype(np.int64).T
    minutes = (((year * 12 + month) * 31 + day) * 24 + hour) * 60 + minute
    order = minutes * 60 * 10**6 + np.rint(parts[:, 5] * 10**6).astype(np.int64)
    quarter = (month + 2) // 3
    return {
        "year": year,
        "quarter": quarter,
        "month": month,
        "day": day,
        "hour": hour,
        "order": order,
    }


def count_days(dates: np.ndarray, calendar: str, function: str, shown: str) -> np.ndarray:
    """Return `dayofyear` of dates on a model's calendar, and refuse `weekday`."""
    if function == "weekday" or calendar == "mixed":
        raise DataError(
            f"{shown} has no meaning on the {calendar} calendar of these dates. Use month() or "
            "day(), or convert the times to the standard calendar."
        )
    return _day_of_year(_in_full(dates, shown), calendar)


def count_years(dates: np.ndarray, calendar: str, shown: str) -> np.ndarray:
    """Return dates on a model's calendar as years, with the part of each that has passed.

    >>> count_years(np.array(["2001-07-01 00:00:00"]), "360_day", "time").tolist()
    [2001.5]
    """
    fields = _in_full(dates, shown)
    length = _day_of_year(fields | {"month": np.array(12), "day": np.array(30)}, calendar)
    days = _day_of_year(fields, calendar) - 1 + fields["order"] % _DAY / _DAY
    return fields["year"] + days / (length + (calendar != "360_day"))


def _in_full(dates: np.ndarray, shown: str) -> dict[str, np.ndarray]:
    if (fields := fields_of(dates)) is None:
        raise DataError(f"{shown} needs years from 0 to 9999. Leave the other rows out.")
    return fields


def _day_of_year(fields: dict[str, np.ndarray], calendar: str) -> np.ndarray:
    year, month, day = fields["year"], fields["month"], fields["day"]
    if calendar == "360_day":
        return 30 * (month - 1) + day
    leap = year % 4 == 0 if calendar in ("julian", "mixed") else calendar == "all_leap"
    return _DAYS_BEFORE[month - 1] + (leap & (month > 2)) + day
