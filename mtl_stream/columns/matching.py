"""Find a fit's units among the ids of other data, whatever type each format gave them."""

from collections.abc import Sequence
from functools import cached_property, reduce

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


class _Ids:
    """The fit's distinct ids in one column, as seen from a column of one type."""

    def __init__(self, name: str, ids: np.ndarray, dtype: np.dtype) -> None:
        self._name, self._ids, self._dtype = name, ids, dtype
        keys = comparable(ids, dtype)
        if (twice := keys.duplicated() & keys.notna()).any():
            raise self._mismatch(ids[twice][0], f"{dtype}, which cannot tell it from another")
        self._places = np.flatnonzero(keys.notna())
        self._keys = keys[self._places]
        self._numbering = Numbering(dtype)
        self._levels: np.ndarray | None = None
        self._place_of_number = self._place_of_code = np.array([-1], np.int32)

    @cached_property
    def _plain(self) -> tuple[pd.Index, np.ndarray]:
        """The text keys that differ in more than spelling, and their places followed by -1."""
        keys = pd.Index(plain_all(self._keys))
        distinct = ~keys.duplicated(keep=False)
        return keys[distinct], np.append(np.flatnonzero(distinct), -1)

    def _mismatch(self, ours: object, theirs: str) -> DataError:
        shown = repr(ours) if isinstance(ours, str) else ours
        return DataError(
            f"The fit has the id {shown} in {self._name!r}, and these data have {theirs}. "
            "Read the column in one way for both, as text if it has leading zeros."
        )

    def _match(self, values: np.ndarray) -> np.ndarray:
        keys = comparable(values, self._ids.dtype)
        found = self._keys.get_indexer(keys)
        kinds = {self._ids.dtype.kind, self._dtype.kind}
        if kinds == {"O"} and (found < 0).any():
            plain, places = self._plain
            found[found < 0] = places[plain.get_indexer(plain_all(keys[found < 0]))]
        if "O" in kinds and kinds & set("iu") and (found < 0).any():
            # 0101 is not 101, but where one side holds integers it may once have been.
            bare = keys[found < 0].str.lstrip("0")
            if (same := bare.isin(ours := self._keys.str.lstrip("0"))).any():
                theirs = values[found < 0][same].tolist()[0]
                raise self._mismatch(self._ids[ours == bare[same][0]][0], repr(theirs))
        return np.append(self._places, len(self._ids))[found].astype(np.int32)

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


class UnitFinder:
    """Gives each row's place among M units: M for an unseen unit, and -1 if an id is missing.

    It remembers the ids that it has met, so each thread needs its own.
    """

    def __init__(self, units: pd.Index) -> None:
        self._names = [str(name) for name in units.names]
        self._seen: dict[tuple[int, np.dtype], _Ids] = {}
        (codes, first), *further = (pd.factorize(decoded(ids)) for ids in _columns(units))
        self._ids = [first]  # then, for each further column, its ids and the pairs so far
        for own, ids in further:
            codes, pairs = pd.factorize(codes * (len(ids) + 1) + own)
            self._ids += [ids, pairs]

    def _find(self, step: int, column: Column) -> np.ndarray:
        key = step, key_type(column)
        if key not in self._seen:
            self._seen[key] = _Ids(self._names[(step + 1) // 2], self._ids[step], key[1])
        return self._seen[key](column)

    def __call__(self, columns: Sequence[Column]) -> np.ndarray:
        places = self._find(0, columns[0])
        for level, column in enumerate(columns[1:]):
            step = 2 * level + 1
            own = self._find(step, column)
            absent = (places | own) < 0
            places = self._find(
                step + 1, places.astype(np.int64) * (len(self._ids[step]) + 1) + own
            )
            places[absent] = -1
        return places


def find_units(units: pd.Index, others: pd.Index) -> np.ndarray:
    """Return the place of each of `others` among `units`, or -1. A missing id matches none."""
    named = np.flatnonzero(
        ~reduce(np.logical_or, map(missing, _columns(units)), np.zeros(len(units), bool))
    )
    places = UnitFinder(units[named])(_columns(others))
    return np.append(named, -1)[places]
