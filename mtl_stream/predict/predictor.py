"""Predictions for one block of rows."""

from collections.abc import Sequence
from copy import copy
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.columns.blocks import Block, Role
from mtl_stream.columns.matching import find_units
from mtl_stream.columns.uniting import appended
from mtl_stream.drift.states import Belief
from mtl_stream.errors import DataError, ModelError
from mtl_stream.families import FAMILIES
from mtl_stream.formula.design import total_offset
from mtl_stream.formula.expressions import evaluate_numbers
from mtl_stream.formula.features import Factors
from mtl_stream.formula.syntax import Node
from mtl_stream.model.inference import check_level, t_growth
from mtl_stream.model.record import Model
from mtl_stream.model.remembering import remembering
from mtl_stream.model.transfer import features_of
from mtl_stream.options import check_choice
from mtl_stream.predict.drift import DriftTerm
from mtl_stream.predict.further import Finder, LevelTerm
from mtl_stream.predict.kernels import TILE, add_forms, add_term
from mtl_stream.streaming.rows import unusable_value, unusable_weights

_LEVELS = ("unit", "subgroup", "population")
_SCALES = ("response", "link")
_UNSEEN = 1e-8  # more of a row's squares than this, where no row informs, is not rounding
_KEPT_SETTINGS = 4  # a forecast and a few intervals. Each holds up to q^2 + q + 1 numbers a unit
_CENTRED_VALUES = 1 << 17  # at once, so that they stay in the cache


def _described(fit: Model, table: Any, level: str) -> tuple[pd.Index, np.ndarray | None]:
    """Return the fit's units and then the others in `table`, with the features of those."""
    if (table := features_of(fit, table)) is None or fit.coding is None:
        return fit.units, None
    if level == "population":
        raise ModelError("level='population' ignores unit_features. Leave one of the two out.")
    features = fit.coding.matrix(new := table[find_units(fit.units, table.index) < 0])
    if not len(new):
        return fit.units, None
    return appended(fit.units, new.index), features


