"""Tables of what each subgroup is like."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from mtl_stream.formula.features import INTERCEPT, sorted_labels
from mtl_stream.io.tables import beside_ids
from mtl_stream.model.inference import t_quantiles
from mtl_stream.model.means import Averager, by_labels
from mtl_stream.model.record import Model
from mtl_stream.model.traits import traits
from mtl_stream.model.unit_features import as_labels, as_numbers, by_ids, rows_of

LEVEL = "level"  # stands for the intercept
MAX_LEVELS = 200  # of a category. One with more is taken for a name
_TYPICAL = 3  # units of each subgroup
_FEATURES = "feature level subgroup estimate std_error ci_low ci_high by_label overall explained"


def terms_table(fit: Model) -> pd.DataFrame:
    """Return each subgroup's terms, with those that set it apart most first."""
    found, q = traits(fit), fit.solution.basis.q
    columns = {
        "subgroup": fit.subgroups.repeat(q),
        "term": [LEVEL if t == INTERCEPT else t for t in fit.design.heterogeneous]
        * len(found.values),
        "estimate": found.values.ravel(),
        "overall": np.tile(found.average, fit.n_subgroups),
        "distance": found.distance.ravel(),
    }
    order = np.lexsort((-columns["distance"], np.arange(fit.n_subgroups).repeat(q)))
    return pd.DataFrame(columns).iloc[order].reset_index(drop=True)


def means_table(fit: Model) -> pd.DataFrame:
    """Return each subgroup's mean of the response, then of each column but a spline's."""
    if (means := fit.means) is None:
        return pd.DataFrame(columns=["column", "subgroup", "estimate", "std_error", "overall"])
    is_net = fit.family == "gaussian" and bool(fit.design.parsed.offsets)
    names = {-1: fit.design.response + " less the offset" * is_net} | {
        j: each.name
        for j, each in enumerate(fit.design.features)
        if each.parts and not any(node.op == "[]" for node in each.term)
    }
    places = list(names)
    columns = {
        "column": np.repeat([*names.values()], fit.n_subgroups),
        "subgroup": np.tile(fit.subgroups, len(names)),
        "estimate": means.mean[:, places].T.ravel(),
        "std_error": means.error[:, places].T.ravel(),
        "overall": means.overall[places].repeat(fit.n_subgroups),
    }
    return pd.DataFrame(columns)


def typical_units(fit: Model) -> pd.DataFrame:
    """Return the units that are expected to lie nearest to their subgroup's mean.

    A unit of few rows is drawn to the mean wherever it really lies, so its doubt counts too.
    """
    population, units = fit.solution.population, fit.solution.units
    gaps = units.theta - population.alpha[units.labels]
    squares = np.einsum("ma,ma->m", gaps @ population.precision, gaps)
    squares += np.einsum("mab,ba->m", units.borrowed, population.psi @ population.precision)
    sure = np.ones(fit.n_units) if units.probabilities is None else units.probabilities.max(axis=1)
    order = np.lexsort((-fit.count, squares, units.labels))
    order = order[~units.outlying[order]]
    labels = units.labels[order]
    kept = order[np.arange(len(order)) - labels.searchsorted(labels) < _TYPICAL]
    facts = {
        "subgroup": fit.subgroups[units.labels[kept]],
        "probability": sure[kept],
        "n_estimates" if fit.estimates else "n_rows": fit.count[kept],
    }
    return beside_ids(fit.units[kept], pd.DataFrame(facts))


