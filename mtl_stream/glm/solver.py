"""From the first pass to a solution: one subgroup, then the candidates, then the chosen one.

Where binomial or Poisson rows vary more than their family allows, subgroups are sought on the
likelihood divided by that dispersion, or the excess would pass for differences between units. The
estimates for the subgroups found are always those of the family's own likelihood.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeGuard

import numpy as np

from mtl_stream.families import GAUSSIAN
from mtl_stream.fitting.estimate import Fitted, estimate, with_features
from mtl_stream.fitting.given import known_components
from mtl_stream.fitting.members import Grouping, Members, Purpose
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.supplier import arrange, check_grouping
from mtl_stream.fusion.candidates import Candidates
from mtl_stream.glm.climber import Climber, Optimum
from mtl_stream.glm.estimates import Estimates
from mtl_stream.glm.integral import Integral, Pairs
from mtl_stream.glm.objective import Frame, Objective, Point
from mtl_stream.glm.panel import Panel
from mtl_stream.glm.passes import First, Passes
from mtl_stream.glm.placing import components_of, first_centre, posterior_effects
from mtl_stream.glm.sampled import are_many
from mtl_stream.glm.scoring import Scorer
from mtl_stream.glm.starts import first_estimates, first_phi, start_given
from mtl_stream.glm.uncertainty import pearson, with_errors
from mtl_stream.mixed.basis import Basis, square_root
from mtl_stream.mixed.evidence import Evidence, gather_evidence
from mtl_stream.mixed.gls import solve_gls
from mtl_stream.mixed.reml import Known, MixedFit, first_guess
from mtl_stream.mixed.sandwich import Sandwich
from mtl_stream.mixture.likelihood import Mixture, Posterior
from mtl_stream.model.solution import Solution

# An outlier's prior variance, in those of a usual unit's estimate. One with a single outcome would
# run off under a wider one.
_FREE = 1e3
_SINGULAR = 1e-6  # the share of a unit's variance that Psi gives in a direction where it is zero


class Settled(NamedTuple):
    solution: Solution
    evidence: Evidence  # of the working response there
    dispersion: np.ndarray  # by family code
    separated: list[str]  # terms
    unconverged: str


class Solver:
    """Fits one subgroup. Its working response is the `evidence` that the search proposes from.

    That has a basis of its own, unless it is to be `like` other evidence.
    """

    def __init__(
        self, passes: Passes, first: First, options: FitOptions, like: Basis | None = None
    ) -> None:
        assert passes.model.design is not None
        self._options, self._constant = options, first.constant
        self._passes, design, family = passes, passes.model.design, passes.model.family
        self._grouping = options.grouping(design)
        phi = first_phi(first.plain.moments(design), family)
        moments, trust = (
            first.working.moments(design),
            np.where(family == GAUSSIAN, 1 / phi[GAUSSIAN], 1.0),
        )
        if linear := GAUSSIAN in family:  # the first pass took their variance for 1
            moments = replace(
                moments, weight=moments.weight * trust, cross=moments.cross * trust[:, None]
            )
        rough = gather_evidence(moments)
        basis, known = rough.basis, self._known(rough)
        root = None if known.root is None else basis.jacobian[: basis.q, : basis.q] @ known.root
        frame = Frame.of(basis, moments, root, phi, linear=linear)
        self._frame = frame = replace(frame, shifts=passes.model.shifts)

        factor = first_guess(rough.forms, replace(known, sigma2=None))[0]
        start = first_estimates(rough, frame, factor)
        self._climber = climber = Climber(
            passes, first_centre(moments, rough.forms, basis, start.working(basis), phi)
        )
        many, searches = (
            are_many(rough.forms.n_units),
            options.labels is None and options.n_subgroups != 1,
        )
        whole = climber.problem(Pairs.given(np.ones((1, rough.forms.n_units))))
        objective = Objective(whole, frame, climber.warm(frame, start) if many else start)
        self._pooled = pooled = climber.fit(objective, rough=many and searches).point
        self.evidence, self._nominal = gather_evidence(pooled.moments, like), pooled
        self._excess = pearson(pooled.integral, self.evidence, first.proportions)
        self._tempered = searches and self._excess.max() > 1
        if self._tempered:
            objective = Objective(
                climber.problem(whole.pairs, 1 / self._excess), frame, pooled.estimates
            )
            self._pooled = climber.fit(objective, rough=many).point
            self.evidence = gather_evidence(self._pooled.moments, like)
        self.known = self._known(self.evidence)

    @property
    def panel(self) -> Panel:
        return self._climber.panel

    @property
    def nominal(self) -> Point:
        """The fit of one subgroup, on the family's own likelihood."""
        return self._nominal.objective.best

    def _known(self, evidence: Evidence) -> Known:
        return replace(known_components(evidence, self._options.psi, 1.0), restricted=False)

    def rescore(self, found: Candidates[Grouping]) -> Candidates[Grouping]:
        """Return the mixtures near those `found`, scored on the marginal likelihood.

        Certain labels have no such likelihood. A mixture in a view only gets its score.
        """
        proposals = {
            size: each for size, each in found.groupings.items() if isinstance(each, Mixture)
        }
        tied = np.flatnonzero(~self._grouping).tolist()
        if not proposals or (tied and self._options.fixes_the_number):
            return found
        limits = self._options.limits(self.evidence.forms.n_units)
        if self._options.fixes_the_number:
            limits = replace(limits, most=max(proposals))
        scorer = Scorer(self.evidence, self.known, limits, self._pooled.objective, tied)
        scorer.run(proposals, found.criterion)
        if tied:
            scores = {size: each for size, each in scorer.criterion.items() if size in proposals}
            return replace(
                found, groupings={size: proposals[size] for size in scores}, criterion=scores
            )
        self._scored, basis = scorer.objectives, self.evidence.basis
        mixtures = {size: each.best.estimates.working(basis) for size, each in self._scored.items()}
        return replace(found, groupings=mixtures, criterion=scorer.criterion)

    def arrange(self, grouping: Grouping, purpose: Purpose) -> tuple[Members, Optimum | None, str]:
        """Return the members, and the optimum of their mixture if it has several components."""
        forms = self.evidence.forms
        if not _is_whole(grouping) or grouping.n_subgroups == 1:
            members, unconverged = arrange(forms, self.known, grouping, purpose)
            return members, None, unconverged
        check_grouping(forms, grouping)
        found = self._climber.fit(self._scored[grouping.n_subgroups])
        nothing = np.zeros(forms.n_units)  # only Student's tails need a unit's distance
        posterior = Posterior(
            found.integral.membership(), nothing, nothing, -2 * found.integral.loglik
        )
        # Valleys are sought in the forms of one subgroup, which no component has drawn to itself.
        mixture = found.point.estimates.working(self.evidence.basis)
        return Members.of(forms, mixture, purpose, posterior), found, found.unconverged

    def _start(self, members: Members, phi: np.ndarray) -> Estimates:
        """Return where to climb from, for the subgroups of `members`."""
        if members.membership.shape[0] == 1:
            return self._nominal.objective.best.estimates
        if members.is_plain and members.mixture is not None:
            return Estimates.of(members.mixture, self.evidence.basis, phi)
        return start_given(self.evidence, self.known, members.membership, self._frame, phi)

    def _given(self, members: Members, phi: np.ndarray) -> Optimum:
        """Fit the subgroups, given each unit's membership. Outliers have no say."""
        if members.membership.shape[0] == 1 and not members.outliers.any():
            return self._climber.fit(self._nominal.objective)
        whole, inliers = self._climber.problem(Pairs.given(members.membership)), ~members.outliers
        objective = Objective(whole.take(inliers), self._frame, self._start(members, phi))
        return self._climber.fit(objective, None if inliers.all() else (whole, inliers))

    def _loglik(self, members: Members, searched: Optimum | None, given: Optimum) -> float:
        """Return the log-likelihood of the mixture, or of the rows given certain labels."""
        if members.is_described and searched and not self._tempered:
            return searched.integral.loglik
        if members.found is None:
            return given.integral.loglik
        at = replace(given.point.estimates, share=members.membership.mean(axis=1))
        return Integral(
            self._climber.problem(Pairs.every(len(members.labels), len(at.share))), at
        ).loglik

    def settle(self, members: Members, searched: Optimum | None, unconverged: str) -> Settled:
        """Estimate the subgroups that `arrange` gave."""
        basis = self.evidence.basis
        phi = (searched.point if searched else self._pooled).estimates.phi
        point, whole, last = given = self._given(members, phi)
        moments = whole.moments(self._frame.like) if members.outliers.any() else point.moments
        evidence, loose = gather_evidence(moments, basis), point.separated(self._passes.ranges)
        fitter = partial(self._fitted, point, loose)
        solution = estimate(evidence, self.known, None, members, fitter).finished()
        solution = self._with_posteriors(solution, members, whole, evidence)
        loglik = self._loglik(members, searched, given)
        n_alpha, terms = point.estimates.alpha.size, np.array(evidence.terms)
        named = np.append(loose[: basis.q] & (n_alpha == basis.q), loose[n_alpha:])
        return Settled(
            replace(solution, loglik=loglik + self._constant),
            evidence,
            point.estimates.phi * self._excess,
            terms[named].tolist(),
            unconverged or last,
        )

    def _fitted(
        self,
        point: Point,
        loose: np.ndarray,
        evidence: Evidence,
        _: Evidence,
        known: Known,
        members: Members,
    ) -> Fitted:
        """Return the estimates at `point` as a fit of their working response."""
        at, inliers = point.estimates.working(evidence.basis), evidence.without(members.outliers)
        weighted = inliers.forms.weigh(at.factor)
        gls = replace(solve_gls(weighted, members.membership), alpha=at.alpha, beta=at.beta)
        least = np.linalg.eigvalsh(at.factor.T @ weighted.precision.mean(axis=2) @ at.factor)[0]
        singular = bool(known.root is None and least < _SINGULAR)
        mixed = MixedFit(
            gls,
            at.factor,
            at.sigma2,
            point.deviance,
            point.deviance,
            singular,
            True,
            restricted=False,
        )

        def finish(noise: np.ndarray, solution: Solution) -> Solution:
            sandwich = Sandwich(inliers, at.factor, gls, members.membership, noise)
            return with_errors(solution, sandwich, point, inliers.forms, self._excess, loose)

        return Fitted(mixed, evidence, gls.covariance(), point.integral.loglik, finish)

    def _with_posteriors(
        self, solution: Solution, members: Members, integral: Integral, evidence: Evidence
    ) -> Solution:
        """Give the units their posterior means, under the components."""
        subgroups = integral
        if members.is_joined:
            if members.is_described and (mixture := members.mixture) is not None:
                psi = mixture.sigma2 * mixture.factor @ mixture.factor.T
                components = replace(solution.components, alpha=mixture.alpha, psi=psi)
                solution = replace(solution, components=components)
            at = Estimates.of(components_of(solution), solution.basis, integral.estimates.phi)
            integral = Integral(self._climber.problem(Pairs.given(members.within)), at)
            evidence = gather_evidence(integral.moments(self._frame.like), solution.basis)
        effects = posterior_effects(integral, evidence.forms, solution, members.within)
        units, free, theta = solution.units, members.outliers, effects.theta
        if free.any():
            wide = solution.basis.psi(_FREE * np.linalg.pinv(solution.population.precision))
            at = replace(subgroups.estimates, root=square_root(wide))
            theta[free] = at.working_theta(
                Integral(subgroups.problem.take(free), at).theta, solution.basis
            )
        borrowed = np.where(free[:, None, None], units.borrowed, effects.borrowed)
        units = replace(units, theta=theta, borrowed=borrowed)
        return with_features(replace(solution, units=units), members)


def _is_whole(grouping: Grouping) -> TypeGuard[Mixture]:
    return isinstance(grouping, Mixture) and not grouping.view.size
