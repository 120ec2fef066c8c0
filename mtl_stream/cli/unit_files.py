"""Tables with a row for each unit: known subgroups, families, features and locations."""

from collections.abc import Sequence

import pandas as pd

from mtl_stream.columns.blocks import Coded, Column, as_coded
from mtl_stream.columns.spelling import plain
from mtl_stream.errors import DataError
from mtl_stream.io.tables import unescaped
from mtl_stream.report.maps import coordinate_names
from mtl_stream.sources.base import Source


def _series(column: Column, spelt: bool) -> pd.Series:
    """Return a copy, since a source reuses its buffers. With `spelt`, integers become text."""
    if not spelt and not isinstance(column, Coded):
        return pd.Series(column, copy=True)
    column = as_coded(column)
    values = column.values.astype(str) if column.values.dtype.kind in "iu" else column.values
    return pd.Series(values).reindex(column.codes).reset_index(drop=True)


def _read(
    source: Source, units: Sequence[str], values: Sequence[str], *, spelt: bool
) -> pd.DataFrame:
    """Return `values` by unit. Integer ids come as text, and with `spelt` so do the values."""
    columns = [*units, *values]
    ids = columns if spelt else units
    frames = [
        pd.DataFrame({n: _series(block[n], n in ids) for n in columns})
        for block in source.blocks({n: "id" if n in ids else "value" for n in columns})
    ]
    if not frames:
        raise DataError(f"{source.shown} has no rows. Give it one for each unit.")
    table = pd.concat(frames).dropna(subset=list(units))
    for name in units:
        table[name] = table[name].map(unescaped)
    return table.set_index(list(units))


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


def read_mapping(source: Source, column: str, units: Sequence[str]) -> pd.Series:
    """Return `column`, or the only column beside the unit's, by unit."""
    others = [name for name in source.table_names() if name not in units]
    column = others[0] if len(others) == 1 else column
    values = _read(source, units, [column], spelt=True)[column]
    values = values.map(lambda value: plain(value) if isinstance(value, str) else value)
    _refuse_variants(values, source.shown)
    return values


def read_labels(source: Source, units: Sequence[str]) -> pd.Series:
    """Return each unit's subgroup: a number if all are whole numbers spelt the usual way."""
    names = read_mapping(source, "subgroup", units)
    if names.dropna().astype(str).str.fullmatch(r"0|-?[1-9][0-9]{0,14}").all():
        return pd.to_numeric(names).astype("Int64")
    return names


def read_features(source: Source, units: Sequence[str]) -> pd.DataFrame:
    """Return every other column, by unit."""
    return _read(source, units, [n for n in source.table_names() if n not in units], spelt=False)


def read_locations(source: Source, units: Sequence[str]) -> pd.DataFrame:
    """Return the two coordinates of each unit."""
    names = coordinate_names(
        [name for name in source.table_names() if name not in units], source.shown
    )
    return _read(source, units, names, spelt=False)
