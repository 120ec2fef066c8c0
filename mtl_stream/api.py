"""The public functions, and the `Fit` that they return."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import pandas as pd

from mtl_stream.errors import DataError, ModelError, MtlError
from mtl_stream.fitting.driver import fit_model
from mtl_stream.fitting.heterogeneity import judge_terms
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.progress import StepProgress, check_progress, counting
from mtl_stream.fitting.stability import REFITS, Stability, check_draws, refit
from mtl_stream.fitting.supplier import SummarySupplier, Supplier
from mtl_stream.glm.supplier import GlmSupplier
from mtl_stream.glm.timed import TimedGlmSupplier
from mtl_stream.io import stores
from mtl_stream.io.location import PathLike, StorageOptions, locate
from mtl_stream.model import forecasts, inference, schema, transfer, updating
from mtl_stream.model.donors import donors
from mtl_stream.model.record import Model
from mtl_stream.options import checked, pick
from mtl_stream.predict import outputs
from mtl_stream.report import datasets, export, page, text
from mtl_stream.report.heterogeneity import Heterogeneity
from mtl_stream.report.plots import Plots
from mtl_stream.report.profile import profile
from mtl_stream.sources.convert import convert as convert
from mtl_stream.stages import Stages
from mtl_stream.streaming.checkpoint import finishing
from mtl_stream.streaming.passes import Reading
from mtl_stream.streaming.summarize import summarize as summarize
from mtl_stream.streaming.summarize import summarize_rows
from mtl_stream.streaming.tasks import Progress
from mtl_stream.summaries.estimates import from_estimates as from_estimates
from mtl_stream.summaries.merge import merge as merge
from mtl_stream.summaries.summaries import Summaries
from mtl_stream.suppliers import (
    are_rows,
    judge_rows,
    open_glm,
    open_supplier,
    require_summaries,
    summary_supplier,
)


class Fit(Model):
    """Subgroups, coefficients and their uncertainty. `fit` and `fuse` return one."""

    coef_table, compare_subgroups = inference.coef_table, inference.compare_subgroups
    effects, feature_table = inference.effects, inference.feature_table
    unit_table, vcov, findings = inference.unit_table, inference.vcov, property(text.findings)
    donors, predict, save = donors, outputs.predict, schema.save
    summary, report, export = text.summary, page.report, export.export
    profile = profile
    to_xarray, path = datasets.to_xarray, property(datasets.path_dataset)
    __repr__, _repr_html_ = text.headline, page.notebook_html

    @classmethod
    def of(cls, model: Model) -> "Fit":
        return pick(cls, vars(model))

    @property
    def plot(self) -> Plots:
        """Plots of the fit: `fit.plot.path()`, `.units()`, `.coefficients()` and others."""
        return Plots(self)

    @checked
    def with_units(
        self,
        data: Any,
        *,
        family: Any = None,
        unit_features: Any = None,
        weights: str | None = None,
        where: str | None = None,
        checkpoint: PathLike | None = None,
        cache: PathLike | None = None,
        storage_options: StorageOptions = None,
        read_options: Mapping[str, str] | None = None,
        absent_chunks: str = "error",
        scheduler: Any = None,
        threads: int | None = None,
        progress: Progress | None = None,
    ) -> "Fit":
        """Return this fit with new units added from their rows or summaries. Nothing is refitted.

        A fit with a time also takes later rows of its own units, and then forecasts from those.
        `family` gives the new units', where each unit has its own, and `unit_features` a table
        like the fit's. The rest are as for `summarize`.

        >>> fit.with_units(rows.head(5).assign(unit=99)).n_units
        31
        """
        reading, table = pick(Reading, locals()), transfer.features_of(self, unit_features)
        with finishing(checkpoint, storage_options):
            if self.family != "gaussian":
                with self._open_others(data, family, reading) as glm:
                    if isinstance(glm, TimedGlmSupplier):
                        return Fit.of(glm.update(self, table))
                    return Fit.of(transfer.add_units(self, glm.sample, glm.assign(self), table))
            summaries = self._summaries(data, reading)
            if self.time:
                return Fit.of(updating.with_rows(self, summaries, table))
            supplier = SummarySupplier(summaries, self.design, Stages())
            return Fit.of(transfer.add_units(self, supplier.sample, supplier.assign(self), table))

    @checked
    def score(
        self,
        data: Any,
        *,
        family: Any = None,
        weights: str | None = None,
        where: str | None = None,
        checkpoint: PathLike | None = None,
        cache: PathLike | None = None,
        storage_options: StorageOptions = None,
        read_options: Mapping[str, str] | None = None,
        absent_chunks: str = "error",
        scheduler: Any = None,
        threads: int | None = None,
        progress: Progress | None = None,
    ) -> pd.Series:
        """Return the `rmse` and the mean `log_density` of held-out rows or their summaries.

        With a time there is only the `rmse`. The options are those of `summarize`.

        >>> print(fit.score(rows).rmse.round())
        1.0
        """
        reading = pick(Reading, locals())
        with finishing(checkpoint, storage_options):
            if self.family != "gaussian":
                if self.time:
                    raise ModelError("With a time, score is for the gaussian family. Use predict.")
                with self._open_others(data, family, reading) as glm:
                    return glm.judge(self, self.solution).score(glm.sample.n_rows)
            summaries = self._summaries(data, reading)
            if self.time:
                return forecasts.score(self, summaries)
            return transfer.held_out(self, self.solution, summaries).score(summaries.n_rows)

    def _open_others(
        self, data: Any, family: Any, reading: Reading
    ) -> AbstractContextManager[GlmSupplier]:
        """Open other rows of a binary or count response, with the fit's families unless told."""
        if family is None:
            family = (
                self.family if self.unit_family is None else pd.Series(self.unit_family, self.units)
            )
        reading = replace(reading, weights=reading.weights or self.design.weights, time=self.time)
        return open_glm(data, self.design.formula, family, reading, self)

    def _summaries(self, data: Any, reading: Reading) -> Summaries:
        """Return the summaries of other rows, which have the fit's weights unless told."""
        weights = reading.weights or self.design.weights
        if not isinstance(data, Summaries):
            if self.estimates:
                raise DataError(
                    "This fit is of estimates. Give it new sites through from_estimates."
                )
            return summarize_rows(
                data,
                self.design.formula,
                replace(reading, weights=weights, time=self.time),
                self.design.constants,
            )
        for name in reading.given("where", "cache", "checkpoint"):
            raise MtlError(f"{name} needs the rows. Give it to summarize.")
        data.check_alike(weights, self.estimates, "the fit")
        if self.time and data.time != self.time:
            raise ModelError(f"The fit needs summaries with time={self.time!r}.")
        return data


