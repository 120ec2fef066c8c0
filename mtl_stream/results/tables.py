"""Files that appear whole or not at all, and tables written to them batch by batch."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

import pyarrow as pa

from mtl_stream.errors import DataError, StoreError
from mtl_stream.sources.columns import is_text
from mtl_stream.sources.location import Location, locate
from mtl_stream.storage import Options, Path, display

# A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
_FORMULA_START = r"[\s']*[-=+@]|[\t\r]"
_NUMBER = r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"


def table_format(path: Path, formats: tuple[str, ...] = (".csv", ".csv.gz", ".parquet")) -> str:
    """Return the ending of `path` that names its format."""
    for ending in formats:
        if display(path).lower().rstrip("/").endswith(ending):
            return ending
    raise StoreError(
        f"Cannot tell the format of {display(path)}. End its name with one of {', '.join(formats)}."
    )


def check_file(path: Path, *, overwrite: bool, storage_options: Options = None) -> Location:
    """Refuse a file that may not be written."""
    place = locate(path, storage_options)
    with place.guard("write"):
        place.fs.invalidate_cache()
        if place.fs.isdir(place.path):
            raise StoreError(f"{place} is a folder. Give the name of a file.")
        if not overwrite and place.fs.exists(place.path):
            raise StoreError(f"{place} exists. Choose another path, or ask to overwrite it.")
    return place


@contextmanager
def atomic_file(
    path: Path, *, overwrite: bool, storage_options: Options = None
) -> Iterator[IO[bytes]]:
    """Yield a file to write, and move it to `path` on success."""
    place = check_file(path, overwrite=overwrite, storage_options=storage_options)
    target = os.path.realpath(place.path) if place.is_local else place.path
    staging = f"{target}.partial-{uuid.uuid4().hex[:8]}"
    try:
        with place.guard("write"):
            if place.is_local:
                os.makedirs(os.path.dirname(target), exist_ok=True)
            with open(staging, "wb") if place.is_local else place.fs.open(staging, "wb") as file:
                yield file
            check_file(path, overwrite=overwrite, storage_options=storage_options)
            os.replace(staging, target) if place.is_local else place.fs.mv(staging, target)
    finally:
        with suppress(OSError):
            place.fs.rm_file(staging)


def _escaped(cells: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    import pyarrow.compute as pc

    if pa.types.is_dictionary(cells.type):
        if len(cells.dictionary) > len(cells):
            return _escaped(cells.dictionary_decode())
        return _escaped(cells.dictionary).take(cells.indices)
    if not is_text(cells.type):
        return cells
    marked = pc.replace_substring_regex(cells, f"^({_FORMULA_START})", r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(cells, f"^{_NUMBER}$"), cells, marked)


def unescaped(cell: Any) -> Any:
    """Undo the apostrophe that a CSV file of ours puts before text such as `=1+1`."""
    return re.sub(f"^'(?={_FORMULA_START})", "", cell) if isinstance(cell, str) else cell


def write_csv(batches: Iterable[pa.RecordBatch], file: Any) -> None:
    from pyarrow import csv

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


def write_table(
    batches: Iterable[pa.RecordBatch], path: Path, *, overwrite: bool, storage_options: Options
) -> None:
    """Write at least one batch as CSV or Parquet, as the name of `path` says."""
    ending = table_format(path)
    with atomic_file(path, overwrite=overwrite, storage_options=storage_options) as file:
        if ending == ".csv.gz":
            with pa.CompressedOutputStream(file, "gzip") as packed:
                write_csv(batches, packed)
        else:
            (write_csv if ending == ".csv" else _write_parquet)(batches, file)