def _coefficients(
    fit: Model, level: str, features: np.ndarray | None, spread: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return working theta (m, q), and with `spread` its covariance (m, q, q).

    The last is an unseen unit's. Before it come the fit's units, except at the population level,
    and those that have only `features`.
    """
    population, units = fit.solution.population, fit.solution.units
    components, groups, whole = fit.solution.components, [], np.eye(fit.solution.basis.q)[None]
    if level == "unit":
        groups.append((units.theta, units.within(fit.n_components), units.borrowed))
    elif level == "subgroup":
        membership = units.membership(fit.n_subgroups)
        groups.append((membership.T @ population.alpha, components.shares_given(membership), whole))
    groups.append((population.share[None] @ population.alpha, components.share[:, None], whole))
    theta = np.concatenate([group[0] for group in groups])
    covariance = None
    if spread:
        covariance = np.concatenate([components.theta_covariance(*group[1:]) for group in groups])
        if level == "unit":
            covariance[:-1] += fit.solution.outlier_noise()
    if features is None:
        return theta, covariance
    means, spreads = fit.solution.from_features(features)
    if covariance is not None:
        covariance = np.insert(covariance, -1, spreads, 0)
    return np.insert(theta, -1, means, 0), covariance


def _noise(fit: Model, level: str, interval: float) -> np.ndarray:
    """Return (m,) the noise variance that gives a normal interval the width of Student's."""
    units, law = fit.solution.units, fit.solution.population.noise
    known = slice(0 if level == "population" else None)
    ratio, df = np.append(units.noise[known], law.scale), np.append(units.noise_df[known], law.df)
    return fit.sigma2 * ratio * t_growth(df, interval)


def _check(level: str, interval: float | None, scale: str) -> None:
    if isinstance(level, float):
        raise ModelError(f"There is no level {level}. For an interval, give interval={level}.")
    check_choice("level", level, _LEVELS)
    check_choice("scale", scale, _SCALES)
    if interval is not None:
        check_level(interval)


class Predictor:
    """What prediction needs of a fit. Threads may share one, and it can travel to a worker."""

    def __init__(
        self, fit: Model, level: str, interval: float | None, scale: str, unit_features: Any = None
    ) -> None:
        _check(level, interval, scale)
        basis, population, design = fit.solution.basis, fit.solution.population, fit.design
        self.design = design
        self.outputs = ["prediction"] + ["lower", "upper"] * (interval is not None)
        self._quantile = interval and NormalDist().inv_cdf((1 + interval) / 2)
        self._family = "gaussian" if scale == "link" else fit.family
        self._unit_family = None
        if self._family == "mixed":
            self._unit_family = pd.Index(list(FAMILIES)).get_indexer(fit.unit_family)
        by_unit = level != "population" or self._family == "mixed"
        units, features = _described(fit, unit_features, level)
        self._find, self._n_known = Finder(units) if by_unit else None, fit.n_units
        self._further = [
            LevelTerm(*each, by_level=level != "population" or not each[0].random)
            for each in fit.further
        ]
        self._borrowed = np.ones(1)
        if level == "unit" and fit.further:
            self._borrowed = np.append(
                np.einsum("maa->m", fit.solution.units.borrowed) / basis.q, 1
            )
        self._noise = None
        if interval and fit.family == "gaussian" and not fit.estimates:
            self._noise = np.pad(
                _noise(fit, level, interval), (0, len(units) - fit.n_units), "edge"
            )
        self._weights = None if self._noise is None else design.weights

        theta, spread = _coefficients(
            fit, level, features, bool(interval) or self._family != "gaussian"
        )
        by_term = np.array(fit.departures.theta(theta).T, order="C")
        self._coefficients = [*by_term, *fit.departures.beta[:, None]]
        self._features = design.features[: basis.q] + fit.departures.features
        self._centre, self._spread, self._blind = basis.centre[:-1], None, None
        self._drift = None
        if drift := fit.solution.drift:
            belief = None
            if spread is not None:
                noise = np.full(len(theta), population.sigma2)
                noise = noise if self._noise is None else self._noise * basis.y_scale**2
                belief = Belief(theta, np.ascontiguousarray(spread), noise)
            self._drift = DriftTerm(fit, drift, belief, interval, by_unit=level == "unit")
        elif spread is not None:
            # Both forms act on the user's centred columns, where nothing cancels.
            q, n_alpha = basis.q, population.alpha.size
            z, x = basis.matrix[:q, :q] / basis.y_scale, basis.matrix[:-1, q:-1] / basis.y_scale
            shared = x @ population.errors.covariance[n_alpha:, n_alpha:] @ x.T
            self._spread = shared, np.ascontiguousarray(z @ spread @ z.T)
            if interval and level != "population" and population.blind.any():
                blind = np.zeros_like(spread, order="C")
                by_subgroup = z @ population.blind @ z.T * basis.y_scale**2
                blind[: fit.n_units] = by_subgroup[fit.solution.units.labels]
                self._blind = np.empty((0, 0)), blind

    def afresh(self) -> "Predictor":
        """Return one with the same tables, and no memory of the ids that this one has met."""
        predictor = copy(self)
        predictor._find = copy(self._find)
        predictor._further = [term.afresh() for term in self._further]
        return predictor

    def roles(self, offered: Sequence[str]) -> dict[str, Role]:
        """Return the columns to read, and how. The unit's are optional where they do not count."""
        parsed = self.design.parsed
        names = [name for node in (*parsed.factors, *parsed.offsets) for name in node.columns()]
        names += [name for term in self._further for name in term.columns]
        names += [self._drift.time] if self._drift else []
        names += [self._weights] if self._weights else []
        units = [name for name in parsed.units if self._find or name in offered]
        return {n: "id" if n in self.design.ids else "value" for n in names + units or offered[:1]}

    def linear(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of each row's eta."""
        return self._eta(block)[:2]

    def _eta(self, block: Block) -> tuple[Any, ...]:
        """Return those, and the block's factors, units, places and mask of unseen units."""
        design = self.design
        factors = Factors(design.parsed, block, design.levels, design.constants)
        eta = np.zeros(factors.n_rows)
        if design.levels:
            eta[absent := factors.incomplete()] = np.nan
            if np.any(factors.outside(design.levels)):
                design.refuse_unseen({f: factors.present(f, ~absent) for f in design.levels})

        unseen = None
        found = self._find([block[name] for name in design.units]) if self._find else None
        if found is not None and found.min(initial=0) < 0:
            eta[found < 0] = np.nan
            found = np.maximum(found, 0)
        if found is not None and len(self._coefficients[0]) > 1:
            places = found
            unseen = found >= self._n_known
        else:
            places = np.zeros(len(eta), np.int32)

        for feature, coefficients in zip(self._features, self._coefficients, strict=True):
            _add(eta, factors.column(feature), coefficients, places, feature.name)
        if (offset := total_offset(design.parsed, block)) is not None:
            _add(eta, offset, np.ones(1), places, "The offset")
        variance = None if self._spread is None else self._forms(factors, places, *self._spread)
        if self._drift:
            variance = self._drift.add(block, factors, places, eta)
        for term in self._further:
            term.add(block, factors, eta, variance, self._borrowed.take(places, mode="clip"))
        return eta, variance, factors, found, places, unseen

    def __call__(self, block: Block) -> tuple[list[np.ndarray], int]:
        """Return an array for each of `outputs`, and how many predictions are for unseen units."""
        eta, variance, factors, found, places, unseen = self._eta(block)
        n_unseen = 0 if unseen is None else int(np.count_nonzero(~np.isnan(eta[unseen])))
        if variance is None:
            return [eta], n_unseen
        if self._noise is not None:
            variance += self._noise.take(places) / self._row_weights(block)
        outputs = self._to_scale(eta, variance, found)
        if self._blind is not None:
            # The row leans on a coefficient that none of its subgroup's rows informed.
            unknown = self._forms(factors, places, *self._blind) > _UNSEEN
            outputs[1][unknown] = outputs[2][unknown] = np.nan
        return outputs, n_unseen

    def _forms(
        self, factors: Factors, places: np.ndarray, shared: np.ndarray, own: np.ndarray
    ) -> np.ndarray:
        """Return `add_forms` of each row's centred columns, as for the variance of eta."""
        centre, variance = self._centre, np.zeros(factors.n_rows)
        columns = [factors.column(feature) for feature in self.design.features]
        step = max(TILE, _CENTRED_VALUES // len(columns))
        centred = np.empty((len(columns), step))
        for start in range(0, len(variance), step):
            rows = slice(start, start + step)
            for line, column, middle in zip(centred, columns, centre, strict=True):
                np.subtract(column[rows], middle, out=line[: len(variance[rows])])
            add_forms(variance[rows], centred, shared, own, places[rows])
        return np.maximum(variance, 0.0, out=variance)

    def _row_weights(self, block: Block) -> np.ndarray | float:
        if self._weights is None:
            return 1.0
        weights = evaluate_numbers(Node("column", value=self._weights), block)
        if (weights < 0).any():
            raise unusable_weights(self._weights)
        return np.where(weights > 0, weights, np.nan)

    def _to_scale(
        self, eta: np.ndarray, variance: np.ndarray, found: np.ndarray | None
    ) -> list[np.ndarray]:
        if self._unit_family is None:
            return self._through_link(FAMILIES[self._family], eta, variance)
        assert found is not None
        if (found >= len(self._unit_family)).any():
            raise DataError(
                "The data hold a unit that the fit has not seen, so its family is not known. "
                "Leave it out, or predict on the link scale."
            )
        codes, outputs = self._unit_family[found], np.empty((len(self.outputs), len(eta)))
        for family in FAMILIES.values():
            rows = codes == family.code
            outputs[:, rows] = self._through_link(family, eta[rows], variance[rows])
        return list(outputs)

    def _through_link(self, family: Any, eta: np.ndarray, variance: np.ndarray) -> list[np.ndarray]:
        with np.errstate(over="ignore"):
            outputs = [family.mean(eta, variance)]
            if self._quantile:
                margin = self._quantile * np.sqrt(variance)
                outputs += [family.inverse_link(eta - margin), family.inverse_link(eta + margin)]
        return outputs


_kept = remembering(Predictor, _KEPT_SETTINGS)


def predictor_of(
    fit: Model, level: str, interval: float | None, scale: str, unit_features: Any
) -> Predictor:
    """Return a `Predictor`, whose tables by unit are kept for as long as the fit lives."""
    if unit_features is not None:
        return Predictor(fit, level, interval, scale, unit_features)
    _check(level, interval, scale)
    return _kept(fit, level, interval, scale).afresh()


def _add(
    eta: np.ndarray, column: np.ndarray, coefficients: np.ndarray, places: np.ndarray, name: str
) -> None:
    # Read-only and of two types, so that the kernel compiles at most twice.
    values = np.ascontiguousarray(column, None if column.dtype == np.float32 else np.float64).view()
    values.flags.writeable = False
    if add_term(eta, values, coefficients, places):
        raise unusable_value(name)
