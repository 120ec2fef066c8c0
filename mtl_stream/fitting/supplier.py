"""What the driver needs of any way to read the rows, and that way for summaries."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from mtl_stream.errors import ConvergenceWarning, LimitError, ModelError
from mtl_stream.fitting.cautions import about_levels
from mtl_stream.fitting.contrasts import about_contrasts, of_units
from mtl_stream.fitting.estimate import estimate, fit_units
from mtl_stream.fitting.given import known_components
from mtl_stream.fitting.inspection import Inspection, drop_wild_rows
from mtl_stream.fitting.members import Grouping, Members, Purpose
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.wild import Extremes
from mtl_stream.formula.design import Aliases, Design
from mtl_stream.fusion.candidates import Candidates
from mtl_stream.memory import require_memory
from mtl_stream.mixed.basis import Basis, CollinearError
from mtl_stream.mixed.evidence import Evidence, gather_evidence
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import ConfoundedError
from mtl_stream.mixed.reml import Known
from mtl_stream.mixture.likelihood import Mixture
from mtl_stream.mixture.refined import polish
from mtl_stream.model.departures import Departures
from mtl_stream.model.further import net_moments, refuse_new_levels
from mtl_stream.model.record import Model, Sample
from mtl_stream.model.solution import Solution, Units
from mtl_stream.model.transfer import HeldOut, held_out
from mtl_stream.stages import Stages
from mtl_stream.streaming.rows import Fences
from mtl_stream.summaries.census import Census
from mtl_stream.summaries.moments import Moments
from mtl_stream.summaries.summaries import Summaries

MAX_COEFFICIENTS = 4000  # each of their three covariances takes 128 MB
_BY_SUBGROUPS = (
    "does not vary within the subgroups, so its effect cannot be told from theirs. "
    "Drop it from the formula."
)


def check_grouping(forms: Forms, grouping: Grouping) -> None:
    """Refuse a grouping that is too large to estimate."""
    if isinstance(grouping, Mixture):
        require_memory(
            40 * grouping.n_subgroups * forms.n_units * (grouping.n_subgroups > 1),
            "Each unit's membership",
            "Give n_subgroups, or use fewer units.",
        )
    elif (grouping.max() + 1) * forms.q > MAX_COEFFICIENTS:
        raise LimitError(
            f"{grouping.max() + 1:,} subgroups of {forms.q} coefficients are past the limit "
            f"of {MAX_COEFFICIENTS:,} coefficients. Use fewer subgroups."
        )


@contextmanager
def naming_confounded(evidence: Evidence, why: str = _BY_SUBGROUPS) -> Iterator[None]:
    try:
        yield
    except ConfoundedError as error:
        raise ModelError(f"{evidence.terms[evidence.forms.q + error.args[0]]!r} {why}") from None


def arrange(
    forms: Forms, known: Known, grouping: Grouping, purpose: Purpose
) -> tuple[Members, str]:
    """Return the members at a grouping's exact maximum, and the iteration that reached its cap."""
    check_grouping(forms, grouping)
    converged = True
    if isinstance(grouping, Mixture) and grouping.n_subgroups > 1:
        grouping, converged = polish(forms, known, grouping)
    elif isinstance(grouping, Mixture) and not purpose.most:
        grouping = np.zeros(forms.n_units, int)
    return Members.of(forms, grouping, purpose), "" if converged else "The mixture of subgroups"


def warn_unconverged(iteration: str) -> None:
    """Warn that the named iteration did not converge. An empty name means that all did."""
    if iteration:
        warnings.warn(
            f"{iteration} reached its cap of iterations before its tolerance, so the estimates "
            "may be off. Try fewer heterogeneous terms, fewer subgroups or another penalty.",
            ConvergenceWarning,
            stacklevel=6,
        )


