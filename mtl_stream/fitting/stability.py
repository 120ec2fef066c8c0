"""How often refits on some of the units find the same subgroups."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mtl_stream.errors import ModelError
from mtl_stream.fitting.driver import fit_model
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.supplier import Supplier
from mtl_stream.model.record import Model

REFITS = 20  # gives a share to within about a tenth
# Of the units, in a refit: about as many as a bootstrap has distinct ones. None is drawn twice,
# since copies of a unit would pass for a clump.
_DRAWN = 2 / 3
_FOUND = 0.75  # the Jaccard index from which a refit's subgroup counts as the same one


@dataclass(frozen=True, eq=False, repr=False)
class Stability:
    """What the refits found, beside the fit of all the units."""

    n_subgroups: int  # of the fit of all the units
    refits: int
    n_drawn: int  # the units in each refit
    counts: pd.Series  # of the refits, by their number of subgroups
    table: pd.DataFrame  # by subgroup: `units`, the share `found`, and the mean `jaccard`
    failures: tuple[str, ...]  # why each refit failed that did. It counts as finding nothing

    @property
    def share(self) -> float:
        """The share of the refits that have as many subgroups as the fit of all the units."""
        return float(self.counts.get(self.n_subgroups, 0) / self.refits)

    def __repr__(self) -> str:
        counts = ", ".join(f"{size} in {n}" for size, n in self.counts.items()) or "none"
        lines = [
            f"Stability in {self.refits} refits, each on {self.n_drawn:,} of the "
            f"{self.table['units'].sum():,} units",
            f"  {self.share:.0%} give {self.n_subgroups} subgroup{'s' * (self.n_subgroups > 1)}, "
            f"as all the units do. Subgroups found: {counts}.",
        ]
        if self.failures:
            lines.append(f"  {len(self.failures)} failed, and count as misses: {self.failures[0]}")
        formats = {"units": "{:,}".format, "found": "{:.0%}".format, "jaccard": "{:.2f}".format}
        lines += [
            "",
            self.table.reset_index().to_string(index=False, formatters=formats),
            "",
            f"found: the share of refits with a subgroup whose Jaccard index is {_FOUND} or more",
        ]
        return "\n".join(lines)


def check_draws(refits: int, seed: int) -> None:
    for name, value, least in (("refits", refits, 1), ("seed", seed, 0)):
        if not (isinstance(value, int | np.integer) and value >= least):
            raise ModelError(f"{name} must be a whole number from {least} up, not {value!r}.")


def refit(
    fit: Model,
    supplier: Supplier,
    options: FitOptions,
    advance: Callable[[], None],
    refits: int = REFITS,
    seed: int = 0,
) -> Stability:
    """Search again on draws of the units, whose `supplier` gave `fit` under `options`."""
    rng, n_drawn = np.random.default_rng(seed), round(_DRAWN * fit.n_units)
    least = math.floor(options.min_subgroup_size * n_drawn / fit.n_units)
    options = replace(options, min_subgroup_size=max(least, 1), search_progress=None)
    sizes, overlaps, failures = [], [], []
    for _ in range(refits):
        drawn = np.sort(rng.choice(fit.n_units, n_drawn, replace=False))
        ours = fit.solution.units.labels[drawn]
        try:
            again = fit_model(supplier.take(drawn), options)
        except ModelError as error:
            failures.append(str(error))
            overlaps.append(np.zeros(fit.n_subgroups))
        else:
            sizes.append(again.n_subgroups)
            overlaps.append(best_jaccard(ours, again.solution.units.labels, fit.n_subgroups))
        advance()
    jaccard = pd.DataFrame(overlaps, columns=fit.subgroups)
    found = (jaccard >= _FOUND).sum() / jaccard.count()
    table = pd.DataFrame({"units": fit.sizes, "found": found, "jaccard": jaccard.mean()})
    counts = pd.Series(sizes, dtype=int, name="n_subgroups").value_counts().sort_index()
    return Stability(
        fit.n_subgroups, int(refits), n_drawn, counts.rename("refits"), table, tuple(failures)
    )


def best_jaccard(ours: np.ndarray, theirs: np.ndarray, n_subgroups: int) -> np.ndarray:
    """Return (S,) each of our subgroups' largest |both| / |either|, or NaN if it has no unit.

    >>> best_jaccard(np.array([0, 0, 0, 1]), np.array([1, 1, 1, 1]), 3).tolist()
    [0.75, 0.25, nan]
    """
    both = np.zeros((n_subgroups, theirs.max() + 1))
    np.add.at(both, (ours, theirs), 1)
    sizes = both.sum(axis=1)
    either = np.maximum(sizes[:, None] + both.sum(axis=0) - both, 1)
    return np.where(sizes > 0, (both / either).max(axis=1), np.nan)
