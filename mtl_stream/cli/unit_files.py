"""Tables with a row for each unit: known subgroups, families and locations."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.errors import DataError
from mtl_stream.results.tables import unescaped
from mtl_stream.sources import Source, open_source
from mtl_stream.sources.base import Coded, Column, as_coded, require
from mtl_stream.storage import Options, display


def _series(column: Column, spelt: bool) -> pd.Series:
    """Return a copy, since a source reuses its buffers. With `spelt`, integers become text."""
    if not spelt and not isinstance(column, Coded):
        return pd.Series(column, copy=True)
    column = as_coded(column)
    values = column.values.astype(str) if column.values.dtype.kind in "iu" else column.values
    return pd.Series(values).reindex(column.codes).reset_index(drop=True)


def _read(
    source: Source, shown: str, units: Sequence[str], values: Sequence[str], *, spelt: bool
) -> pd.DataFrame:
    """Return `values` by unit. Integer ids come as text, and with `spelt` so do the values."""
    columns = [*units, *values]
    require(columns, source.names, shown)
    ids = columns if spelt else units
    frames = [
        pd.DataFrame({n: _series(block[n], n in ids) for n in columns})
        for part in source.parts(columns, ids=ids, n_parts=1)
        for block in part()
    ]
    if not frames:
        raise DataError(f"{shown} has no rows. Give it one for each unit.")
    table = pd.concat(frames).dropna(subset=list(units))
    for name in units:
        table[name] = table[name].map(unescaped)
    return table.set_index(list(units))


def id_types(data: Any, units: Sequence[str], options: Options) -> dict[str, np.dtype]:
    """Return the type of each of the unit's columns in the first rows of `data`."""
    from mtl_stream.streaming.plan import require_columns

    source = open_source(data, storage_options=options)
    require_columns(source, units)
    for part in source.parts(units, ids=units, n_parts=1):
        for block in part():
            return {n: (c.values if isinstance(c, Coded) else c).dtype for n, c in block.items()}
    return dict.fromkeys(units, np.dtype(object))


def _as_type(ids: pd.Index, dtype: np.dtype) -> pd.Index:
    """Return text ids in the data's type, if that changes none of them."""
    if pd.api.types.is_string_dtype(ids):
        with suppress(ValueError):
            if dtype.kind == "M":
                return pd.to_datetime(ids, format="ISO8601")
            if dtype.kind == "f":
                return ids.astype(dtype)
            if dtype.kind in "iu" and ((numbers := pd.to_numeric(ids)).astype(str) == ids).all():
                return numbers
    return ids


def _refuse_variants(values: pd.Series, shown: str) -> None:
    """A slip in typing a name would otherwise make a subgroup of its own."""
    names = pd.Index(values.dropna().unique()).astype(str)
    folded = names.str.normalize("NFKC").str.casefold().str.rstrip(". ")
    if folded.has_duplicates:
        one, other = names[folded == folded[folded.duplicated()][0]][:2]
        raise DataError(
            f"{values.name!r} in {shown} holds both {one!r} and {other!r}. Spell them alike if "
            "they are one, and less alike if not."
        )


def read_mapping(
    path: str, column: str, types: Mapping[str, np.dtype], options: Options
) -> pd.Series:
    """Return `column`, or the only column beside the unit's, by ids of the data's `types`."""
    source, shown = open_source(path, storage_options=options), display(path)
    others = [name for name in source.table_names() if name not in types]
    column = others[0] if len(others) == 1 else column
    values = _read(source, shown, list(types), [column], spelt=True)[column]
    _refuse_variants(values, shown)
    ids = [_as_type(values.index.get_level_values(n), dtype) for n, dtype in types.items()]
    return values.set_axis(pd.MultiIndex.from_arrays(ids) if len(ids) > 1 else ids[0])


def read_locations(path: str, units: Sequence[str], options: Options) -> pd.DataFrame:
    """Return the two coordinates of each unit."""
    from mtl_stream.results.maps import coordinate_names

    source, shown = open_source(path, storage_options=options), display(path)
    names = coordinate_names([name for name in source.table_names() if name not in units], shown)
    return _read(source, shown, units, names, spelt=False)
