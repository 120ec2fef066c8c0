"""Stored values decoded by the CF conventions: missing values, packing and times."""

import math
import re
from collections.abc import Mapping
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from mtl_stream.columns.blocks import Coded, Column, Role, with_gaps
from mtl_stream.columns.conversion import EXACT_IN_FLOAT, from_numpy
from mtl_stream.errors import DataError
from mtl_stream.sources.calendars import dates_of, from_cftime, step_of, whole_seconds

Attrs: TypeAlias = Mapping[str, Any]

# Among the attributes: the stored type, and the packing that xarray has already undone.
APPLIED = "__applied__"
PACKING = ("scale_factor", "add_offset", "_Unsigned")

_MARKS = ("_FillValue", "missing_value")
_LIMITS = ("valid_range", "valid_min", "valid_max")
_KEYS = frozenset({*PACKING, *_MARKS, *_LIMITS, APPLIED, "units", "dtype"})

# What NetCDF leaves in cells that were never written. Any value of a byte may be data.
_DEFAULT_FILLS = {
    **{"f4": 9.969209968386869e36, "f8": 9.969209968386869e36},
    **{"i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63},
    **{"u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2},
}
_NOT_A_TIME = np.iinfo(np.int64).min  # as xarray stores NaT


def with_defaults(attrs: Attrs, dtype: np.dtype, *, axis: bool, netcdf: bool) -> Attrs:
    """Return a variable's attributes with what the conventions imply.

    An `axis` is the coordinate of a dimension. It has no missing values, whatever range it names.
    Outside NetCDF, the largest unsigned integer is an ordinary id or reading.
    """
    attrs = {key: value for key, value in attrs.items() if not (axis and key in _LIMITS)}
    given = attrs | attrs.get(APPLIED, {})
    dtype = attrs.get(APPLIED, {}).get("dtype", dtype)
    if given.keys() & {"_FillValue", "_Unsigned"} or (dtype.kind == "u" and not netcdf):
        return attrs
    fill = _DEFAULT_FILLS.get(f"{dtype.kind}{dtype.itemsize}")
    return attrs if fill is None else attrs | {"_FillValue": fill}


def _numbers(attrs: Attrs, key: str, name: str) -> list[Any]:
    """Return the numbers of an attribute, which some writers give as text."""
    values = [] if attrs.get(key) is None else np.ravel(attrs[key]).tolist()
    try:
        if len(values) == 1 and isinstance(values[0], str):
            values = re.findall(r"[^\s,\[\]]+", values[0])
        numbers = [value if isinstance(value, int) else float(value) for value in values]
    except (ValueError, TypeError):
        numbers = []
    if values and key not in _MARKS and len(numbers) != 1 + (key == "valid_range"):
        wanted = "two numbers" if key == "valid_range" else "a number"
        raise DataError(f"{name!r} has {key} = {attrs[key]!r}. Make that attribute {wanted}.")
    return numbers


def _meant_type(dtype: np.dtype, attrs: Attrs) -> np.dtype:
    """Return the type that `_Unsigned` says integers of `dtype` really have."""
    kind = {"true": "u", "false": "i"}.get(str(attrs.get("_Unsigned")).lower())
    return np.dtype(f"{kind}{dtype.itemsize}") if kind and dtype.kind in "iu" else dtype


def _packing(attrs: Attrs, name: str) -> tuple[float, float]:
    scale, offset = (_numbers(attrs, key, name) for key in ("scale_factor", "add_offset"))
    return scale[0] if scale else 1, offset[0] if offset else 0


def _unpacked(values: Any, attrs: Attrs, dtype: Any, name: str) -> np.ndarray:
    """Return `values * scale_factor + add_offset`, rounded step by step as xarray does it."""
    values = np.array(values, dtype)
    for key, operation in (("scale_factor", np.multiply), ("add_offset", np.add)):
        for number in _numbers(attrs, key, name):
            typed = np.ravel(attrs[key])
            operation(values, typed if typed.dtype.kind == "f" else number, out=values)
    return values


def _holds(dtype: np.dtype, number: float) -> bool:
    return np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number)


def _invalid(attrs: Attrs, stored: np.dtype, name: str) -> tuple[list[Any], list[Any]]:
    """Return the marks for a missing value, and the least and greatest valid one, as stored."""
    marks = [mark for key in _MARKS for mark in _numbers(attrs, key, name) if mark == mark]
    limits = _numbers(attrs, "valid_range", name) or [
        *(_numbers(attrs, "valid_min", name) or [-math.inf]),
        *(_numbers(attrs, "valid_max", name) or [math.inf]),
    ]
    if stored.kind == "f":
        return np.array(marks, stored).tolist(), np.array(limits, stored).tolist()
    dtype, (scale, offset) = _meant_type(stored, attrs), _packing(attrs, name)
    if dtype.kind != stored.kind:
        marks, limits = (
            [np.array(int(n), stored).astype(dtype).item() if _holds(stored, n) else n for n in ns]
            for ns in (marks, limits)
        )
    if (scale, offset) != (1, 0) and scale:
        # CF wants stored values here. Some writers give unpacked ones, which their type betrays.
        def packed(number: float) -> float:
            return float(np.rint((number - offset) / scale))

        marks = [mark if _holds(dtype, mark) else packed(mark) for mark in marks]
        given = [limit for limit in limits if math.isfinite(limit)]
        if any(isinstance(limit, float) for limit in given) and (
            all(_holds(dtype, packed(limit)) for limit in given)
            or not all(_holds(dtype, limit) for limit in given)
        ):
            limits = sorted(map(packed, limits))
    return [int(mark) for mark in marks if _holds(dtype, mark)], limits


def _absent(values: np.ndarray, stored: np.dtype, attrs: Attrs, name: str) -> Any:
    """Return which numbers are marked as missing or out of range; plain False if none can be."""
    applied = attrs.get(APPLIED, {})
    marks, limits = _invalid({**applied, **attrs}, applied.get("dtype", stored), name)
    if not applied and stored.kind == "f":
        for key in attrs.keys() & set(_LIMITS):
            if np.asarray(attrs[key]).dtype.name in ("int8", "uint8", "int16", "uint16"):
                raise DataError(
                    f"{name!r} has a {key} for packed integers, and has lost the encoding that "
                    "says how they were packed. Delete that attribute, or give it as floats."
                )
    if values.dtype.kind == "f" and _packing(applied, name) != (1, 0):
        marks = _unpacked(marks, applied, values.dtype, name).tolist()
        limits = sorted(_unpacked(limits, applied, values.dtype, name).tolist())
    tests = [values == mark for mark in marks]
    tests += [values < limits[0]] if limits[0] > -math.inf else []
    tests += [values > limits[1]] if limits[1] < math.inf else []
    return reduce(np.logical_or, tests) if tests else np.False_


def _decode_numbers(stored: np.ndarray, attrs: Attrs, name: str, role: Role) -> Column:
    values: Any = from_numpy(stored, name, role)
    values = values.view(_meant_type(values.dtype, attrs))
    absent = _absent(values, stored.dtype, attrs, name)
    was = attrs.get(APPLIED, {}).get("dtype", stored.dtype)
    rounded = role == "id" and was.kind in "iu" and values.dtype.kind == "f"
    if rounded and np.any(np.abs(values[~np.broadcast_to(absent, len(values))]) >= EXACT_IN_FLOAT):
        raise DataError(
            f"xarray has rounded the long ids in {name!r} to floats. Pass the path, or open it "
            "with mask_and_scale=False."
        )
    if _packing(attrs, name) != (1, 0):
        # The type that xarray chooses, so that a file and its Dataset give the same ids.
        types = {np.asarray(attrs[key]).dtype.name for key in PACKING[:2] if key in attrs}
        narrow = types == {"float32"} and np.can_cast(values.dtype, np.float32)
        values = _unpacked(values, attrs, np.float32 if narrow else np.float64, name)
    units, meant = str(attrs.get("units")).lower(), str(attrs.get("dtype"))
    if "since" in units or meant.startswith("timedelta64"):
        gaps = absent | (np.isnan(values) if values.dtype.kind == "f" else values == _NOT_A_TIME)
        if step := step_of(units):
            return np.where(gaps, np.nan, values * (step / 1e6))
        dates = dates_of(values, gaps, units, str(attrs.get("calendar", "standard")), name)
        if dates is not None:
            return dates
    if values.dtype.kind == "f":
        return np.where(absent, np.nan, values) if absent.any() else values
    return with_gaps(values.astype(bool) if meant == "bool" else values, absent, role)


def _without_marks(column: Coded, attrs: Attrs) -> Coded:
    marks = [mark for key in _MARKS if key in attrs for mark in np.ravel(attrs[key]).tolist()]
    if not marks:
        return column
    kept = ~np.isin(column.values, [m.decode() if isinstance(m, bytes) else m for m in marks])
    codes = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)
    return Coded(codes[column.codes], column.values[kept])


