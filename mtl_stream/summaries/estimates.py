"""Summaries from the estimates and covariances of models that others fitted."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.errors import DataError, suggest
from mtl_stream.formula.features import INTERCEPT
from mtl_stream.formula.spelling import spell
from mtl_stream.formula.syntax import parse, quote
from mtl_stream.options import checked
from mtl_stream.summaries.combine import combine
from mtl_stream.summaries.merge import digest
from mtl_stream.summaries.summaries import Summaries

_TIDY_ESTIMATES = {"term", "estimate"}
_TIDY_COVARIANCES = {"term", "other_term", "covariance"}


@checked
def from_estimates(
    estimates: Any,
    covariances: Any = None,
    *,
    heterogeneous: Sequence[Any] | None = None,
    terms: Sequence[str] | None = None,
    units: Sequence[Hashable] | None = None,
) -> Summaries:
    """Return summaries for `fuse` from each site's own estimates and their covariance.

    Parameters
    ----------
    estimates
        A site x term DataFrame or (M, k) array, a mapping from site to Series, or a tidy table
        with the columns `term`, `estimate` and the site's id. NaN marks a term that a site lacks.
    covariances
        An (M, k, k) array or a list in the order of the sites, a mapping from site to matrix, or
        a tidy table with `term`, `other_term`, `covariance` and the site's id. For one term, a
        `std_error` column among tidy estimates will do.
    heterogeneous
        The terms that may differ between subgroups; the default is all. The rest are global.
    terms, units
        Names for the columns and rows of an array of estimates.

    >>> from_estimates([[0.2], [1.9]], [[[0.01]], [[0.04]]], terms=["dose"]).n_units
    2
    """
    table, errors = _estimate_table(estimates, terms, units)
    if covariances is None and errors is None:
        raise DataError(
            "from_estimates needs each site's covariance matrix. Standard errors alone do only "
            "for one term, as a std_error column of a tidy table."
        )
    matrices = errors if covariances is None else _covariance_array(covariances, table)
    assert matrices is not None
    names = [str(term) for term in table.columns]
    inside = names if heterogeneous is None else _chosen(heterogeneous, names)
    order = sorted(names, key=lambda name: (name != INTERCEPT, name not in inside))

    values = table.to_numpy(float)
    precision, log_det = _precisions(values, matrices, table.index)
    # The form (b - estimate)' precision (b - estimate), as a Gram matrix of the terms and y.
    k, given = len(names), np.nan_to_num(values)
    columns = np.concatenate([np.tile(np.eye(k), (len(table), 1, 1)), given[:, :, None]], axis=2)
    columns = columns[:, :, [*map(names.index, order), k]]
    gram = columns.mT @ precision @ columns
    if INTERCEPT in names:
        weight = gram[:, 0, 0].copy()
        mean = gram[:, 0, 1:] / np.where(weight > 0, weight, 1.0)[:, None]
        gram = gram[:, 1:, 1:] - weight[:, None, None] * mean[:, :, None] * mean[:, None, :]
    else:
        weight, mean = np.ones(len(table)), np.zeros((len(table), k + 1))

    first, second = np.triu_indices(mean.shape[1])
    summaries = Summaries(
        formula=_formula(names, inside, table.index),
        units=table.index,
        count=np.isfinite(values).sum(axis=1),
        weight=weight,
        mean=np.ascontiguousarray(mean),
        cross=np.ascontiguousarray(gram[:, first, second]),
        log_weight=log_det,
        estimates=True,
    )
    summaries = combine([summaries])
    return replace(summaries, digests=(digest(summaries),))


def _formula(names: list[str], inside: list[str], units: pd.Index) -> str:
    if "estimate" in (*names, *units.names):
        raise DataError("A term or the site's id cannot be named 'estimate'. Rename it.")
    terms = {name: () if name == INTERCEPT else (parse(quote(name)),) for name in names}
    sides = ([terms[name] for name in names if (name in inside) == side] for side in (False, True))
    return spell("estimate", next(sides), next(sides), [str(name) for name in units.names])


def _chosen(heterogeneous: Sequence[Any], names: list[str]) -> list[str]:
    listed = [heterogeneous] if isinstance(heterogeneous, str) else list(heterogeneous)
    places: dict[Any, str] = dict(enumerate(names))
    chosen = [str(term) if str(term) in names else places.get(term, str(term)) for term in listed]
    for term in chosen:
        if term not in names:
            raise DataError(f"The estimates have no term {term!r}. {suggest(str(term), names)}")
    if not chosen:
        raise DataError("heterogeneous is empty. Name the terms that may differ between sites.")
    return chosen


def _site_column(table: pd.DataFrame, known: set[str]) -> Any:
    others = [name for name in table.columns if name not in known | {"std_error"}]
    named = [name for name in others if name in ("unit", "site")]
    if len(found := named or others) != 1:
        raise DataError(
            f"A tidy table needs the columns {sorted(known)} and one for the site, named 'site' "
            f"or 'unit' if there are others. This one has {list(table.columns)}."
        )
    return found[0]


def _refuse_repeats(keys: pd.DataFrame) -> None:
    if (again := keys.duplicated()).any():
        site, *terms = keys[again].iloc[0].tolist()
        raise DataError(f"Site {site!r} gives {' with '.join(map(repr, terms))} twice. Keep one.")


def _estimate_table(
    estimates: Any, terms: Sequence[str] | None, units: Sequence[Hashable] | None
) -> tuple[pd.DataFrame, np.ndarray | None]:
    """Return the estimates as site x term, and their variances (M, 1, 1) if they came along."""
    variances = None
    if isinstance(estimates, pd.DataFrame) and set(estimates.columns) >= _TIDY_ESTIMATES:
        site = _site_column(estimates, _TIDY_ESTIMATES)
        _refuse_repeats(estimates[[site, "term"]])
        table = estimates.pivot(index=site, columns="term", values="estimate")
        table = table.loc[estimates[site].unique(), estimates["term"].unique()]
        if "std_error" in estimates and table.shape[1] == 1:
            variances = estimates["std_error"].to_numpy(float)[:, None, None] ** 2
    elif isinstance(estimates, Mapping):
        rows = [pd.Series(row) for row in estimates.values()]
        table = pd.DataFrame(rows).set_axis(pd.Index(list(estimates)))
    else:
        table = pd.DataFrame(estimates)
    try:
        table = table.astype(float)
        table = table if terms is None else table.set_axis(list(terms), axis=1)
        table = table if units is None else table.set_axis(pd.Index(units))
    except ValueError as error:
        raise DataError(f"The estimates are not a site x term table of numbers: {error}") from None
    if table.empty or table.columns.has_duplicates:
        raise DataError("The estimates need at least one site, and a different name for each term.")
    if table.index.has_duplicates:
        twice = table.index[table.index.duplicated()].tolist()[0]
        raise DataError(f"Site {twice!r} has two rows of estimates. Keep one.")
    several = table.index.nlevels > 1
    names = [
        name or f"unit{place if several else ''}" for place, name in enumerate(table.index.names)
    ]
    return table.rename_axis(names), variances


def _covariance_array(covariances: Any, table: pd.DataFrame) -> np.ndarray:
    """Return (M, k, k) in the order of `table`, with NaN where nothing was given."""
    n_sites, k = table.shape
    if isinstance(covariances, np.ndarray) and covariances.shape == (n_sites, k, k):
        return covariances.astype(float)
    matrices = np.full((n_sites, k, k), np.nan)
    if isinstance(covariances, pd.DataFrame) and set(covariances.columns) >= _TIDY_COVARIANCES:
        keys = covariances[[_site_column(covariances, _TIDY_COVARIANCES), "term", "other_term"]]
        _refuse_repeats(keys)
        axes = zip((table.index, table.columns, table.columns), keys.columns, strict=True)
        places = np.array([axis.get_indexer(keys[name]) for axis, name in axes])
        known = (places >= 0).all(axis=0)
        matrices[tuple(places[:, known])] = covariances["covariance"].to_numpy(float)[known]
        return np.where(np.isnan(matrices), matrices.mT, matrices)

    if isinstance(covariances, pd.DataFrame) and covariances.index.nlevels == 2:
        covariances = {site: rows.droplevel(0) for site, rows in covariances.groupby(level=0)}
    if not isinstance(covariances, Mapping):
        if isinstance(covariances, pd.DataFrame) or len(covariances) != n_sites:
            raise DataError(f"covariances must hold one matrix for each of the {n_sites} sites.")
        covariances = dict(zip(table.index, covariances, strict=True))
    for matrix, site, present in zip(matrices, table.index, table.notna().to_numpy(), strict=True):
        if site not in covariances:
            raise DataError(f"Site {site!r} has estimates and no covariance. Give it one.")
        own = covariances[site]
        if isinstance(own, pd.DataFrame) and not isinstance(own.columns, pd.RangeIndex):
            own = own.reindex(index=table.columns, columns=table.columns)
        own = np.atleast_2d(np.asarray(own, float))
        if own.shape not in ((k, k), (present.sum(),) * 2):
            raise DataError(
                f"Site {site!r} has {present.sum()} terms and a covariance of shape {own.shape}."
            )
        matrix[np.ix_(*[present | (len(own) == k)] * 2)] = own
    return matrices


def _precisions(
    values: np.ndarray, matrices: np.ndarray, sites: pd.Index
) -> tuple[np.ndarray, np.ndarray]:
    """Return each site's precision (M, k, k), zero for terms it lacks, and its log determinant."""

    def require(fine: np.ndarray, fault: str) -> None:
        if not fine.all():
            raise DataError(f"Site {sites[~fine].tolist()[0]!r} {fault}")

    present = ~np.isnan(values)
    pairs = present[:, :, None] & present[:, None, :]
    matrices = np.where(pairs, matrices, np.eye(values.shape[1]))
    require(present.any(axis=1), "has no estimates. Leave it out.")
    require(~np.isinf(values).any(axis=1), "has an infinite estimate. Make it missing.")
    require(
        np.isfinite(matrices).all(axis=(1, 2)), "lacks a finite covariance for some of its terms."
    )
    indefinite = "has a covariance that is not positive definite. Send it with all its digits."
    variances = np.einsum("maa->ma", matrices)
    require((variances > 0).all(axis=1), indefinite)
    scale = np.sqrt(variances[:, :, None] * variances[:, None, :])
    correlation = matrices / scale
    require(
        (np.abs(correlation - correlation.mT) < 1e-6).all(axis=(1, 2)),
        "has a covariance that is not symmetric.",
    )
    correlation = (correlation + correlation.mT) / 2
    spectrum = np.linalg.eigvalsh(correlation)
    require(spectrum[:, 0] > 1e-12, indefinite)
    return np.linalg.inv(correlation) / scale * pairs, -np.log(spectrum * variances).sum(axis=1)
