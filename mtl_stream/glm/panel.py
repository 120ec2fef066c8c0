"""A few rows for each unit, kept in memory, on which the likelihood is worked out.

A unit of few rows keeps them. One of many has some stand-ins for them, and a quadratic in beta
for what those miss: see `condensing.py`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mtl_stream.families import DISPERSED, FAMILIES
from mtl_stream.glm import kernels
from mtl_stream.glm.estimates import Centre
from mtl_stream.glm.response import Tally, by_family
from mtl_stream.streaming.records import storable
from mtl_stream.summaries.moments import pair_places, unpacked


@storable
class Block(NamedTuple):
    """Rows in the user's coordinates."""

    unit: np.ndarray  # (n,) places
    columns: np.ndarray  # (q + p, n)
    offset: np.ndarray  # (n,)
    values: np.ndarray  # (3, n) y, weight, and 1 where the row is normal whatever its family

    @classmethod
    def join(cls, blocks: list["Block"]) -> "Block":
        return cls(*(np.concatenate(parts, axis=-1) for parts in zip(*blocks, strict=True)))

    def take(self, rows: np.ndarray) -> "Block":
        """Return the `rows` at these places."""
        return Block(*(each.take(rows, axis=-1) for each in self))

    def fixed(self, beta: np.ndarray) -> np.ndarray:
        """Return (n,) eta but for z'theta."""
        return self.offset + np.einsum(
            "j,jn->n", beta, self.columns[len(self.columns) - len(beta) :]
        )

    def at(self, centre: Centre) -> tuple[np.ndarray, np.ndarray]:
        """Return (n,) the mean of eta, and its variance."""
        eta, variance = self.fixed(centre.beta), np.empty(len(self.unit))
        z = self.columns[: centre.theta.shape[1]]
        kernels.add_unit_part(eta, variance, z, self.unit, centre.theta, centre.covariance)
        return eta, variance


@dataclass(frozen=True)
class Condensed:
    """What the stand-ins miss of the m units that have them."""

    units: np.ndarray  # (m,) their places, rising
    rows: Block  # the stand-ins
    rests: np.ndarray  # (m, pairs) the triangle of each one's form in (-beta, 1)
    centre: Centre
    # (families, 3) the real rows' log-likelihood at the centre, with two derivatives in log phi
    exact: np.ndarray


