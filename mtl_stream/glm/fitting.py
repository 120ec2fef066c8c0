"""Passes with one subgroup, the search for more, and passes with those found."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtl_stream.errors import ModelError
from mtl_stream.fusion.grouping import Candidates, Grouping
from mtl_stream.fusion.mixture import posterior
from mtl_stream.fusion.refined import polish
from mtl_stream.fusion.solution import Solution
from mtl_stream.fusion.solve import Options, find_candidates, settle, warn_unconverged
from mtl_stream.given import known_components
from mtl_stream.glm.iteration import Iteration
from mtl_stream.glm.kernels import BINOMIAL, GAUSSIAN
from mtl_stream.glm.widening import for_overdispersion, for_unknown_psi
from mtl_stream.mixed.reml import Known
from mtl_stream.stages import Stages

MAX_PASSES = 40
# The moves of the units' eta at which the forms are fit to be searched, and have settled.
_SEARCHABLE, SETTLED = 0.05, 0.01
_STEP = 0.05  # the move of a coefficient, in standard errors, at which it has settled
_RUNAWAY = 3000  # a standard error this many times its first is on its way to infinity
# Separated units would drive Psi towards infinity. It stops at this variance of the log odds.
_WIDEST = 25.0
_JUDGED = 4  # the numbers of subgroups, up to the forms' best, that the rows judge


@dataclass(frozen=True)
class _Estimates:
    """Coefficients and standard errors, with subgroups in an order that carries over passes."""

    values: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, solution: Solution, grouping: Grouping) -> "_Estimates":
        population, basis = solution.population, solution.basis
        values = np.append(
            basis.theta(population.alpha, population.beta), basis.beta(population.beta)
        )
        errors = np.sqrt(np.diag(basis.covariance(population.covariance))) + 1e-300
        places = np.arange(len(values))
        if grouping.mixture is not None:
            gaps = grouping.mixture.alpha[:, None] - solution.mixture.alpha
            order = np.abs(gaps).sum(axis=2).argmin(axis=1)
            places[: population.alpha.size] = (
                basis.q * order[:, None] + np.arange(basis.q)
            ).ravel()
        return cls(values[places], errors[places])


class Fitting:
    """`free` (3,) says, by family code, whether the family's dispersion can exceed 1."""

    def __init__(self, state: Iteration, psi: Any, free: np.ndarray, stages: Stages) -> None:
        self._state, self._psi, self._free, self._stages = state, psi, free, stages

    @property
    def _known(self) -> Known:
        return replace(known_components(self._state.evidence, self._psi, 1.0), restricted=False)

    def run(self, options: Options, labels: np.ndarray | None) -> tuple[Solution, np.ndarray]:
        """Return the solution, and (3,) the dispersion of each family."""
        state, together = self._state, np.zeros(len(self._state.family), int)
        found = Candidates.only(together)
        # One subgroup, when it is asked for, is the usual mixed model with the nominal likelihood.
        nominal = options.n_subgroups == 1
        if not nominal:
            self._iterate(Grouping(together), _SEARCHABLE, nominal=False)
            state.hold_basis()
            found = self._search(options) if labels is None else Candidates.only(labels)
        best = min(found.criterion, key=found.criterion.__getitem__)
        solution, unconverged = self._iterate(found.groupings[best], SETTLED, nominal=nominal)
        warn_unconverged(unconverged)

        dispersion = self._dispersion(solution)
        overdispersed = np.delete(dispersion, GAUSSIAN).max() > 1
        forms, unmodelled = state.evidence.forms, (dispersion / state.dispersion).max()
        if overdispersed:
            solution = replace(solution, population=for_overdispersion(forms, solution, unmodelled))
        if self._psi is None:
            solution = replace(solution, population=for_unknown_psi(forms, solution))
        # A quasi-likelihood is no likelihood.
        loglik = np.nan if overdispersed and not nominal else state.loglik(solution)
        sizes = np.array(sorted(found.criterion))
        return replace(
            solution,
            path=found.path or solution.path,
            sizes=sizes,
            criterion=np.array([found.criterion[size] - found.criterion[best] for size in sizes]),
            loglik=float(loglik),
            converged=not unconverged,
        ), dispersion

    def _dispersion(self, solution: Solution) -> np.ndarray:
        """Return (3,) the Pearson estimate where it is clearly above 1, and for Gaussian units."""
        shown, noise = self._state.pearson(solution)
        raised = self._free & (shown > 1 + 3 * noise)
        raised[GAUSSIAN] = shown[GAUSSIAN] > 0
        return np.where(raised, shown, 1.0)

    def _iterate(
        self, grouping: Grouping, tolerance: float, *, nominal: bool
    ) -> tuple[Solution, str]:
        """Return the fit that another pass no longer moves, and what did not converge."""
        state, history, last_step = self._state, list[_Estimates](), None
        while True:
            with self._stages.measure("variance components"):
                grouping, solution, unconverged = self._settle(grouping)
            history.append(now := _Estimates.of(solution, grouping))
            if (
                growth := now.errors / history[0].errors
            ).max() > _RUNAWAY and grouping.mixture is None:
                raise self._separation(int(growth.argmax()), len(solution.population.alpha))

            moved, dispersion = state.aim(solution), self._dispersion(solution)
            if nominal:
                dispersion = np.where(np.arange(3) == GAUSSIAN, dispersion, 1.0)
            if len(history) > 1:
                step = (now.values - history[-2].values) / now.errors
                change = np.append(now.errors / history[-2].errors, dispersion / state.dispersion)
                if max(moved, np.abs(np.log(change)).max() / 3) < tolerance and (
                    tolerance > SETTLED or np.abs(step).max() < _STEP
                ):
                    return solution, unconverged
                if last_step is not None and step @ last_step < -0.3 * last_step @ last_step:
                    state.damp()
                last_step = step
            if state.passes.count >= MAX_PASSES:
                if growth.max() > np.sqrt(_RUNAWAY) and grouping.mixture is None:
                    raise self._separation(int(growth.argmax()), len(solution.population.alpha))
                return solution, f"The fit, after {MAX_PASSES} passes over the rows,"
            state.advance(grouping.mixture, dispersion)

    def _settle(self, grouping: Grouping) -> tuple[Grouping, Solution, str]:
        """Fit the latest forms. The grouping returned keeps the order of the subgroups."""
        evidence, known = self._state.evidence, self._known
        if grouping.mixture is not None and grouping.mixture.n_subgroups > 1:
            grouping = polish(evidence.forms, known, grouping.mixture)
        elif grouping.mixture is not None:
            grouping = Grouping(np.zeros(evidence.forms.n_units, int))
        solution, unconverged = settle(evidence, known, grouping)

        to_eta = (
            self._state.z_root @ evidence.basis.jacobian[: evidence.forms.q, : evidence.forms.q]
        )
        variances, directions = np.linalg.eigh(to_eta @ solution.population.psi @ to_eta.T)
        if known.root is None and variances[-1] > _WIDEST and BINOMIAL in self._state.family:
            root = np.linalg.solve(to_eta, directions * np.sqrt(np.clip(variances, 0, _WIDEST)))
            solution, unconverged = settle(evidence, replace(known, root=root), grouping)
        return grouping, solution, unconverged

    def _separation(self, coefficient: int, n_subgroups: int) -> ModelError:
        terms, q = self._state.evidence.terms, self._state.evidence.forms.q
        term = (terms[:q] * n_subgroups + terms[q:])[coefficient]
        return ModelError(
            f"The fit does not converge: the coefficient of {term!r} grows without end, because "
            "the features predict some outcomes perfectly (separation). Drop the term, or join a "
            "category that has one outcome only to another."
        )

    def _search(self, options: Options) -> Candidates:
        """Return the grouping for each number of subgroups, with the rows judging the best few."""
        forms = self._state.evidence.forms
        with self._stages.measure("fusion"):
            found = find_candidates(self._state.evidence, self._known, options)
        best = min(found.criterion, key=found.criterion.__getitem__)
        rivals = [size for size in sorted(found.groupings) if size <= best]
        sizes = sorted({rivals[0], *rivals[-_JUDGED:]})
        mixtures = [mixture for size in sizes if (mixture := found.groupings[size].mixture)]
        if len(mixtures) < 2:
            return found
        shifts = {
            mixture.n_subgroups: -2 * loglik - posterior(forms, mixture).deviance
            for mixture, loglik in zip(mixtures, self._state.logliks(mixtures), strict=True)
        }
        worst = max(shifts.values())
        criterion = {
            size: value + shifts.get(size, worst) for size, value in found.criterion.items()
        }
        return replace(found, criterion=criterion)
