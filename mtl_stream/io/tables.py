"""Tables written as CSV or Parquet, batch by batch."""

import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from mtl_stream.columns.conversion import is_text
from mtl_stream.errors import DataError, StoreError
from mtl_stream.io.atomic import atomic_file
from mtl_stream.io.location import Location

# A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
FORMULA_START = r"[\s']*[-=+@]|[\t\r]"
NUMBER = r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"


def table_format(file: Location, formats: Sequence[str] = (".csv", ".csv.gz", ".parquet")) -> str:
    """Return the ending of `file` that names its format."""
    for ending in formats:
        if file.name.lower().endswith(ending):
            return ending
    raise StoreError(
        f"Cannot tell the format of {file}. End its name with one of {', '.join(formats)}."
    )


def distinct_names(names: Iterable[str]) -> list[str]:
    """Add underscores to a name that an earlier one has taken.

    >>> distinct_names(["store", "subgroup", "subgroup"])
    ['store', 'subgroup', 'subgroup_']
    """
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)


def beside_ids(units: pd.Index, *parts: pd.DataFrame) -> pd.DataFrame:
    frames = [frame.reset_index(drop=True) for frame in (units.to_frame(), *parts)]
    table = pd.concat(frames, axis=1)
    return table.set_axis(distinct_names(map(str, table.columns)), axis=1)


def _escaped(cells: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if pa.types.is_dictionary(cells.type):
        if len(cells.dictionary) > len(cells):
            return _escaped(cells.dictionary_decode())
        return _escaped(cells.dictionary).take(cells.indices)
    if not is_text(cells.type):
        return cells
    marked = pc.replace_substring_regex(cells, f"^({FORMULA_START})", r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(cells, f"^{NUMBER}$"), cells, marked)


def unescaped(cell: Any) -> Any:
    """Undo the apostrophe that a CSV file of ours puts before text such as `=1+1`."""
    return re.sub(f"^'(?={FORMULA_START})", "", cell) if isinstance(cell, str) else cell


def write_csv(batches: Iterable[pa.RecordBatch], file: Any) -> None:
    for number, batch in enumerate(batches):
        names = _escaped(pa.array(batch.schema.names)).to_pylist()
        safe = pa.record_batch([_escaped(column) for column in batch.columns], names)
        text = pa.BufferOutputStream()
        csv.write_csv(safe, text, csv.WriteOptions(include_header=number == 0))
        rest = memoryview(text.getvalue())
        while len(rest):  # an unbuffered stream may take only a part
            rest = rest[file.write(rest) :]


def _write_parquet(batches: Iterable[pa.RecordBatch], file: IO[bytes]) -> None:
    from pyarrow import parquet

    with ExitStack() as stack:
        writer, n_rows = None, 0
        for batch in batches:
            if writer is None:
                kinds = (getattr(kind, "value_type", kind) for kind in batch.schema.types)
                schema = pa.schema(zip(batch.schema.names, kinds, strict=True))
                # Measurements hardly repeat, so a dictionary would only cost time.
                coded = [field.name for field in schema if not pa.types.is_floating(field.type)]
                writer = parquet.ParquetWriter(file, schema, use_dictionary=coded)
                stack.enter_context(writer)
            columns = zip(batch.columns, schema, strict=True)
            writer.write_batch(pa.record_batch([_cast(*c, n_rows) for c in columns], schema=schema))
            n_rows += batch.num_rows


def _cast(column: pa.Array, field: pa.Field, n_rows: int) -> pa.Array:
    """Give a column its type in the first batch, if that loses nothing."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if is_text(field.type) or not is_text(column.type) or column.null_count == len(column):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return column.cast(field.type)
    raise DataError(
        f"Column {field.name!r} changes from {field.type} to {column.type} after row {n_rows:,}, "
        "which Parquet cannot hold. Write CSV or Zarr, or convert the data first."
    )


def write_table(batches: Iterable[pa.RecordBatch], target: Location, *, overwrite: bool) -> None:
    """Write at least one batch as CSV or Parquet, as the name of `target` says."""
    ending = table_format(target)
    with atomic_file(target, overwrite=overwrite) as file:
        if ending == ".csv.gz":
            with pa.CompressedOutputStream(file, "gzip") as packed:
                write_csv(batches, packed)
        else:
            (write_csv if ending == ".csv" else _write_parquet)(batches, file)