@dataclass(frozen=True)
class Panel:
    rows: Block  # in the order of their units
    family: np.ndarray  # (M,) codes
    count: np.ndarray  # (M,) real rows
    condensed: Condensed | None

    @classmethod
    def of(
        cls, held: list[Block], condensed: Condensed | None, family: np.ndarray, count: np.ndarray
    ) -> "Panel":
        rows = Block.join([*held, condensed.rows] if condensed else held)
        if (np.diff(rows.unit) < 0).any():
            rows = rows.take(np.argsort(rows.unit, kind="stable"))
        return cls(rows, family, count, condensed)

    @cached_property
    def first(self) -> np.ndarray:
        """(M + 1,) where each unit's rows begin."""
        return np.append(0, np.bincount(self.rows.unit).cumsum())

    @cached_property
    def codes(self) -> list[int]:
        """The families that some unit has."""
        return np.flatnonzero(np.bincount(self.family)).tolist()

    @cached_property
    def stands_in(self) -> np.ndarray:
        """(N,) whether a row is a stand-in."""
        return np.isin(self.rows.unit, self.condensed.units if self.condensed else [])

    @cached_property
    def held(self) -> Block:
        """The real rows."""
        if self.condensed is None:
            return self.rows
        return self.rows.take(np.flatnonzero(~self.stands_in))

    def take(self, chosen: np.ndarray) -> "Panel":
        """Return the panel of the units that `chosen` (M,) marks."""
        if chosen.all():
            return self
        place, whole = (np.cumsum(chosen) - 1).astype(np.int32), self.condensed

        def of_chosen(rows: Block) -> Block:
            rows = rows.take(np.flatnonzero(chosen[rows.unit]))
            return rows._replace(unit=place[rows.unit])

        part = None
        if whole and (kept := chosen[whole.units]).any():
            sizes = (
                np.bincount(self.family[units], self.count[units], len(FAMILIES))
                for units in (whole.units[kept], whole.units)
            )
            part = Condensed(
                place[whole.units[kept]],
                of_chosen(whole.rows),
                whole.rests[kept],
                whole.centre.take(chosen),
                whole.exact * (next(sizes) / np.maximum(next(sizes), 1))[:, None],
            )
        return Panel(of_chosen(self.rows), self.family[chosen], self.count[chosen], part)

    def with_columns(self, kept: np.ndarray) -> "Panel":
        """Return the panel with the global columns that `kept` (p,) marks."""
        if kept.all():
            return self
        columns = np.append(np.ones(len(self.rows.columns) - len(kept), bool), kept)
        if part := self.condensed:
            places = pair_places(np.flatnonzero(np.append(kept, True)), len(kept) + 1)
            part = replace(
                part,
                rows=part.rows._replace(columns=part.rows.columns[columns]),
                rests=part.rests[:, places[np.triu_indices(len(places))]],
                centre=replace(part.centre, beta=part.centre.beta[kept]),
            )
        rows = self.rows._replace(columns=self.rows.columns[columns])
        return replace(self, rows=rows, condensed=part)

    @cached_property
    def rests(self) -> np.ndarray:
        """(families, p + 1, p + 1) the sums of the condensed units' forms."""
        assert self.condensed is not None
        family = self.family[self.condensed.units]
        return unpacked((np.arange(len(FAMILIES))[:, None] == family) @ self.condensed.rests)

    @cached_property
    def _tallies(self) -> dict[int, Tally]:
        y, weight, _ = self.held.values
        groups = by_family(self.family, self.held.unit)
        return {code: Tally(code, y[at], weight[at]) for code, at in groups if code in DISPERSED}

    @cached_property
    def _at_centre(self) -> dict[int, tuple[np.ndarray, ...]]:
        return self._stand_ins(self.condensed.centre) if self.condensed else {}

    def _stand_ins(self, centre: Centre) -> dict[int, tuple[np.ndarray, ...]]:
        """Return, by family, their eta at `centre` and their values."""
        assert self.condensed is not None
        rows = self.condensed.rows
        arrays = rows.at(centre)[0], *rows.values
        groups = by_family(self.family, rows.unit)
        return {code: tuple(each[at] for each in arrays) for code, at in groups}

    def _missed(self, code: int, beta: np.ndarray, phi: float) -> float:
        """Return what a family's stand-ins miss of its real rows' log-likelihood."""
        assert self.condensed is not None
        centre = self.condensed.centre
        step, both = np.log(phi / centre.phi[code]), np.append(-beta - centre.beta, 2.0)
        total = self.condensed.exact[code] @ [1, step, step**2 / 2]
        total -= np.append(centre.beta - beta, 0.0) @ self.rests[code] @ both / 2
        return float(total - _loglik(code, phi, *self._at_centre[code]))

    def beside(self, code: int, beta: np.ndarray, phi: float) -> float:
        """Return what a family's log-likelihood has beside the terms that depend on theta."""
        total = self._tallies[code].normalising(phi) if code in self._tallies else 0.0
        return total + (self._missed(code, beta, phi) if code in self._at_centre else 0.0)

    def foreseen(self, at: Centre) -> float:
        """Return the stand-ins' value of their real rows' log-likelihood, with theta known."""
        return sum(
            _loglik(code, at.phi[code], *rows) + self._missed(code, at.beta, at.phi[code])
            for code, rows in self._stand_ins(at).items()
        )


def _loglik(
    code: int, phi: float, eta: np.ndarray, y: np.ndarray, weight: np.ndarray, normal: np.ndarray
) -> float:
    own = kernels.linearise(
        code, phi, eta, y * (1 - normal), weight * (1 - normal), np.empty((4, len(y)))
    )
    return float(own - (weight * normal) @ (y - eta) ** 2 / 2)
