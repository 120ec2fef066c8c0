"""pandas and Dask DataFrames."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa
from dask.delayed import delayed

from mtl_stream.columns.blocks import Block, Column, Roles, rearranged
from mtl_stream.columns.conversion import SharedLevels, block_rows, from_pandas
from mtl_stream.sources.base import Part, Parts, Source, split_rows


def _names(frame: pd.DataFrame) -> list[str]:
    """Return the columns, and then the named levels of the index."""
    names = [str(name) for name in frame.columns]
    levels = [str(name) for name in frame.index.names if name is not None]
    return names + [name for name in levels if name not in names]


def _arrays(frame: pd.DataFrame, columns: Collection[str]) -> dict[str, Any]:
    places = {str(name): place for place, name in enumerate(frame.columns)}
    levels = [str(name) for name in frame.index.names]
    return {
        name: frame.iloc[:, places[name]].array
        if name in places
        else frame.index.get_level_values(levels.index(name)).array
        for name in columns
    }


def _is_text(values: Any) -> bool:
    return isinstance(values.dtype, pd.StringDtype) or str(values.dtype).endswith("string[pyarrow]")


def _blocks(arrays: dict[str, Any], roles: Roles) -> Iterator[Block]:
    # Converted whole, so that every block shares one array of levels.
    categories = {
        name: from_pandas(values, name, "id")
        for name, values in arrays.items()
        if isinstance(values, pd.Categorical)
    }
    text = {name: SharedLevels(name) for name, values in arrays.items() if _is_text(values)}
    step = block_rows(pa.string() if name in text else pa.null() for name in roles)

    def read(name: str, rows: slice) -> Column:
        if name in categories:
            return rearranged(categories[name], lambda codes: codes[rows])
        if name in text:
            return text[name](pa.array(arrays[name][rows]))
        return from_pandas(arrays[name][rows], name, roles[name])

    for start in range(0, len(next(iter(arrays.values()))), step):
        yield {name: read(name, slice(start, start + step)) for name in roles}


class PandasSource(Source):
    """A pandas DataFrame. Named levels of its index count as columns."""

    shown = "The DataFrame"

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame
        self.names = _names(frame)
        self.n_rows = len(frame)

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        arrays, spans = _arrays(self._frame, roles), split_rows(len(self._frame), n_parts)
        return [partial(_blocks, {name: arrays[name][s] for name in roles}, roles) for s in spans]


def _partition(frame: pd.DataFrame, roles: Roles) -> Part:
    return partial(_blocks, _arrays(frame, roles), roles)


class DaskFrameSource(Source):
    """A Dask DataFrame. Each partition is a part, so that few are in memory at once."""

    shown = "The DataFrame"

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.names = _names(frame._meta)

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        used = self._frame[[name for name in self._frame.columns if str(name) in roles]]
        to_part = delayed(partial(_partition, roles=roles), name="partition")
        return [to_part(partition) for partition in used.to_delayed()]
