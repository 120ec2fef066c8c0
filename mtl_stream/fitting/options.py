"""The user's choices for a fit, checked once before any row is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.errors import LimitError, ModelError
from mtl_stream.fitting.given import check_mapping, check_psi
from mtl_stream.fitting.progress import StepProgress, check_progress
from mtl_stream.formula.design import Design
from mtl_stream.fusion.candidates import Limits
from mtl_stream.fusion.penalties import PENALTIES
from mtl_stream.memory import require_memory
from mtl_stream.mixture.refined import MOST_SUBGROUPS
from mtl_stream.options import check_choice

MAX_HETEROGENEOUS = 32  # a unit's time grows as the cube of their number
DEFAULT_MOST = 40  # components; each adds to the time of every step
METHODS = ("refined", "paper")


@dataclass(frozen=True, eq=False)
class FitOptions:
    """The user's choices, checked. `fuse` describes them."""

    penalty: str = "mcp"
    method: str = "refined"
    n_subgroups: int | None = None
    max_subgroups: int | None = None
    min_subgroup_size: int = 1
    lam: float | None = None
    labels: Any = None
    psi: Any = None
    sigma2: float | None = None
    noise: str = "auto"
    group_on: str | Sequence[str] | None = None
    unit_features: Any = None
    holdout: Any = None  # summaries, or rows for a family that has none
    search_progress: StepProgress | None = None

    def __post_init__(self) -> None:
        check_choice("penalty", str(self.penalty).lower(), PENALTIES)
        check_choice("method", self.method, METHODS)
        for name in ("n_subgroups", "max_subgroups", "min_subgroup_size"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | np.integer) and value >= 1):
                raise ModelError(f"{name} must be a whole number from 1 up, not {value!r}.")
        if self.lam is not None and not (
            isinstance(self.lam, Real) and 0 <= float(self.lam) < np.inf
        ):
            raise ModelError(f"lam must be zero or a positive number, not {self.lam!r}.")
        if self.sigma2 is not None and not (
            isinstance(self.sigma2, Real) and 0 < float(self.sigma2) < np.inf
        ):
            raise ModelError(f"sigma2 is a variance and must be positive, not {self.sigma2!r}.")
        check_choice("noise", self.noise, ("auto", "unit", "common"))
        if self.noise == "unit" and (self.method == "paper" or self.sigma2 is not None):
            raise ModelError(
                "method='paper' and sigma2 take one variance for all. Leave out noise."
            )
        if self.group_on is not None:
            if not isinstance(self.group_on, Sequence) or not self.group_on:
                raise ModelError("group_on is a heterogeneous term, or a list of some.")
            if self.method == "paper" or self.labels is not None:
                raise ModelError("method='paper' and labels do not take group_on. Leave it out.")
        if self.psi is not None:
            check_psi(self.psi)
        check_progress(self.search_progress)
        self._check_number()

    def _check_number(self) -> None:
        """Refuse options that disagree on the number of subgroups, or ask for too many."""
        asked = self.n_subgroups or 0
        if self.lam is not None and asked:
            raise ModelError("lam and n_subgroups each fix the number of subgroups. Give one.")
        if self.labels is not None:
            check_mapping(self.labels, "labels")
            if asked or self.lam is not None or self.holdout is not None:
                raise ModelError(
                    "labels fixes the subgroups. Leave out n_subgroups, lam and holdout."
                )
            asked = pd.Series(self.labels).nunique()
        elif (
            self.method == "refined" and (most := asked or self.max_subgroups or 0) > MOST_SUBGROUPS
        ):
            raise LimitError(
                f"method='refined' fits at most {MOST_SUBGROUPS} subgroups, and {most} were asked "
                "for. Ask for fewer, or give the grouping with labels=."
            )
        if asked > (self.max_subgroups or asked):
            raise ModelError(f"{asked} subgroups are more than max_subgroups. Leave that out.")

    @property
    def inspects(self) -> bool:
        """Whether to look for wild values, and for noise that differs between units."""
        return self.noise != "common" and self.method != "paper" and self.sigma2 is None

    @property
    def fixes_the_number(self) -> bool:
        return bool(self.n_subgroups) or self.lam is not None or self.labels is not None

    def grouping(self, design: Design) -> np.ndarray:
        """Return (q,) whether each heterogeneous column has a say in the subgroups."""
        columns = design.heterogeneous
        terms = [":".join(node.name for node, _ in each.parts) or "1" for each in design.features]
        spelt = np.strings.replace(np.array([columns, terms[: len(columns)]]), " ", "")
        chosen = np.full(len(columns), self.group_on is None)
        for name in [self.group_on] if isinstance(self.group_on, str) else self.group_on or ():
            found = spelt == str(name).replace(" ", "")
            if not found.any():
                check_choice("heterogeneous term", name, columns)
            chosen |= found.any(axis=0)
        return chosen

    def chosen_by(self, n_subgroups: int) -> str:
        """Say what set the number of subgroups that a search ended with."""
        if self.fixes_the_number:
            return "user"
        most = self.max_subgroups or (DEFAULT_MOST if self.method == "refined" else None)
        if n_subgroups == most:
            return "limit"
        return "criterion" if self.holdout is None else "holdout"

    def limits(self, n_units: int) -> Limits:
        if (self.n_subgroups or 1) * self.min_subgroup_size > n_units:
            raise ModelError(
                f"{n_units:,} units cannot fill {self.n_subgroups or 1} subgroups of "
                f"{self.min_subgroup_size} or more. Lower n_subgroups or min_subgroup_size."
            )
        unlimited = self.method == "paper" or self.lam is not None
        most = self.n_subgroups or self.max_subgroups or (n_units if unlimited else DEFAULT_MOST)
        if most > 1 and not (unlimited or self.n_subgroups):
            most = max(most, DEFAULT_MOST)  # a subgroup may need several components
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


def require_for_fit(n_units: int, q: int, k: int, n_subgroups: int) -> None:
    """Refuse a fit of k columns whose peak would not fit in memory."""
    # The forms and their weighted copies; each unit's weights on its subgroup; its memberships.
    needed = (
        8 * n_units * (6 * q * k + (k - q) ** 2 // 2 + 8 * k + 5 * q * q + 8 * q + 5 * n_subgroups)
    )
    what = f"A fit of {n_units:,} units with {k} columns, {q} of them heterogeneous,"
    require_memory(needed, what, "Move terms out of the bar, or use fewer terms or units.")
