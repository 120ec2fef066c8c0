"""The evidence in summaries that have a time: the units' rows, filtered for drift."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from mtl_stream.blas import one_blas_thread
from mtl_stream.drift.columns import Columns
from mtl_stream.drift.filtering import Filtered, filtered
from mtl_stream.drift.search import Found, Search
from mtl_stream.drift.states import Drift, follow
from mtl_stream.drift.timeline import Ends, Timeline
from mtl_stream.errors import ModelError
from mtl_stream.fitting.cautions import about_levels
from mtl_stream.fitting.estimate import Fitted, fit_units
from mtl_stream.fitting.further import LEAST_WILD, FurtherSupplier
from mtl_stream.fitting.inspection import Inspection
from mtl_stream.fitting.levels import ROUGH, Part
from mtl_stream.fitting.members import Grouping, Members
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.supplier import SummarySupplier
from mtl_stream.fitting.wild import Extremes
from mtl_stream.formula.design import Design
from mtl_stream.further.errors import Portion, added_along, with_few_levels
from mtl_stream.further.joint import Joint
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.reml import Known, MixedFit
from mtl_stream.mixture.likelihood import Mixture, posterior
from mtl_stream.model.forecasts import residual_columns, residual_mix
from mtl_stream.model.further import effects_in
from mtl_stream.model.solution import Solution
from mtl_stream.stages import Stages
from mtl_stream.streaming.rows import Fences
from mtl_stream.summaries.moments import Moments
from mtl_stream.summaries.summaries import Summaries

# Periods of more rows take under 1% of the units' drifts, so their first effects are kept.
_FULL_PERIOD = 100
_SLOW = 0.1  # of the data's span. A shorter reach cannot be taken for a unit's level
_SAME_LAW = 1.3  # a law whose numbers are within this factor would not change the search


def supplier_of(
    summaries: Summaries,
    design: Design,
    stages: Stages,
    threads: int,
    read: Callable[[Fences], Summaries] | None = None,
) -> SummarySupplier:
    if summaries.time:
        return TimeSupplier(summaries, design, stages, read, threads)
    if summaries.cells and (design.further or summaries.clustered):
        return FurtherSupplier(summaries, design, stages, read, threads)
    return SummarySupplier(summaries, design, stages, read)


class TimeSupplier(FurtherSupplier):
    """Wild rows and the first effects are found as if nothing drifted."""

    _filtered: Filtered | None = None

    def moments(self) -> Moments:
        return self._filtered.moments if self._filtered else super().moments()

    def _inspect(self, always: bool) -> Inspection:
        if self._filtered is None:
            return super()._inspect(always)
        return Inspection(Extremes(self.moments(), LEAST_WILD), self.gather, always=always)

    def prepare(self, options: FitOptions) -> tuple[Evidence, Known]:
        if options.holdout is not None:
            raise ModelError(
                "holdout cannot go with time. Leave it out, and compare forecasts instead."
            )
        assert self._summaries.cells is not None
        if len(self._summaries.cells.levels[0]) < 3:
            raise ModelError(
                f"{self.sample.time} has fewer than three times, which cannot show drift. Leave "
                "time out, and write it as a category if it matters."
            )
        self._filtered = None
        super().prepare(options)
        assert self.levels.timeline is not None
        self._timeline: Timeline = replace(self.levels.timeline, table=self.levels.table)
        rows, n_rows = self._timeline.sizes[0], self.sample.n_rows
        (evidence, _, weighing), trust = self._prepared, np.zeros(self.sample.n_units)
        trust[self._intact] = weighing.units.trust[self._intact] if weighing else 1.0
        self._trust, self._precision = trust, evidence.weight
        with self.stages.measure("drift"), one_blas_thread():
            solved, self._penalty = self._first_effects()
            search, is_thin = self._new_search(solved), rows.mean() < _FULL_PERIOD
            shared = self._filter(search.in_turn() if is_thin else search.once()).shared
            if is_thin and shared.is_none:  # effects that are not there would only use up rows
                solved[:, self._timeline.periods] = 0.0
                self._filter(self._new_search(solved).once())
        further = max(self.levels.within_leverage - len(rows) / n_rows, 0.0)
        self.levels.within_leverage = further + self._found.used / n_rows
        return self._prepare_filtered()

    def _first_effects(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (k, L) those in each centred column, and the `penalty` for `filtered`.

        Those in y are less what the subgroups' differences put there.
        """
        point, part = self.levels.first
        basis, alpha = part.evidence.basis, point.gls.alpha
        own, rest = np.split(point.solved.effects, [alpha.size])
        v = np.vstack([own.reshape(*alpha.shape, -1).sum(axis=0), rest])
        v[-1] -= (alpha - point.shares.mean(axis=1) @ alpha).ravel() @ own
        back, random = np.linalg.inv(basis.matrix).T, point.system.random.copy()
        random[self._timeline.periods] = False
        root = back @ v[:, random] * basis.y_scale / np.sqrt(point.sigma2)
        return back @ point.user_effects(v), root @ root.T

    def _new_search(self, solved: np.ndarray) -> Search:
        basis, sigma2 = self.levels.first[1].evidence.basis, self._options.sigma2
        columns = Columns(self._timeline, self.levels.moments, basis, solved, self._trust, sigma2)
        self._search = Search(columns, solved, self._precision)
        return self._search

    def _filter(self, found: Found) -> Filtered:
        self._found, self._filtered = found, filtered(self._search.columns, found, self._penalty)
        return self._filtered

    def _prepare_filtered(self) -> tuple[Evidence, Known]:
        evidence, known = super().prepare(self._options)
        if known.sigma2 and self._options.sigma2 is None:  # the effects shrank its residuals
            known = replace(known, sigma2=known.sigma2 / (1 - self.levels.within_leverage))
        self._prepared = evidence, known, self._prepared[2]
        return evidence, known

    def _fit(self, part: Part, tolerance: float | None = None) -> tuple[MixedFit, Joint]:
        fitted, point = super()._fit(part, ROUGH)
        point = self.levels.with_periods(part, point, self.levels.first[0].roots[-1])
        self.levels.first = point, part
        return fitted, point

    def _less_effects(self) -> Moments:
        """Filter again with the latest further effects. The law and the periods' effects stay."""
        (solved, self._penalty), periods = self._first_effects(), self._timeline.periods
        solved[:, periods] = self._found.solved[:, periods]
        self._new_search(solved)
        self._filter(self._found._replace(solved=solved))
        return self._inspect(always=False).moments

    def improve(self, grouping: Grouping) -> tuple[Evidence, Known] | None:
        return self._with_new_law(grouping) or (
            super().improve(grouping) if self.sample.design.further else None
        )

    def _with_new_law(self, grouping: Grouping) -> tuple[Evidence, Known] | None:
        """Estimate the law again: with one subgroup, slow drift can stand in for real gaps."""
        assert self._filtered is not None
        old = self._filtered.law
        is_slow = old.ratio and old.reach > _SLOW * np.ptp(self._timeline.times)
        if not (is_slow and isinstance(grouping, Mixture) and grouping.n_subgroups > 1):
            return None
        with self.stages.measure("drift"):
            membership = posterior(self._prepared[0].forms, grouping).membership
            law = self._search.law(old, membership)
            if law.ratio and np.abs(np.log(np.divide(law, old))).max() < np.log(_SAME_LAW):
                return None
            self._filter(self._found._replace(law=law))
        return self._prepare_filtered()

    def _fitter(  # type: ignore[override]
        self, evidence: Evidence, trusted: Evidence, known: Known, members: Members
    ) -> Fitted:
        sizes = members.membership.shape[0], len(self.levels.first[0].shares)
        if self.sample.design.further and max(sizes) > 1:
            self._point = self._fit(self._part(evidence, members.membership, members.outliers))[1]
            evidence, weighing = self._take_effects(), self._prepared[2]
            trusted = weighing.trusted if weighing else evidence
        assert self._filtered is not None
        fitted = fit_units(evidence, trusted, known, members, self.levels.within_leverage)
        gls, q = fitted.mixed.gls, evidence.forms.q
        back = np.linalg.inv(evidence.basis.matrix[:q, :q])
        common = back @ self._filtered.shift @ back.T
        shift = np.tile(common, (len(gls.alpha),) * 2)
        shift = np.pad(shift, (0, len(gls.beta)))
        portion = Portion(
            fitted.mixed.sigma2 * (shift + evidence.from_prior(gls)), self._filtered.shared.df
        )
        constant, bars = self._of_the_constant(evidence.basis, len(gls.alpha))
        carried = fitted.mixed.sigma2 * common + constant[:q, :q]
        finish = partial(self._with_drift, fitted, [portion, *bars], carried)
        shift += constant / fitted.mixed.sigma2
        # The steps give the estimates of one likelihood, but not its constant.
        return fitted._replace(
            covariance=fitted.covariance + shift, loglik=np.nan, price=np.nan, finish=finish
        )

    def _of_the_constant(self, basis: Basis, n_subgroups: int) -> tuple[np.ndarray, list[Portion]]:
        """Return (D, D) what further effects add to the intercept's error, and each bar's part.

        The periods take the constant out of those effects, so no column of the filter holds it.
        """
        (point, part), up = self.levels.first, basis.one_higher(n_subgroups)
        if not (self.sample.design.further and up.any()):
            return np.zeros((len(up),) * 2), []
        point = self.levels.with_periods(part, point, np.zeros((1, 1)))
        added, bars = added_along(point, part.evidence.basis.one_higher(n_subgroups))
        along = np.outer(up, up)
        return added * along, [Portion(variance * along, df) for variance, df in bars]

    def _with_drift(
        self,
        fitted: Fitted,
        portions: list[Portion],
        carried: np.ndarray,
        noise: np.ndarray,
        solution: Solution,
    ) -> Solution:
        """`carried` (q, q) is what the effects add to the covariance of every theta."""
        assert self._filtered is not None
        assert self._summaries.cells is not None
        solution, basis, levels = fitted.finish(noise, solution), solution.basis, self.levels
        kinds = {
            name: getattr(solution.population, name) for name in ("errors", "model", "clustered")
        }
        solution = solution.with_errors(
            **{
                name: with_few_levels(each, portions, basis, grow=False)
                for name, each in kinds.items()
            }
        ).given_the_effects(fitted.mixed.gls)

        (_, law, shared, effects, _), timeline = self._filtered, self._timeline
        levels.values = np.append(-basis.beta(solution.population.beta), 1.0) @ effects
        further, periods = np.split(levels.values, [timeline.periods.start])
        shared, (point, part) = replace(shared, values=periods), levels.first
        n_units, r = self.sample.n_units, basis.q + 1
        solution = replace(
            solution,
            units=replace(solution.units, carried=np.tile(carried, (n_units, 1, 1))),
            further=levels.record(point, part.evidence.basis.y_scale, point.sigma2),
        )
        if (averaged := self.with_rivals(solution, solution)) is not solution:
            solution = averaged
            further = effects_in(self._summaries, self.sample.design, solution.further)[1]
        ends = Ends.fresh(n_units, r)
        gram = timeline.lost_in_folding(levels.moments, basis, residual_mix(solution))
        columns = residual_columns(solution, timeline, further, shared.known[0])
        knots = follow(timeline, columns, np.arange(n_units), law, ends, gram, solution.belief())
        dated = self._summaries.cells.levels[0].dtype.kind == "M"
        return replace(solution, drift=Drift(law, shared, dated, ends, gram, knots))

    def cautions(self, solution: Solution) -> list[str]:
        weighing = self._prepared[2]
        trust = weighing.units.trust if weighing else np.ones(self.sample.n_units)
        return [*self._cautions, *about_levels(self.sample.design, super().moments(), trust)]