@checked
def fit(
    data: Any,
    formula: str,
    *,
    family: Any = "gaussian",
    weights: str | None = None,
    where: str | None = None,
    time: str | None = None,
    clustered: str | Sequence[str] | None = None,
    penalty: str = "mcp",
    method: str = "refined",
    n_subgroups: int | None = None,
    max_subgroups: int | None = None,
    min_subgroup_size: int = 1,
    labels: Mapping[Any, Any] | pd.Series | None = None,
    lam: float | None = None,
    psi: Any = None,
    sigma2: float | None = None,
    noise: str = "auto",
    group_on: str | Sequence[str] | None = None,
    unit_features: Any = None,
    holdout: Any = None,
    checkpoint: PathLike | None = None,
    cache: PathLike | None = None,
    storage_options: StorageOptions = None,
    read_options: Mapping[str, str] | None = None,
    absent_chunks: str = "error",
    scheduler: Any = None,
    threads: int | None = None,
    progress: Progress | None = None,
    search_progress: StepProgress | None = None,
) -> Fit:
    """Read the rows, find the subgroups and estimate the model. Return a `Fit`.

    `family` is "gaussian", "binomial", "poisson" or "negative_binomial", or a mapping from each
    unit to one of them. `progress` follows the rows, as in `summarize`, and `search_progress` is
    `fuse`'s `progress`. Those two describe the other options. `holdout` takes rows for the
    families that have no summaries: all but the Gaussian.

    >>> mtl.fit(rows, "y ~ x1 + (0 + z1 | unit)").n_subgroups
    2
    """
    reading, options = pick(Reading, locals()), pick(FitOptions, locals())
    with finishing(checkpoint, storage_options):
        return fit_rows(data, formula, family, reading, options)


def fit_rows(data: Any, formula: str, family: Any, reading: Reading, options: FitOptions) -> Fit:
    with open_supplier(data, formula, family, reading, options) as supplier:
        return Fit.of(fit_model(supplier, options))


