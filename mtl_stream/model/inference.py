"""Standard errors, intervals and tests."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc, ndtri, stdtr, stdtrit

from mtl_stream.errors import ModelError, suggest
from mtl_stream.formula.categories import content
from mtl_stream.formula.features import INTERCEPT
from mtl_stream.formula.terms import key_name
from mtl_stream.io.tables import beside_ids
from mtl_stream.model.record import Model
from mtl_stream.model.times import as_times
from mtl_stream.options import checked

Clustered: TypeAlias = bool | str | Sequence[str] | None

_MANY = 1e6  # degrees of freedom, past which F is chi-squared to six digits


def check_level(level: float) -> None:
    if isinstance(level, str | None) or not 0 < level < 1:
        raise ModelError(f"An interval's level lies between 0 and 1, such as 0.95, not {level!r}.")


def t_quantiles(df: np.ndarray, level: float) -> np.ndarray:
    """Return the half-widths of Student's intervals, for many `df` of few distinct values."""
    places, distinct = pd.factorize(df)
    return stdtrit(distinct, (1 + level) / 2)[places]


def t_growth(df: np.ndarray, level: float) -> np.ndarray:
    """Return what to multiply a variance by, to give a normal interval the width of Student's."""
    return (t_quantiles(df, level) / ndtri((1 + level) / 2)) ** 2


def errors_named(fit: Model, clustered: Clustered) -> str:
    """Return the words that say which errors these are, where they are not the usual ones."""
    if (kind := _kind(fit, clustered)) is None:
        return f", clustered by {' and '.join(fit.clustered)}" * bool(fit.clustered)
    return ", clustered by unit" if kind else ", from the model alone"


def _kind(fit: Model, clustered: Clustered) -> bool | None:
    if isinstance(clustered, bool | np.bool_ | None):
        return clustered
    names = list(clustered) if isinstance(clustered, list | tuple) else [clustered]
    if names and sorted(map(str, names)) == sorted(fit.clustered):
        return None
    if len(names) == 1 and tuple(names) == fit.design.units:
        return True
    raise ModelError(
        f"clustered is None, True for errors by unit, or False, not {clustered!r}. To cluster by "
        "another column, give it to fit or summarize."
    )


def _covariance(fit: Model, clustered: Clustered) -> tuple[np.ndarray, np.ndarray]:
    """Return the covariance (D, D) of alpha and beta, and their degrees of freedom (D,)."""
    population = fit.solution.population
    kinds = {None: population.errors, False: population.model, True: population.clustered}
    covariance, df = fit.departures.covariance(kinds[_kind(fit, clustered)])
    unknown = np.isnan(df)
    unknown[: population.alpha.size] |= fit.solution.unidentified().ravel()
    covariance[unknown], covariance[:, unknown] = np.nan, np.nan
    return covariance, df


def _t_columns(
    estimate: np.ndarray, variance: np.ndarray, df: np.ndarray, level: float
) -> dict[str, np.ndarray]:
    check_level(level)
    error = np.sqrt(np.where(np.isnan(estimate) | (variance <= 0), np.nan, variance))
    margin = stdtrit(df, (1 + level) / 2) * error
    return {
        "estimate": estimate,
        "std_error": error,
        "p_value": 2 * stdtr(df, -np.abs(estimate / error)),
        "ci_low": estimate - margin,
        "ci_high": estimate + margin,
    }


@checked
def coef_table(fit: Model, *, level: float = 0.95, clustered: Clustered = None) -> pd.DataFrame:
    """Return a row for every coefficient, with its standard error, p-value and interval.

    The default errors hold when rows are serially correlated or noise differs between units.
    `clustered=False` gives the model's own, as lme4 does, and True those by unit alone.
    The coefficients of an absorbed term always have the model's own.

    >>> fit.coef_table(level=0.9).columns.tolist()
    ['term', 'subgroup', 'estimate', 'std_error', 'p_value', 'ci_low', 'ci_high']
    """
    alpha, beta = fit.alpha, fit.beta
    covariance, df = _covariance(fit, clustered)
    absorbed = [table["std_error"] ** 2 for table in fit.absorbed]
    variance = np.concatenate([np.diag(covariance), *absorbed])
    df = np.append(df, np.full(len(variance) - len(df), fit.n_rows - len(variance)))
    places = np.append(np.arange(len(alpha)).repeat(alpha.shape[1]), np.full(len(beta), -1))
    columns = {
        "term": [*alpha.columns] * len(alpha) + [*beta.index],
        "subgroup": pd.array(fit.subgroups.to_numpy()).take(places, allow_fill=True),
        **_t_columns(np.append(alpha, beta), variance, df, level),
    }
    global_first = np.roll(np.arange(len(df)), len(beta))
    return pd.DataFrame(columns).iloc[global_first].reset_index(drop=True)


