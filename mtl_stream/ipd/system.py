"""The weighted system of equation (5), formed from the rows themselves.

Each unit's rows are factored as z = QR by modified Gram-Schmidt. Since W leaves alone whatever
is orthogonal to z, Q'[z x y] and the pooled residuals' cross-products determine F'WF for every
Psi, without an n x n matrix. No unit's Gram matrix is formed, and no streaming kernel runs.
"""

from concurrent.futures import Executor
from functools import partial

import numpy as np

from mtl_stream.errors import DataError, ModelError
from mtl_stream.fusion.estimate import Evidence
from mtl_stream.ipd.rows import Batch, Piece, Table, gather, require_memory
from mtl_stream.mixed.basis import Basis, whitening
from mtl_stream.mixed.forms import Forms

_BATCH_ROWS = 1 << 16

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

    def of(self, batch: Batch) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """Return the k columns, and each unit's number of rows and first row."""
        units, places = batch
        columns = list(gather(places))
        root = np.sqrt(columns.pop()) if self.weighted else None
        if self.intercept >= 0:
            columns.insert(self.intercept, np.ones(len(columns[0])))
        for column, centre in zip(columns, self.centre, strict=True):
            if centre:
                column -= centre
            if root is not None:
                column *= root
        return columns, self.count[units], self.count[units].cumsum() - self.count[units]


def _factor(source: _Columns, rows: np.ndarray, batch: Batch) -> np.ndarray:
    """Fill in the batch's units of `rows` (q, k, M). Return its residuals' cross-products."""
    (columns, counts, starts), (q, k, _) = source.of(batch), rows.shape
    with np.errstate(over="ignore", invalid="ignore"):
        floors = [_DEPENDENT * np.add.reduceat(z * z, starts) for z in columns[:q]]
        for a, z in enumerate(columns[:q]):
            square = np.add.reduceat(z * z, starts)
            length = np.sqrt(np.where(square > floors[a], square, 0.0))
            z /= np.where(length > 0, length, np.inf).repeat(counts)
            rows[a, a, batch[0]] = length
            for b in range(a + 1, k):
                rows[a, b, batch[0]] = along = np.add.reduceat(z * columns[b], starts)
                columns[b] -= along.repeat(counts) * z
        residuals = np.array(columns[q:])
        return residuals @ residuals.T


def _scores(source: _Columns, q: int, coefficients: np.ndarray, batch: Batch) -> np.ndarray:
    """Return (k - 1, m) [z x]'r for the residuals r = [z x y] @ `coefficients` (k, M)."""
    columns, counts, starts = source.of(batch)
    ours, residual = coefficients[:, batch[0]], np.zeros(len(columns[0]))
    for j, column in enumerate(columns):
        residual += column * (ours[j].repeat(counts) if j < q else ours[j, 0])
    return np.array([np.add.reduceat(column * residual, starts) for column in columns[:-1]])


def form_evidence(table: Table, pool: Executor, threads: int) -> Evidence:
    """Return what the solver needs. It goes back to the rows for the units' scores."""
    design, n_rows = table.design, float(table.count.sum())
    names = [*design.heterogeneous, *design.common, design.response]
    q, k, n_units = len(design.heterogeneous), len(names), len(table.units)
    if n_rows < k:
        raise ModelError(f"{n_rows:.0f} rows are too few for {k - 1} coefficients. Use more rows.")
    largest = int(np.sort(table.count)[-threads:].sum())
    require_memory(8 * k * (2 * largest + q * n_units), "working copies of the largest units")

    source, batches = _Columns(table, pool), table.batches(_BATCH_ROWS)
    rows, within = np.zeros((q, k, n_units)), np.zeros((k, k))
    within[q:, q:] = sum(pool.map(partial(_factor, source, rows), batches))
    gram = within + np.einsum("ajm,alm->jl", rows, rows)
    if not np.isfinite(gram).all():
        name = names[np.argmin(np.isfinite(np.diag(gram)))]
        raise DataError(f"The squares of {name!r} overflow. Rescale or mend its values.")
    matrix = whitening(gram / n_rows, source.mean**2 * source.weight / n_rows, names)
    forms = Forms(matrix.T @ rows, (matrix.T @ within @ matrix)[q:, q:], n_rows)

    def global_scores(theta: np.ndarray, beta: np.ndarray) -> np.ndarray:
        coefficients = (matrix[:, q:] @ np.append(-beta, 1.0))[:, None] - matrix[:, :q] @ theta.T
        scores = np.hstack(list(pool.map(partial(_scores, source, q, coefficients), batches)))
        return scores.T @ matrix[:-1, q:-1]

    basis = Basis(source.centre, matrix, q, source.intercept)
    return Evidence(forms, basis, tuple(names[:-1]), source.log_weight, global_scores)
