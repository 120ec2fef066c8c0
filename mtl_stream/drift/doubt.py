"""What the errors of thin periods' effects take from each unit's evidence.

An effect that few rows made has moved towards each of their units. Taken as known, it makes a unit
seem nearer to the others, and better known, than it is: Psi and its intervals would be too small.
So the unit keeps its estimate and its score, and gets the precision that the other rows leave it.
"""

import numpy as np

from mtl_stream.drift.columns import Columns
from mtl_stream.drift.periods import weighed
from mtl_stream.drift.timeline import Chunk, Law
from mtl_stream.summaries.moments import unpacked

_ROUNDING = 1e-10  # of a unit's largest precision


def _inverse(matrices: np.ndarray) -> np.ndarray:
    return np.linalg.pinv(matrices, _ROUNDING, hermitian=True)


def _lost(columns: Columns, law: Law, variance: np.ndarray) -> np.ndarray:
    """Return (M, q, q) the covariance that effects of this `variance` (T,) give Z'V^-1 f."""
    timeline, q, n_units = columns.timeline, columns.basis.q, len(columns.weight)
    lost = np.zeros((n_units, q, q))

    def add(chunk: Chunk) -> None:
        z, period = weighed(chunk, law, 0, np.ones(len(chunk.places)))[0], timeline.period(chunk)
        firsts = np.union1d(chunk.starts[:-1], np.flatnonzero(np.diff(period)) + 1)
        z = np.add.reduceat(z * chunk.one, firsts, axis=1) * np.sqrt(variance[period[firsts]])
        starts = firsts.searchsorted(chunk.starts[:-1])
        lost[chunk.places] = np.add.reduceat(z[:, None] * z, starts, axis=2).T

    none = np.zeros((q, len(timeline.table.free)))
    timeline.visit(add, columns.loadings[:q], none, np.arange(n_units))
    return lost


def with_doubt(
    columns: Columns,
    law: Law,
    gram: np.ndarray,
    variance: np.ndarray,
    root: np.ndarray,
    residual: np.ndarray,
) -> np.ndarray:
    """Return `gram` (M, pairs) for effects whose errors have a `variance` (T,).

    That is over sigma2, as is the Psi of which `root` is one. `residual` (r,) makes one of the
    columns. What a unit's own line cannot explain stays as it is.
    """
    units, gram = columns.weight > 0, gram.copy()
    whole, (q, r) = unpacked(gram[units]), (len(root), len(residual))
    precision, psi = whole[:, :q, :q], root @ root.T
    less = precision @ _inverse(precision + _lost(columns, law, variance)[units]) @ precision
    slopes = _inverse(precision) @ whole[:, :q]
    effect = psi @ np.linalg.solve(np.eye(q) + precision @ psi, whole[:, :q] @ residual[:, None])
    rest, moved = slopes @ residual[:, None] - effect, slopes.copy()
    moved[:, :, -1:] += _inverse(less) @ precision @ rest - rest
    whole += moved.mT @ less @ moved - slopes.mT @ precision @ slopes
    gram[units] = whole[:, *np.triu_indices(r)]
    return gram
