"""Codes such as -9999 in the argument of `scale`, `poly`, `ns` or `bs`.

A code would decide the call's constants, and a spline would bend to fit it, so no residual shows
it afterwards. It is told beforehand: one value, far past any tail like the column's, in rows whose
response is ordinary.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mtl_stream.columns.blocks import Block, Coded, decoded, take
from mtl_stream.formula.expressions import evaluate, evaluate_numbers
from mtl_stream.formula.syntax import Node
from mtl_stream.formula.terms import parse_formula
from mtl_stream.formula.values import numbers
from mtl_stream.streaming.rows import Codes, Request, RowReader

_KEPT = 32  # different values at each end of a column: the codes, and the tail inside them
_MOST_CODES = 4  # more far values than these are a population of their own
_MOST_SHARE = 0.1  # of the rows. A value that is more common is a level of the feature
_LEAST_GAP = 10.0  # times the range of the other values
# A tail's last rows widen the range by some factor. Under any power law, one more row widens it by
# the cube of that about once in a thousand columns.
_TAIL_ROWS, _TAIL_POWER = 20, 3
# A response that follows a value is this many deviations from the others, plus so many errors.
# Rows with a missing value often differ a little from the rest.
_LEAST_SHIFT, _ERRORS = 0.5, 4.5
_MOST_UNITS = 1000  # past these, that error is next to nothing


class Tails(NamedTuple):
    """The lowest and the highest values of a column, rising, with the rows of each."""

    n_rows: int = 0
    values: np.ndarray = np.empty(0)
    size: np.ndarray = np.empty(0)

    def plus(self, x: np.ndarray) -> "Tails":
        # Any values of the column bound its tails, and spare the sort of what lies between.
        known = np.unique(np.append(self.values, x[: 32 * _KEPT]))
        ends = x if len(known) < 2 * _KEPT else x[(x <= known[_KEPT - 1]) | (x >= known[-_KEPT])]
        return self.joined([Tails(len(x), *np.unique(ends, return_counts=True))])

    def joined(self, others: Sequence["Tails"]) -> "Tails":
        n_rows, values, size = zip(self, *others, strict=True)
        found, places = np.unique(np.concatenate(values), return_inverse=True)
        inside = slice(_KEPT, max(len(found) - _KEPT, _KEPT))
        rows = np.bincount(places, np.concatenate(size))
        return Tails(sum(n_rows), np.delete(found, inside), np.delete(rows, inside))

    def isolated(self) -> np.ndarray:
        """Return the values that stand far past the tails of all the others."""
        for n_codes in range(min(_MOST_CODES, len(self.values) - 2), 0, -1):
            for below in range(n_codes + 1):
                inside = slice(below, len(self.values) - n_codes + below)
                values, size = self.values[inside], self.size[inside]
                far, width = np.delete(self.values, inside), np.ptp(values)
                depth = min(_TAIL_ROWS, self.n_rows // 4)
                low, high = (np.argmax(each.cumsum() > depth) for each in (size, size[::-1]))
                body = values[-1 - high] - values[low]
                if body <= 0 or self.size.sum() - size.sum() > _MOST_SHARE * self.n_rows:
                    continue
                gap = np.maximum(values[0] - far, far - values[-1]).min() / width
                if gap > _LEAST_GAP and gap ** (1 / _TAIL_POWER) > width / body:
                    return far
        return np.empty(0)


class _Responses(NamedTuple):
    """Those of the rows that have one value."""

    sums: np.ndarray  # (3,) of 1, y and y^2
    units: np.ndarray  # hashes of some of their units

    def differ_from(self, others: "_Responses") -> bool:
        if not (self.sums[0] and others.sums[0]):
            return False
        (_, own, _), (_, mean, square) = (each.sums / each.sums[0] for each in (self, others))
        bound = _LEAST_SHIFT + _ERRORS / np.sqrt(len(self.units))
        return bool((own - mean) ** 2 > bound**2 * (square - mean**2))


def _response(reader: RowReader, block: Block) -> np.ndarray:
    column = evaluate(reader.outcome, block)
    if isinstance(column, Coded):  # any two numbers serve for the two outcomes
        return np.append(pd.util.hash_array(column.values) / 2.0**64, np.nan)[column.codes]
    y = np.asarray(numbers(column, reader.outcome), np.float64)
    if (failures := reader.formula.failures) is None:
        return y
    return y / np.maximum(y + evaluate_numbers(failures, block), 1)


def _read(request: Request, suspects: Codes, blocks: Iterator[Block]) -> list[_Responses]:
    """Return the responses for each of the `suspects`, and last those of all other rows."""
    reader = RowReader(request)
    found = [_Responses(np.zeros(3), np.empty(0, np.uint64))] * (len(suspects) + 1)
    for block in reader.filtered(blocks):
        y, ids = _response(reader, block), {name: block[name] for name in reader.formula.units}
        # A record that is missing as a whole has the code in its response too.
        usable = np.isfinite(y) & ~np.isin(y, [value for _, value in suspects])
        marks = [usable & (evaluate_numbers(x, block) == value) for x, value in suspects]
        new = []
        for rows in marks:
            own = pd.DataFrame({name: decoded(each) for name, each in take(ids, rows).items()})
            hashes = pd.util.hash_pandas_object(own, index=False).to_numpy()
            new.append(_Responses(_powers(y[rows]), hashes))
        rest = _Responses(_powers(y[usable & ~np.any(marks, axis=0)]), found[-1].units)
        found = _add([found, [*new, rest]])
    return found


def _powers(y: np.ndarray) -> np.ndarray:
    return np.array([len(y), y.sum(), y @ y])


def _add(parts: list[list[_Responses]]) -> list[_Responses]:
    return [
        _Responses(np.sum(sums, axis=0), np.unique(np.concatenate(units))[:_MOST_UNITS])
        for sums, units in (zip(*same, strict=True) for same in zip(*parts, strict=True))
    ]


def find_codes(run: Callable[..., Any], request: Request, tails: Mapping[Node, Tails]) -> Codes:
    """Return the isolated values that the response does not follow. Only those cost a pass."""
    suspects = tuple((x, value) for x, own in tails.items() for value in own.isolated().tolist())
    if not suspects:
        return ()
    *found, others = run(partial(_read, request, suspects), _add)
    response = set(parse_formula(request.formula).response.walk())  # which follows itself
    return tuple(
        (x, value)
        for (x, value), own in zip(suspects, found, strict=True)
        if x in response or not own.differ_from(others)
    )
