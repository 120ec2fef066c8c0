"""The record of a fit, and its numbers in the user's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.errors import ModelError
from mtl_stream.formula.absorbing import unabsorbed
from mtl_stream.formula.design import Design
from mtl_stream.formula.features import Feature
from mtl_stream.formula.terms import Further, key_name
from mtl_stream.fusion.candidates import FusionPath
from mtl_stream.mixed.gls import dense
from mtl_stream.model.departures import Departures
from mtl_stream.model.further import LevelEffects, level_names
from mtl_stream.model.means import Means
from mtl_stream.model.solution import Solution
from mtl_stream.model.unit_features import Coding
from mtl_stream.options import pick
from mtl_stream.summaries.census import Census
from mtl_stream.summaries.summaries import Summaries


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sample(Census):
    """The data that a model was fitted to."""

    design: Design
    family: str = "gaussian"
    unit_family: np.ndarray | None = None  # (M,) names, where `family` is "mixed"
    outcomes: Sequence[str] = ()  # the levels of a binomial text response that are 0 and 1
    dispersion: Mapping[str, float] = field(default_factory=dict)  # by family, unless Gaussian
    survey: bool = False  # the weights of a 0/1 response are not trials, and were scaled
    clustered: Sequence[str] = ()  # the columns by which the default errors are clustered
    time: str | None = None  # the column that orders the rows
    n_passes: int = 1  # over the rows
    bytes_kept: int = 0  # the size of the summaries

    @staticmethod
    def summarised(summaries: Summaries, design: Design) -> "Sample":
        return pick(Sample, vars(summaries) | {"design": design, "bytes_kept": summaries.nbytes})

    def of_units(self, places: np.ndarray) -> "Sample":
        """Return as much as a search among these units needs."""
        units, count = self.units[places], self.count[places]
        return Sample(
            design=self.design,
            units=units,
            count=count,
            estimates=self.estimates,
            family=self.family,
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model(Sample):
    """A fitted model: data only."""

    solution: Solution  # the numbers, in working coordinates
    method: str  # "refined", "paper", or "labels" where the user gave the grouping
    penalty: str
    chosen_by: str  # what set the number of subgroups: "criterion", "holdout", "limit" or "user"
    group_on: Sequence[str]  # the heterogeneous terms that had a say; empty if all did
    fusion_path: FusionPath
    candidates: np.ndarray  # the numbers of components that were compared
    criterion: np.ndarray  # of each, 0 at the chosen one
    coding: Coding | None = None  # of the units' features, if the fit has any
    names: Sequence[Any] = ()  # of the subgroups, where the user gave those
    means: Means | None = None  # None in a fit of estimates, or one that 0.1.0 saved
    cautions: Sequence[str]  # findings that needed the summaries
    stages: Mapping[str, Mapping[str, float]]

    @property
    def formula(self) -> str:
        return unabsorbed(self.design.formula)

    @property
    def n_subgroups(self) -> int:
        return len(self.solution.population.alpha)

    @property
    def n_components(self) -> int:
        """The number of normals that describe the units' spread. One or more make a subgroup."""
        return len(self.solution.components.alpha)

    @property
    def loglik(self) -> float:
        """With one component or certain labels, REML's as in lme4; otherwise the mixture's."""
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
        """The names given in `labels=`, in order. Otherwise numbers, of which 0 is the largest."""
        return pd.Index(self.names or range(self.n_subgroups), name="subgroup")

    @cached_property
    def labels(self) -> pd.Series:
        """Each unit's most probable subgroup. Its place is in `solution.units.labels`."""
        return pd.Series(
            self.subgroups.to_numpy()[self.solution.units.labels], self.units, name="subgroup"
        )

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

    @cached_property
    def departures(self) -> Departures:
        """The map from `solution` to the coefficients below."""
        return Departures(self.design, self.solution)

    @property
    def beta(self) -> pd.Series:
        """The global coefficients. Those of absorbed terms come last."""
        names = [feature.name for feature in self.departures.features]
        own = pd.Series(self.departures.beta, pd.Index(names, str))
        parts = [own, *(table["estimate"] for table in self.absorbed)]
        return pd.concat(parts).rename("beta").rename_axis("term")

    @property
    def further(self) -> list[tuple[Further, list[Feature], LevelEffects]]:
        """Each further part of the formula, with its columns and its effects."""
        parts = self.design.parsed.further, self.design.further, self.solution.further
        return list(zip(*parts, strict=True))

    @cached_property
    def absorbed(self) -> list[pd.DataFrame]:
        """The `estimate` and `std_error` of each absorbed term's coefficients, by name."""
        return [
            pd.DataFrame(
                {"estimate": effects.values[0], "std_error": effects.errors[0]},
                level_names(part, effects.levels),
            )[effects.errors[0] > 0]
            for part, _, effects in self.further
            if not part.random
        ]

    @property
    def drift(self) -> pd.Series:
        """How much and how fast things drift: standard deviations, and lengths of time.

        `unit` is the drift of a unit of usual noise, and half of it is left after `half_life`. Of
        the effect that all units share, `shared` is the spread over the fitted periods, `shock` the
        part of each period alone, and `season` the length of its cycle, if it has one.
        """
        if (drift := self.solution.drift) is None:
            raise ModelError(
                "The fit has no time, and so no drift. Give time= to fit or summarize."
            )
        (ratio, reach), shared = drift.law, drift.shared
        found = {
            "unit": np.sqrt(ratio * self.solution.population.sigma2) / self.solution.basis.y_scale,
            "half_life": np.log(2) * reach if ratio else np.nan,
            "shared": shared.known_apart[0].std(),
            "shock": np.sqrt(shared.shock),
            "season": shared.season[0] if shared.season[2] else np.nan,
        }
        return pd.Series(found, name="drift")

    @property
    def variances(self) -> dict[str, pd.DataFrame]:
        """The covariance of the random effects of each factor. The first is the unit's: `psi`."""
        found = {":".join(self.design.units): self.psi}
        for part, columns, effects in self.further:
            if part.random:
                terms, name = (
                    pd.Index([each.name for each in columns], name="term"),
                    key_name(part.key),
                )
                parts = [found.get(name), pd.DataFrame(effects.variance, terms, terms)]
                found[name] = pd.concat(parts).fillna(0.0)
        return found

    @property
    def alpha(self) -> pd.DataFrame:
        """Each subgroup's coefficients. One that none of its rows informs is NaN."""
        table = self._by_term(self.solution.population.alpha, self.subgroups)
        return table.mask(self.solution.unidentified())

    @property
    def psi(self) -> pd.DataFrame:
        """The covariance of units' coefficients about their subgroup's."""
        terms = pd.Index(self.design.heterogeneous, name="term")
        return pd.DataFrame(self.solution.basis.psi(self.solution.population.psi), terms, terms)

    @property
    def subgroup_psi(self) -> pd.DataFrame:
        """Each subgroup's own covariance of its units' coefficients. `psi` is the pooled one."""
        terms = pd.Index(self.design.heterogeneous, name="term")
        values = self.solution.basis.psi(self.solution.population.spreads).reshape(-1, len(terms))
        return pd.DataFrame(values, pd.MultiIndex.from_product([self.subgroups, terms]), terms)

    @property
    def boundaries(self) -> pd.DataFrame:
        """The valleys between neighbouring subgroups, where those were found.

        `evidence` is twice the log-likelihood that the valley gains over a single peak, and
        `height` is its density as a share of the lower peak's.
        """
        columns = ["subgroup", "other", "evidence", "height"]
        table = pd.DataFrame(self.solution.population.boundaries, columns=columns)
        return table.astype({"subgroup": int, "other": int})

    @property
    def outliers(self) -> pd.Index:
        """The units that are far from every subgroup. They have no say in alpha or Psi."""
        return self.units[self.solution.units.outlying]

    @property
    def sigma2(self) -> float:
        """The variance of the noise in a row of weight 1: the mean one, where units differ."""
        if self.dispersion:
            return self.dispersion.get("gaussian", 1.0)
        return self.solution.population.sigma2 / self.solution.basis.y_scale**2

    @property
    def unit_sigma2(self) -> pd.Series:
        """Each unit's variance of the noise, shrunk towards the others'."""
        return pd.Series(self.sigma2 * self.solution.units.noise, self.units, name="sigma2")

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
        """The criterion of each number of components that was tried, less the chosen one's."""
        sizes = pd.Index(self.candidates, name="n_subgroups")
        return pd.Series(self.criterion, sizes, name="criterion")

    @property
    def separation(self) -> pd.DataFrame:
        """The distance between subgroups, in standard deviations of a unit's own estimate."""
        return pd.DataFrame(self.solution.population.distances(), self.subgroups, self.subgroups)

    @property
    def resources(self) -> pd.DataFrame:
        """Seconds and this process's peak resident bytes, by stage."""
        table = pd.DataFrame.from_dict(
            dict(self.stages), "index", columns=["seconds", "peak_bytes"]
        )
        return table.rename_axis("stage").astype({"peak_bytes": int})

    def _by_term(self, theta: np.ndarray, index: pd.Index) -> pd.DataFrame:
        values = self.departures.theta(theta)
        return pd.DataFrame(values, index, pd.Index(self.design.heterogeneous, name="term"))
