"""The cells of some data as one model sees them, and the running of kernels over them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mtl_stream.further import kernels
from mtl_stream.mixed.basis import Basis
from mtl_stream.summaries.cells import Piece
from mtl_stream.summaries.moments import Moments, pair_places

Result = TypeVar("Result")


class Factor(NamedTuple):
    """Effects by level, for r columns."""

    key: int  # its row in a piece's keys
    loadings: np.ndarray  # (r, 1 + c) of the user's columns
    free: np.ndarray  # (levels,) False for a reference level, whose effect is zero
    white: np.ndarray | None  # (r, r) the columns times this are whitened; None if it is absorbed


def runs(starts: np.ndarray, n_rows: int) -> list[np.ndarray]:
    """Cut the `starts` of a piece into those of runs of whole units, of about `n_rows` each."""
    cuts = np.unique(np.append(starts.searchsorted(range(0, starts[-1], n_rows)), len(starts) - 1))
    return [starts[first : last + 1] for first, last in pairwise(cuts.tolist())]


@dataclass(frozen=True, eq=False)
class Table:
    """All L effects stand in one vector: by factor, then by column, then by level."""

    pieces: Sequence[Piece]  # grouped by unit
    starts: Sequence[
        np.ndarray
    ]  # for each piece, where its units' rows begin and the last ones end
    loadings: np.ndarray  # (k, 1 + c) of z, x and y
    factors: Sequence[Factor]
    place: np.ndarray  # of each of the cells' units among the M that are fitted, or -1
    threads: int

    @classmethod
    def of(
        cls,
        pieces: Sequence[Piece],
        loadings: np.ndarray,
        factors: Sequence[Factor],
        n_units: int,
        threads: int,
    ) -> "Table":
        starts = [
            np.flatnonzero(np.r_[True, piece.keys[0, 1:] != piece.keys[0, :-1], True])
            for piece in pieces
        ]
        return cls(pieces, starts, loadings, factors, np.arange(n_units), threads)

    def take(self, units: np.ndarray) -> "Table":
        """Return the table of the fitted units at these places."""
        place = np.full(len(self.place) + 1, -1)
        place[units] = np.arange(len(units))
        return replace(self, place=place[self.place])

    @cached_property
    def ends(self) -> np.ndarray:
        """Where each factor's effects begin, and the last ones end."""
        return np.cumsum([0, *(len(each.loadings) * len(each.free) for each in self.factors)])

    @cached_property
    def free(self) -> np.ndarray:
        """(L,)"""
        return self.join([np.tile(each.free, (len(each.loadings), 1)) for each in self.factors]) > 0

    @property
    def n_absorbed(self) -> int:
        """The number of absorbed effects that are estimated."""
        return sum(int(each.free.sum()) for each in self.factors if each.white is None)

    def without(self, effects: np.ndarray) -> "Table":
        """Return the table in which the absorbed `effects` (L,) that are marked are zero."""
        pairs = zip(self.factors, self.split(effects), strict=True)
        return replace(self, factors=[f._replace(free=f.free & ~own[0]) for f, own in pairs])

    def split(self, effects: np.ndarray) -> list[np.ndarray]:
        """Return views (..., r, levels) of `effects` (..., L), one for each factor."""
        return [
            effects[..., start:stop].reshape(
                *effects.shape[:-1], len(each.loadings), len(each.free)
            )
            for each, start, stop in zip(self.factors, self.ends, self.ends[1:], strict=False)
        ]

    @staticmethod
    def join(parts: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.empty(0), *(part.ravel() for part in parts)])

    def columns(self, scales: Sequence[np.ndarray] | None = None) -> tuple[np.ndarray, ...]:
        """Return the kernels' `columns`, with each factor's times its one of `scales` (r, r)."""
        found = []
        for number, each in enumerate(self.factors):
            loadings = each.loadings if scales is None else scales[number].T @ each.loadings
            firsts = self.ends[number] + len(each.free) * np.arange(len(loadings))
            found += [(each.key, *pair) for pair in zip(firsts, loadings, strict=True)]
        found.sort(key=lambda column: column[:2])
        key, first = (np.array([column[j] for column in found], np.int64) for j in (0, 1))
        mixed = np.array([column[2] for column in found])
        return mixed.reshape(len(found), self.loadings.shape[1]), key, first

    def centred(self, basis: Basis) -> np.ndarray:
        """Return (k, 1 + c) the loadings of the centred columns."""
        return self.loadings - np.outer(basis.centre, np.eye(1, self.loadings.shape[1]))

    def run(
        self, visit: Callable[[Any, Result], object], new: Callable[[], Result]
    ) -> list[Result]:
        """Call `visit(cells, total)` for every piece. Return the totals, which are `new` ones."""

        def work(first: int) -> Result:
            total = new()
            for number in range(first, len(self.starts), threads):
                visit((*self.pieces[number], self.starts[number]), total)
            return total

        if (threads := min(self.threads, len(self.starts))) == 1:
            return [work(0)]
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(work, range(threads)))

    def nesting(self, key: int) -> np.ndarray | None:
        """Return the one level of each of the cells' units, or None if some unit has several."""
        level = np.zeros(len(self.place), int)
        for (keys, _), starts in zip(self.pieces, self.starts, strict=True):
            level[keys[0, starts[:-1]]] = first = keys[key, starts[:-1]]
            if (keys[key] != first.repeat(np.diff(starts))).any():
                return None
        return level

    def level_means(self, number: int, columns: slice) -> np.ndarray:
        """Return (n, levels) a factor's weighted means of some of the columns z, x and y."""
        factor, loadings = self.factors[number], self.loadings[columns]
        sums = np.zeros((1 + len(loadings), len(factor.free)))
        for keys, values in self.pieces:
            root = values[0] * (self.place[keys[0]] >= 0)
            for total, column in zip(sums, [root, *loadings @ values], strict=True):
                total += np.bincount(keys[factor.key], root * column, len(total))
        return sums[1:] / np.maximum(sums[0], 1e-300)

    def net(self, moments: Moments, effects: np.ndarray) -> Moments:
        """Return `moments` less W times `effects` (r, L), in the last r of the columns z, x, y."""
        # An intercept is stored only if it changes.
        stored = moments.columns >= 0
        stored[-len(effects) :] = True
        columns = moments.columns[stored]
        pairs = pair_places(columns, moments.mean.shape[1])[np.triu_indices(len(columns))]
        mean, cross = moments.mean.take(columns, axis=1), moments.cross.take(pairs, axis=1)
        mean[:, columns < 0], cross[:, pairs < 0] = 1.0, 0.0
        own = np.arange(len(columns))
        sums = (
            np.require(moments.weight, np.float64, ["C", "W"]),
            mean,
            cross,
            pair_places(own, len(own)),
        )
        given = self.place, self.columns(), np.ascontiguousarray(effects), self.loadings[stored]
        self.run(lambda cells, _: kernels.subtract(cells, *given, sums), list)
        places = np.where(stored, stored.cumsum() - 1, -1)
        return replace(moments, columns=places, mean=mean, cross=cross)
