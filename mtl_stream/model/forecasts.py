"""How far other rows lie from what a fit with a time expects of them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_stream.columns.matching import find_units
from mtl_stream.drift.shared import Shared
from mtl_stream.drift.states import Belief
from mtl_stream.drift.timeline import Chunk, Timeline
from mtl_stream.model.further import effects_in
from mtl_stream.model.record import Model
from mtl_stream.model.solution import Solution
from mtl_stream.model.times import as_numbers
from mtl_stream.summaries.absorbing import absorb_as
from mtl_stream.summaries.summaries import Summaries

_WILD = 1000.0  # a squared error of more usual variances than this is doubted, as in a fit
_WEIGHTLESS = 1e-6  # of the largest root of a weight. Folding leaves less than this as rounding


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


class Misses(NamedTuple):
    """Of a chunk's n rows, in working coordinates. Each is multiplied by the row's `one`."""

    units: np.ndarray  # their places in the fit, or the number of its units
    error: np.ndarray
    variance: np.ndarray  # of that, given the shared effect
    trust: np.ndarray  # 1, unless the error is wild


class OtherRows:
    """Summaries with the fit's time, in the fit's terms."""

    def __init__(self, fit: Model, summaries: Summaries) -> None:
        solution, summaries = fit.solution, absorb_as(summaries, fit.design.formula)
        assert solution.drift is not None
        assert summaries.cells is not None
        self._solution, self.drift, self.summaries = solution, solution.drift, summaries
        self.moments, self.belief = summaries.moments(fit.design), _with_a_new_unit(solution)
        table, self._further, self.unseen = effects_in(summaries, fit.design, solution.further)
        times = as_numbers(np.asarray(summaries.cells.levels[0]), fit.time, self.drift.dated)
        self.timeline = Timeline.of(table, times)
        self.places = find_units(fit.units, summaries.units)
        self.places[self.places < 0] = fit.n_units + np.arange(np.count_nonzero(self.places < 0))
        self.lost = self.timeline.lost_in_folding(
            self.moments, solution.basis, residual_mix(solution)
        )
        self._line = np.einsum("maa->m", self.belief.covariance)

    def columns(self, periods: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what `Timeline.visit` needs for z and the residual, less these shared effects."""
        return residual_columns(self._solution, self.timeline, self._further, periods)

    def periods(self, shared: Shared) -> np.ndarray:
        """Return (2, T) the mean and the variance of the shared effect in the rows' periods."""
        return shared.at(self.timeline.spans.mean(axis=0))

    def misses(self, chunk: Chunk, doubt: np.ndarray | float = 0.0) -> Misses:
        """`doubt` is the variance of the shared effect that was taken out of each row."""
        belief, one = self.belief, chunk.one
        units = np.minimum(chunk.places, len(belief.noise) - 1).repeat(np.diff(chunk.starts))
        # A cell's later rows may have been folded to no weight, and so have no drift.
        z = chunk.columns[:-1] / np.where(
            np.abs(one) > _WEIGHTLESS * np.abs(one).max(), one, np.inf
        )
        level, spread = self.drift.level_at(units, chunk.times, z, belief)
        line = np.einsum("an,na->n", chunk.columns[:-1], belief.theta[units])
        error, noise = chunk.columns[-1] - line - one * level, belief.noise[units]
        # Neither a wild z nor a quiet past may set the scale.
        noisy = np.maximum(noise, belief.noise[-1])
        usual = noisy + one**2 * (self._line[units] + self.drift.law.ratio * noisy + doubt)
        trust = (_WILD * usual / np.maximum(error**2, _WILD * usual)) ** 2
        return Misses(units, error, noise + one**2 * spread, trust)


def score(fit: Model, summaries: Summaries) -> pd.Series:
    """The shared effect ties the rows together, so their densities do not add up."""
    rows, y_scale = OtherRows(fit, summaries), fit.solution.basis.y_scale
    timeline = rows.timeline
    shared = y_scale * rows.drift.shared.at(timeline.times)[0]

    def squares(chunk: Chunk) -> float:
        effect = chunk.one * shared[timeline.times.searchsorted(chunk.times)]
        return float(np.sum((rows.misses(chunk).error - effect) ** 2))

    columns = rows.columns(np.zeros(timeline.spans.shape[1]))
    total = sum(timeline.visit(squares, *columns, rows.places))
    theta = rows.belief.theta[np.minimum(rows.places, fit.n_units)]
    mix = np.column_stack([-theta, np.ones(len(theta))])
    first, second = np.triu_indices(mix.shape[1])
    total += np.sum(rows.lost * mix[:, first] * mix[:, second] * (1 + (first != second)))
    rmse = np.sqrt(total / rows.moments.weight.sum()) / y_scale
    return pd.Series({"rmse": rmse, "log_density": np.nan})
