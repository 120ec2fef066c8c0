"""Find the subgroups by the method asked for, and estimate the model."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mtl_stream.errors import ConvergenceWarning, LimitError, ModelError, suggest
from mtl_stream.fusion.estimate import Evidence, estimate
from mtl_stream.fusion.grouping import Candidates, Grouping
from mtl_stream.fusion.paper import fuse_all_pairs
from mtl_stream.fusion.penalties import get_penalty
from mtl_stream.fusion.refined import MOST_SUBGROUPS, polish, refine
from mtl_stream.fusion.search import Limits
from mtl_stream.fusion.solution import Solution
from mtl_stream.mixed.gls import ConfoundedError
from mtl_stream.mixed.reml import Known
from mtl_stream.stages import Stages

MAX_HETEROGENEOUS = 32
MAX_COEFFICIENTS = 4000
DEFAULT_MOST = 40
METHODS = ("refined", "paper")


@dataclass(frozen=True)
class Options:
    """The user's choices, checked. `fuse` describes them."""

    penalty: str = "mcp"
    method: str = "refined"
    n_subgroups: int | None = None
    max_subgroups: int | None = None
    min_subgroup_size: int = 1
    lam: float | None = None

    def __post_init__(self) -> None:
        get_penalty(self.penalty)
        if self.method not in METHODS:
            raise ModelError(
                f"There is no method {self.method!r}. {suggest(str(self.method), METHODS)}"
            )
        for name in ("n_subgroups", "max_subgroups", "min_subgroup_size"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | np.integer) and value >= 1):
                raise ModelError(f"{name} must be a whole number from 1 up, not {value!r}.")
        if self.lam is not None and not 0 <= self.lam < np.inf:
            raise ModelError(f"lam must be zero or a positive number, not {self.lam!r}.")
        if self.lam is not None and self.n_subgroups is not None:
            raise ModelError("lam and n_subgroups each fix the number of subgroups. Give one.")

    def check_labels(self, labels: object, holdout: object = None) -> None:
        """Refuse `labels` beside another option that sets the number of subgroups."""
        if labels is not None and (self.n_subgroups or self.lam is not None or holdout is not None):
            raise ModelError("labels fixes the subgroups. Leave out n_subgroups, lam and holdout.")

    def chosen_by(self, n_subgroups: int) -> str:
        """Say what set the number of subgroups that a search ended with."""
        if self.n_subgroups or self.lam is not None:
            return "user"
        most = self.max_subgroups or (DEFAULT_MOST if self.method == "refined" else None)
        return "limit" if n_subgroups == most else "criterion"

    def limits(self, n_units: int) -> Limits:
        if (self.n_subgroups or 1) * self.min_subgroup_size > n_units:
            raise ModelError(
                f"{n_units:,} units cannot fill {self.n_subgroups or 1} subgroups of "
                f"{self.min_subgroup_size} or more. Lower n_subgroups or min_subgroup_size."
            )
        unlimited = self.method == "paper" or self.lam is not None
        most = self.n_subgroups or self.max_subgroups or (n_units if unlimited else DEFAULT_MOST)
        if not unlimited and most > MOST_SUBGROUPS:
            raise LimitError(
                f"method='refined' fits at most {MOST_SUBGROUPS} subgroups, and {most} were asked "
                "for. Ask for fewer, or give the grouping with labels=."
            )
        most = min(most, n_units // self.min_subgroup_size)
        return Limits(int(self.n_subgroups or 1), int(most), int(self.min_subgroup_size))


def check_size(n_units: int, q: int, unit: str) -> None:
    """Refuse, before any work, a model that cannot be fitted at this size."""
    if n_units < 2:
        raise ModelError(
            f"The data hold one unit only, so there is nothing to pool. Check that {unit!r}, after "
            "the bar, is the column that tells the units apart."
        )
    if q > MAX_HETEROGENEOUS:
        raise LimitError(
            f"The bar holds {q} heterogeneous columns, and the limit is {MAX_HETEROGENEOUS}. "
            "Move terms out of it; a category gives a column for each level."
        )


def find_candidates(evidence: Evidence, known: Known, options: Options) -> Candidates:
    """Return the best grouping for each number of subgroups that the options allow."""
    forms, penalty = evidence.forms, get_penalty(options.penalty)
    limits = options.limits(forms.n_units)
    if limits.most == 1:
        return Candidates.only(np.zeros(forms.n_units, int))
    if options.method == "paper":
        found = fuse_all_pairs(forms, evidence.basis, known, penalty, limits, options.lam)
    else:
        found = refine(forms, known, penalty, limits, options.lam)
    if not found.groupings:
        asked = ", ".join(
            f"{name}={value}"
            for name, value in vars(options).items()
            if value != getattr(Options, name)
        )
        assert found.path is not None
        sizes = ", ".join(map(str, np.unique(found.path.labels.max(axis=1) + 1)[:12]))
        raise ModelError(
            f"No grouping of the units was found with {asked}. Loosen one of these. The numbers "
            f"of subgroups on the fusion path are {sizes}."
        )
    return found


def settle(evidence: Evidence, known: Known, grouping: Grouping) -> tuple[Solution, str]:
    """Return the solution for one grouping, and the iteration that did not converge, if any."""
    forms, mixture = evidence.forms, grouping.mixture
    if mixture is not None and mixture.n_subgroups == 1:
        grouping = Grouping(np.zeros(forms.n_units, int))
    elif mixture is not None:
        grouping = polish(forms, known, mixture)
    elif grouping.labels is not None and (grouping.labels.max() + 1) * forms.q > MAX_COEFFICIENTS:
        raise LimitError(
            f"{grouping.labels.max() + 1:,} subgroups of {forms.q} coefficients are past the limit "
            f"of {MAX_COEFFICIENTS:,} coefficients. Use fewer subgroups."
        )
    try:
        solution = estimate(evidence, known, grouping)
    except ConfoundedError as error:
        raise ModelError(
            f"{evidence.terms[forms.q + error.column]!r} does not vary within the subgroups, so "
            "its effect cannot be told from theirs. Drop it from the formula."
        ) from None
    return solution, grouping.unconverged or ("" if solution.converged else "The search for Psi")


def solve(
    evidence: Evidence,
    known: Known,
    options: Options,
    stages: Stages,
    *,
    labels: np.ndarray | None = None,
    judge: Callable[[Solution], np.ndarray] | None = None,
) -> Solution:
    """Fit the model. `judge` gives a solution's deviance on each of some held-out units."""
    _check_noise(evidence, known)
    if labels is None:
        with stages.measure("fusion"):
            found = find_candidates(evidence, known, options)
    else:
        found = Candidates.only(labels)

    with stages.measure("variance components"):
        sizes = sorted(found.groupings)
        scores = np.array([found.criterion[size] for size in sizes])
        chosen = int(scores.argmin())
        if judge is not None:
            deviances = np.array(
                [judge(settle(evidence, known, found.groupings[s])[0]) for s in sizes]
            )
            chosen = int(np.where(_as_good_as_the_best(deviances), scores, np.inf).argmin())
            scores = deviances.sum(axis=1)
        solution, unconverged = settle(evidence, known, found.groupings[sizes[chosen]])
    warn_unconverged(unconverged)
    return replace(
        solution,
        path=found.path or solution.path,
        sizes=np.array(sizes),
        criterion=scores - scores[chosen],
        converged=not unconverged,
    )


def _as_good_as_the_best(deviances: np.ndarray) -> np.ndarray:
    """Tell which rows of (candidates, units) are within three standard errors of the lowest."""
    gaps = deviances - deviances[deviances.sum(axis=1).argmin()]
    return gaps.sum(axis=1) <= 3 * gaps.std(axis=1) * np.sqrt(gaps.shape[1])


def warn_unconverged(iteration: str) -> None:
    """Warn that the named iteration did not converge. An empty name means that all did."""
    if iteration:
        warnings.warn(
            f"{iteration} reached its cap of iterations before its tolerance, so the estimates "
            "may be off. Try fewer heterogeneous terms, fewer subgroups or another penalty.",
            ConvergenceWarning,
            stacklevel=5,
        )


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
