"""Find a fit's units among the ids of other data, whatever type each format gave them."""

import threading
import weakref
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import ClassVar

import numpy as np
import pandas as pd

from mtl_stream.columns.blocks import Coded, Column, decoded, missing
from mtl_stream.columns.conversion import from_pandas
from mtl_stream.columns.numbering import Numbering, key_type
from mtl_stream.columns.spelling import plain_all
from mtl_stream.errors import DataError


def comparable(values: np.ndarray, other: np.dtype) -> pd.Index:
    """Return ids in the form in which they equal the same ids of the type `other`."""
    own = values.dtype
    if own.kind == other.kind == "f":
        return pd.Index(values.astype(min(own, other)))  # float32 coordinates meet float64 ones
    if own.kind in "iu" and other.kind == "f":
        return pd.Index(values.astype(other))  # rounded, as the other side's may have been
    if own.kind in "iub" and other.kind == "O":
        return pd.Index(values.astype(str), object)
    if own.kind != "O" or other.kind == "O":
        return pd.Index(values, own)
    text = pd.Index(plain_all(values), object)
    if other.kind == "f":
        return pd.to_numeric(text, errors="coerce").astype(other)
    if other.kind == "M":
        return pd.to_datetime(text, errors="coerce", format="ISO8601", utc=True).tz_localize(None)
    return text.str.capitalize() if other.kind == "b" else text.str.removesuffix(".0")


def _hashed(keys: pd.Index) -> pd.Index:
    """Build the hash table of `keys` now. pandas would at the first use, and with no lock."""
    keys.get_indexer(keys[:1].repeat(2))  # never equal to `keys`, for which it needs no table
    return keys


class _Keys:
    """The fit's distinct ids in one column, as seen from a column of one type. Threads share it."""

    def __init__(self, name: str, ids: np.ndarray, dtype: np.dtype) -> None:
        self._name, self._ids, self.dtype = name, ids, dtype
        keys = comparable(ids, dtype)
        places = np.flatnonzero(keys.notna())
        self._keys = keys if len(places) == len(keys) else keys[places]
        if not self._keys.is_unique:
            twice = ids[places[self._keys.duplicated()]]
            raise self._mismatch(twice[0], f"{dtype}, which cannot tell it from another")
        _hashed(self._keys)
        self._places = np.append(places, len(ids)).astype(np.int32)

    @cached_property
    def _plain(self) -> tuple[pd.Index, np.ndarray] | None:
        """The text keys that differ in more than spelling, and their places followed by -1.

        None if every key is plain already.
        """
        if (keys := plain_all(self._keys)) is self._keys:
            return None
        distinct = ~(keys := pd.Index(keys, object)).duplicated(keep=False)
        return _hashed(keys[distinct]), np.append(np.flatnonzero(distinct), -1)

    @cached_property
    def _bare(self) -> tuple[pd.Index, np.ndarray]:
        """The distinct keys without their leading zeros, and the first place of each."""
        first = ~(bare := self._keys.str.lstrip("0")).duplicated()
        return _hashed(bare[first]), np.flatnonzero(first)

    def _mismatch(self, ours: object, theirs: str) -> DataError:
        shown = repr(ours) if isinstance(ours, str) else ours
        return DataError(
            f"The fit has the id {shown} in {self._name!r}, and these data have {theirs}. "
            "Read the column in one way for both, as text if it has leading zeros."
        )

    def match(self, values: np.ndarray) -> np.ndarray:
        keys = comparable(values, self._ids.dtype)
        found = self._keys.get_indexer(keys)
        kinds = {self._ids.dtype.kind, self.dtype.kind}
        if kinds == {"O"} and (found < 0).any():
            plain, places = self._plain or (self._keys, None)
            again = plain.get_indexer(pd.Index(plain_all(keys[found < 0]), object))
            found[found < 0] = again if places is None else places[again]
        if "O" in kinds and kinds & set("iu") and (found < 0).any():
            # 0101 is not 101, but where one side holds integers it may once have been.
            bare, places = self._bare
            ours = bare.get_indexer(keys[found < 0].str.lstrip("0"))
            if (same := ours >= 0).any():
                theirs = values[found < 0][same].tolist()[0]
                raise self._mismatch(self._ids[places[ours[same][0]]], repr(theirs))
        return self._places[found]