def decode(stored: np.ndarray, attrs: Attrs, name: str, role: Role) -> Column:
    """Return flat stored values as a column."""
    kind = stored.dtype.kind
    if kind == "M" and attrs.get(APPLIED, {}).get("dtype", stored.dtype).kind == "f":
        # xarray keeps the nanoseconds by which floats miss their time, and `dates_of` does not.
        half = np.timedelta64(500, "ns") if stored.dtype == "M8[ns]" else np.timedelta64(0, "s")
        microseconds = (stored + half).astype("datetime64[us]").view(np.int64)
        return np.where(np.isnat(stored), _NOT_A_TIME, whole_seconds(microseconds)).view("M8[us]")
    if kind == "i" and (unit := attrs.get("datetime_unit")):  # our own stores
        return from_numpy(stored, name, role).view(f"datetime64[{unit}]")  # type: ignore[union-attr]
    if kind in "iuf" and not _KEYS.isdisjoint(attrs):
        with np.errstate(over="ignore", invalid="ignore"):  # of marks beyond the stored type
            return _decode_numbers(stored, attrs, name, role)
    if kind == "O" and (dates := from_cftime(stored, name)) is not None:
        return dates
    column = from_numpy(stored, name, role)
    return _without_marks(column, attrs) if isinstance(column, Coded) else column
