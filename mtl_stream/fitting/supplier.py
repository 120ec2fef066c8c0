"""What the driver needs of any way to read the rows, and that way for summaries."""

import warnings
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from mtl_stream.errors import ConvergenceWarning, LimitError, ModelError
from mtl_stream.fitting.estimate import Grouping, estimate
from mtl_stream.fitting.given import known_components
from mtl_stream.fitting.options import FitOptions
from mtl_stream.formula.design import Design
from mtl_stream.fusion.candidates import Candidates
from mtl_stream.memory import require_memory
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.evidence import Evidence, gather_evidence
from mtl_stream.mixed.gls import ConfoundedError
from mtl_stream.mixed.reml import Known
from mtl_stream.mixture.likelihood import Mixture
from mtl_stream.mixture.refined import polish
from mtl_stream.model.record import Model, Sample
from mtl_stream.model.solution import Solution, Units
from mtl_stream.stages import Stages
from mtl_stream.summaries.summaries import Summaries

MAX_COEFFICIENTS = 4000


class Settled(NamedTuple):
    grouping: Grouping  # at its exact maximum, with the subgroups in the order given
    solution: Solution
    unconverged: str  # the iteration that reached its cap, if one did


def settle(evidence: Evidence, known: Known, grouping: Grouping) -> Settled:
    """Estimate the model for one grouping."""
    forms, unconverged = evidence.forms, ""
    if not isinstance(grouping, Mixture):
        if (grouping.max() + 1) * forms.q > MAX_COEFFICIENTS:
            raise LimitError(
                f"{grouping.max() + 1:,} subgroups of {forms.q} coefficients are past the limit "
                f"of {MAX_COEFFICIENTS:,} coefficients. Use fewer subgroups."
            )
    elif grouping.n_subgroups == 1:
        grouping = np.zeros(forms.n_units, int)
    else:
        require_memory(
            40 * grouping.n_subgroups * forms.n_units,
            "Each unit's membership",
            "Lower max_subgroups.",
        )
        grouping, converged = polish(forms, known, grouping)
        unconverged = "" if converged else "The mixture of subgroups"
    try:
        solution = estimate(evidence, known, grouping)
    except ConfoundedError as error:
        raise ModelError(
            f"{evidence.terms[forms.q + error.args[0]]!r} does not vary within the subgroups, so "
            "its effect cannot be told from theirs. Drop it from the formula."
        ) from None
    return Settled(
        grouping, solution, unconverged or "The search for Psi" * (not solution.converged)
    )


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

    def __init__(self, sample: Sample, stages: Stages) -> None:
        self.sample, self.stages = sample, stages

    @abstractmethod
    def gather(self, basis: Basis | None = None) -> Evidence:
        """Return the evidence, in a given basis or in its own."""

    def prepare(self, options: FitOptions) -> tuple[Evidence, Known]:
        """Return what the search for subgroups works on."""
        with self.stages.measure(self.gathering):
            evidence = self.gather()
        if self.sample.estimates and options.sigma2 not in (None, 1):
            raise ModelError("The sites' covariances hold their noise already. Leave out sigma2.")
        sigma2 = 1.0 if self.sample.estimates else options.sigma2
        self._prepared = evidence, known_components(evidence, options.psi, sigma2)
        _check_noise(*self._prepared)
        return self._prepared

    def rescore(self, found: Candidates[Grouping]) -> Candidates[Grouping]:
        """Correct the criteria for what the evidence misses of the rows."""
        return found

    def settle(self, grouping: Grouping) -> Settled:
        with self.stages.measure("variance components"):
            return settle(*self._prepared, grouping)

    def assign(self, model: Model) -> Units:
        """Return what `model` says of these units, with nothing refitted."""
        return model.solution.assign(self.gather(model.solution.basis).forms)


class SummarySupplier(Supplier):
    """The evidence in summaries, for `design`."""

    def __init__(self, summaries: Summaries, design: Design, stages: Stages) -> None:
        super().__init__(Sample.summarised(summaries, design), stages)
        self._summaries = summaries

    def gather(self, basis: Basis | None = None) -> Evidence:
        return gather_evidence(self._summaries.moments(self.sample.design), basis)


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
