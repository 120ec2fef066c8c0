"""The equations S v = W'V^-1 f of the further effects, at one value of all variances.

The units' own effects are integrated out in V. A random factor's effects are F v with v standard
normal, so S = W'V^-1 W + I, and F may be singular. Everything is relative to sigma2.

Conjugate gradients solve the equations exactly. Where the blocks are not all of S, its determinant
and inverse are those of the blocks, made exact along each column's mean over the levels. That is
the one direction in which many units tie all levels together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtl_stream.further import kernels
from mtl_stream.further.blocks import Blocks
from mtl_stream.further.table import Table

_MOST_STEPS = 2000  # of conjugate gradients, past which the fit says that it did not converge
_RELATIVE, _ROUNDING = 1e-6, 1e-15  # of what the effects leave of a column, and of the column
_NONE2, _NONE3 = np.empty((0, 0)), np.empty((0, 0, 0))


@dataclass(frozen=True)
class Setting:
    """What stays the same while the variances are sought."""

    table: Table
    blocks: Blocks
    loadings: np.ndarray  # (k, 1 + c) of the working columns
    weight: np.ndarray  # (M,)
    products: np.ndarray  # (k, q, M) w Z'f, for each working column f
    outliers: np.ndarray  # (M,) their theta is free
    tolerance: float  # in the deviance. Solutions are a hundred times closer


class Solved(NamedTuple):
    effects: np.ndarray  # (r, L)
    sums: np.ndarray  # (r, q, M) w Z'W times them
    explained: np.ndarray  # (r, r) the products of the columns that they account for
    converged: bool


def inverted(matrices: np.ndarray) -> np.ndarray:
    """Invert positive definite `matrices` (q, q, M) in place, for all units at once."""
    for a in range(len(matrices)):
        pivot, column = 1 / matrices[a, a], matrices[:, a].copy()
        column[a], matrices[:, a], matrices[a, a] = 0.0, 0.0, 1.0
        matrices[a] *= pivot
        matrices -= column[:, None] * matrices[a]
    return matrices


def between(left: np.ndarray, middle: np.ndarray) -> np.ndarray:
    """Return left middle left' for each unit. Both are (q, q, M), or `left` (q, q, 1)."""
    return np.einsum("acm,dcm->adm", np.einsum("abm,bcm->acm", left, middle), left)


