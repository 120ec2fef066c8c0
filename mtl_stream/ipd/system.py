"""The weighted system of equation (5), formed from the rows themselves.

Each unit's rows are factored as z = QR by Gram-Schmidt. Since W leaves alone whatever
is orthogonal to z, Q'[z x y] and the residuals' cross-products determine F'WF for every
Psi, without an n x n matrix. It uses neither the summaries nor the kernels that make them.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial

import numpy as np

from mtl_stream.errors import DataError
from mtl_stream.ipd.rows import Batch, Piece, Spans, Table, gather, require_room
from mtl_stream.mixed.basis import Basis, whitening
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.summaries.moments import Moments

_BATCH_ROWS = 1 << 15  # a few columns of these stay in a core's cache
_LONG_RUN = 1000  # rows, from which a call to BLAS for each unit pays

# A column whose squared norm falls to this share is, in this unit, a sum of those before it.
_DEPENDENT = 1e-20


class _Columns:
    """Gives the columns of [z x y], centred and times the root of the weights, batch by batch."""

    def __init__(self, table: Table, pool: Executor) -> None:
        self.count, self.weighted = table.count, table.design.weights is not None
        stored = [bool(feature.parts) for feature in table.design.features]
        self.intercept = -1 if all(stored) else stored.index(False)
        totals = np.sum(list(pool.map(self._totals, table.pieces)), axis=0)
        self.weight, self.log_weight = float(totals[-2]), float(totals[-1])
        self.mean = totals[:-2] / self.weight
        self.centre = np.zeros(len(stored) + 1)
        if self.intercept >= 0:
            self.mean = np.insert(self.mean, self.intercept, 1.0)
            self.centre[self.intercept + 1 :] = self.mean[self.intercept + 1 :]

    def _totals(self, piece: Piece) -> np.ndarray:
        if not self.weighted:
            return np.append(piece.values.sum(axis=1), [len(piece.unit), 0.0])
        weights = piece.values[-1]
        sums = np.einsum("cn,n->c", piece.values[:-1], weights)
        return np.append(sums, [weights.sum(), np.log(weights).sum()])

    def of(self, spans: Spans) -> np.ndarray:
        """Return (k, n) the columns of one batch."""
        values, columns = gather(spans), np.arange(len(self.centre))
        out = np.empty((len(columns), values.shape[1]))
        for place, j in enumerate(columns[columns != self.intercept]):
            np.subtract(values[place], self.centre[j], out=out[j])
        out[columns == self.intercept] = 1.0
        if self.weighted:
            out *= np.sqrt(values[-1])
        return out


class _Runs:
    """Products within each of m runs of rows: by BLAS for long runs, and all at once for short."""

    def __init__(self, counts: np.ndarray) -> None:
        self.counts, self.starts = counts, counts.cumsum() - counts
        long = counts.mean() >= _LONG_RUN
        self.slices = list(map(slice, self.starts, self.starts + counts)) if long else []

    def dots(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return (m, a, b) each run's left @ right', for `left` (a, n) and `right` (b, n)."""
        if self.slices:
            return np.array([left[:, rows] @ right[:, rows].T for rows in self.slices])
        out = np.empty((len(left), len(right), len(self.counts)))
        for a, b in np.ndindex(len(left), len(right)):
            mirrored = left is right and b < a
            out[a, b] = out[b, a] if mirrored else np.add.reduceat(left[a] * right[b], self.starts)
        return out.transpose(2, 0, 1)

    def project_out(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Remove from `right` its part along the orthonormal `left`, and return their `dots`."""
        along = self.dots(left, right)
        if self.slices:
            for rows, part in zip(self.slices, along, strict=True):
                right[:, rows] -= np.dot(part.T, left[:, rows])
        else:
            for a, b in np.ndindex(len(left), len(right)):
                right[b] -= along[:, a, b].repeat(self.counts) * left[a]
        return along


def _factor(source: _Columns, rows: np.ndarray, residuals: np.ndarray, batch: Batch) -> None:
    """Fill in the batch's units of Q'[z x y] (M, q, k) and of the residuals' cross-products."""
    (units, spans), q = batch, rows.shape[1]
    columns, runs = source.of(spans), _Runs(source.count[units])
    z, rest, own = columns[:q], columns[q:], rows[units]
    with np.errstate(over="ignore", invalid="ignore"):
        for a in range(q):
            column = z[a : a + 1]
            square = runs.dots(column, column)[:, 0, 0]
            explained = (own[:, :a, a] ** 2).sum(axis=1)
            own[:, a, a] = length = np.sqrt(np.where(square > _DEPENDENT * explained, square, 0.0))
            column *= (1 / np.where(length > 0, length, np.inf)).repeat(runs.counts)
            own[:, a : a + 1, a + 1 : q] = runs.project_out(column, z[a + 1 :])
        own[:, :, q:] = runs.project_out(z, rest)
        residuals[units] = runs.dots(rest, rest)


def form_evidence(table: Table, pool: Executor, threads: int) -> Evidence:
    """Return what the solver needs to know of the rows."""
    design, n_rows = table.design, float(table.count.sum())
    names = [*design.heterogeneous, *design.common, design.response]
    q, k, n_units = len(design.heterogeneous), len(names), len(table.units)
    largest = int(np.sort(table.count)[-threads:].sum())
    require_room(8 * k * (3 * largest + k * n_units), "factoring the units")

    source = _Columns(table, pool)
    rows, residuals = np.zeros((n_units, q, k)), np.zeros((n_units, k - q, k - q))
    list(pool.map(partial(_factor, source, rows, residuals), table.batches(_BATCH_ROWS)))
    gram, within = np.einsum("maj,mal->jl", rows, rows), residuals.sum(axis=0)
    gram[q:, q:] += within
    _refuse_overflow(np.diag(gram), names)
    matrix = whitening(
        gram, source.mean**2 * source.weight, n_rows, names, source.centre, source.intercept
    )
    basis, (first, second) = (
        Basis(source.centre, matrix, q, source.intercept),
        np.triu_indices(k - q),
    )
    rows, rests = np.ascontiguousarray(rows.transpose(1, 2, 0)), residuals[:, first, second]
    rests = np.ascontiguousarray(rests)
    return Evidence.of(rows, rests, table.count, basis, tuple(names[:-1]), source.log_weight)


def _refuse_overflow(squares: np.ndarray, names: Sequence[str]) -> None:
    if not np.isfinite(squares).all():
        name = names[int(np.argmin(np.isfinite(squares)))]
        raise DataError(f"The squares of {name!r} overflow. Rescale or mend its values.")


def form_moments(table: Table, pool: Executor) -> Moments:
    """Return each unit's means and cross-products, in which wild values are looked for."""
    design, weighted = table.design, table.design.weights is not None
    stored = [bool(feature.parts) for feature in design.features] + [True]
    first, second = np.triu_indices(sum(stored))

    def of(batch: Batch) -> tuple[np.ndarray, ...]:
        runs, values = _Runs(table.count[batch[0]]), gather(batch[1])
        weights = values[-1] if weighted else np.ones(values.shape[1])
        values = values[: sum(stored)]
        total = np.add.reduceat(weights, runs.starts)
        mean = np.add.reduceat(values * weights, runs.starts, axis=1) / total
        values = (values - mean.repeat(runs.counts, axis=1)) * np.sqrt(weights)
        with np.errstate(over="ignore", invalid="ignore"):
            return total, mean.T, runs.dots(values, values)[:, first, second]

    parts = zip(*pool.map(of, table.batches(_BATCH_ROWS)), strict=True)
    weight, mean, cross = map(np.concatenate, parts)
    names = design.heterogeneous, design.common
    with np.errstate(over="ignore"):
        squares = cross[:, first == second].sum(axis=0) + weight @ mean**2
    _refuse_overflow(squares, np.array([*names[0], *names[1], design.response])[stored].tolist())
    columns = np.where(stored, np.cumsum(stored) - 1, -1)
    return Moments(
        *names, design.response, columns, table.count, weight, 0.0, mean, cross, design.curves
    )
