"""Unit ids and the axes of a grid, as coordinates of an xarray Dataset."""

import json
import re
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