class Supplier(ABC):
    """Supplies the evidence of one data set. Where it depends on the fit, override more."""

    gathering = "variance components"  # the stage that `gather` counts in
    has_rows = True  # and so can `reread` them
    _fitter = staticmethod(fit_units)

    def __init__(self, sample: Sample, stages: Stages) -> None:
        self.sample, self.stages = sample, stages
        self._cautions: list[str] = []

    @abstractmethod
    def moments(self) -> Moments:
        """Return the moments of the rows."""

    def plain_moments(self) -> Moments | None:
        """Return the moments of the columns as they were read, where a user will see the fit."""
        return None

    def gather(self, basis: Basis | None = None) -> Evidence:
        """Return the evidence, in a given basis or in its own."""
        return gather_evidence(self.moments(), basis)

    def reread(self, fences: Fences) -> Census:
        """Take up the rows again, less those outside `fences`. Only some suppliers can."""
        raise NotImplementedError

    def drop(self, aliases: Aliases) -> None:
        """Leave these global columns out from now on."""
        self.sample = replace(self.sample, design=self.sample.design.without(aliases))

    def prepare_estimable(self, options: FitOptions) -> tuple[Evidence, Known]:
        """As `prepare`, without the global columns that earlier ones make, as in lme4."""
        while True:
            try:
                return self.prepare(options)
            except CollinearError:
                # Weights for noise or for a link can cause this too, and drop no column.
                if not (aliases := self._aliases()):
                    raise
            self.drop(aliases)

    def _aliases(self) -> Aliases:
        try:
            self.gather()
        except CollinearError as error:
            if not set(error.aliases) <= set(self.sample.design.common):
                raise error from None
            return error.aliases
        return {}

    def prepare(self, options: FitOptions) -> tuple[Evidence, Known]:
        """Return what the search for subgroups works on."""
        if self.sample.estimates and (options.sigma2 not in (None, 1) or options.noise == "unit"):
            raise ModelError("The sites' covariances hold their noise. Leave out sigma2 and noise.")
        sigma2, weighing = 1.0 if self.sample.estimates else options.sigma2, None
        with self.stages.measure(self.gathering):
            if options.inspects and not self.sample.estimates:
                found = self._inspect(options.noise == "unit")
                _check_noise(found.evidence, known_components(found.evidence, options.psi, None))
                evidence, sigma2, weighing = found.weighed()
            else:
                evidence = self.gather()
        known = known_components(evidence, options.psi, sigma2, self.sample.design.correlated)
        _check_noise(evidence, known)
        self._prepared = evidence, known, weighing
        return evidence, known

    def _inspect(self, always: bool) -> Inspection:
        found = Inspection(Extremes(self.moments()), self.gather, always=always)
        if self.has_rows and (dropped := self._drop_wild(found)):
            self._cautions = dropped
            found = Inspection(Extremes(self.moments()), self.gather, always=always)
        outcome = "They have no say in the shared estimates."
        self._cautions += found.caution(self.sample.units, found.wild, outcome)
        return found

    def _drop_wild(self, found: Inspection) -> list[str] | None:
        return drop_wild_rows(found, self.sample, self.reread)

    def improve(self, grouping: Grouping) -> tuple[Evidence, Known] | None:
        """Return what `prepare` does if, given this grouping, the search should be made again."""
        return None

    def rescore(self, found: Candidates[Grouping]) -> Candidates[Grouping]:
        """Correct the criteria for what the evidence misses of the rows."""
        return found

    def settle(self, grouping: Grouping, purpose: Purpose) -> tuple[Solution, str]:
        """Return the solution for a grouping, and the iteration that did not converge, if any."""
        with self.stages.measure("variance components"):
            evidence, known, weighing = self._prepared
            members, unconverged = arrange(evidence.forms, known, grouping, purpose)
            with naming_confounded(evidence):
                found = estimate(evidence, known, weighing, members, self._fitter)
            solution = found.finished()
        if self.sample.estimates:  # their covariances are known, so the model's errors hold
            solution = solution.with_errors(errors=solution.population.model)
        if self.sample.clustered and self.sample.clustered == self.sample.design.units:
            solution = solution.with_errors(errors=solution.population.clustered)
        if solution.units.probabilities is None or solution.mixture.view.size:  # it is REML's
            gain = Departures(self.sample.design, solution).log_jacobian
            solution = replace(solution, loglik=solution.loglik + gain)
        return solution, unconverged or "The search for Psi" * (not solution.converged)

    def cautions(self, solution: Solution) -> list[str]:
        """Return the findings about wild values and about the formula."""
        if self.sample.estimates:
            return []
        evidence, _, weighing = self._prepared
        trust = weighing.units.trust if weighing else np.ones(len(evidence.count))
        found = [*self._cautions, *about_levels(self.sample.design, self.moments(), trust)]
        return found + self._about_contrasts(solution)

    def _about_contrasts(self, solution: Solution) -> list[str]:
        evidence, _, weighing = self._prepared
        return self._about_units(weighing.trusted if weighing else evidence, solution)

    def _about_units(self, evidence: Evidence, solution: Solution) -> list[str]:
        plain = self.plain_moments()
        contrasts = of_units(evidence, solution, plain) if plain else []
        return about_contrasts(self.sample.design, solution, contrasts)

    def assign(self, model: Model) -> Units:
        """Return what `model` says of these units, with nothing refitted."""
        return model.solution.assign(self.gather(model.solution.basis))

    def held_out(self, solution: Solution, holdout: Any) -> HeldOut:
        """Return how a solution for these rows predicts those of the option `holdout`."""
        return held_out(self.sample, solution, holdout)

    def take(self, drawn: np.ndarray) -> "Supplier":
        """Return, after a fit, a supplier of the units at these rising places, without rows."""
        return _Drawn(self.sample.of_units(drawn), self.moments().take(drawn))


