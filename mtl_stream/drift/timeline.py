"""Cells in order of time, and the periods in which all units share an effect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mtl_stream.drift import kernels
from mtl_stream.further import kernels as further_kernels
from mtl_stream.further.table import Factor, Table, runs
from mtl_stream.mixed.basis import Basis
from mtl_stream.summaries.cells import Piece
from mtl_stream.summaries.moments import Moments, mixed_pairs, pair_places

TIME = 1  # the row of a piece's keys that holds it
_CHUNK_VALUES = 1 << 17  # so that a chunk's columns stay in the cache
# With fewer rows at an average time, an effect for each would leave under a fifth of the rows to
# estimate beta. A run of times then makes a period.
_FEWEST_ROWS = 1.25
# The rows of a run, whose mean effect takes 3% of them. Small data still get the second number.
_RUN_ROWS, _FEWEST_RUNS = 32, 8

Result = TypeVar("Result")


class Chunk(NamedTuple):
    """The rows of m units."""

    places: np.ndarray  # (m,) of the units, or -1
    starts: np.ndarray  # (m + 1,)
    one: np.ndarray  # (n,) the root of each row's weight
    times: np.ndarray  # (n,)
    columns: np.ndarray  # (r, n)


class Law(NamedTuple):
    ratio: float = 0.0  # the variance of the drift, over sigma2
    reach: float = 1.0  # the time in which its correlation falls to 1 / e


class Ends(NamedTuple):
    """Where the filter of each of M units stands."""

    state: np.ndarray  # (M, r) each column's drift at the latest row
    variance: np.ndarray  # (M,) of that, over the unit's noise
    last: np.ndarray  # (M,) the time of that row

    @classmethod
    def fresh(cls, n_units: int, n_columns: int) -> "Ends":
        return cls(np.zeros((n_units, n_columns)), np.zeros(n_units), np.full(n_units, -np.inf))


def whiten(
    chunk: Chunk, law: Law, ends: Ends, gram: np.ndarray, filtered: np.ndarray | None = None
) -> np.ndarray:
    """Run `kernels.whiten`, and return its `steps`."""
    steps, kept = np.empty((4, len(chunk.one))), np.empty((0, 0)) if filtered is None else filtered
    kernels.whiten(tuple(chunk), tuple(law), tuple(ends), gram, steps, kept)
    return steps


def in_runs(rows: np.ndarray) -> np.ndarray:
    """Return the run of each of consecutive times, which have these numbers of `rows`."""
    rows = np.minimum(rows, _RUN_ROWS)
    before = rows.cumsum() - rows
    size = np.clip(before[-1] // _FEWEST_RUNS, 1, _RUN_ROWS)
    return np.unique(before // size, return_inverse=True)[1]


class _WithPeriods(Sequence[Piece]):
    """Pieces with one more key. They may be on disk, so it is added as they are read."""

    def __init__(self, pieces: Sequence[Piece], period: np.ndarray) -> None:
        self._pieces, self._period = pieces, period

    def __len__(self) -> int:
        return len(self._pieces)

    def __getitem__(self, number: Any) -> Any:
        keys, values = self._pieces[number]
        return Piece(np.vstack([keys, self._period[keys[TIME]]]), values)


@dataclass(frozen=True, eq=False)
class Timeline:
    table: Table  # whose last factor is the period
    times: np.ndarray  # the value of each level of the time
    spans: np.ndarray  # (2, T) each period's first and last time
    sizes: np.ndarray  # (2, T) its number of rows, and its weight

    @classmethod
    def of(cls, table: Table, times: np.ndarray, scale: float = 1.0) -> "Timeline":
        """The period's effect is random, on this `scale`."""
        sizes = np.sum(
            table.run(
                lambda cells, out: kernels.tally(cells[0][TIME], cells[1][0], out),
                lambda: np.zeros((2, len(times))),
            ),
            axis=0,
        )
        key, spans = TIME, np.array([times, times])
        if sizes[0].mean() < _FEWEST_ROWS:
            period = in_runs(sizes[0])
            firsts = np.flatnonzero(np.diff(period, prepend=-1))
            spans = times[np.array([firsts, np.append(firsts[1:], len(times)) - 1])]
            key, sizes = len(table.pieces[0].keys), np.add.reduceat(sizes, firsts, axis=1)
            table = replace(table, pieces=_WithPeriods(table.pieces, period.astype(np.int32)))
        one, free = np.eye(1, table.loadings.shape[1]), np.ones(spans.shape[1], bool)
        factor = Factor(key, one, free, np.full((1, 1), scale))
        return cls(replace(table, factors=[*table.factors, factor]), times, spans, sizes)

    @property
    def periods(self) -> slice:
        """The places of their effects among all."""
        return slice(self.table.ends[-2], None)

    @property
    def absent(self) -> np.ndarray:
        """(T,) the share of the units that a period lacks, if each has one row in it."""
        return np.maximum(1 - self.sizes[0] / len(self.table.place), 0.0)

    def period(self, chunk: Chunk) -> np.ndarray:
        """Return (n,) that of each row."""
        return self.spans[1].searchsorted(chunk.times)

    def unit_rows(self) -> np.ndarray:
        """Return the number of rows of each of the cells' units."""
        return np.concatenate([np.diff(starts) for starts in self.table.starts])

    def visit(
        self,
        function: Callable[[Chunk], Result],
        loadings: np.ndarray,
        effects: np.ndarray,
        places: np.ndarray,
    ) -> list[Result]:
        """Call `function` on the columns `loadings` plus W times `effects`, in any order.

        `places` has one for each of the cells' units. Runs of units that have -1 are left out.
        """
        given = self.table.columns(), np.ascontiguousarray(loadings), np.ascontiguousarray(effects)

        def work(cells: Any, found: list[Result]) -> None:
            keys, values, starts = cells
            for own in runs(starts, _CHUNK_VALUES // len(loadings)):
                if (units := places[keys[0, own[:-1]]]).max() >= 0:
                    rows = slice(own[0], own[-1])
                    columns = further_kernels.extract((keys, values, own), *given)
                    times = self.times.take(keys[TIME, rows], mode="clip")
                    found.append(
                        function(Chunk(units, own - own[0], values[0, rows], times, columns))
                    )

        return [each for found in self.table.run(work, list) for each in found]

    def gram(self, law: Law, loadings: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Return (M, pairs) the products of the columns' innovations."""
        r, places = len(loadings), np.arange(len(self.table.place))
        gram, ends = np.zeros((len(places), r * (r + 1) // 2)), Ends.fresh(len(places), r)
        self.visit(lambda chunk: whiten(chunk, law, ends, gram).size, loadings, effects, places)
        return gram

    def lost_in_folding(self, moments: Moments, basis: Basis, mix: np.ndarray) -> np.ndarray:
        """Return (M, pairs) the products within cells, of the centred columns times `mix` (k, r).

        Folded rows lack them, and neither drift nor any effect changes them.
        """
        if self.unit_rows().sum() == moments.count.sum():
            return np.zeros((len(moments.count), mix.shape[1] * (mix.shape[1] + 1) // 2))
        columns, (first, second) = moments.columns, np.triu_indices(len(mix))
        pairs = pair_places(columns, moments.mean.shape[1])[first, second]
        mean = np.where(columns < 0, 1.0, moments.mean[:, columns]) - basis.centre
        whole = moments.weight[:, None] * mean[:, first] * mean[:, second]
        whole = mixed_pairs(whole + moments.cross[:, pairs] * (pairs >= 0), mix)
        none = np.zeros((mix.shape[1], len(self.table.free)))
        return whole - self.gram(Law(), mix.T @ self.table.centred(basis), none)

    def sample(self, loadings: np.ndarray, effects: np.ndarray, units: np.ndarray) -> Chunk:
        """Return the rows of some `units`, in order and placed from 0."""
        found, places = [], np.full(len(self.table.place), -1)
        places[units] = np.arange(len(units))
        given = self.table.columns(), np.ascontiguousarray(loadings), np.ascontiguousarray(effects)
        for (keys, values), starts in zip(self.table.pieces, self.table.starts, strict=True):
            for unit in np.flatnonzero(places[keys[0, starts[:-1]]] >= 0).tolist():
                own, rows = starts[unit : unit + 2], slice(*starts[unit : unit + 2])
                columns = further_kernels.extract((keys, values, own), *given)
                found.append((values[0, rows].copy(), self.times[keys[TIME, rows]], columns))
        starts = np.cumsum([0, *(len(one) for one, _, _ in found)])
        return Chunk(np.arange(len(units)), starts, *map(np.hstack, zip(*found, strict=True)))
