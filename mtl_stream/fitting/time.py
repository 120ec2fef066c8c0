"""The evidence in summaries that have a time: the units' rows, filtered for drift."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from mtl_stream.drift.filtering import Filter, Filtered
from mtl_stream.drift.states import Drift, follow
from mtl_stream.drift.timeline import FULL_PERIOD, Ends, Law, Timeline
from mtl_stream.errors import ModelError
from mtl_stream.fitting.cautions import about_levels
from mtl_stream.fitting.estimate import Fitted, fit_units
from mtl_stream.fitting.further import LEAST_WILD, FurtherSupplier
from mtl_stream.fitting.inspection import Inspection
from mtl_stream.fitting.members import Grouping, Members
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.supplier import SummarySupplier
from mtl_stream.fitting.wild import Extremes
from mtl_stream.formula.design import Design
from mtl_stream.further.errors import Portion, with_few_levels
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.reml import Known
from mtl_stream.mixture.likelihood import Mixture, posterior
from mtl_stream.model.forecasts import residual_columns, residual_mix
from mtl_stream.model.solution import Solution
from mtl_stream.stages import Stages
from mtl_stream.streaming.rows import Fences
from mtl_stream.summaries.moments import Moments
from mtl_stream.summaries.summaries import Summaries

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
        (point, part), weighing = self.levels.first, self._prepared[2]
        trust, self._precision = np.zeros(self.sample.n_units), self._prepared[0].weight
        trust[self._intact] = weighing.units.trust[self._intact] if weighing else 1.0
        assert self.levels.timeline is not None
        self._timeline: Timeline = replace(self.levels.timeline, table=self.levels.table)

        basis, v = part.evidence.basis, point.solved.effects
        back, random = np.linalg.inv(basis.matrix).T, point.system.random.copy()
        random[self.levels.table.ends[-2] :] = False
        root = back @ v[:, random] * basis.y_scale / np.sqrt(point.sigma2)
        solved, moments = back @ point.user_effects(v), self.levels.moments

        def filtered() -> tuple[Evidence, Known]:
            with self.stages.measure("drift"):
                self._filter = Filter(
                    self._timeline, moments, basis, solved, root @ root.T, trust, options.sigma2
                )
                law = self._filter.fit_law(self._precision, np.ones((1, len(trust))))
            return self._apply(law)

        prepared = filtered()
        assert self._filtered is not None
        if self._filtered.shared.is_none and self._timeline.sizes[0].mean() < FULL_PERIOD:
            # The effects of such small periods only mix the units' drifts.
            self.levels.within_leverage -= self._timeline.sizes.shape[1] / self.sample.n_rows
            self.levels.within_leverage = max(self.levels.within_leverage, 0.0)
            solved[:, self.levels.table.ends[-2] :] = 0.0
            return filtered()
        return prepared

    def _apply(self, law: Law) -> tuple[Evidence, Known]:
        with self.stages.measure("drift"):
            self._filtered = self._filter.apply(law)
        evidence, known = super().prepare(self._options)
        if known.sigma2 and self._options.sigma2 is None:  # the effects shrank its residuals
            known = replace(known, sigma2=known.sigma2 / (1 - self.levels.within_leverage))
        self._prepared = evidence, known, self._prepared[2]
        return evidence, known

    def improve(self, grouping: Grouping) -> tuple[Evidence, Known] | None:
        """Estimate the law again: with one subgroup, slow drift can stand in for real gaps."""
        assert self._filtered is not None
        old = self._filtered.law
        is_slow = old.ratio and old.reach > _SLOW * np.ptp(self._timeline.times)
        if not (is_slow and isinstance(grouping, Mixture) and grouping.n_subgroups > 1):
            return None
        with self.stages.measure("drift"):
            membership = posterior(self._prepared[0].forms, grouping).membership
            law = self._filter.fit_law(self._precision, membership, old)
        changes = np.array(law) / old
        return (
            self._apply(law) if max(changes.max(), 1 / (changes.min() + 1e-9)) > _SAME_LAW else None
        )

    def _fitter(  # type: ignore[override]
        self, evidence: Evidence, trusted: Evidence, known: Known, members: Members
    ) -> Fitted:
        assert self._filtered is not None
        fitted = fit_units(evidence, trusted, known, members, self.levels.within_leverage)
        gls, back = (
            fitted.mixed.gls,
            np.linalg.inv(evidence.basis.matrix[: evidence.forms.q, : evidence.forms.q]),
        )
        shift = np.tile(back @ self._filtered.shift @ back.T, (len(gls.alpha),) * 2)
        shift = np.pad(shift, (0, len(gls.beta)))
        portion = Portion(
            fitted.mixed.sigma2 * (shift + evidence.from_prior(gls)), self._filtered.shared.df
        )
        finish = partial(self._with_drift, fitted, portion)
        # The steps give the estimates of one likelihood, but not its constant.
        return fitted._replace(
            covariance=fitted.covariance + shift, loglik=np.nan, price=np.nan, finish=finish
        )

    def _with_drift(
        self, fitted: Fitted, portion: Portion, noise: np.ndarray, solution: Solution
    ) -> Solution:
        assert self._filtered is not None
        assert self._summaries.cells is not None
        solution, basis, levels = fitted.finish(noise, solution), solution.basis, self.levels
        kinds = {
            name: getattr(solution.population, name) for name in ("errors", "model", "clustered")
        }
        solution = solution.with_errors(
            **{
                name: with_few_levels(each, [portion], basis, grow=False)
                for name, each in kinds.items()
            }
        ).given_the_effects(fitted.mixed.gls)

        (_, law, shared, effects, _), timeline = self._filtered, self._timeline
        levels.values = np.append(-basis.beta(solution.population.beta), 1.0) @ effects
        further, periods = np.split(levels.values, [levels.table.ends[-2]])
        shared, (point, part) = replace(shared, values=periods), levels.first
        n_units, r = self.sample.n_units, basis.q + 1
        ends = Ends.fresh(n_units, r)
        gram = timeline.lost_in_folding(levels.moments, basis, residual_mix(solution))
        columns = residual_columns(solution, timeline, further, shared.known[0])
        knots = follow(timeline, columns, np.arange(n_units), law, ends, gram, solution.belief())
        dated = self._summaries.cells.levels[0].dtype.kind == "M"
        return replace(
            solution,
            further=levels.record(point, part.evidence.basis.y_scale, point.sigma2),
            drift=Drift(law, shared, dated, ends, gram, knots),
        )

    def cautions(self, solution: Solution) -> list[str]:
        weighing = self._prepared[2]
        trust = weighing.units.trust if weighing else np.ones(self.sample.n_units)
        return [*self._cautions, *about_levels(self.sample.design, super().moments(), trust)]