class _Drawn(Supplier):
    """The evidence of some of a fit's units, for their labels alone."""

    has_rows = False

    def __init__(self, sample: Sample, moments: Moments) -> None:
        super().__init__(sample, Stages())
        self._moments = moments

    def moments(self) -> Moments:
        return self._moments.without(self.sample.design.aliases)

    def cautions(self, solution: Solution) -> list[str]:
        return []


class SummarySupplier(Supplier):
    """The evidence in summaries, for `design`. `read` summarises their rows again."""

    def __init__(
        self,
        summaries: Summaries,
        design: Design,
        stages: Stages,
        read: Callable[[Fences], Summaries] | None = None,
    ) -> None:
        super().__init__(Sample.summarised(summaries, design), stages)
        self._summaries = self._whole = summaries
        self._read, self.has_rows = read, read is not None

    def moments(self) -> Moments:
        return self._summaries.moments(self.sample.design)

    def plain_moments(self) -> Moments | None:
        return None if self.sample.estimates else self._summaries.moments(self.sample.design)

    def assign(self, model: Model) -> Units:
        solution = model.solution
        moments, new = net_moments(self._summaries, model.design, solution.further)
        refuse_new_levels(new)
        return solution.assign(gather_evidence(moments, solution.basis))

    def reread(self, fences: Fences) -> Census:
        assert self._read is not None
        self._summaries = summaries = self._read(fences) if fences else self._whole
        n_passes = self.sample.n_passes + bool(fences)
        design = summaries.design().without(self.sample.design.aliases)
        self.sample = replace(Sample.summarised(summaries, design), n_passes=n_passes)
        return self.sample


def _check_noise(evidence: Evidence, known: Known) -> None:
    """Refuse data from which sigma2 cannot be estimated."""
    forms = evidence.forms
    if known.sigma2:
        return
    if forms.n_rows == forms.n_units and known.root is None:
        raise ModelError(
            "Every unit has one row, so noise cannot be told from differences between units. "
            "Check that the column after the bar is an id and not a measurement, or give sigma2=."
        )
    if forms.within_variance is not None and forms.within_variance < 1e-14:
        raise ModelError(
            "The features explain the response exactly within each unit, so there is no noise to "
            "estimate. Check that the response varies within units, or give sigma2=."
        )
