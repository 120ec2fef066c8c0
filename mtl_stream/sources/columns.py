"""Arrow, pandas and NumPy values as the columns of a block."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mtl_stream.errors import DataError
from mtl_stream.sources.base import Block, Coded, Column, Role, with_gaps


def _unusable(name: str, kind: object) -> DataError:
    return DataError(
        f"Column {name!r} holds {kind}, which cannot be used. Make it numbers, text or dates, "
        "or leave it out."
    )


def is_text(kind: pa.DataType) -> bool:
    """Return whether an Arrow type holds text or bytes."""
    return "string" in str(kind).partition("<")[0] or "binary" in str(kind).partition("<")[0]


def _levels(values: pa.Array, name: str) -> np.ndarray:
    if is_text(values.type):
        return values.cast(pa.large_string()).to_numpy(zero_copy_only=False)
    column = from_arrow(values, name, "id")
    return column.values[column.codes] if isinstance(column, Coded) else column


def codes_of(array: pa.DictionaryArray) -> np.ndarray:
    """Return the indices of a dictionary array, with -1 for null."""
    indices = array.indices
    if not pa.types.is_signed_integer(indices.type):
        indices = indices.cast(pa.int32())
    return (indices.fill_null(-1) if indices.null_count else indices).to_numpy()


def from_arrow(array: pa.Array | pa.ChunkedArray, name: str, role: Role) -> Column:
    """Return an Arrow array as a column, without a copy where it has no nulls."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    kind = array.type
    if pa.types.is_float64(kind) or pa.types.is_float32(kind):
        return array.to_numpy(zero_copy_only=False)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        if not array.null_count:
            return array.to_numpy(zero_copy_only=False)
        filled = array.fill_null(pa.scalar(0).cast(kind)).to_numpy(zero_copy_only=False)
        return with_gaps(filled, array.is_null().to_numpy(zero_copy_only=False), role)
    if pa.types.is_dictionary(kind):
        if array.dictionary.null_count:
            array = array.dictionary_decode().dictionary_encode()
        return Coded(codes_of(array), _levels(array.dictionary, name))
    if is_text(kind):
        return from_arrow(pc.dictionary_encode(array), name, role)
    if pa.types.is_null(kind) or pa.types.is_float16(kind):
        return from_arrow(array.cast(pa.float32()), name, role)
    if pa.types.is_decimal(kind):
        whole = kind.scale == 0 and role != "value"
        try:
            array = array.cast(pa.int64() if whole else pa.float64())
        except pa.ArrowInvalid:
            array = array.cast(pa.string())
        return from_arrow(array, name, role)
    if pa.types.is_time(kind):
        return from_arrow(array.cast(pa.string()), name, role)
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return from_numpy(array.to_numpy(zero_copy_only=False), name, role)
    raise _unusable(name, kind)


def from_batches(batches: Iterable[pa.RecordBatch], roles: dict[str, Role]) -> Iterator[Block]:
    """Yield the columns that `roles` names. Batches with equal dictionaries share their levels."""
    known: dict[str, tuple[pa.Array, np.ndarray]] = {}

    def read(array: pa.Array, name: str) -> Column:
        if not pa.types.is_dictionary(array.type) or array.dictionary.null_count:
            return from_arrow(array, name, roles[name])
        if name not in known or not known[name][0].equals(array.dictionary):
            known[name] = array.dictionary, _levels(array.dictionary, name)
        return Coded(codes_of(array), known[name][1])

    for batch in batches:
        if batch.num_rows:
            yield {name: read(batch.column(name), name) for name in roles}


def from_numpy(values: np.ndarray, name: str, role: Role) -> Column:
    """Return a 1-D array of any type as a column. Durations become seconds."""
    kind = values.dtype.kind
    if kind == "f":
        return np.ascontiguousarray(values, np.float32 if values.itemsize < 8 else np.float64)
    if kind == "M" and np.datetime_data(values.dtype)[0] not in ("s", "ms", "us", "ns"):
        return values.astype("datetime64[s]")
    if kind in "iubM":
        return np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    if kind == "m":
        return values / np.timedelta64(1, "s")
    if kind in "OUST":
        return _from_objects(values.astype(object, copy=False), name, role)
    raise _unusable(name, values.dtype)


def _from_objects(values: np.ndarray, name: str, role: Role) -> Column:
    try:
        array = pa.array(values, from_pandas=True)
        if not isinstance(array.type, pa.BaseExtensionType):
            return from_arrow(array, name, role)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        pass
    # Arrow has no plain type for UUIDs, intervals, cftime dates or integers past 64 bits.
    codes, levels = pd.factorize(values)
    if len(types := {type(level).__name__ for level in levels}) > 1:
        raise DataError(
            f"Column {name!r} mixes values of types {' and '.join(sorted(types))}. "
            "Give it one type, for example with pandas.to_numeric or .astype(str)."
        )
    return Coded(codes, np.array([str(level) for level in levels], object))


def from_pandas(values: Any, name: str, role: Role) -> Column:
    """Return the `.array` of a pandas Series as a column. Zoned times become UTC."""
    if isinstance(values, pd.Categorical):
        levels = from_pandas(values.categories.array, name, "id")
        if isinstance(levels, Coded):
            levels = levels.values[levels.codes]
        return Coded(values.codes, levels)
    if hasattr(values, "__arrow_array__") and not isinstance(
        values.dtype, pd.IntervalDtype | pd.PeriodDtype
    ):
        return from_arrow(pa.array(values), name, role)
    if getattr(values, "tz", None) is not None:
        values = values.tz_convert(None)
    return from_numpy(np.asarray(values), name, role)
