"""New rows for a fit with a time: they move its units and its periods on, with nothing refitted."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mtl_stream.drift.shared import Shared
from mtl_stream.drift.states import Belief, Drift, follow
from mtl_stream.drift.timeline import Chunk, Ends
from mtl_stream.errors import DataError
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.evidence import Evidence, gather_evidence
from mtl_stream.model.forecasts import OtherRows
from mtl_stream.model.further import refuse_new_levels
from mtl_stream.model.record import Model, Sample
from mtl_stream.model.times import as_times
from mtl_stream.model.transfer import add_units
from mtl_stream.summaries.census import some
from mtl_stream.summaries.moments import Moments
from mtl_stream.summaries.summaries import Summaries


def _refuse_earlier(fit: Model, drift: Drift, chunk: Chunk) -> None:
    firsts, known = chunk.times[chunk.starts[:-1]], chunk.places < fit.n_units
    if len(early := np.flatnonzero(known & (firsts <= drift.ends.last[chunk.places * known]))):
        unit = chunk.places[early[0]]
        last, first = as_times(np.array([drift.ends.last[unit], firsts[early[0]]]), drift.dated)
        raise DataError(
            f"Unit {fit.units.tolist()[unit]!r} has rows up to {fit.time} {last} in the fit, "
            f"and a new one at {first}. Give only later rows, or fit again on all of them."
        )


def _moved_on(fit: Model, rows: OtherRows) -> Shared:
    """Return the shared effect with the new periods, from the errors of the units' forecasts."""
    drift, spans, y_scale = rows.drift, rows.timeline.spans, fit.solution.basis.y_scale
    expected, doubt = rows.periods(drift.shared)

    def sums(chunk: Chunk) -> np.ndarray:
        _refuse_earlier(fit, drift, chunk)
        period = rows.timeline.period(chunk)
        misses = rows.misses(chunk, doubt[period] * y_scale**2)
        weight = chunk.one * misses.trust / misses.variance
        return np.array(
            [np.bincount(period, weight * each, len(doubt)) for each in (misses.error, chunk.one)]
        )

    total, precision = np.sum(rows.timeline.visit(sums, *rows.columns(expected), rows.places), 0)
    old = drift.shared.spans
    # A period that the fit has, or that overlaps one, stays as it is.
    new = old[1].searchsorted(spans[0]) == old[0].searchsorted(spans[1], "right")
    values = expected[new] + total[new] / precision[new] / y_scale
    return drift.shared.extended(spans[:, new], values, 1 / precision[new] / y_scale**2)


def _evidence(fit: Model, gram: np.ndarray, count: np.ndarray) -> Evidence:
    """Return the evidence in products of working z and the residual, as if x were zero."""
    q, k = fit.solution.basis.q, len(fit.solution.basis.centre)
    first, second = np.triu_indices(q + 2)
    cross = np.zeros((len(gram), len(first)))
    cross[:, second <= q] = gram
    columns = np.array([*range(q), *[q + 1] * (k - q - 1), q])
    names = fit.design.heterogeneous, fit.design.common, fit.design.response
    moments = Moments(
        *names, columns, count, np.ones(len(gram)), 0.0, np.zeros((len(gram), q + 2)), cross
    )
    return gather_evidence(moments, Basis(np.zeros(k), np.eye(k), q, -1))


def with_rows(fit: Model, summaries: Summaries, features: pd.DataFrame | None) -> Model:
    """Return the fit after later rows of its own units, and any rows of new ones."""
    rows, solution = OtherRows(fit, summaries), fit.solution
    refuse_new_levels(rows.unseen)
    drift, summaries, places = rows.drift, rows.summaries, rows.places
    n_new, shared = int(np.count_nonzero(places >= fit.n_units)), _moved_on(fit, rows)
    columns, wild = rows.columns(rows.periods(shared)[0]), np.zeros(fit.n_units, bool)

    def tamed(chunk: Chunk) -> Chunk:
        """A new unit may really lie far from all the others, and so keeps its weight."""
        misses = rows.misses(chunk)
        root = np.sqrt(np.where(misses.units < fit.n_units, misses.trust, 1.0))
        wild[misses.units[root < 1]] = True
        return chunk._replace(one=chunk.one * root, columns=chunk.columns * root)

    def run(belief: Belief | None) -> Drift:
        pairs = zip(drift.ends, Ends.fresh(n_new, solution.basis.q + 1), strict=True)
        ends, gram = Ends(*map(np.concatenate, pairs)), np.pad(drift.gram, ((0, n_new), (0, 0)))
        knots = follow(rows.timeline, columns, places, drift.law, ends, gram, belief, tamed)
        gram[places] += rows.lost
        return Drift(drift.law, shared, drift.dated, ends, gram, knots)

    count = summaries.count + np.append(fit.count, np.zeros(n_new, int))[places]
    given = fit.method == "labels"
    labels = np.append(solution.units.labels, np.full(n_new, -1))[places] if given else None
    units = solution.assign(_evidence(fit, run(None).gram[places], count), labels)
    updated = add_units(fit, Sample.summarised(summaries, fit.design), units, features)
    later = run(belief := updated.solution.belief())
    # Where a unit's line has moved, its earlier drift has moved the other way.
    moved = np.einsum(
        "ma,ma->m", belief.theta[: fit.n_units] - solution.units.theta, drift.ends.state[:, :-1]
    )
    earlier = drift.knots._replace(
        level=drift.knots.level - moved.repeat(np.diff(drift.knots.bounds))
    )
    later = replace(later, knots=earlier.then(later.knots))
    cautions = list(updated.cautions)
    if wild.any():
        cautions.append(
            f"Later rows lie wildly far from their forecasts in {wild.sum():,} of the units: "
            f"{some(fit.units[wild])}. They have little say. If they are real, fit again."
        )
    solution = replace(updated.solution, drift=later)
    return replace(updated, solution=solution, cautions=tuple(dict.fromkeys(cautions)))
