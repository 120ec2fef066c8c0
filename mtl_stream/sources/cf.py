"""Stored values decoded by the CF conventions: fill values, packing and times."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mtl_stream.columns.blocks import Coded, Column, Role, with_gaps
from mtl_stream.columns.conversion import from_numpy

_KEYS = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned", "dtype")


def missing_marks(attrs: Mapping[str, Any]) -> list[Any]:
    """Return the stored values, other than NaN, that stand for a missing one."""
    given = [attrs[key] for key in ("_FillValue", "missing_value") if attrs.get(key) is not None]
    return [mark for marks in given for mark in np.ravel(marks).tolist() if mark == mark]


def decode(stored: np.ndarray, attrs: Mapping[str, Any], name: str, role: Role) -> Column:
    """Return flat stored values as a column."""
    marks, kind = missing_marks(attrs), stored.dtype.kind
    if unit := attrs.get("datetime_unit"):  # our own stores
        return from_numpy(stored, name, role).view(f"datetime64[{unit}]")  # type: ignore[union-attr]
    is_time = " since " in str(attrs.get("units"))
    if is_time or attrs.keys() & {"scale_factor", "add_offset", "_Unsigned", "dtype"}:
        import xarray as xr

        given = {key: attrs[key] for key in (*_KEYS, "units", "calendar") if key in attrs}
        if len(marks) > 1:  # xarray warns of several marks, so all become the first
            stored = np.where(np.isin(stored, marks), stored.dtype.type(marks[0]), stored)
            given |= {"_FillValue": marks[0], "missing_value": marks[0]}
        dataset = xr.Dataset({"values": ("row", stored, given)})
        try:
            values = xr.decode_cf(dataset)["values"].values
        except (ValueError, ImportError):  # "months since", or a calendar that needs cftime
            values = xr.decode_cf(dataset, decode_times=False)["values"].values
        return from_numpy(values, name, role)
    column = from_numpy(stored, name, role)
    if not marks:
        return column
    if isinstance(column, Coded):
        kept = ~np.isin(column.values, [m.decode() if isinstance(m, bytes) else m for m in marks])
        codes = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)
        return Coded(codes[column.codes], column.values[kept])
    if kind == "f":
        return np.where(np.isin(stored, np.array(marks, stored.dtype)), np.nan, column)
    return with_gaps(column, np.isin(stored, marks), role) if kind in "iu" else column
