"""One quadratic form a unit: what every estimator works on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mtl_stream.cores import summed
from mtl_stream.mixed.kernels import weigh_units, whiten_units

BLOCK_VALUES = 1 << 17  # 1 MB, about the cache of one core
_WIDE = 8  # from this size on, a call of BLAS for each unit is faster than loops over all units


def unit_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return (a, c, m) each unit's product of `left` (a, b, m) and `right` (b, c, m or 1)."""
    if min(len(left), right.shape[1]) < _WIDE:
        return np.einsum("abm,bcm->acm", left, right)
    left, right = (np.ascontiguousarray(each.transpose(2, 0, 1)) for each in (left, right))
    return (left @ right).transpose(1, 2, 0)


@dataclass(frozen=True)
class Weighted:
    """sigma2 F'WF for F = [z x y], at one value of Psi / sigma2."""

    units: np.ndarray  # (q, k, M) the rows of z, for each unit
    pooled: np.ndarray  # (p + 1, p + 1) the block of x and y, summed over the units
    log_det: float  # sum of log det K

    @property
    def precision(self) -> np.ndarray:
        """(q, q, M) sigma2 z'Wz: the precision of each unit's estimate of its subgroup's mean."""
        return self.units[:, : len(self.units)]

    def scores(self, theta: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """Return (q, M) sigma2 z'W (y - x beta - z theta), for `theta` (q, M) or (q, 1)."""
        q = len(self.units)
        offset = np.append(-beta, 1.0) @ self.units[:, q:]
        return offset - np.einsum("abm,bm->am", self.precision, theta)

    def own_estimates(self, theta: np.ndarray, beta: np.ndarray, ridge: float) -> np.ndarray:
        """Return (M, q) each unit's least-squares theta, which does not depend on Psi.

        `ridge`, a share of the mean precision, holds it at `theta` where its rows say nothing.
        """
        precision = self.precision.transpose(2, 0, 1)
        scores = self.scores(theta, beta).T[:, :, None]
        return (
            theta.T + np.linalg.solve(precision + ridge * precision.mean(axis=0), scores)[:, :, 0]
        )


@dataclass(frozen=True)
class Forms:
    """Sums of squares in working coordinates.

    With c = (-theta_i, -beta, 1), the squared residuals of all rows add up to
    `sum_i |rows[:, :, i] @ c|^2 + c[q:] @ within @ c[q:]`.
    """

    rows: np.ndarray  # (q, k, M) upper trapezoidal; a row is zero where z has lost rank
    within: np.ndarray  # (p + 1, p + 1) the part that no unit's theta can explain
    n_rows: float

    @property
    def q(self) -> int:
        return self.rows.shape[0]

    @property
    def p(self) -> int:
        return len(self.within) - 1

    @property
    def n_units(self) -> int:
        return self.rows.shape[2]

    @property
    def tile(self) -> int:
        """The units that a kernel takes at once: long loops, in lines that fit the cache."""
        return 256 if self.q <= 8 else 128 if self.q <= 16 else 64

    @cached_property
    def rank(self) -> np.ndarray:
        """(M,) the rank of each unit's z."""
        return np.count_nonzero(np.einsum("aam->am", self.rows[:, : self.q]), axis=0)

    @cached_property
    def rank_counts(self) -> np.ndarray:
        """(q + 1,) the number of units of each rank."""
        return np.bincount(self.rank, minlength=self.q + 1).astype(float)

    @cached_property
    def within_rows(self) -> float:
        """The degrees of freedom of `within`."""
        return self.n_rows - float(self.rank.sum())

    def within_beta(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """Estimate beta with a free theta for each unit.

        Only directions with more than `share` of their variation within units are estimated.
        Returns the estimate (p,), zero in the other directions, and those directions (p, r).
        """
        values, vectors = np.linalg.eigh(self.within[:-1, :-1])
        seen = values > share * self.n_rows
        beta = vectors[:, seen] @ (self.within[-1, :-1] @ vectors[:, seen] / values[seen])
        return beta, vectors[:, ~seen]

    @cached_property
    def within_variance(self) -> float | None:
        """The residual variance with a free theta for each unit, if rows are left to tell."""
        beta, unseen = self.within_beta(1e-10)
        dof = self.within_rows - self.p + unseen.shape[1]
        return float(self.within[-1] @ np.append(-beta, 1.0)) / dof if dof > 2 else None

    def weigh(self, factor: np.ndarray, out: np.ndarray | None = None) -> Weighted:
        """Apply W for Psi / sigma2 = factor factor'. `out` (q, k, M) is a buffer to reuse."""
        units = np.empty_like(self.rows) if out is None else out
        factor = np.array(factor, order="C")

        def add_up(start: int, stop: int) -> tuple[np.ndarray, float]:
            pooled = np.zeros_like(self.within)
            return pooled, weigh_units(start, stop, self.rows, self.tile, factor, units, pooled)

        pooled, log_det = summed(add_up, self.n_units, self.q * self.rows.shape[1] ** 2)
        return Weighted(units, pooled + self.within, log_det)

    def whiten(self, factor: np.ndarray) -> np.ndarray:
        """Return (q, k, M) rows whose products are each unit's part of `weigh`, but `within`."""
        white = np.empty_like(self.rows)
        whiten_units(self.rows, self.tile, np.array(factor, order="C"), white)
        return white

    def blocks(self) -> Iterator[slice]:
        """Split the units into runs whose temporaries stay in the processor's cache."""
        step = max(256, BLOCK_VALUES // (self.q * self.rows.shape[1]))
        return (slice(start, start + step) for start in range(0, self.n_units, step))

    def take(self, units: np.ndarray) -> "Forms":
        """Return the forms of some units. They keep all that is known from within the others."""
        part = replace(self, rows=np.ascontiguousarray(self.rows[:, :, units]))
        return replace(part, n_rows=self.within_rows + float(part.rank.sum()))

    def moved(self, units: np.ndarray, steps: np.ndarray) -> "Forms":
        """Return the forms with the own estimates of some `units` (m,) moved by `steps` (q, m)."""
        rows = self.rows.copy()
        rows[:, -1, units] += np.einsum("abm,bm->am", rows[:, : self.q, units], steps)
        return replace(self, rows=rows)

    def substitute(self, change: np.ndarray) -> "Forms":
        """Return the forms for the columns `[x y] @ change`, with `change` (p + 1, p' + 1)."""
        q = self.q
        rows = np.concatenate([self.rows[:, :q], change.T @ self.rows[:, q:]], axis=1)
        return replace(self, rows=rows, within=change.T @ self.within @ change)
