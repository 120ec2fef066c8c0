"""The evidence of a binary or count response, which each fit of it improves."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.columns.matching import find_units
from mtl_stream.errors import ModelError
from mtl_stream.families import BINOMIAL, FAMILIES, GAUSSIAN
from mtl_stream.fitting.given import by_unit, known_components
from mtl_stream.fitting.inspection import Inspection, drop_wild_rows
from mtl_stream.fitting.members import Grouping, Purpose
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.supplier import Settled, Supplier, settle, warn_unconverged
from mtl_stream.formula.design import Aliases, Design
from mtl_stream.formula.terms import parse_formula
from mtl_stream.fusion.candidates import Candidates
from mtl_stream.glm.iteration import Iteration
from mtl_stream.glm.passes import Passes, RowModel
from mtl_stream.glm.widening import for_overdispersion, for_unknown_psi
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.reml import Known
from mtl_stream.mixture.likelihood import Mixture, posterior
from mtl_stream.model.record import Model, Sample
from mtl_stream.model.solution import Solution, Units
from mtl_stream.options import check_choice
from mtl_stream.stages import Stages
from mtl_stream.streaming.passes import Pass
from mtl_stream.streaming.rows import Fences, Request
from mtl_stream.summaries.moments import Moments

MAX_PASSES = 40
# The moves of the units' eta at which the forms are fit to be searched, and have settled.
_SEARCHABLE, _SETTLED = 0.05, 0.01
_STEP = 0.05  # the move of a coefficient, in standard errors, at which it has settled
_RUNAWAY = 3000  # a standard error this many times its first is on its way to infinity
# Separated units would drive Psi towards infinity. It stops at this variance of the log odds.
_WIDEST = 25.0
_MODELLED = 1.05  # a dispersion this near the forms' own is theirs
# A link bends away from any line, so only values this far out, in mean square, are judged by one.
_LEAST_WILD = 1000.0
_JUDGED = 4  # the numbers of subgroups, up to the forms' best, that the rows judge
_NAMES = np.array(list(FAMILIES), object)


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
        errors = np.sqrt(np.diag(basis.covariance(population.model.covariance))) + 1e-300
        places = np.arange(len(values))
        if isinstance(grouping, Mixture):
            gaps = grouping.alpha[:, None] - solution.mixture.alpha
            order = np.abs(gaps).sum(axis=2).argmin(axis=1)
            places[: population.alpha.size] = (
                basis.q * order[:, None] + np.arange(basis.q)
            ).ravel()
        return cls(values[places], errors[places])


def unit_families(family: Any, unit_columns: tuple[str, ...]) -> tuple[np.ndarray, pd.Index | None]:
    """Return the family's code (1,), or each unit's (M,) with the units' ids."""
    if isinstance(family, str):
        names, units = pd.Series([family]), None
    else:
        ids = pd.Series(family).index.unique()
        names = by_unit(family, ids, "family")
        if ids.nlevels != len(unit_columns):
            raise ModelError(f"The ids in family must each have {len(unit_columns)} parts.")
        units = ids.set_names(list(unit_columns))
    for name in names.unique():
        check_choice("family", name, FAMILIES)
    return np.array(names.map(lambda name: FAMILIES[name].code), np.int64), units


