"""Arrow, pandas and NumPy values as the columns of a block."""

import json
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Context
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mtl_stream.columns.blocks import (
    Block,
    Coded,
    Column,
    ModelDates,
    Numerals,
    Ordered,
    Role,
    Roles,
    decoded,
    rows_across,
    with_gaps,
)
from mtl_stream.errors import DataError

EXACT_IN_FLOAT = 2**53  # from here on, neighbouring integers share a float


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
        try:
            return values.cast(pa.large_string()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            raise _unusable(name, "bytes that are not UTF-8 text") from None
    return decoded(from_arrow(values, name, "id"))


def codes_of(array: pa.DictionaryArray) -> np.ndarray:
    """Return the indices of a dictionary array, with -1 for null."""
    indices = array.indices
    if not pa.types.is_signed_integer(indices.type):
        indices = indices.cast(pa.int32())
    return (indices.fill_null(-1) if indices.null_count else indices).to_numpy()


def _joined(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(array, pa.ChunkedArray):
        return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return array


def _spelt(array: pa.Array, spell: Callable[[Any], str]) -> Coded:
    """Return a column of text, spelling each distinct value once."""
    coded = pc.dictionary_encode(array)
    return Coded(codes_of(coded), np.array([*map(spell, coded.dictionary.to_pylist())], object))


def _from_decimals(array: pa.Array, name: str, role: Role) -> Column:
    """Return floats for values, and for what may be ids, integers or every digit as text."""
    if role in ("id", "copy"):
        with suppress(pa.ArrowInvalid):  # a fraction, or more than 64 bits
            return from_arrow(array.cast(pa.decimal256(76, 0)).cast(pa.int64()), name, role)
    floats = from_arrow(array.cast(pa.float64()), name, role)
    if role != "id" and not (role == "copy" and np.any(np.abs(floats) >= EXACT_IN_FLOAT)):  # type: ignore[arg-type]
        return floats
    # With no zeros after the point, a whole id is spelt as in the blocks that hold integers.
    exact = array.cast(pa.decimal256(76, array.type.scale))
    text = _spelt(exact, lambda value: format(value.normalize(Context(76)), "f"))
    return Numerals(text.codes, text.values)


def _from_extension(array: pa.Array, kind: str, details: bytes, name: str, role: Role) -> Column:
    """Return the column for the stored values of an extension type, spelt as in a DataFrame."""
    if kind == "arrow.uuid":
        return _spelt(array, lambda value: str(uuid.UUID(bytes=value)))
    if kind == "pandas.period":
        frequency = json.loads(details)["freq"]
        return _spelt(array, lambda value: str(pd.Period(ordinal=value, freq=frequency)))
    return from_arrow(array, name, role)


def from_arrow(array: pa.Array | pa.ChunkedArray, name: str, role: Role) -> Column:
    """Return an Arrow array as a column, without a copy where it has no nulls."""
    array = _joined(array)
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
        coded = Ordered if array.type.ordered else Coded
        return coded(codes_of(array), _levels(array.dictionary, name))
    if is_text(kind):
        return from_arrow(pc.dictionary_encode(array), name, role)
    if pa.types.is_null(kind) or pa.types.is_float16(kind):
        return from_arrow(array.cast(pa.float32()), name, role)
    if pa.types.is_decimal(kind):
        return _from_decimals(array, name, role)
    if isinstance(kind, pa.BaseExtensionType):
        details = getattr(kind, "__arrow_ext_serialize__", bytes)()
        return _from_extension(array.storage, kind.extension_name, details, name, role)
    if pa.types.is_time(kind):
        return from_arrow(array.cast(pa.string()), name, role)
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return from_numpy(array.to_numpy(zero_copy_only=False), name, role)
    raise _unusable(name, kind)


class SharedLevels:
    """Codes a text column against the levels of earlier blocks, while most of them recur.

    Making Python strings and numbering them is the main cost of text, and this does it once.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._known: pa.Array | None = None
        self._values = np.empty(0, object)

    def __call__(self, array: pa.Array | pa.ChunkedArray) -> Column:
        array = pc.dictionary_encode(_joined(array))
        codes, found = codes_of(array), array.dictionary
        if found.null_count:
            return from_arrow(array, self._name, "id")
        if pa.types.is_string_view(found.type) or pa.types.is_binary_view(found.type):
            found = found.cast(pa.large_string())
        if self._known is not None and self._known.equals(found):
            return Coded(codes, self._values)
        places = None if self._known is None else pc.index_in(found, self._known)
        if places is None or 2 * places.null_count >= len(found) or len(self._values) > 1 << 22:
            self._known, self._values = found, _levels(found, self._name)
            return Coded(codes, self._values)
        table = np.append(places.fill_null(-1).to_numpy(), np.int32(-1))
        if places.null_count:
            new = found.filter(places.is_null())
            table[np.flatnonzero(table[:-1] < 0)] = len(self._values) + np.arange(len(new))
            self._known = pa.concat_arrays([self._known, new])
            self._values = np.append(self._values, _levels(new, self._name))
        return Coded(table.take(codes), self._values)


def block_rows(kinds: Iterable[pa.DataType]) -> int:
    """Return the rows for a block. With text it is longer, so that its levels recur."""
    kinds = list(kinds)
    text = any(is_text(kind) or pa.types.is_dictionary(kind) for kind in kinds)
    return rows_across(len(kinds)) * (min(8, max(1, 80 // len(kinds))) if text else 1)


def from_batches(batches: Iterable[pa.RecordBatch], roles: Roles) -> Iterator[Block]:
    """Yield the columns that `roles` names."""
    shared = {name: SharedLevels(name) for name in roles}

    def read(batch: pa.RecordBatch, name: str) -> Column:
        array, notes = batch.column(name), batch.field(name).metadata or {}
        # Until a library registers its extension type, only the field's metadata name it.
        if (kind := notes.get(b"ARROW:extension:name")) and not hasattr(array, "storage"):
            details = notes.get(b"ARROW:extension:metadata", b"")
            return _from_extension(array, kind.decode(), details, name, roles[name])
        text = is_text(getattr(array.type, "value_type", array.type))
        if text and not pa.types.is_nested(array.type) and not getattr(array.type, "ordered", 0):
            return shared[name](array)
        return from_arrow(array, name, roles[name])

    for batch in batches:
        if batch.num_rows:
            yield {name: read(batch, name) for name in roles}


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
    except (pa.ArrowInvalid, TypeError, OverflowError):
        pass
    # Arrow has no plain type for UUIDs, intervals, cftime dates or integers past 64 bits.
    try:
        codes, levels = pd.factorize(values)
    except TypeError:
        raise _unusable(name, "lists, dicts or other such objects") from None
    if len(types := {type(level).__name__ for level in levels}) > 1:
        raise DataError(
            f"Column {name!r} mixes values of types {' and '.join(sorted(types))}. "
            "Give it one type, for example with pandas.to_numeric or .astype(str)."
        )
    text = np.array([str(level) for level in levels], object)
    calendar = getattr(next(iter(levels), None), "calendar", None)
    if calendar in ("julian", "noleap", "all_leap", "360_day"):
        return ModelDates(codes, text, calendar)
    return Coded(codes, text)


def from_pandas(values: Any, name: str, role: Role) -> Column:
    """Return the `.array` of a pandas Series as a column. Zoned times become UTC."""
    if isinstance(values, pd.Categorical):
        levels = from_pandas(values.categories.array, name, "id")
        if isinstance(levels, ModelDates):
            return ModelDates(values.codes, decoded(levels), levels.calendar)
        return (Ordered if values.ordered else Coded)(values.codes, decoded(levels))
    if hasattr(values, "__arrow_array__") and not isinstance(
        values.dtype, pd.IntervalDtype | pd.PeriodDtype
    ):
        return from_arrow(pa.array(values), name, role)
    if getattr(values, "tz", None) is not None:
        values = values.tz_convert(None)
    return from_numpy(np.asarray(values), name, role)