@checked
def vcov(fit: Model, *, clustered: Clustered = None) -> pd.DataFrame:
    """Return the covariance of `coef_table`'s rows, by term and subgroup, less absorbed terms.

    >>> fit.vcov().shape
    (4, 4)
    """
    table, p = coef_table(fit)[["term", "subgroup"]], len(fit.departures.features)
    index = pd.MultiIndex.from_frame(table.drop(table.index[p : len(fit.beta)]))
    return pd.DataFrame(np.roll(_covariance(fit, clustered)[0], p, (0, 1)), index, index)


@checked
def effects(fit: Model, factor: str, *, errors: bool = False) -> pd.DataFrame:
    """Return the effects of a further bar, an absorbed term or the time, by level and term.

    For the unit they are its random effects: `unit_coefs` less its subgroup's mean. With
    `errors`, the table has the standard errors instead.

    >>> mtl.fit(rows.assign(day=rows.index % 9), formula + " + (1 | day)").effects("day").shape
    (9, 1)
    """
    wanted, unit = set(str(factor).replace(" ", "").split(":")), ":".join(fit.design.units)
    tables = [
        pd.DataFrame(
            (own.errors if errors else own.values).T, own.levels, [c.name for c in columns]
        )
        for part, columns, own in fit.further
        if any(
            wanted == set(key_name(k).replace(" ", "").split(":")) for k in (part.key, part.written)
        )
    ]
    if tables:
        return pd.concat(tables, axis=1).rename_axis(columns="term")
    if (drift := fit.solution.drift) and factor == fit.time:
        mean, variance = drift.shared.known_apart
        index = pd.Index(as_times(drift.shared.spans[0], drift.dated), name=fit.time)
        return pd.DataFrame(
            np.sqrt(variance) if errors else mean, index, pd.Index([INTERCEPT], name="term")
        )
    if wanted == set(unit.replace(" ", "").split(":")):
        if errors:
            raise ModelError("The units' standard errors are in unit_table().")
        return fit.unit_coefs - fit.membership @ fit.alpha.fillna(0.0)
    for node, levels in fit.design.levels.items():
        if wanted <= {each.name.replace(" ", "") for each in (node, content(node))}:
            table = (
                coef_table(fit).dropna(subset="estimate").query("subgroup.isna()").set_index("term")
            )
            values = table["std_error" if errors else "estimate"]
            values = values.reindex([f"{node.name}[{level}]" for level in levels], fill_value=0.0)
            if values.any():
                index = pd.Index(levels, name=content(node).name)
                return values.set_axis(index).to_frame(INTERCEPT).rename_axis(columns="term")
    known = [unit, *(key_name(part.key) for part, _, _ in fit.further)]
    known += [fit.time] if fit.time else []
    raise ModelError(f"The fit has no factor {factor!r}. {suggest(str(factor), known)}")


@checked
def feature_table(fit: Model, *, level: float = 0.95) -> pd.DataFrame:
    """Return what each of `unit_features` tells of a unit, with errors and intervals.

    With subgroups, a row is the change in the log odds of one against the first. Without, it is
    the change in the coefficient of a heterogeneous term.

    >>> sizes = rows.groupby("unit")[["x1"]].mean()
    >>> mtl.fit(rows, formula, unit_features=sizes).feature_table().feature.tolist()
    ['Intercept', 'x1']
    """
    if (regression := fit.solution.regression) is None or fit.coding is None:
        raise ModelError("The fit has no features of units. Give unit_features= to fit or fuse.")
    q, names = fit.solution.basis.q, [INTERCEPT, *(each.name for each in fit.coding.columns)]
    if fit.n_subgroups > 1:
        of: dict[str, Any] = {"subgroup": fit.subgroups[1:]}
        change, first = np.eye(fit.n_subgroups - 1), 0
    else:  # the intercepts are alpha's
        of = {"term": fit.design.heterogeneous}
        change, first = fit.solution.basis.jacobian[:q, :q], q
    whole = np.kron(fit.coding.to_user, change)
    variance = np.einsum("ij,jk,ik->i", whole, regression.covariance, whole, optimize=True)
    df = np.full(len(whole), max(fit.n_units - len(names), 1))
    columns = {
        "feature": np.repeat(names, len(change)),
        **{name: np.tile(values, len(names)) for name, values in of.items()},
        **_t_columns(whole @ regression.free.ravel(), variance, df, level),
    }
    return pd.DataFrame(columns).iloc[first:].reset_index(drop=True)


