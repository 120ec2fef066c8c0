"""From one fit of the quadratic forms to the pass that gives better ones."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from mtl_stream.families import BINOMIAL, GAUSSIAN
from mtl_stream.formula.design import Design
from mtl_stream.glm.belief import Belief
from mtl_stream.glm.passes import Passes
from mtl_stream.glm.skew import Probe
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.evidence import Evidence, gather_evidence
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixture.likelihood import Mixture
from mtl_stream.model.solution import Solution
from mtl_stream.summaries.combine import combine
from mtl_stream.summaries.moments import pair_places
from mtl_stream.summaries.summaries import Summaries

# Steps in eta under this are small enough for the iteration to be nearly linear.
ROUGH = 0.15
_MEMORY = 3


@dataclass(frozen=True)
class _Aim:
    """Where a pass linearises."""

    belief: Belief
    shift: np.ndarray  # (M,) added to each unit's eta
    pseudo: np.ndarray  # (M,) pseudo-counts for each row


class Iteration:
    """The forms of the latest pass, and what the next one needs to know of it."""

    def __init__(
        self, passes: Passes, first: Summaries, design: Design, basis: Basis | None
    ) -> None:
        self.passes, self.family = passes, passes.model.family  # (M,) codes
        self.dispersion = np.ones(3)  # by family code; the forms are divided by it
        self._design, self._basis, self.moments = design, basis, first.moments(design)
        self.evidence: Evidence = gather_evidence(self.moments, basis)
        squares = np.diag(pair_places(self.moments.columns[:-1], self.moments.mean.shape[1]))
        squares = np.append(self.moments.cross.sum(axis=0), 0.0)[squares]
        self._deviation = np.sqrt(squares / first.weight.sum())  # (q + p,) within units
        used, q = self.evidence.basis, self.evidence.forms.q
        # (q, q) |z_root @ u| is the root mean square of z'u over the rows.
        self.z_root = np.linalg.inv(used.jacobian[:q, :q] * used.y_scale)
        self.z_root *= np.sqrt(first.n_rows / first.weight.sum())
        self._last: _Aim | None = None
        self._next: _Aim | None = None
        self._history: list[tuple[Belief, np.ndarray]] = []
        self._slack, self._pace, self._summaries = 0.0, 1.0, first

    def hold_basis(self) -> None:
        """Keep the working coordinates from now on, so that a mixture carries over passes."""
        self._basis, self._history, self._pace = self.evidence.basis, [], 1.0

    def damp(self) -> None:
        """Halve the weight that a pass has beside those before it, to end a cycle.

        A unit torn between subgroups, or nearly separated, can draw its form to and fro.
        """
        if self._basis is not None or self.passes.rows.count > 5:  # first steps often overshoot
            self._pace /= 2

    def pearson(self, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
        """Return, by family code, the dispersion that the residuals show, and its noise."""
        basis, units, beta = solution.basis, solution.units, solution.population.beta
        count, weight = self.moments.count, self.moments.weight
        rows = self.evidence.forms.rows
        errors = np.append(-beta, 1.0) @ rows[:, basis.q :] - np.einsum(
            "abm,mb->am", rows[:, : basis.q], units.theta
        )
        squares = self.evidence.within_squares(beta) + (errors**2).sum(axis=0)
        free = count - basis.q + np.einsum("maa->m", units.borrowed)
        free *= 1 - min(len(beta) / free.sum(), 0.5)
        # The square of a Pearson residual has a variance of about 2 + 1 / (its working weight).
        variance = 2 * count + count**2 / weight
        total, free, variance = (
            np.bincount(self.family, part, 3) for part in (squares, free, variance)
        )
        free = np.maximum(free, 1e-9)
        return self.dispersion * total / basis.y_scale**2 / free, np.sqrt(variance) / free

    def aim(self, solution: Solution, *, firth: bool = True) -> float:
        """Prepare to linearise about `solution`; return how far that moves the units' eta."""
        population, units = solution.population, solution.units
        membership = units.within(len(solution.components.alpha))
        covariance = solution.components.theta_covariance(
            membership, units.borrowed, exact_alpha=True
        )
        belief = Belief.of(solution.basis, units.theta, population.beta, covariance)

        # Half an event for each coefficient of a subgroup, as in Firth's correction, shared among
        # the units that lean on it. It keeps a subgroup with one outcome only finite.
        portion = membership.T @ (1 / (membership.sum(axis=1) + 1))
        pseudo = np.einsum("maa->m", units.borrowed) * portion / self.moments.count
        pseudo *= firth and membership.shape[0] > 1
        self._next = _Aim(belief, np.zeros(len(pseudo)), pseudo)
        if self._last is None:
            return np.inf

        columns = self.moments.columns[:-1]
        means = np.where(columns < 0, 1.0, self.moments.mean[:, columns])
        (before, old_variance), (after, variance) = self._last.belief.at(means), belief.at(means)
        before += self._last.shift
        step = after - before
        q, old = belief.theta.shape[1], self._last.belief
        slopes = np.append(
            (belief.theta - old.theta) * self._deviation[:q],
            (belief.beta - old.beta) * self._deviation[q:] * np.sqrt(len(step)),
        )
        moved = float(np.sqrt((step @ step + slopes @ slopes) / len(step)))
        if self._pace < 1:
            return moved
        if moved < 2 * ROUGH:
            self._basis = self.evidence.basis  # beliefs can be blended only about one centre
        if moved < ROUGH and np.array_equal(belief.centre, self._last.belief.centre):
            residual = np.concatenate([step, slopes, (variance - old_variance) / 2])
            self._next = replace(self._next, belief=self._extrapolate(belief, residual))
        else:
            # Newton's step d aims at the mean m + d m', which it reaches only if d is small.
            chance = np.where(self.family == BINOMIAL, expit(before), 0.0)
            aimed = np.maximum(1 + step * (1 - chance), 0.1) / np.maximum(1 - step * chance, 0.1)
            shift = (np.log(aimed) - step) * (self.family != GAUSSIAN)
            self._next, self._history = replace(self._next, shift=shift), []
        return moved

    def _extrapolate(self, belief: Belief, residual: np.ndarray) -> Belief:
        """Blend the last few beliefs so that their residuals cancel (Anderson's acceleration)."""
        if self._history and residual @ (last := self._history[-1][1]) > 0.9 * last @ last:
            self._history = []  # steps that do not shrink have no limit to aim at
        self._history = [*self._history[1 - _MEMORY :], (belief, residual)]
        beliefs, residuals = zip(*self._history, strict=True)
        gram = np.array(residuals) @ np.array(residuals).T
        gram += np.diag(1e-3 * np.diag(gram) + 1e-300)
        weights = np.linalg.solve(gram, np.ones(len(gram)))
        return Belief.blend(beliefs, weights / weights.sum())

    def advance(self, mixture: Mixture | None, dispersion: np.ndarray) -> None:
        """Make the pass that `aim` prepared, and correct its forms for `mixture`."""
        assert self._next is not None
        aim, evidence, earlier = self._next, self.evidence, self._summaries
        self._slack += 2
        probes = []
        if mixture and not mixture.view.size:  # a view says nothing of the free terms
            probes = [Probe(evidence.forms, evidence.basis, mixture, all_units=False)]
        adjustments = np.column_stack([aim.shift, aim.pseudo, dispersion[self.family]])
        summaries, logliks = self.passes.linearise(
            aim.belief, adjustments, self._slack, [probe.alternatives for probe in probes]
        )
        self.dispersion, self._last = dispersion, aim
        self._accept(summaries)
        excess = evidence.forms.excess
        for probe, values in zip(probes, logliks, strict=True):
            excess = probe.corrected(self.evidence.forms, values, dispersion[self.family]).excess
        if self._pace < 1:
            self._accept(
                combine([_scaled(earlier, 1 - self._pace), _scaled(summaries, self._pace)])
            )
            if evidence.forms.excess.size:
                excess = (1 - self._pace) * evidence.forms.excess + self._pace * excess
        self.evidence = replace(self.evidence, forms=replace(self.evidence.forms, excess=excess))

    def _accept(self, summaries: Summaries) -> None:
        self._summaries = replace(summaries, count=self._summaries.count)
        self.moments = self._summaries.moments(self._design)
        self.evidence = gather_evidence(self.moments, self._basis)

    def loglik(self, solution: Solution) -> float:
        """Return the log-likelihood of the mixture, or of the rows given certain labels."""
        forms, mixture = self.evidence.forms, solution.mixture
        if mixture.view.size:
            mixture = solution.population.as_mixture()
        elif solution.units.probabilities is not None:
            return self.logliks([mixture], replace(forms, excess=np.empty((0, 0))))[0]
        others = np.arange(mixture.n_subgroups)[:, None] != solution.units.labels
        certain = replace(mixture, share=np.ones(mixture.n_subgroups))
        return self.logliks([certain], replace(forms, excess=-1e100 * others))[0]

    def logliks(self, mixtures: list[Mixture], forms: Forms | None = None) -> list[float]:
        """Return each mixture's log-likelihood, from one pass over the rows."""
        forms, basis = forms or self.evidence.forms, self.evidence.basis
        # The bound falls short by at most about 1 / (12 w) for a unit of working weight w.
        n_nodes = 5 if np.sum(1 / (12 * self.moments.weight + 12)) > 0.25 else 1
        probes = [Probe(forms, basis, each, all_units=True, n_nodes=n_nodes) for each in mixtures]
        logliks, constant = self.passes.evaluate([probe.alternatives for probe in probes])
        normal = self.moments.count @ (self.family == GAUSSIAN)
        constant -= normal * np.log(2 * np.pi * self.dispersion[GAUSSIAN]) / 2
        return [
            probe.loglik(forms, values, self.dispersion[self.family]) + constant
            for probe, values in zip(probes, logliks, strict=True)
        ]


def _scaled(summaries: Summaries, by: float) -> Summaries:
    return replace(summaries, weight=summaries.weight * by, cross=summaries.cross * by)
