"""The index that pandas stores with a table in a Parquet or Feather file."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa


def named_ranges(schema: pa.Schema, count_rows: Callable[[], int]) -> dict[str, range]:
    """Return a named RangeIndex, which is stored as its bounds and has no column."""
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] not in (None, *schema.names)
    }
    # A file cut from a larger table still has the bounds of the whole, and pandas ignores them.
    return {name: values for name, values in ranges.items() if len(values) == count_rows()}


def without_unnamed(names: Sequence[str]) -> list[str]:
    """Return the columns other than the unnamed levels of an index."""
    return [name for name in names if not name.startswith("__index_level_")]


def with_ranges(
    batches: Iterable[pa.RecordBatch], ranges: Mapping[str, range], row: int = 0
) -> Iterator[pa.RecordBatch]:
    """Add `ranges` as columns to batches of which the first starts at `row`."""
    for batch in batches:
        for name, values in ranges.items():
            own = values[row : row + batch.num_rows]
            batch = batch.append_column(name, pa.array(own.start + own.step * np.arange(len(own))))
        row += batch.num_rows
        yield batch
