"""New rows for a fit with a time: they move its units and its periods on, with nothing refitted."""

from dataclasses import replace

import numpy as np

from mtl_stream.columns.matching import find_units
from mtl_stream.drift.shared import Shared
from mtl_stream.drift.states import Belief, Drift, follow
from mtl_stream.drift.timeline import Chunk, Ends, Timeline
from mtl_stream.errors import DataError
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.evidence import Evidence, gather_evidence
from mtl_stream.model.further import effects_in, refuse_new_levels
from mtl_stream.model.record import Model, Sample
from mtl_stream.model.solution import Solution
from mtl_stream.model.times import as_numbers, as_times
from mtl_stream.model.transfer import add_units
from mtl_stream.summaries.absorbing import absorb_as
from mtl_stream.summaries.moments import Moments
from mtl_stream.summaries.summaries import Summaries


def residual_mix(solution: Solution) -> np.ndarray:
    """Return (k, q + 1) what makes working z and the working residual of the centred columns."""
    matrix, q = solution.basis.matrix, solution.basis.q
    return np.column_stack(
        [matrix[:, :q], matrix[:, q:] @ np.append(-solution.population.beta, 1.0)]
    )


def residual_columns(
    solution: Solution, timeline: Timeline, further: np.ndarray, periods: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the loadings and effects of working z, and of y less beta and these effects."""
    basis = solution.basis
    effects = np.zeros((basis.q + 1, len(further) + len(periods)))
    effects[-1] = -basis.y_scale * np.append(further, periods)
    return residual_mix(solution).T @ timeline.table.centred(basis), effects


def _with_a_new_unit(solution: Solution) -> Belief:
    """Return the belief about the fit's units, and last about one that it has not seen."""
    components, population = solution.components, solution.population
    whole = np.eye(solution.basis.q)[None]
    new = (
        population.share[None] @ population.alpha,
        components.theta_covariance(components.share[:, None], whole),
        np.array([population.sigma2 * population.noise.scale]),
    )
    return Belief(*map(np.concatenate, zip(solution.belief(), new, strict=True)))


def _moved_on(
    fit: Model, drift: Drift, timeline: Timeline, further: np.ndarray, places: np.ndarray
) -> Shared:
    """Return the shared effect with the new periods, from the errors of the units' forecasts."""
    belief, spans, y_scale = (
        _with_a_new_unit(fit.solution),
        timeline.spans,
        fit.solution.basis.y_scale,
    )

    def sums(chunk: Chunk) -> np.ndarray:
        firsts, known = chunk.times[chunk.starts[:-1]], chunk.places < fit.n_units
        if len(early := np.flatnonzero(known & (firsts <= drift.ends.last[chunk.places * known]))):
            unit = chunk.places[early[0]]
            last, first = as_times(np.array([drift.ends.last[unit], firsts[early[0]]]), drift.dated)
            raise DataError(
                f"Unit {fit.units.tolist()[unit]!r} has rows up to {fit.time} {last} in the fit, "
                f"and a new one at {first}. Give only later rows, or fit again on all of them."
            )
        rows = np.flatnonzero(np.abs(chunk.one) > 1e-6 * np.abs(chunk.one).max())
        units, one = chunk.places.repeat(np.diff(chunk.starts))[rows], chunk.one[rows]
        z, times = chunk.columns[:-1].take(rows, axis=1) / one, chunk.times[rows]
        level, spread = drift.level_at(units, times, z, belief)
        error = (
            chunk.columns[-1, rows] / one - np.einsum("an,na->n", z, belief.theta[units]) - level
        )
        precision, period = (
            1 / (spread + belief.noise[units] / one**2),
            spans[1].searchsorted(times),
        )
        return np.array(
            [np.bincount(period, each, spans.shape[1]) for each in (error * precision, precision)]
        )

    columns = residual_columns(fit.solution, timeline, further, np.zeros(spans.shape[1]))
    total, precision = np.sum(
        timeline.visit(sums, *columns, np.minimum(places, fit.n_units)), axis=0
    )
    old = drift.shared.spans
    # A period that the fit has, or that overlaps one, stays as it is.
    new = old[1].searchsorted(spans[0]) == old[0].searchsorted(spans[1], "right")
    values, noise = total[new] / precision[new] / y_scale, 1 / precision[new] / y_scale**2
    return drift.shared.extended(spans[:, new], values, noise)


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


def with_rows(fit: Model, summaries: Summaries) -> Model:
    """Return the fit after later rows of its own units, and any rows of new ones."""
    solution, drift, summaries = (
        fit.solution,
        fit.solution.drift,
        absorb_as(summaries, fit.design.formula),
    )
    assert drift is not None
    assert summaries.cells is not None
    moments = summaries.moments(fit.design)
    table, further, unseen = effects_in(summaries, fit.design, solution.further)
    refuse_new_levels(unseen)
    times = as_numbers(np.asarray(summaries.cells.levels[0]), fit.time, drift.dated)
    timeline, places = (
        Timeline.of(table, times, fit.n_units),
        find_units(fit.units, summaries.units),
    )
    n_new = int(np.count_nonzero(is_new := places < 0))
    places[is_new] = fit.n_units + np.arange(n_new)

    shared = _moved_on(fit, drift, timeline, further, places)
    columns = residual_columns(
        solution, timeline, further, shared.at(timeline.spans.mean(axis=0))[0]
    )

    lost = timeline.lost_in_folding(moments, solution.basis, residual_mix(solution))

    def run(belief: Belief | None) -> Drift:
        pairs = zip(drift.ends, Ends.fresh(n_new, solution.basis.q + 1), strict=True)
        ends, gram = Ends(*map(np.concatenate, pairs)), np.pad(drift.gram, ((0, n_new), (0, 0)))
        knots = follow(timeline, columns, places, drift.law, ends, gram, belief)
        gram[places] += lost
        return Drift(drift.law, shared, drift.dated, ends, gram, knots)

    count = summaries.count + np.append(fit.count, np.zeros(n_new, int))[places]
    given = fit.method == "labels"
    labels = np.append(solution.units.labels, np.full(n_new, -1))[places] if given else None
    units = solution.assign(_evidence(fit, run(None).gram[places], count), labels)
    updated = add_units(fit, Sample.summarised(summaries, fit.design), units)
    later = run(belief := updated.solution.belief())
    # Where a unit's line has moved, its earlier drift has moved the other way.
    moved = np.einsum(
        "ma,ma->m", belief.theta[: fit.n_units] - solution.units.theta, drift.ends.state[:, :-1]
    )
    earlier = drift.knots._replace(
        level=drift.knots.level - moved.repeat(np.diff(drift.knots.bounds))
    )
    later = replace(later, knots=earlier.then(later.knots))
    return replace(updated, solution=replace(updated.solution, drift=later))
