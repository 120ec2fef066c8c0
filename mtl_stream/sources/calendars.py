"""CF times, such as "days since 1850-01-01", as dates on their own calendar.

Gregorian dates become datetime64. The other calendars have days that datetime64 lacks, such as
30 February, so their dates become text that is spelt as cftime spells it: `2001-02-30 12:00:00`.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.columns.blocks import Column, ModelDates
from mtl_stream.errors import DataError

_SECOND, _DAY = 10**6, 86_400 * 10**6  # in microseconds
_MOST_MICROSECONDS = 2**62  # 146,000 years, which leaves room for the origin in 64 bits
_STEPS = {
    **dict.fromkeys(["day", "d"], _DAY),
    **dict.fromkeys(["hour", "hr", "h"], 3600 * _SECOND),
    **dict.fromkeys(["minute", "min"], 60 * _SECOND),
    **dict.fromkeys(["second", "sec", "s"], _SECOND),
    **dict.fromkeys(["millisecond", "millisec", "msec", "ms"], 1000),
    **dict.fromkeys(["microsecond", "microsec", "us"], 1),
    **dict.fromkeys(["nanosecond", "ns"], 0.001),
}
# Months and years have one length only on these calendars.
_LONG_STEPS = {("month", "360_day"): 30 * _DAY, ("common_year", "noleap"): 365 * _DAY}
_ORIGIN = re.compile(
    r"(?P<year>\d{4}(?=\d{4})|[-+]?\d{1,5}+)(?:[-/]?(?P<month>\d\d?+)(?:[-/]?(?P<day>\d\d?+))?+)?+"
    r"(?:[t ] *(?P<hour>\d\d?+)(?::(?P<minute>\d\d?+)(?::(?P<second>\d\d?+(?:\.\d*+)?))?)?)?"
    r" *(?:z|utc|gmt)?(?: *(?P<sign>[-+ ])(?P<zone_hour>\d\d?)(?::?(?P<zone_minute>\d\d))?)?"
)

_COMMON = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
_LEAP = [31, 29, *_COMMON[2:]]
_Dates = tuple[Any, Any, Any]  # years, months and days; year 0 comes before year 1


@dataclass(frozen=True)
class _Cycle:
    """A calendar whose months repeat from year 0 on. It numbers the days."""

    starts: np.ndarray  # (months + 1,) the number of the first day of each

    @classmethod
    def of(cls, years: list[list[int]], first: int = 0) -> "_Cycle":
        return cls(first + np.append(0, np.cumsum(years)))

    def days(self, year: Any, month: Any, day: Any) -> Any:
        cycles, place = np.divmod(12 * year + month - 1, len(self.starts) - 1)
        return cycles * (self.starts[-1] - self.starts[0]) + self.starts[place] + day - 1

    def dates(self, days: Any) -> _Dates:
        cycles, rest = np.divmod(days - self.starts[0], self.starts[-1] - self.starts[0])
        place = np.searchsorted(self.starts, rest + self.starts[0], "right") - 1
        year, month = np.divmod(cycles * (len(self.starts) - 1) + place, 12)
        return year, month + 1, rest + self.starts[0] - self.starts[place] + 1


# Both number the days from 1970-01-01, Gregorian. The Julian year 0 began two days earlier.
_YEAR_ZERO = int(np.datetime64("0000-01-01").astype(np.int64))
_GREGORIAN = _Cycle.of(
    [_LEAP if year % 4 == 0 and year not in (100, 200, 300) else _COMMON for year in range(400)],
    _YEAR_ZERO,
)
_JULIAN = _Cycle.of([_LEAP, _COMMON, _COMMON, _COMMON], _YEAR_ZERO - 2)
_REFORM = (1582, 10, 15)  # the "standard" calendar is Julian before this day
_CYCLES = {
    "standard": _GREGORIAN,
    "proleptic_gregorian": _GREGORIAN,
    "julian": _JULIAN,
    "noleap": _Cycle.of([_COMMON]),
    "all_leap": _Cycle.of([_LEAP]),
    "360_day": _Cycle.of([[30] * 12]),
}
_SYNONYMS = {
    **{"gregorian": "standard", "tai": "proleptic_gregorian"},
    **{"365_day": "noleap", "no_leap": "noleap", "366_day": "all_leap"},
}
_NO_YEAR_ZERO = ("standard", "julian")


def step_of(unit: str) -> float | None:
    """Return the microseconds in a unit such as "hours", or None if it is no unit of time."""
    return _STEPS.get(unit) or _STEPS.get(unit.removesuffix("s"))


def whole_seconds(microseconds: np.ndarray) -> np.ndarray:
    """Undo the microsecond by which a float count of days can miss a second, as cftime does."""
    rest = microseconds % _SECOND
    return microseconds - (rest == 1) + (rest == _SECOND - 1)


def _parts(origin: str) -> re.Match[str] | None:
    """Return the fields of a time as CF writes it, or of one that pandas reads, as xarray does."""
    try:
        return _ORIGIN.fullmatch(origin) or _ORIGIN.fullmatch(str(pd.Timestamp(origin)))
    except ValueError:
        return None


def _origin(parts: re.Match[str], calendar: str, name: str) -> int:
    """Return the microseconds from the calendar's day 0 to the time that `parts` spell."""
    year, month, day = (int(parts[part] or 1) for part in ("year", "month", "day"))
    date = (year + (year < 0 and calendar in _NO_YEAR_ZERO), month, day)
    cycle = _JULIAN if calendar == "standard" and date < _REFORM else _CYCLES[calendar]
    if cycle.dates(days := int(cycle.days(*date))) != date:
        raise DataError(
            f"{name!r} counts from {parts[0]}, and the {calendar} calendar has no such day. "
            "Mend its attribute units or calendar."
        )
    hour, minute, second, zone_hour, zone_minute = (
        float(parts[part] or 0) for part in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    zone = (60 * zone_hour + zone_minute) * (-1 if parts["sign"] == "-" else 1)
    return days * _DAY + round((60 * (60 * hour + minute - zone) + second) * _SECOND)


def _elapsed(counts: np.ndarray, step: float, name: str) -> np.ndarray:
    """Return counts of `step` as whole microseconds."""
    if (largest := np.abs(counts.astype(float)).max(initial=0)) >= _MOST_MICROSECONDS / step:
        raise DataError(
            f"{name!r} holds the time {largest:g}, which is too far off to be a date. If it marks "
            "a missing one, give it as the attribute missing_value."
        )
    if counts.dtype.kind != "f" and step >= 1:
        return counts.astype(np.int64) * step
    # A float's 53 bits hold the microseconds of only 285 years, so whole steps go apart.
    fraction, whole = np.modf(counts.astype(np.float64) * min(step, 1))
    step = max(step, 1)
    elapsed = whole.astype(np.int64) * step + np.rint(fraction * step).astype(np.int64)
    return whole_seconds(elapsed) if step >= _SECOND else elapsed


def _column(times: np.ndarray, absent: np.ndarray, calendar: str, name: str) -> Column:
    """Return the column for microseconds from the calendar's day 0."""
    if _CYCLES[calendar] is _GREGORIAN:
        early = ~absent & (times < _GREGORIAN.days(*_REFORM) * _DAY)
        if calendar == "standard" and early.any():
            days, clock = np.divmod(times[early], _DAY)
            dates = _JULIAN.dates(days)
            days = _GREGORIAN.days(*dates)
            if (lacking := _GREGORIAN.dates(days)[2] != dates[2]).any():
                raise DataError(
                    f"{name!r} holds 29 February {dates[0][lacking][0]}, a day of the Julian "
                    "calendar only. Leave that day out, or convert the times to another calendar."
                )
            times[early] = days * _DAY + clock
        return np.where(absent, np.datetime64("NaT", "us"), times.view("datetime64[us]"))
    codes = np.full(len(times), -1, np.int32)
    levels, codes[~absent] = np.unique(times[~absent], return_inverse=True)
    days, clock = np.divmod(levels, _DAY)
    years, months, days = _CYCLES[calendar].dates(days)
    years = years - ((years <= 0) & (calendar in _NO_YEAR_ZERO))
    clocks = np.datetime_as_string(clock.view("datetime64[us]"))
    text = [
        f"{year:0{4 + (year < 0)}}-{month:02}-{day:02} {time[11:].removesuffix('.000000')}"
        for year, month, day, time in zip(years.tolist(), months, days, clocks, strict=True)
    ]
    return ModelDates(codes, np.array(text, object), calendar)


def dates_of(
    counts: np.ndarray, absent: np.ndarray, units: str, calendar: str, name: str
) -> Column | None:
    """Return counts of `units` as dates, or None if they are none, as with "months since".

    >>> dates_of(np.array([59.5]), np.array([False]), "days since 2001-1-1", "360_day", "t").values
    array(['2001-02-30 12:00:00'], dtype=object)
    """
    calendar = _SYNONYMS.get(calendar := calendar.strip().lower(), calendar)
    unit, _, since = (part.strip() for part in units.lower().partition(" since "))
    step = step_of(unit) or _LONG_STEPS.get((unit.removesuffix("s"), calendar))
    if calendar == "none" or step is None or (parts := _parts(since)) is None:
        return None
    if calendar not in _CYCLES:
        raise DataError(
            f"{name!r} has the unknown calendar {calendar!r}. Set its attribute calendar to one "
            f"of {', '.join(_CYCLES)}, or to none to read the times as numbers."
        )
    origin, counts = _origin(parts, calendar, name), np.where(absent, 0, counts)
    # As xarray writes datetime64[ns], which spans the years 1678 to 2261.
    if step < 1 and _CYCLES[calendar] is _GREGORIAN and abs(origin) * 1000 < 2**63:
        finer = round(float(parts["second"] or 0) % 1 * 1e9) - origin % _SECOND * 1000
        times = (counts.astype(np.int64) + (origin * 1000 + finer)).view("datetime64[ns]")
        return np.where(absent, np.datetime64("NaT", "ns"), times)
    return _column(origin + _elapsed(counts, step, name), absent, calendar, name)


def from_cftime(values: np.ndarray, name: str) -> Column | None:
    """Return cftime's objects as `dates_of` gives their counts, or None for other objects."""
    first: Any = next((value for value in values if value is not None and value == value), None)
    if not (calendar := getattr(first, "calendar", None)):
        return None
    codes, levels = pd.factorize(values)
    origin = first.replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
    counts = np.array(levels - origin, "timedelta64[us]").view(np.int64)
    return dates_of(counts[codes], codes < 0, "microseconds since 1970-01-01", calendar, name)
