"""The law of the drift and the periods' effects, each estimated in turn given the other."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mtl_stream.drift.columns import Columns, in_columns
from mtl_stream.drift.law import STRIDE, Visits, likeliest, stride_after
from mtl_stream.drift.periods import Shocks, refitted
from mtl_stream.drift.timeline import Ends, Law, whiten

# The law is estimated from about this many rows, but from at least this many units.
_SAMPLE_ROWS, _FEWEST_UNITS = 50_000, 40
_SIGNIFICANT = 8.0  # the gain in deviance over no drift that chance gives in under 1% of data sets
_SETTLED = 0.1  # the change of the deviance in a turn
_MOST_TURNS = 30  # three rows a time take up to about twenty


class Point(NamedTuple):
    """A law, and the sample's fit at that law."""

    law: Law
    deviance: float
    root: np.ndarray  # (q, q) of Psi / sigma2, for centred z
    residual: np.ndarray  # (k,) what makes one of the centred z, x and y
    sigma2: float


class Found(NamedTuple):
    law: Law
    solved: np.ndarray  # (k, L) the effects to take out of z, x and y
    # (T,) what to add to the periods' in y, to have them as the rows show them
    shown: np.ndarray | float
    drifts: np.ndarray | None  # (T,) the variance that refitting leaves in those, over sigma2
    doubt: np.ndarray | None  # (T,) the variance of their errors that no two units have alike
    used: float  # the degrees of freedom that the periods' effects take from y


class Search:
    """`precision` (M,) is one over each unit's noise."""

    def __init__(self, columns: Columns, solved: np.ndarray, precision: np.ndarray) -> None:
        self.columns, self._solved, timeline = columns, solved, columns.timeline
        size = max(int(_SAMPLE_ROWS / timeline.unit_rows().mean()), _FEWEST_UNITS)
        usable = np.flatnonzero(columns.weight == 1)
        self._units = np.sort(np.random.default_rng(0).permutation(usable)[:size])
        self._precision = precision[self._units]
        self._sample = timeline.sample(columns.loadings, columns.effects(solved), self._units)
        self._membership = np.ones((1, len(self._units)))
        self._visits: Visits | None = None
        self._prior: np.ndarray | float = 0.0

    def _at(self, law: Law) -> Point:
        columns, units, visits = self.columns, self._units, self._visits
        r, q = len(columns.loadings), columns.basis.q
        gram = np.zeros((len(units), r * (r + 1) // 2))
        steps = whiten(self._sample, law, Ends.fresh(len(units), r), gram)
        evidence = columns.evidence(
            gram + columns.folded[units], units, self._precision, self._prior
        )
        # Dividing the rest of the deviance by `kept` leaves that share of Psi's determinant.
        kept, used = (visits.kept, visits.n_fixed) if visits else (1.0, 0.0)
        n_rows, basis = (evidence.forms.n_rows - used) / kept, evidence.basis
        evidence = replace(evidence, forms=replace(evidence.forms, n_rows=n_rows))
        fitted = columns.fit(evidence, self._membership, kept)
        deviance = -2 * (kept * fitted.loglik(basis, n_rows, 0.0) + np.log(steps[2]).sum())
        root, residual = in_columns(evidence, fitted)
        return Point(
            law,
            deviance + (visits.log_det(law, root) if visits else 0.0),
            root,
            np.append(residual[:q], residual[q:][~columns.is_e]),
            fitted.sigma2 / kept / basis.y_scale**2,
        )

    def _best(self, start: Law, stride: float = STRIDE) -> Point:
        return self._at(likeliest(self._sample, lambda law: self._at(law).deviance, start, stride))

    def law(self, start: Law, membership: np.ndarray | None = None) -> Law:
        """Return the likeliest at the present effects. `membership` is (S, M)."""
        if membership is not None:
            self._membership = membership[:, self._units]
        best = self._best(start)
        return best.law if best.deviance < self._at(Law()).deviance - _SIGNIFICANT else Law()

    def once(self) -> Found:
        """Return the law with the effects as they were given."""
        series = self.columns.series(self._solved)
        return Found(self.law(Law()), self._solved, 0.0, None, None, series.shape[1] * series.any())

    def _refitted(self, point: Point, shocks: Shocks) -> tuple[np.ndarray, np.ndarray]:
        columns = self.columns
        loadings = columns.timeline.table.centred(columns.basis)
        lines = point.root.T @ loadings[: columns.basis.q]
        return refitted(
            columns.timeline, point.law, lines, columns.weight, loadings, self._solved, shocks
        )

    def _move(self, point: Point, shocks: Shocks) -> np.ndarray:
        """Refit the periods' effects, take them out of the sample, and return their precision."""
        columns, sample, old = self.columns, self._sample, self._solved
        self._solved, precision = self._refitted(point, shocks)
        moved = columns.series(self._solved - old)[:, columns.timeline.period(sample)]
        sample.columns[columns.basis.q :] -= sample.one * moved
        series = columns.series(self._solved)
        self._prior = series @ shocks.times(series).T
        self._visits = Visits(columns.timeline, sample, columns.basis.q, shocks, precision)
        return precision

    def _turns(self, point: Point, shocks: Shocks, *, drifts: bool) -> tuple[Point, Shocks]:
        stride = STRIDE
        for _ in range(_MOST_TURNS):
            last, precision = point, self._move(point, shocks)
            point = self._best(point.law, stride) if drifts else self._at(Law())
            stride = stride_after(last.law, point.law)
            if abs(point.deviance - last.deviance) < _SETTLED:
                break
            effects = point.residual @ self._solved[:, self.columns.timeline.periods]
            shocks = shocks.again(effects / np.sqrt(point.sigma2), precision)
        return point, shocks

    def in_turn(self) -> Found:
        """Return the law with effects that allow for it.

        Those in z and x are fixed, so that x may follow the shocks. The residual's are shrunk.
        """
        timeline = self.columns.timeline
        none = self._turns(self._at(Law()), Shocks.of(timeline), drifts=False)
        some = self._turns(*none, drifts=True)
        point, shocks = some if some[0].deviance < none[0].deviance - _SIGNIFICANT else none
        precision = self._move(point, shocks)
        solved = self._refitted(point, shocks._replace(variance=np.inf))[0]
        shrunk, fixed = (
            point.residual @ each[:, timeline.periods] for each in (self._solved, solved)
        )
        solved[-1, timeline.periods] += shrunk - fixed
        leverage = shocks.leverage(precision)
        drifts = np.maximum(1 / precision - 1 / timeline.sizes[1], 0.0)
        shown, doubt = shocks.times(shrunk[None])[0], leverage * timeline.absent
        return Found(
            point.law, solved, shown / precision, drifts, doubt / precision, leverage.sum()
        )