class System:
    """`factor` is the units' F, and `roots` has each random factor's (r, r), or else None."""

    def __init__(
        self, setting: Setting, factor: np.ndarray, roots: Sequence[np.ndarray | None]
    ) -> None:
        table, blocks, q = setting.table, setting.blocks, len(factor)
        self._products, gram = setting.products, setting.products[:q]
        self._precision = setting.tolerance / 100
        self.table, self._blocks, identity = table, blocks, np.eye(q)[:, :, None]
        inner = inverted(identity + between(factor.T[:, :, None], gram))
        self.gain = np.ascontiguousarray(between(factor[:, :, None], inner))  # K
        free = gram[:, :, setting.outliers].transpose(2, 0, 1)
        self.gain[:, :, setting.outliers] = np.linalg.pinv(free, 1e-12, True).transpose(1, 2, 0)
        # (q, q, M) turns w Z'f into Z'V^-1 f.
        self.passed = identity - np.einsum("abm,bcm->acm", gram, self.gain)
        # (r, r) for each factor, from v to the user's effects on the working response.
        self.scales = [
            np.eye(len(each.loadings)) if root is None else each.white @ root
            for each, root in zip(table.factors, roots, strict=True)
        ]
        units = table.place, setting.weight, self.gain, setting.loadings[:q]
        self.given = units, table.columns(self.scales)
        self.random = np.array([root is not None for root in roots], bool).repeat(
            np.diff(table.ends)
        )

        flat = self._visit(None, _NONE3)
        self._added = blocks.complete(flat, self.random, table.free)
        self._inverse, self.log_det, self.redundant = blocks.invert(flat)
        self._means = np.zeros((0 if blocks.exact else len(self.given[1][1]), len(table.free)))
        for mean, (start, stop) in zip(self._means, _runs(table), strict=False):
            mean[start:stop] = table.free[start:stop]
        self._means = self._means[self._means.any(axis=1)]
        product, self._mean_sums = self._times(self._means)
        whole, part = (self._means @ each.T for each in (product, blocks.times(flat, self._means)))
        self._whole, self._part = np.linalg.inv(whole), np.linalg.inv(part)
        self.log_det += np.linalg.slogdet(whole)[1] - np.linalg.slogdet(part)[1]
        self._masked = self._inverse.copy()
        blocks.add_outer(self._masked, self._means, -self._part @ self._means)
        self._masked[(blocks.row + blocks.column)[~table.free]] = 0.0

    def _visit(self, flat: np.ndarray | None, spread: np.ndarray) -> np.ndarray:
        layout, size = self._blocks.layout, self._blocks.size
        totals = self.table.run(
            lambda cells, own: kernels.visit_blocks(cells, *self.given, layout, own, spread),
            lambda: np.zeros(size) if flat is None else flat,
        )
        return sum(totals[1:], totals[0]) if flat is None else flat

    def _sweep(
        self, loadings: np.ndarray, shares: np.ndarray, effects: np.ndarray, sums: np.ndarray
    ) -> np.ndarray:
        shape = max(len(loadings), len(effects)), len(self.table.free)
        if 0 in shape:
            return np.zeros(shape)
        given = *self.given, loadings, shares, effects
        totals = self.table.run(
            lambda cells, out: kernels.sweep(cells, *given, out, sums, _NONE2),
            lambda: np.zeros(shape),
        )
        return sum(totals[1:], totals[0]) * self.table.free

    def _times(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return S times `vectors` (r, L), and w Z'W times them (r, q, M)."""
        sums = np.zeros((len(vectors), *self.gain.shape[1:]))
        return self._sweep(_NONE2, _NONE2, vectors, sums) + self._added * vectors, sums

    def precondition(self, vectors: np.ndarray) -> np.ndarray:
        """Return S^-1 times `vectors` (r, L), as far as the blocks tell it."""
        along = vectors @ self._means.T @ (self._whole - self._part) @ self._means
        return self._blocks.times(self._inverse, vectors) + along

    def solve(
        self,
        loadings: np.ndarray,
        shares: np.ndarray,
        squares: np.ndarray,
        n_rows: float,
        guess: np.ndarray | None,
    ) -> Solved:
        """Solve for the columns that `kernels.sweep` makes of `loadings` and `shares`.

        `squares` (r,) are their f'V^-1 f, and the last is the response.
        """
        own, others = np.split(self._products, [len(self.gain)])
        sums = np.concatenate([*(shares[:, None, None] * own), others])
        right = self._sweep(loadings, shares, _NONE2, sums)
        effects, residual = np.zeros_like(right), right.copy()
        sums[:] = 0.0
        direction, last = np.zeros_like(right), np.full(len(right), np.inf)
        for step in range(_MOST_STEPS):
            aim = self.precondition(residual)
            energy = np.einsum("rl,rl->r", aim, residual)
            left = np.abs(squares - np.einsum("rl,rl->r", effects, right + residual))
            enough = np.minimum(self._precision * left[-1] / n_rows, _RELATIVE * left)
            # The first step is always taken: where the blocks are all of S, it is the only one.
            active = np.flatnonzero(energy > (enough + _ROUNDING * squares) * (step > 0))
            if not len(active):
                break
            if step == 0 and guess is not None and not self._blocks.exact:
                direction = guess.copy()
            else:
                direction = aim + (energy / last)[:, None] * direction
                last = np.maximum(energy, 1e-300)
            moved = direction[active]
            product, own = self._times(moved)
            length = np.einsum("rl,rl->r", moved, residual[active])
            length /= np.maximum(np.einsum("rl,rl->r", moved, product), 1e-300)
            effects[active] += length[:, None] * moved
            residual[active] -= length[:, None] * product
            sums[active] += length[:, None, None] * own
        # With the residual, the error of this is that of the effects squared.
        explained = right @ effects.T + effects @ residual.T
        return Solved(effects, sums, (explained + explained.T) / 2, not len(active))

    def unit_spread(self) -> np.ndarray:
        """Return (q, q, M) B S^-1 B' for each unit's B = w Z'W."""
        spread = outer(self._mean_sums, self._whole)
        if self._blocks.size:
            self._visit(self._masked, spread)
        return spread

    def level_spread(self) -> list[np.ndarray]:
        """Return each factor's (r, r, levels): the blocks of S^-1 for one level."""
        blocks, found = self._blocks, []
        places = self.table.split(np.arange(len(self.table.free)))
        for own, means in zip(places, self.table.split(self._means), strict=True):
            entries = self._masked[blocks.row[own][:, None] + blocks.column[own]]
            found.append(entries + outer(means, self._whole))
        return found


def outer(vectors: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return (a, a, m) the covariance of sums of `vectors` (r, a, m), given their weights'."""
    return np.ascontiguousarray(
        np.einsum("ram,rbm->abm", vectors, np.tensordot(covariance, vectors, 1))
    )


def _runs(table: Table) -> list[tuple[int, int]]:
    firsts = np.sort(table.columns()[2]).tolist()
    return list(zip(firsts, [*firsts[1:], len(table.free)], strict=False))
