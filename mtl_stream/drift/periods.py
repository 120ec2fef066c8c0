"""The periods' effects by generalised least squares, given how the units drift and differ.

A period's plain mean also holds the drifts of the units that happen to be in it. Their other rows
tell most of that, so the effects solve (W'V^-1 W + P) g = W'V^-1 f, by conjugate gradients. P is
the precision of the shocks.
"""

import threading
from typing import NamedTuple

import numpy as np

from mtl_stream.drift import kernels
from mtl_stream.drift.timeline import Chunk, Ends, Law, Timeline, in_runs, whiten
from mtl_stream.summaries.moments import unpacked

_MOST_STEPS = 200
_CLOSE = 0.01  # what one more step may take from a column's squares, in those of one row
_ROUNDING = 1e-14  # of the squares of a column's effects, where they are all of it
_SLIGHTEST = 1e-3  # of a usual period's noise. A variance of zero could not grow again
_EMPTY = 1e-9  # of a period's weight: its precision, if none of its units is trusted


class Shocks(NamedTuple):
    """Periods of few rows have random effects, about a fixed one for each run of them."""

    run: np.ndarray  # (T,)
    variance: float  # over sigma2

    @classmethod
    def of(cls, timeline: Timeline) -> "Shocks":
        """Return a first guess: they are as large as the noise of a row.

        Runs are the shorter the fewer units are absent. With all there, fixed effects are exact.
        """
        rows, weight = timeline.sizes
        with np.errstate(divide="ignore"):
            return cls(in_runs(rows / timeline.absent), rows.sum() / weight.sum())

    @property
    def random(self) -> np.ndarray:
        """(T,) the share of each effect that its run's does not hold."""
        return 1 - 1 / np.bincount(self.run)[self.run]

    def times(self, effects: np.ndarray) -> np.ndarray:
        """Return P times `effects` (r, T)."""
        means = np.array([np.bincount(self.run, each) for each in effects]) / np.bincount(self.run)
        return (effects - means[:, self.run]) / self.variance

    def leverage(self, precision: np.ndarray) -> np.ndarray:
        """Return (T,) the degrees of freedom of effects that the rows give this `precision`."""
        return 1 - self.random / (1 + precision * self.variance)

    def again(self, effects: np.ndarray, precision: np.ndarray) -> "Shocks":
        """Estimate the variance from `effects` (T,) over sigma, by a step of Schall's."""
        if not self.random.any():
            return self
        used = np.sum(self.leverage(precision) - 1 + self.random)
        variance = self.variance * (self.times(effects[None])[0] @ effects) / used
        return self._replace(variance=max(variance, _SLIGHTEST / float(np.median(precision))))


def weighed(chunk: Chunk, law: Law, q: int, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return V^-1 f (r, n) for the columns after the first `q`, and the diagonal of V^-1.

    Those first are z times a root of Psi / sigma2. `weight` (m,) is the chunk's units'.
    """
    r, sizes = len(chunk.columns), np.diff(chunk.starts)
    gram, filtered = np.zeros((len(sizes), r * (r + 1) // 2)), np.empty_like(chunk.columns)
    own = chunk._replace(places=np.arange(len(sizes)))
    steps = whiten(own, law, Ends.fresh(len(sizes), r), gram, filtered)
    columns = (chunk.columns - steps[0] * chunk.one * np.roll(filtered, 1, axis=1)) * steps[2]
    diagonal = kernels.unwhiten(chunk.one, steps, columns)
    products = unpacked(gram * weight[:, None])
    inverse, weight = np.linalg.inv(np.eye(q) + products[:, :q, :q]), weight.repeat(sizes)
    z, lines = columns[:q], inverse @ products[:, :q, q:]
    rest = columns[q:] - np.einsum("an,naj->jn", z, lines.repeat(sizes, axis=0))
    diagonal -= weight * np.einsum("an,nab,bn->n", z, inverse.repeat(sizes, axis=0), z)
    return rest * weight, diagonal * weight


def refitted(
    timeline: Timeline,
    law: Law,
    lines: np.ndarray,
    weight: np.ndarray,
    loadings: np.ndarray,
    taken: np.ndarray,
    shocks: Shocks,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the effects `taken` (r, L) out of the columns `loadings`, with better periods'.

    With them comes (T,) the precision of each period's, given the others and over sigma2's.
    `lines` (q, 1 + c) are the loadings of z times a root of Psi / sigma2, and `weight` is (M,).
    """
    q, (rows, sizes), lock = len(lines), timeline.sizes, threading.Lock()
    periods, places = timeline.periods, np.where(weight > 0, np.arange(len(weight)), -1)

    def sweep(loadings: np.ndarray, effects: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return W'V^-1 f (r, T), about the diagonal of W'V^-1 W, and f'V^-1 f (r,)."""
        sums = np.zeros((len(effects) + 1, len(sizes)))

        def add(chunk: Chunk) -> np.ndarray:
            own = weight[chunk.places] * (chunk.places >= 0)
            (rest, diagonal), period = weighed(chunk, law, q, own), timeline.period(chunk)
            with lock:
                for total, values in zip(sums, (*rest, diagonal * chunk.one), strict=True):
                    np.add.at(total, period, values * chunk.one)
            return np.einsum("jn,jn->j", rest, chunk.columns[q:])

        whole = np.vstack([lines, loadings]), np.pad(effects, ((q, 0), (0, 0)))
        return sums[:-1], sums[-1], np.sum(timeline.visit(add, *whole, places), axis=0)

    taken, direction, last = taken.copy(), np.zeros_like(taken), np.full(len(taken), np.inf)
    residual, diagonal, squares = sweep(loadings, -taken)
    diagonal = np.maximum(diagonal, _EMPTY * sizes)
    residual -= shocks.times(taken[:, periods])
    floor = _ROUNDING * taken[:, periods] ** 2 @ sizes
    for _ in range(_MOST_STEPS):
        aim = residual / (diagonal + shocks.random / shocks.variance)
        energy = np.einsum("jt,jt->j", aim, residual)
        active = np.flatnonzero(energy > _CLOSE * np.abs(squares) / rows.sum() + floor)
        if not len(active):
            break
        direction[:, periods] = aim + (energy / last)[:, None] * direction[:, periods]
        moved = direction[active, periods]
        product = sweep(0 * loadings[active], direction[active])[0] + shocks.times(moved)
        length = energy[active] / np.einsum("jt,jt->j", moved, product)
        last = np.maximum(energy, 1e-300)
        taken[active] += length[:, None] * direction[active]
        residual[active] -= length[:, None] * product
        squares[active] -= length * energy[active]
    return taken, diagonal