@checked
def fuse(
    summaries: Summaries,
    *,
    formula: str | None = None,
    penalty: str = "mcp",
    method: str = "refined",
    n_subgroups: int | None = None,
    max_subgroups: int | None = None,
    min_subgroup_size: int = 1,
    labels: Mapping[Any, Any] | pd.Series | None = None,
    lam: float | None = None,
    psi: Any = None,
    sigma2: float | None = None,
    noise: str = "auto",
    group_on: str | Sequence[str] | None = None,
    unit_features: Any = None,
    holdout: Summaries | None = None,
    progress: StepProgress | None = None,
) -> Fit:
    """Find the subgroups and estimate the model, from summaries alone. Return a `Fit`.

    Parameters
    ----------
    summaries
        From `summarize`, `merge`, `from_estimates` or `load`.
    formula
        Any subset of the summarised terms, or another split into global and heterogeneous.
    penalty
        "mcp", "scad", "tlp" or "l1".
    method
        "refined" settles the fusion path's groupings under a mixture, and gives membership
        probabilities. "paper" is the published procedure, over all pairs of units.
    n_subgroups, lam
        Either fixes the number of subgroups: directly, or as fusion at this lambda leaves it. They
        are then tiers as asked for, whether or not valleys part them.
    max_subgroups, min_subgroup_size
        Bounds on the search. The refined method looks for up to 40 subgroups unless told.
    labels
        Each unit's subgroup, where it is known. This gives the oracle estimator.
    psi, sigma2
        Variance components to treat as known: a q x q matrix (or one variance for all terms),
        and a number.
    noise
        "unit" gives each unit a noise variance of its own, and "auto" does where they differ. Both
        resist wild values. "common" is one variance for all, as in lme4, with every value trusted.
    group_on
        The heterogeneous terms that define the subgroups. The others still vary by unit, and have
        no say.
    unit_features
        A table of numbers and categories, indexed by unit or with the unit's columns. They help to
        place each unit, or without subgroups to predict its coefficients. See `Fit.feature_table`.
    holdout
        Summaries of other rows. The number of components is then one that predicts them best.
    progress
        Called with (steps done, None), since their total is not known, and at the end with (done,
        done). During a long step, another thread repeats the last call each second.

    >>> fuse(mtl.summarize(rows, formula), n_subgroups=1).sizes.tolist()
    [30]
    """
    require_summaries(summaries, "fuse")
    options = pick(FitOptions, locals() | {"search_progress": progress})
    return Fit.of(fit_model(summary_supplier(summaries, formula, options), options))


@checked
def stability(
    summaries: Any,
    *,
    refits: int = REFITS,
    seed: int = 0,
    formula: str | None = None,
    penalty: str = "mcp",
    method: str = "refined",
    n_subgroups: int | None = None,
    max_subgroups: int | None = None,
    min_subgroup_size: int = 1,
    psi: Any = None,
    sigma2: float | None = None,
    noise: str = "auto",
    group_on: str | Sequence[str] | None = None,
    family: Any = "gaussian",
    weights: str | None = None,
    where: str | None = None,
    checkpoint: PathLike | None = None,
    storage_options: StorageOptions = None,
    read_options: Mapping[str, str] | None = None,
    absent_chunks: str = "error",
    scheduler: Any = None,
    threads: int | None = None,
    progress: StepProgress | None = None,
) -> Stability:
    """Return how often refits on two thirds of the units find what `fuse` finds on all.

    `.share` of the refits have the same number of subgroups, and `.counts` has every number.
    `.table` has, for each subgroup, the mean Jaccard index of its best match on the drawn units,
    and the share of refits in which that is 0.75 or more. `progress` is called with (done, refits).
    The other options are `fuse`'s, and `min_subgroup_size` shrinks with the draw. Rows may stand
    for the summaries, with a `formula` and `fit`'s options. No refit reads them.

    >>> stability(mtl.summarize(rows, formula), refits=3).share
    1.0
    """
    reading = replace(pick(Reading, locals()), progress=None)
    options = pick(FitOptions, locals())
    check_draws(refits, seed)
    check_progress(progress)
    opened: AbstractContextManager[Supplier]
    if are_rows(summaries, formula, family, reading, "stability"):
        opened = open_supplier(summaries, formula or "", family, reading, options)
    else:
        opened = nullcontext(summary_supplier(summaries, formula, options))
    with (
        finishing(checkpoint, storage_options),
        opened as supplier,
        counting(progress, refits) as advance,
    ):
        return refit(fit_model(supplier, options), supplier, options, advance, refits, seed)


@checked
def heterogeneity(
    summaries: Any,
    formula: str | None = None,
    *,
    family: Any = "gaussian",
    weights: str | None = None,
    where: str | None = None,
    checkpoint: PathLike | None = None,
    storage_options: StorageOptions = None,
    read_options: Mapping[str, str] | None = None,
    absent_chunks: str = "error",
    scheduler: Any = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Heterogeneity:
    """Return how much each term differs between units, as `.table`, and a suggested `.formula`.

    Where the summarised formula puts a term makes no difference. `formula` picks a subset of the
    terms. A term that is constant within units, or has more than 12 columns, stays global
    untested. Beyond 5,000 units, a fixed random sample of them is used. Rows may stand for the
    summaries, with a `formula` and `fit`'s options. A binary or count `family` needs them.

    >>> heterogeneity(mtl.summarize(rows, formula)).table.heterogeneous.to_dict()["z1"]
    True
    """
    reading = pick(Reading, locals())
    if not are_rows(summaries, formula, family, reading, "heterogeneity"):
        return Heterogeneity(*judge_terms(summaries, formula))
    with finishing(checkpoint, storage_options):
        return judge_rows(summaries, formula or "", family, reading)


@checked
def load(path: PathLike, *, storage_options: StorageOptions = None) -> Summaries | Fit:
    """Return the `Summaries` or the `Fit` that was saved at `path`.

    >>> fit.save("fit.zarr")
    >>> load("fit.zarr").n_units
    30
    """
    store = locate(path, storage_options)
    if stores.stored_kind(store) == "fit":
        return Fit.of(schema.load(store))
    return Summaries.load(store)