class GlmSupplier(Supplier):
    """Makes the first pass, for a model of its own or for one `like` a fitted model."""

    def __init__(
        self, rows: Pass, request: Request, family: Any, like: Model | None = None
    ) -> None:
        parsed, self.stages = parse_formula(request.formula), Stages()
        codes, units = unit_families(family, parsed.units)
        if parsed.failures is not None and (codes != BINOMIAL).any():
            raise ModelError("A response cbind(successes, failures) needs the binomial family.")
        self._start = RowModel(request, codes, units, like.outcomes if like else ())
        self._passes, self._like = Passes(rows, self._start, self.stages), like
        self._family = family if units is None else "mixed"
        super().__init__(self.reread(()), self.stages)

    def reread(self, fences: Fences) -> Sample:
        passes, like, codes, units = self._passes, self._like, self._start.family, self._start.units
        request = replace(self._start.request, fences=fences)
        aliases = passes.model.design.aliases if passes.model.design else None
        passes.model = replace(self._start, request=request, outcomes=passes.model.outcomes)
        self._first = first = passes.first()
        if not first.n_units:
            raise request.no_rows(first.losses)
        codes = codes[
            np.zeros(first.n_units, int) if units is None else find_units(units, first.units)
        ]
        design = (
            like.design
            if like
            else Design(request.formula, first.levels, request.weights, aliases, request.constants)
        )
        passes.model = replace(passes.model, design=design, units=first.units, family=codes)
        self.sample = replace(
            Sample.summarised(first, design),
            grid=passes.rows.source.grid(design.units),
            family=self._family,
            unit_family=_NAMES[codes] if units is not None or like else None,
            outcomes=passes.model.outcomes,
        )
        return self.sample

    def drop(self, aliases: Aliases) -> None:
        super().drop(aliases)
        self._passes.model = replace(self._passes.model, design=self.sample.design)

    def moments(self) -> Moments:
        return self._state.moments

    def gather(self, basis: Basis | None = None) -> Evidence:
        self._state = Iteration(self._passes, self._first, self.sample.design, basis)
        return self._state.evidence

    @property
    def _known(self) -> Known:
        return replace(known_components(self._state.evidence, self._psi, 1.0), restricted=False)

    def prepare(self, options: FitOptions) -> tuple[Evidence, Known]:
        if options.noise == "unit":
            raise ModelError("noise='unit' is for the gaussian family only. Leave it out.")
        if options.inspects:
            self._drop_wild_rows()
        self.gather()
        # One subgroup, when it is asked for, is the usual mixed model with the nominal likelihood.
        self._psi, self._nominal = options.psi, options.n_subgroups == 1
        if not self._nominal:
            self._iterate(np.zeros(len(self.sample.units), int), _SEARCHABLE)
            self._state.hold_basis()
        return self._state.evidence, self._known

    def _drop_wild_rows(self) -> None:
        """Look for them in a linear model of the response. No 0 or 1 is a wild one."""
        design, passes = self.sample.design, self._passes
        with suppress(ModelError):  # the fit itself names what is wrong with the columns
            found = Inspection.of(passes.plain.moments(design), _LEAST_WILD)
            response = found.wild[:, -1] & (BINOMIAL not in passes.model.family)
            if response.any():  # a large count is real if it fits on the link's scale
                response &= Inspection.of(self._first.moments(design), _LEAST_WILD).noisy
            self._cautions = drop_wild_rows(found, self.sample, self.reread, response) or []

    def settle(self, grouping: Grouping, purpose: Purpose) -> tuple[Solution, str]:
        state, (last, found, unconverged) = self._state, self._iterate(grouping, _SETTLED)
        solution, self._prepared = found.solution, (state.evidence, self._known, None)
        dispersion = self._dispersion(solution)
        overdispersed = np.delete(dispersion, GAUSSIAN).max() > 1
        # A quasi-likelihood is no likelihood.
        loglik = np.nan if overdispersed and not self._nominal else state.loglik(solution)
        if isinstance(grouping, Mixture):
            with self.stages.measure("variance components"):
                found = self._settle(
                    last if isinstance(last, Mixture) else grouping, purpose
                ).estimate
            solution = found.solution
        forms, unmodelled = state.evidence.forms, (dispersion / state.dispersion).max()
        if self._psi is None:
            solution = replace(solution, population=for_unknown_psi(forms, solution))
        solution = found._replace(solution=solution).finished()
        if overdispersed and unmodelled > _MODELLED:
            solution = replace(solution, population=for_overdispersion(forms, solution, unmodelled))
        by_name = {_NAMES[code]: float(dispersion[code]) for code in np.unique(state.family)}
        self.sample = replace(self.sample, dispersion=by_name, n_passes=self._passes.rows.count)
        return replace(solution, loglik=float(loglik)), unconverged

    def assign(self, model: Model) -> Units:
        solution = model.solution
        dispersion = [model.dispersion.get(name, 1.0) for name in FAMILIES]
        self.gather(solution.basis)
        for _ in range(MAX_PASSES):
            units = solution.assign(self._state.evidence)
            if self._state.aim(replace(solution, units=units), firth=False) < _SETTLED / 3:
                return units
            self._state.advance(solution.mixture, np.array(dispersion))
            if self._passes.rows.count > 8:
                self._state.damp()
        warn_unconverged("Placing the new units")
        return units

    def _dispersion(self, solution: Solution) -> np.ndarray:
        """Return (3,) the Pearson estimate where it is clearly above 1, and for Gaussian units."""
        shown, noise = self._state.pearson(solution)
        raised = shown > 1 + 3 * noise
        raised[BINOMIAL] &= self._passes.has_proportions  # 0 and 1 cannot vary more
        raised[GAUSSIAN] = shown[GAUSSIAN] > 0
        return np.where(raised, shown, 1.0)

    def _iterate(self, grouping: Grouping, tolerance: float) -> Settled:
        """Return the fit that another pass no longer moves."""
        state, history, last_step = self._state, list[_Estimates](), None
        while True:
            with self.stages.measure("variance components"):
                grouping, (solution, _), _ = settled = self._settle(grouping, Purpose())
            mixture = grouping if isinstance(grouping, Mixture) else None
            history.append(now := _Estimates.of(solution, grouping))
            growth = now.errors / history[0].errors
            last = self._passes.rows.count >= MAX_PASSES
            if growth.max() > (np.sqrt(_RUNAWAY) if last else _RUNAWAY) and mixture is None:
                raise self._separation(int(growth.argmax()), len(solution.population.alpha))

            moved, dispersion = state.aim(solution), self._dispersion(solution)
            if self._nominal:
                dispersion = np.where(np.arange(3) == GAUSSIAN, dispersion, 1.0)
            if len(history) > 1:
                step = (now.values - history[-2].values) / now.errors
                change = np.append(now.errors / history[-2].errors, dispersion / state.dispersion)
                if max(moved, np.abs(np.log(change)).max() / 3) < tolerance and (
                    tolerance > _SETTLED or np.abs(step).max() < _STEP
                ):
                    return settled
                if last_step is not None and step @ last_step < -0.3 * last_step @ last_step:
                    state.damp()
                last_step = step
            if last:
                return Settled(
                    grouping, settled.estimate, f"The fit, after {MAX_PASSES} passes over the rows,"
                )
            state.advance(mixture, dispersion)

    def _settle(self, grouping: Grouping, purpose: Purpose) -> Settled:
        """Fit the latest forms."""
        evidence, known = self._state.evidence, self._known
        grouping, (solution, _), _ = settled = settle(evidence, known, None, grouping, purpose)
        to_eta = (
            self._state.z_root @ evidence.basis.jacobian[: evidence.forms.q, : evidence.forms.q]
        )
        variances, directions = np.linalg.eigh(to_eta @ solution.population.psi @ to_eta.T)
        if known.root is None and variances[-1] > _WIDEST and BINOMIAL in self._state.family:
            root = np.linalg.solve(to_eta, directions * np.sqrt(np.clip(variances, 0, _WIDEST)))
            return settle(evidence, replace(known, root=root), None, grouping, purpose)._replace(
                grouping=grouping
            )
        return settled

    def _separation(self, coefficient: int, n_subgroups: int) -> ModelError:
        terms, q = self._state.evidence.terms, self._state.evidence.forms.q
        term = (terms[:q] * n_subgroups + terms[q:])[coefficient]
        return ModelError(
            f"The fit does not converge: the coefficient of {term!r} grows without end, because "
            "the features predict some outcomes perfectly (separation). Drop the term, or join a "
            "category that has one outcome only to another."
        )

    def rescore(self, found: Candidates[Grouping]) -> Candidates[Grouping]:
        """Let the rows judge the best few numbers of subgroups."""
        forms = self._state.evidence.forms
        best = min(found.criterion, key=found.criterion.__getitem__)
        rivals = [size for size in sorted(found.groupings) if size <= best]
        sizes = sorted({rivals[0], *rivals[-_JUDGED:]})
        mixtures = [each for size in sizes if isinstance(each := found.groupings[size], Mixture)]
        if len(mixtures) < 2 or mixtures[0].view.size:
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