@checked
def unit_table(fit: Model, *, level: float = 0.95) -> pd.DataFrame:
    """Return a row for each unit and heterogeneous term: `unit_coefs` with errors and intervals.

    >>> fit.unit_table().columns.tolist()
    ['unit', 'term', 'subgroup', 'estimate', 'std_error', 'ci_low', 'ci_high']
    """
    check_level(level)
    basis, population, units = fit.solution.basis, fit.solution.population, fit.solution.units
    q, split, borrowed = basis.q, population.alpha.size, units.borrowed
    spread = fit.solution.belief().covariance + (0 if units.carried is None else units.carried)
    # The weight on the subgroup is itself estimated (Prasad and Rao's term, for even units).
    doubt = 2 * (q + 1) / fit.n_units * np.linalg.pinv(population.precision, hermitian=True)
    variance = np.einsum("maa->ma", basis.psi(spread + borrowed @ doubt @ borrowed.mT))
    through = basis.jacobian[:q, q:-1]  # an intercept at zero moves with beta
    variance = variance + np.diag(
        through @ population.errors.covariance[split:, split:] @ through.T
    )
    error = np.sqrt(np.maximum(variance + fit.departures.unit_variance(fit.solution), 0))
    margin = (error * t_quantiles(units.noise_df, level)[:, None]).ravel()
    estimate = fit.unit_coefs.to_numpy().ravel()
    table = {
        "term": np.tile(fit.design.heterogeneous, fit.n_units),
        "subgroup": fit.labels.to_numpy().repeat(q),
        "estimate": estimate,
        "std_error": error.ravel(),
        "ci_low": estimate - margin,
        "ci_high": estimate + margin,
    }
    return beside_ids(fit.units.repeat(q), pd.DataFrame(table))


@checked
def compare_subgroups(
    fit: Model, *, level: float = 0.95, clustered: Clustered = None
) -> pd.DataFrame:
    """Return Wald tests of the difference between each pair of subgroups, a row for each term.

    They are valid only for a grouping chosen without these data (`labels=`). Subgroups that
    were found here differ by construction; the column `valid` says which case holds.

    >>> fit.compare_subgroups().valid.tolist()
    [False]
    """
    if fit.n_subgroups == 1:
        raise ModelError("The fit has one subgroup, so there is no pair to compare.")
    alpha, (n_subgroups, q) = fit.alpha.to_numpy(), fit.alpha.shape
    covariance, df = _covariance(fit, clustered)
    blocks = covariance[: alpha.size, : alpha.size].reshape(n_subgroups, q, n_subgroups, q)
    a, b = np.triu_indices(n_subgroups, 1)
    gap = alpha[a] - alpha[b]
    spread = blocks[a, :, a] + blocks[b, :, b] - blocks[a, :, b] - blocks[b, :, a]
    pair_df, variance = np.minimum(df[a * q], df[b * q]), np.einsum("naa->na", spread)

    # All terms at once: Hotelling's form of the Wald statistic, on scaled terms.
    usable = np.isfinite(gap + variance).all(axis=1) & (pair_df >= q)
    scale = np.sqrt(variance[usable])
    scaled, wald = gap[usable] / scale, np.full(len(a), np.nan)
    inverse = np.linalg.pinv(spread[usable] / scale[:, :, None] / scale[:, None], hermitian=True)
    wald[usable] = np.einsum("na,nab,nb->n", scaled, inverse, scaled)
    finite = np.clip(pair_df, q, _MANY)
    hotelling = fdtrc(q, finite - q + 1, wald * (finite - q + 1) / (q * finite))
    return pd.DataFrame(
        {
            "subgroup": fit.subgroups[a].repeat(q),
            "other": fit.subgroups[b].repeat(q),
            "term": [*fit.design.heterogeneous] * len(a),
            **_t_columns(gap.ravel(), variance.ravel(), np.repeat(pair_df, q), level),
            "wald": np.repeat(wald, q),
            "wald_p_value": np.repeat(np.where(pair_df > _MANY, chdtrc(q, wald), hotelling), q),
            "valid": fit.method == "labels",
        }
    )
