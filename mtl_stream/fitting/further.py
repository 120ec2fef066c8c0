"""The evidence in summaries that have cells: the units', less the effects of further factors."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from mtl_stream.errors import ModelError
from mtl_stream.fitting.contrasts import about_contrasts, of_levels
from mtl_stream.fitting.estimate import Fitted, estimate
from mtl_stream.fitting.given import known_components
from mtl_stream.fitting.inspection import Inspection, drop_wild_rows
from mtl_stream.fitting.levels import ROUGH, Levels, Part
from mtl_stream.fitting.members import Grouping, Members, Purpose
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.rivals import Rivals
from mtl_stream.fitting.supplier import SummarySupplier, naming_confounded
from mtl_stream.formula.design import Aliases, Design
from mtl_stream.further import errors
from mtl_stream.further.joint import Joint, SpannedError
from mtl_stream.mixed.basis import Basis, change_of
from mtl_stream.mixed.evidence import Evidence, gather_evidence
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import Membership, dense
from mtl_stream.mixed.reml import Known, MixedFit, fit_mixed
from mtl_stream.mixed.sandwich import Sandwich
from mtl_stream.mixture.likelihood import Mixture, posterior
from mtl_stream.mixture.refined import polish
from mtl_stream.model.solution import Solution
from mtl_stream.stages import Stages
from mtl_stream.streaming.rows import Fences
from mtl_stream.summaries.census import Census
from mtl_stream.summaries.moments import Moments
from mtl_stream.summaries.summaries import Summaries

# Mean squared moves of the units' estimates, in their own deviations: at which the effects have
# settled for one mixture, and past which the search is made again.
_SETTLED, _MOVED = 1e-3, 1e-2
_MOST_ROUNDS = 10  # they only prepare a search; the joint fit that follows is exact
# Until the effects are known they pass for noise, so only values this far out are doubted.
LEAST_WILD = 1000.0
_BY_ROUNDING = (
    "has an effect that is lost to rounding beside those of the periods or levels. A few rows "
    "outweigh all the rest, as counts in the billions do beside small ones. Check those rows, or "
    "model the logarithm of such counts."
)


def _some(moments: Moments, units: np.ndarray) -> Moments:
    return moments if len(units) == len(moments.count) else moments.take(units)


class FurtherSupplier(SummarySupplier):
    """The search takes the effects as known. The estimates and their errors do not."""

    def __init__(
        self,
        summaries: Summaries,
        design: Design,
        stages: Stages,
        read: Callable[[Fences], Summaries] | None,
        threads: int,
    ) -> None:
        super().__init__(summaries, design, stages, read)
        self._threads, self._options = threads, FitOptions()
        self._net: Moments | None = None

    def reread(self, fences: Fences) -> Census:
        self._net = None
        return super().reread(fences)

    def drop(self, aliases: Aliases) -> None:
        self._net = None
        super().drop(aliases)

    def prepare(self, options: FitOptions) -> tuple[Evidence, Known]:
        self._options = options
        return super().prepare(options)

    def moments(self) -> Moments:
        if self._net is None:
            design, options = self.sample.design, self._options
            self.levels = levels = Levels(self._summaries, design, self._threads)
            units, evidence = self._trusted(levels.moments)
            part = Part(units, evidence, np.ones((1, len(units))), np.zeros(len(units), bool))
            known = known_components(evidence, options.psi, options.sigma2, design.correlated)
            with naming_confounded(evidence, _BY_ROUNDING):
                levels.begin(part, known)
            self._net = self._repaired = levels.net()
            self._intact = np.arange(len(self._net.count))
        return self._net

    def both_ways(self, members: Members) -> tuple[Solution, Solution]:
        """Return the solution for these members, and that with its effects taken as known."""
        joint = estimate(*self._prepared, members, self._fitter).finished()
        return joint, estimate(*self._prepared, members).finished()

    def own_pull(self, basis: Basis) -> np.ndarray:
        """Return (q, M) that of the latest fit, in the user's terms."""
        return basis.jacobian[: basis.q, : basis.q] @ self._point.own_pull()

    def rivals_across_valleys(self, membership: Membership) -> Rivals | None:
        """Return those of the latest fit, which had this `membership` of components.

        Only subgroups count. Effects that jumped between any components would dig valleys.
        """
        if self.levels.nest(self._intact) is None:
            return None
        (evidence, known, _), pull = self._prepared, self._point.own_pull()

        def fitted(forms: Forms, membership: Membership) -> Mixture:
            return Mixture.of(fit_mixed(forms, membership, known, tolerance=ROUGH), membership)

        forms = evidence.forms.moved(self._intact, pull)
        members = Members.of(forms, fitted(forms, membership), Purpose(most=forms.n_units))
        return self._rivals(fitted(evidence.forms, members.membership), members.outliers)

    def _rivals(self, mixture: Mixture, outliers: np.ndarray) -> Rivals | None:
        """Return those of the latest fit, whose subgroups are `mixture`, if it can have any."""
        evidence = self._prepared[0]
        basis, units = evidence.basis, self._intact[~outliers[self._intact]]
        if mixture.n_subgroups == 1 or not 0 <= basis.intercept < basis.q:
            return None
        if (nest := self.levels.nest(units)) is None:
            return None
        effects = self.levels.record(self._point, basis.y_scale, self._point.sigma2)[nest.number]
        return Rivals(nest, effects, evidence, mixture)

    def with_rivals(self, solution: Solution, latest: Solution) -> Solution:
        """Add the rivals of the `latest` fit to `solution`, which may be in another basis."""
        mixture, units = latest.population.as_mixture(), solution.units
        if units.probabilities is None or not (rivals := self._rivals(mixture, units.outlying)):
            return solution
        portion = errors.random_portions(self._point)[rivals.nest.number].covariance
        return rivals.averaged(
            solution, change_of(latest.basis, solution.basis).covariance(portion)
        )

    def _trusted(self, moments: Moments) -> tuple[np.ndarray, Evidence]:
        """Return the units whose cells can be used, with wild ones too light to move an effect."""
        if not self._options.inspects:
            return np.arange(len(moments.count)), gather_evidence(moments)
        found = Inspection.of(moments, LEAST_WILD)
        units = np.flatnonzero(found.intact)
        if (found.trust == 1).all() and found.intact.all():
            return units, found.evidence
        return units, gather_evidence(_some(moments, units)).reweigh(
            found.trust[units], whiten=True
        )

    def _drop_wild(self, found: Inspection) -> list[str] | None:
        return drop_wild_rows(found, self.sample, self.reread, measured=self.levels.moments)

    def _inspect(self, always: bool) -> Inspection:
        found = super()._inspect(always)
        self._repaired, self._intact = found.moments, np.flatnonzero(found.intact)
        return found

    def _part(self, like: Evidence, membership: Membership, outliers: np.ndarray) -> Part:
        units = self._intact
        evidence = gather_evidence(_some(self.levels.moments, units), like.basis)
        return Part(
            units,
            evidence.reweigh(like.weight[units]),
            dense(membership)[:, units],
            outliers[units],
        )

    def _fit(self, part: Part, tolerance: float | None = None) -> tuple[MixedFit, Joint]:
        evidence, known, _ = self._prepared
        forms = (
            evidence.forms
            if len(part.units) == len(evidence.count)
            else evidence.forms.take(part.units)
        )
        forms = replace(forms, rows=forms.rows * ~part.outliers)
        start = fit_mixed(forms, part.membership, known, tolerance=ROUGH / 100).factor
        if known.sigma2 and self._options.sigma2 is None:  # the effects shrank its residuals
            known = replace(known, sigma2=known.sigma2 / (1 - self.levels.within_leverage))
        try:
            return self.levels.fit(part, start, known, tolerance)
        except SpannedError:
            raise ModelError(
                "The subgroups are the levels of an absorbed category, so their effects cannot be "
                "told apart. Drop the category from the formula, or make it a random effect."
            ) from None

    def _less_effects(self) -> Moments:
        repaired = self._repaired
        self._net = self._repaired = net = self.levels.net()
        if len(self._intact) < len(net.count):
            mean, cross = repaired.mean.copy(), repaired.cross.copy()
            mean[self._intact], cross[self._intact] = (
                net.mean[self._intact],
                net.cross[self._intact],
            )
            self._repaired = replace(net, mean=mean, cross=cross)
        return self._repaired

    def _take_effects(self) -> Evidence:
        """Make the prepared evidence that of the latest effects, with the same weights."""
        old, known, weighing = self._prepared
        plain = gather_evidence(self._less_effects(), old.basis)
        evidence = plain.reweigh(old.weight)
        if weighing:
            same = weighing.trusted is old
            weighing = weighing._replace(
                trusted=evidence if same else plain.reweigh(weighing.trusted.weight)
            )
        self._prepared = evidence, known, weighing
        return evidence

    def improve(self, grouping: Grouping) -> tuple[Evidence, Known] | None:
        """Alternate between the mixture and the effects, which were first those of one subgroup.

        The mixture sees each unit less the effects that the other units give. Those that it helped
        to estimate would draw it towards its component, and so dig valleys in any population.
        """
        if not (self.levels.matters and isinstance(grouping, Mixture) and grouping.n_subgroups > 1):
            return None
        first, known, _ = self._prepared
        evidence, none = first, np.zeros(len(first.count), bool)
        with self.stages.measure("variance components"):
            for _ in range(_MOST_ROUNDS):
                membership = posterior(evidence.forms, grouping).membership
                fitted, self._point = self._fit(self._part(evidence, membership, none), ROUGH)
                last, evidence = evidence, self._take_effects()
                forms = evidence.forms.moved(self._intact, self._point.own_pull())
                if rivals := self.rivals_across_valleys(membership):
                    forms = rivals.jumped(forms)
                evidence = replace(evidence, forms=forms)
                if _moved(last, evidence, fitted) < _SETTLED:
                    break
                grouping = polish(evidence.forms, known, grouping)[0]
        self._prepared = evidence, known, self._prepared[2]
        return (evidence, known) if _moved(first, evidence, fitted) > _MOVED else None

    def _fitter(  # type: ignore[override]
        self, evidence: Evidence, trusted: Evidence, known: Known, members: Members
    ) -> Fitted:
        part = self._part(evidence, members.membership, members.outliers)
        mixed, point = self._fit(part)
        loglik = mixed.loglik(evidence.basis, point.forms.n_rows, part.evidence.log_weight)
        self.price = price = point.price(evidence.basis.y_scale)
        if trusted is not evidence:  # see `fit_units`
            part = self._part(trusted, members.membership, members.outliers)
            point = self.levels.solve(
                part, mixed.factor, replace(known, sigma2=mixed.sigma2), point.start, None
            )
            mixed = replace(mixed, gls=point.gls)
        self._point, finish = point, partial(self._finish, part, point)
        net = self._take_effects()
        if members.found and (seen := members.mixture):  # its deviance is of the search's forms
            own = replace(seen, factor=mixed.factor) if members.is_plain else seen
            price += posterior(net.forms, own).deviance - posterior(evidence.forms, seen).deviance
        return Fitted(mixed, net, errors.covariance(point), loglik, finish, price)

    def _about_contrasts(self, solution: Solution) -> list[str]:
        x = slice(solution.basis.q, -1)
        found = self.about_bars(solution, lambda number: self._point.table.level_means(number, x))
        return super()._about_contrasts(solution) + found

    def about_bars(self, solution: Solution, means: Callable[[int], np.ndarray]) -> list[str]:
        """Return the findings about further bars. `means` gives one's (p, levels) means of x."""
        design = self.sample.design
        contrasts = [
            of_levels(self._point, number, part, means(number))
            for number, part in enumerate(design.parsed.further)
            if part.random and () in part.terms and design.common
        ]
        return about_contrasts(design, solution, contrasts)

    def _finish(self, part: Part, point: Joint, noise: np.ndarray, solution: Solution) -> Solution:
        basis, sigma2, levels = solution.basis, point.sigma2, self.levels
        model, q = solution.population.model, basis.q
        # The errors of beta are those of a regression on what the effects leave of x.
        effects = np.linalg.solve(basis.matrix[q:, q:].T, point.user_effects(point.effects))
        net = point.table.net(_some(levels.moments, part.units), effects)
        evidence = gather_evidence(net, basis).reweigh(part.evidence.weight).without(part.outliers)
        sandwich = Sandwich(
            evidence,
            point.factor,
            point.gls,
            part.membership,
            noise[:, part.units],
            errors.beyond(point),
        )
        kinds = dict(zip(("clustered", "errors"), sandwich.errors(sigma2, model), strict=True))
        portions = list(errors.random_portions(point).values())
        kinds = {
            name: errors.with_few_levels(each, portions, basis, grow=name != "model")
            for name, each in (kinds | {"model": model}).items()
        }
        if levels.clusters:
            added = model.covariance - sigma2 * errors.covariance(point)
            kinds["errors"] = errors.clustered_by(point, levels.clusters, added)
        solution = solution.with_errors(**kinds).given_the_effects(point.gls)
        carried = np.zeros_like(solution.units.borrowed)
        carried[part.units] = sigma2 * point.theta_spread()
        solution = replace(
            solution,
            units=replace(solution.units, carried=carried),
            further=levels.record(point, basis.y_scale, sigma2),
        )
        return self.with_rivals(solution, solution)


def _moved(old: Evidence, new: Evidence, fitted: MixedFit) -> float:
    gaps = (new.forms.whiten(fitted.factor) - old.forms.whiten(fitted.factor))[:, -1]
    return float(np.sum(gaps**2) / gaps.shape[1] / fitted.sigma2)
