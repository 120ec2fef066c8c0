"""What the user gives as known, matched to the units and the terms: labels, Psi and sigma2."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.columns.matching import find_units
from mtl_stream.columns.spelling import plain_all
from mtl_stream.errors import ModelError
from mtl_stream.formula.features import label, sorted_labels
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.reml import Known, Pattern


def check_mapping(mapping: Any, option: str) -> None:
    if not isinstance(mapping, Mapping | pd.Series):
        raise ModelError(
            f"{option} must map each unit's id to its value, as a dict or a pandas Series does. "
            f"A {type(mapping).__name__} has no ids."
        )


def by_unit(mapping: Any, units: pd.Index, option: str) -> pd.Series:
    """Return the value that a mapping or Series gives to each of `units`."""
    check_mapping(mapping, option)
    series = pd.Series(mapping)
    if series.index.has_duplicates:
        pairs = pd.DataFrame({"id": list(series.index), "value": series.array})
        series = series[~pairs.duplicated().to_numpy()]
        for twice in series.index[series.index.duplicated()].tolist():
            raise ModelError(f"{option} gives unit {twice!r} two different values. Give it one.")
    places = find_units(series.index, units) if series.index.nlevels == units.nlevels else None
    lacking = (
        np.ones(len(units), bool) if places is None else np.append(series.isna(), True)[places]
    )
    if lacking.any():
        raise ModelError(
            f"{option} has no value for unit {units[lacking].tolist()[0]!r} ({lacking.sum():,} "
            f"units lack one); its own ids look like {series.index[:1].tolist()}. Give every unit "
            "a value."
        )
    return series.iloc[places]


def named_labels(mapping: Any, units: pd.Index) -> tuple[np.ndarray, list[Any]]:
    """Return each unit's place among the subgroups' names, and those in order.

    Names that are all numbers or all flags stay so. Any others become text.
    """
    given = by_unit(mapping, units, "labels")
    codes, found = given.factorize(sort=isinstance(given.dtype, pd.CategoricalDtype))
    names = np.array(pd.Index(found.tolist(), tupleize_cols=False).infer_objects())
    if names.dtype.kind not in "biuf" or not np.isfinite(names).all():
        names = plain_all(np.array(list(map(label, names)), object))
    if isinstance(given.dtype, pd.CategoricalDtype) and given.dtype.ordered:
        ordered = pd.unique(names).tolist()
    else:
        ordered = list(sorted_labels(names)) if names.dtype == object else sorted(names.tolist())
    return pd.Index(ordered).get_indexer(names)[codes], ordered


def known_components(
    evidence: Evidence, psi: Any, sigma2: float | None, correlated: np.ndarray | bool = True
) -> Known:
    """Return the user's `psi`, `sigma2` and `Design.correlated` in working coordinates."""
    basis = evidence.basis
    root = None if psi is None else basis.working_root(psi_matrix(psi, evidence.terms[: basis.q]))
    pattern = None if np.all(correlated) else Pattern(np.asarray(correlated), basis)
    return Known(root, sigma2 and float(sigma2 * basis.y_scale**2), pattern=pattern)


def psi_matrix(psi: Any, terms: tuple[str, ...]) -> np.ndarray:
    if isinstance(psi, pd.DataFrame) and not isinstance(psi.columns, pd.RangeIndex):
        if set(psi.index) != set(terms) or set(psi.columns) != set(terms):
            raise ModelError(f"psi must have a row and a column for each of {list(terms)}.")
        psi = psi.loc[list(terms), list(terms)]
    matrix = np.asarray(psi, float)
    if matrix.ndim == 0:
        matrix = matrix * np.eye(len(terms))
    if matrix.shape != (len(terms),) * 2:
        raise ModelError(
            f"psi needs a row and a column for each of {list(terms)}, not the shape {matrix.shape}."
        )
    return matrix


def check_psi(psi: Any) -> None:
    """Refuse what is no covariance, whatever the terms turn out to be."""
    with suppress(ValueError, TypeError, KeyError):
        named = isinstance(psi, pd.DataFrame) and not isinstance(psi.columns, pd.RangeIndex)
        matrix = np.atleast_2d(np.asarray(psi.loc[psi.columns] if named else psi, float))
        scale = np.sqrt(np.abs(np.diag(matrix))) + 1e-150
        scaled = matrix / np.outer(scale, scale)
        if np.allclose(scaled, scaled.T) and np.linalg.eigvalsh(scaled)[0] > -1e-8:
            return
    raise ModelError("psi is a covariance, and must be symmetric and positive semi-definite.")