def _describe(
    fit: Model, name: str, known: np.ndarray, columns: dict[Any, Any], level: float
) -> pd.DataFrame:
    """Return the rows of a feature. `columns` gives (M,) its values, or a flag for each level."""
    units, size = fit.solution.units, fit.n_subgroups
    known = known & ~units.outlying
    placed = fit.coding is not None and any(each.feature == name for each in fit.coding.columns)
    averager = Averager(units.membership(size), known, corrected=not placed)
    labelled, found, total, are_shares = by_labels(units, size, known), [], 0.0, True
    for make in columns.values():
        values = np.asarray(make(), float)
        own = values[known]
        are_shares &= bool(((own == 0) | (own == 1)).all())
        total += own.var() * len(own)
        found.append((*averager(values), labelled(values).mean, own.mean()))
    mean, error, count, explained, by_label, overall = map(np.array, zip(*found, strict=True))
    if are_shares:  # the correction can pass 0 and 1
        mean = mean.clip(0, 1)
        mean = mean / mean.sum(axis=0) if len(mean) > 1 else mean
        low, high = _wilson(mean, error, count, level)
    else:
        margin = error * t_quantiles(np.fmax(count[0] - 1, 1), level)
        low, high = mean - margin, mean + margin
    table = (
        name,
        np.repeat(np.array(list(columns), object), size),
        np.tile(fit.subgroups, len(columns)),
        *map(np.ravel, (mean, error, low, high, by_label)),
        overall.repeat(size),
        explained.sum() / total if total else 0.0,
    )
    return pd.DataFrame(dict(zip(_FEATURES.split(), table, strict=True)))


def _wilson(
    share: np.ndarray, error: np.ndarray, count: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return Wilson's interval, which has a width at 0 and 1, or Wald's ends where wider."""
    z = ndtri((1 + level) / 2)
    prior = z**2 / count
    centre = (share + prior / 2) / (1 + prior)
    margin = np.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
    low, high = (
        np.fmin(centre - margin, share - z * error),
        np.fmax(centre + margin, share + z * error),
    )
    return low.clip(0, 1), high.clip(0, 1)


def _parts(fit: Model, series: pd.Series, level: float) -> Iterator[pd.DataFrame]:
    name, known = str(series.name), series.notna().to_numpy()
    if (numbers := as_numbers(series)) is not None:
        yield _describe(fit, name, known, {None: lambda: numbers}, level)
    else:
        codes, labels = as_labels(series)
        marks = {each: np.append(np.array(labels) == each, False) for each in sorted_labels(labels)}
        columns = {each: lambda own=own: own[codes] for each, own in marks.items()}
        yield _describe(fit, name, known, columns, level)
    if not known.all():
        absent = {None: lambda: ~known}
        yield _describe(fit, name, np.ones_like(known), absent, level).assign(
            feature=f"{name} is missing"
        )


def features_table(fit: Model, table: Any, level: float) -> tuple[pd.DataFrame, list[str]]:
    """Return each subgroup's mean of each number and share of each category, and findings.

    The parts of an id such as store:brand count as categories.
    """
    given, parts, notes = dict[str, pd.Series](), list[pd.DataFrame](), list[str]()
    if fit.units.nlevels > 1 and fit.grid is None and fit.n_subgroups > 1:
        ids = fit.units.to_frame(index=False)
        given = {n: ids[n].astype("category") for n in ids if ids[n].nunique() <= MAX_LEVELS}
    if table is not None:
        rows, notes = rows_of(by_ids(table, fit.design.units, "table"), fit.units, "The table")
        given |= dict(rows.items())
    for series in given.values():
        if not (series.notna().to_numpy() & ~fit.solution.units.outlying).any():
            notes.append(f"{series.name} has no value for these units, so it is left out.")
        elif as_numbers(series) is None and (count := series.nunique()) > MAX_LEVELS:
            notes.append(f"{series.name} is text of {count:,} different values, so it is left out.")
        else:
            parts += _parts(fit, series, level)
            if series.dtype.kind in "Mm":
                notes.append(
                    f"{series.name} is in days{' since 1970' * (series.dtype.kind == 'M')}."
                )
    if not parts:
        return pd.DataFrame(columns=_FEATURES.split()), notes
    parts.sort(key=lambda part: -part["explained"].iloc[0])
    return pd.concat(parts, ignore_index=True), notes
