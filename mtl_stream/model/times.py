"""Times as the drift counts them: numbers, or for dates the days since 1970."""

import numpy as np

from mtl_stream.errors import DataError

_EPOCH, _DAY = np.datetime64(0, "us"), np.timedelta64(1, "D")


def as_numbers(times: np.ndarray, name: str | None, dated: bool) -> np.ndarray:
    """Return `times` as floats, and refuse those that are not of the kind that `dated` says."""
    numbers = (times - _EPOCH) / _DAY if times.dtype.kind == "M" else times.astype(np.float64)
    if (times.dtype.kind == "M") != dated and not np.isnan(numbers).all():
        ours, theirs = ("dates", "numbers") if dated else ("numbers", "dates")
        raise DataError(
            f"The fit has {ours} in {name!r}, and these data have {theirs}. Give it {ours}."
        )
    if np.isinf(numbers).any():
        raise DataError(f"The time {name!r} has an infinite value. Make it missing, or mend it.")
    return numbers


def as_times(numbers: np.ndarray, dated: bool) -> np.ndarray:
    """Undo `as_numbers`. Whole numbers and whole days come back as such."""
    is_whole = bool(np.all((numbers == np.rint(numbers)) & (np.abs(numbers) < 2.0**63)))
    if not dated:
        return numbers.astype(np.int64) if is_whole else numbers
    if is_whole:
        return numbers.astype(np.int64).astype("M8[D]")
    # A float of days holds a date to about a microsecond.
    return np.rint(numbers * 86400e3).astype(np.int64).astype("M8[ms]")
