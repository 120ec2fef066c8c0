"""The result of a fit, in the user's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mtl_stream import storage
from mtl_stream.errors import DataError, check_options, suggest
from mtl_stream.formula.design import Design
from mtl_stream.formula.matching import find_units
from mtl_stream.fusion.solution import Solution
from mtl_stream.fusion.solve import Options
from mtl_stream.mixed.gls import dense
from mtl_stream.results import datasets, inference, stored, text, transfer
from mtl_stream.summaries.summaries import Summaries

if TYPE_CHECKING:
    import xarray as xr

    from mtl_stream.results.plots import Plots


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit:
    """Subgroups, coefficients and their uncertainty. `fit` and `fuse` return one."""

    solution: Solution  # the numbers, in working coordinates
    design: Design
    units: pd.Index  # (M,) the user's ids
    count: np.ndarray  # (M,) rows of each unit
    method: str  # "refined", "paper", or "labels" where the user gave the grouping
    penalty: str
    chosen_by: str  # what set the number of subgroups: "criterion", "holdout", "limit" or "user"
    family: str = "gaussian"
    unit_family: np.ndarray | None = None  # (M,) names, where `family` is "mixed"
    outcomes: Sequence[str] = ()  # the levels of a binomial text response that are 0 and 1
    dispersion: Mapping[str, float] = field(default_factory=dict)  # by family, unless Gaussian
    estimates: bool = False  # fused from sites' estimates, which `count` then counts
    n_passes: int = 1  # over the rows
    n_dropped: int = 0
    bytes_read: int = 0  # the columns that were summarised
    bytes_kept: int = 0  # their summaries
    grid: Mapping[str, np.ndarray] | None = None
    stages: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        solution: Solution,
        design: Design,
        summaries: Summaries,
        options: Options,
        *,
        labelled: bool,
        **fields: Any,
    ) -> "Fit":
        """Return the fit for a solution. `labelled` says that the user gave the grouping."""
        found = {
            "units": summaries.units,
            "count": summaries.count,
            "method": "labels" if labelled else options.method,
            "penalty": options.penalty.lower(),
            "chosen_by": "user" if labelled else options.chosen_by(len(solution.population.alpha)),
            "n_dropped": int(summaries.n_dropped),
            "bytes_read": int(summaries.bytes_read),
            "bytes_kept": summaries.nbytes,
            "grid": summaries.grid,
            "estimates": summaries.estimates,
        }
        return cls(solution=solution, design=design, **found | fields)

    @property
    def formula(self) -> str:
        return self.design.formula

    @property
    def n_rows(self) -> int:
        return int(self.count.sum())

    @property
    def n_units(self) -> int:
        return len(self.units)

    @property
    def n_subgroups(self) -> int:
        return len(self.solution.population.alpha)

    @property
    def loglik(self) -> float:
        """With one subgroup or certain labels, REML's as lme4 gives it; otherwise the mixture's."""
        return self.solution.loglik

    @property
    def singular(self) -> bool:
        """Whether Psi is on the boundary: valid, but some combination of terms does not vary."""
        return self.solution.singular

    @property
    def converged(self) -> bool:
        return self.solution.converged

    @property
    def subgroups(self) -> pd.Index:
        return pd.RangeIndex(self.n_subgroups, name="subgroup")

    @cached_property
    def labels(self) -> pd.Series:
        """Each unit's most probable subgroup. 0 is the largest."""
        return pd.Series(self.solution.units.labels, self.units, name="subgroup")

    @cached_property
    def membership(self) -> pd.DataFrame:
        """The probability of each subgroup, for each unit."""
        shares = dense(self.solution.units.membership(self.n_subgroups))
        return pd.DataFrame(shares.T, self.units, self.subgroups)

    @property
    def sizes(self) -> pd.Series:
        """The number of units labelled with each subgroup."""
        counts = np.bincount(self.solution.units.labels, minlength=self.n_subgroups)
        return pd.Series(counts, self.subgroups, name="units")

    @property
    def beta(self) -> pd.Series:
        """The global coefficients."""
        values = self.solution.basis.beta(self.solution.population.beta)
        return pd.Series(values, pd.Index(self.design.common, str, name="term"), name="beta")

    @property
    def alpha(self) -> pd.DataFrame:
        """Each subgroup's coefficients. One that none of its rows informs is NaN."""
        table = self._by_term(self.solution.population.alpha, self.subgroups)
        return table.mask(inference.unidentified(self.solution))

    @property
    def psi(self) -> pd.DataFrame:
        """The covariance of units' coefficients about their subgroup's."""
        terms = pd.Index(self.design.heterogeneous, name="term")
        return pd.DataFrame(self.solution.basis.psi(self.solution.population.psi), terms, terms)

    @property
    def sigma2(self) -> float:
        """The variance of the noise in a row of weight 1."""
        if self.dispersion:
            return self.dispersion.get("gaussian", 1.0)
        return self.solution.population.sigma2 / self.solution.basis.y_scale**2

    @cached_property
    def unit_coefs(self) -> pd.DataFrame:
        """Each unit's coefficients: alpha plus its BLUP, averaged over its possible subgroups."""
        return self._by_term(self.solution.units.theta, self.units)

    @cached_property
    def unit_estimates(self) -> pd.DataFrame:
        """Each unit's coefficients from its own rows alone, NaN where they are too few."""
        return self._by_term(self.solution.units.own, self.units)

    @property
    def selection(self) -> pd.Series:
        """The criterion of each number of subgroups that was tried, less the chosen one's."""
        sizes = pd.Index(self.solution.sizes, name="n_subgroups")
        return pd.Series(self.solution.criterion, sizes, name="criterion")

    @property
    def separation(self) -> pd.DataFrame:
        """The distance between subgroups, in standard deviations of a unit's own estimate."""
        return pd.DataFrame(self.solution.population.distances(), self.subgroups, self.subgroups)

    @property
    def path(self) -> "xr.Dataset":
        """The solution path: lam, n_subgroups, criterion, iterations, converged and theta."""
        return datasets.path_dataset(self)

    @property
    def resources(self) -> pd.DataFrame:
        """Seconds and this process's peak resident bytes, by stage."""
        table = pd.DataFrame.from_dict(
            dict(self.stages), "index", columns=["seconds", "peak_bytes"]
        )
        return table.rename_axis("stage").astype({"peak_bytes": int})

    @property
    def plot(self) -> "Plots":
        """Plots of the fit: `fit.plot.path()`, `.units()`, `.coefficients()` and `.map()`."""
        from mtl_stream.results.plots import Plots

        return Plots(self)

    def _by_term(self, theta: np.ndarray, index: pd.Index) -> pd.DataFrame:
        values = self.solution.basis.theta(theta, self.solution.population.beta)
        return pd.DataFrame(values, index, pd.Index(self.design.heterogeneous, name="term"))

    def locate(self, unit: Any) -> int:
        """Return the position of one unit among `units`."""
        ids = unit if isinstance(unit, tuple) else (unit,)
        wanted = pd.MultiIndex.from_tuples([ids])
        if len(ids) != self.units.nlevels or (place := find_units(self.units, wanted)[0]) < 0:
            hint = suggest(str(unit), map(str, self.units[:10_000]))
            raise DataError(f"The fit has no unit {unit!r}. {hint}")
        return int(place)

    def coef_table(self, *, level: float = 0.95, clustered: bool = False) -> pd.DataFrame:
        """Return every coefficient with its standard error, p-value and interval.

        `clustered` takes standard errors from the spread between units, which holds when rows
        are serially correlated or noise differs between units.
        """
        return inference.coef_table(self, level, clustered)

    def compare_subgroups(self, *, level: float = 0.95, clustered: bool = False) -> pd.DataFrame:
        """Return Wald tests of the difference between each pair of subgroups.

        They are valid only for a grouping chosen without these data (`labels=`). Subgroups that
        were found here differ by construction; the column `valid` says which case holds.
        """
        return inference.compare_subgroups(self, level, clustered)

    def donors(self, unit: Any) -> pd.Series:
        """Return the units that `unit` borrows from, with each one's share of what it borrows."""
        return transfer.donors(self, self.locate(unit))

    def with_units(self, data: Any, **options: Any) -> "Fit":
        """Return this fit with new units added from their rows or summaries. Nothing is refitted.

        `options` go to `summarize`.
        """
        if self.estimates and not (isinstance(data, Summaries) and data.estimates):
            raise DataError("This fit is of estimates. Give it new sites through from_estimates.")
        if self.family == "gaussian":
            return transfer.with_units(self, *transfer.place_units(self, data, options))
        from mtl_stream.glm.models import place_units

        return transfer.with_units(self, *place_units(self, data, options))

    def score(self, data: Any, **options: Any) -> pd.Series:
        """Return the `rmse` and the mean `log_density` of held-out rows or their summaries.

        `options` go to `summarize`.
        """
        return transfer.score(self, data, options)

    def predict(self, data: Any, **options: Any) -> Any:
        """Return one value a row, in order, and lazily for lazy input.

        See `mtl_stream.results.predict.predict` for the options.
        """
        from mtl_stream.results.predict import predict

        check_options(options, "predict", predict)
        return predict(self, data, **options)

    def summary(self, *, clustered: bool = False) -> text.Summary:
        """Return the findings and the coefficients as text."""
        return text.summary(self, clustered)

    def __repr__(self) -> str:
        return text.headline(self)

    def _repr_html_(self) -> str:
        from mtl_stream.results.report import notebook_html

        return notebook_html(self)

    def report(self, path: storage.Path, **options: Any) -> None:
        """Write one self-contained HTML page."""
        from mtl_stream.results.report import write_report

        write_report(self, path, **options)

    def export(self, path: storage.Path, **options: Any) -> None:
        """Write the units' labels and coefficients, or the coefficient table, as CSV or Parquet."""
        from mtl_stream.results.export import export

        export(self, path, **options)

    def to_xarray(self) -> "xr.Dataset":
        """Return every result. Where the units are cells of a grid, they lie on that grid."""
        return datasets.fit_dataset(self)

    def save(
        self,
        path: storage.Path,
        *,
        overwrite: bool = False,
        storage_options: storage.Options = None,
    ) -> None:
        """Write a Zarr store that `load` reads."""
        dataset = stored.encode(self)
        storage.save(
            path, dataset, kind="fit", overwrite=overwrite, storage_options=storage_options
        )

    @classmethod
    def load(cls, path: storage.Path, *, storage_options: storage.Options = None) -> "Fit":
        """Read what `save` wrote."""
        return cls(**stored.decode(storage.load(path, kind="fit", storage_options=storage_options)))
