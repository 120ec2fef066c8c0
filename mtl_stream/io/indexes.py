"""Unit ids and the axes of a grid, as coordinates of an xarray Dataset."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.errors import StoreError


def encode_index(index: pd.Index, dim: str) -> dict[str, Any]:
    """Return coordinates along `dim` from which `decode_index` rebuilds `index` exactly.

    One column is named `dim`; several are named `dim_0`, `dim_1` and so on.
    """
    several = isinstance(index, pd.MultiIndex)
    coords: dict[str, Any] = {}
    for place, name in enumerate(index.names):
        level, attrs = index.get_level_values(place), {"column": name}
        if (zone := getattr(level, "tz", None)) is not None:
            level, attrs["timezone"] = level.tz_convert(None), str(zone)
        values = np.asarray(level)
        if values.dtype.kind == "O" and pd.api.types.infer_dtype(values) != "string":
            try:
                values = np.array([json.dumps(value) for value in values], object)
            except TypeError:
                raise StoreError(f"Cannot save the ids of {name!r}. Make them text.") from None
            attrs["json"] = True
        coords[f"{dim}_{place}" if several else dim] = (dim, values, attrs)
    return coords


def decode_index(dataset: Any, dim: str) -> pd.Index:
    """Return the index that `encode_index` put along `dim`."""
    several = f"{dim}_0" in dataset.variables
    names = [name for name in map(str, dataset.variables) if re.fullmatch(rf"{dim}_\d+", name)]
    levels = []
    for name in [f"{dim}_{place}" for place in range(len(names))] if several else [dim]:
        values, attrs = dataset[name].values, dataset[name].attrs
        if attrs.get("json"):
            values = np.array([json.loads(value) for value in values], object)
        level = pd.Index(values, name=attrs.get("column"))
        if zone := attrs.get("timezone"):
            level = level.tz_localize("UTC").tz_convert(zone)
        levels.append(level)
    return pd.MultiIndex.from_arrays(levels) if several else levels[0]


def encode_units(units: pd.Index, grid: Mapping[str, np.ndarray] | None) -> dict[str, Any]:
    """Return the coordinate `unit`, and the axes of a grid of units as `grid0`, `grid1` ..."""
    coords = encode_index(units, "unit")
    for place, (dim, axis) in enumerate((grid or {}).items()):
        coords |= encode_index(pd.Index(axis, name=dim), f"grid{place}")
    return coords


def decode_units(dataset: Any) -> dict[str, Any]:
    """Return the `units` and the `grid` that `encode_units` put in `dataset`."""
    n_axes = sum(bool(re.fullmatch(r"grid\d+", str(name))) for name in dataset.variables)
    axes = [decode_index(dataset, f"grid{place}") for place in range(n_axes)]
    grid = {axis.name: np.asarray(axis) for axis in axes}
    return {"units": decode_index(dataset, "unit"), "grid": grid or None}