class _Ids:
    """Matches each distinct value of a column once."""

    def __init__(self, keys: _Keys) -> None:
        self._match, self._numbering = keys.match, Numbering(keys.dtype)
        self._levels: np.ndarray | None = None
        self._place_of_number = self._place_of_code = np.array([-1], np.int32)

    def __call__(self, column: Column) -> np.ndarray:
        if isinstance(column, Coded):
            if column.values is not self._levels:
                self._place_of_code = np.append(self._match(column.values), np.int32(-1))
                self._levels = column.values
            return self._place_of_code.take(column.codes)
        numbers, known = self._numbering.assign(column), self._place_of_number[:-1]
        if self._numbering.size > len(known):
            new = self._match(self._numbering.values()[len(known) :])
            self._place_of_number = np.concatenate([known, new, [-1]], dtype=np.int32)
        return self._place_of_number.take(numbers)


def _columns(units: pd.Index) -> list[Column]:
    """Return ids as a source would read them: a UUID as text, a zoned time in UTC."""
    levels = (units.get_level_values(level) for level in range(units.nlevels))
    return [from_pandas(ids.array, str(ids.name), "id") for ids in levels]


class _Directory:
    """The look-up tables of one index of units. They are built once, and freed with the index."""

    _built: ClassVar[dict[int, "_Directory"]] = {}  # by the `id` of the index, which has no hash
    _lock = threading.Lock()

    def __init__(self, units: pd.Index) -> None:
        columns = _columns(units)
        self.named = None  # the places of the units that have every id, and -1, unless all do
        if (absent := reduce(np.logical_or, map(missing, columns))).any():
            self.named = np.append(np.flatnonzero(~absent), -1)
            columns = _columns(units[~absent])
        (codes, first), *further = (pd.factorize(decoded(ids)) for ids in columns)
        self.ids = [first]  # then, for each further column, its ids and the pairs so far
        for own, ids in further:
            codes, pairs = pd.factorize(codes * (len(ids) + 1) + own)
            self.ids += [ids, pairs]
        self._keys: dict[tuple[str, int, np.dtype], _Keys] = {}

    @classmethod
    def of(cls, units: pd.Index) -> "_Directory":
        with cls._lock:
            if id(units) not in cls._built:
                cls._built[id(units)] = cls(units)
                weakref.finalize(units, cls._built.pop, id(units))
            return cls._built[id(units)]

    def keys(self, name: str, step: int, dtype: np.dtype) -> _Keys:
        with self._lock:
            if (name, step, dtype) not in self._keys:
                self._keys[name, step, dtype] = _Keys(name, self.ids[step], dtype)
            return self._keys[name, step, dtype]


class UnitFinder:
    """Gives each row's place among M units: M for an unseen unit, and -1 if an id is missing.

    It remembers the ids that it has met, so each thread needs its own.
    """

    def __init__(self, units: pd.Index) -> None:
        self._names = [str(name) for name in units.names]
        self._seen: dict[tuple[int, np.dtype], _Ids] = {}
        self._directory = _Directory.of(units)

    def _find(self, step: int, column: Column) -> np.ndarray:
        key = step, key_type(column)
        if key not in self._seen:
            self._seen[key] = _Ids(self._directory.keys(self._names[(step + 1) // 2], *key))
        return self._seen[key](column)

    def __call__(self, columns: Sequence[Column]) -> np.ndarray:
        places = self._find(0, columns[0])
        for level, column in enumerate(columns[1:]):
            step = 2 * level + 1
            own = self._find(step, column)
            absent = (places | own) < 0
            places = self._find(
                step + 1, places.astype(np.int64) * (len(self._directory.ids[step]) + 1) + own
            )
            places[absent] = -1
        return places


def find_units(units: pd.Index, others: pd.Index) -> np.ndarray:
    """Return the place of each of `others` among `units`, or -1. A missing id matches none."""
    places = UnitFinder(units)(_columns(others)).astype(np.intp)
    if (named := _Directory.of(units).named) is not None:
        return named[places]
    return np.where(places < len(units), places, -1)
