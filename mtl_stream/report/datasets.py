"""A fit as xarray Datasets."""

from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mtl_stream.io.indexes import encode_index
from mtl_stream.model.inference import coef_table
from mtl_stream.model.record import Model
from mtl_stream.report.export import effects_table

if TYPE_CHECKING:
    import xarray as xr


def path_dataset(fit: Model) -> "xr.Dataset":
    """The solution path by `step`. A `node` is a unit, or for the refined method a cluster."""
    import xarray as xr

    path = fit.fusion_path
    return xr.Dataset(
        {
            "lam": ("step", path.lam),
            "n_subgroups": ("step", path.labels.max(axis=1, initial=0) + 1),
            "criterion": ("step", path.criterion),
            "iterations": ("step", path.iterations),
            "converged": ("step", path.converged),
            "theta": (("step", "node", "term"), fit.departures.theta(path.theta)),
            "labels": (("step", "node"), path.labels),
        },
        {"term": list(fit.design.heterogeneous)},
    )


def _variances(fit: Model) -> pd.DataFrame:
    rows = [
        (factor, *terms, value)
        for factor, covariance in fit.variances.items()
        for terms, value in zip(
            product(covariance, repeat=2), covariance.to_numpy().flat, strict=True
        )
    ]
    return pd.DataFrame(rows, columns=["factor", "term", "other_term", "estimate"])


def to_xarray(fit: Model) -> "xr.Dataset":
    """Return every result. Where the units are cells of a grid, they lie on that grid.

    >>> fit.to_xarray().unit_coefs.dims
    ('unit', 'term')
    """
    import xarray as xr

    table, p = coef_table(fit), len(fit.beta)
    variables: dict[str, tuple[tuple[str, ...], np.ndarray]] = {
        "psi": (("term", "other_term"), fit.psi.to_numpy()),
        "criterion": (("candidate",), fit.selection.to_numpy()),
        "subgroup_psi": (
            ("subgroup", "term", "other_term"),
            fit.subgroup_psi.to_numpy().reshape(fit.n_subgroups, *fit.psi.shape),
        ),
        "group_on": (("term",), fit.psi.index.isin(fit.group_on or fit.psi.index)),
    }
    for column, series in fit.boundaries.items():
        variables[f"boundary_{column}"] = (("boundary",), series.to_numpy())
    for column in ("estimate", "std_error", "p_value", "ci_low", "ci_high"):
        suffix, values = "" if column == "estimate" else f"_{column}", table[column].to_numpy()
        variables[f"beta{suffix}"] = (("global_term",), values[:p])
        variables[f"alpha{suffix}"] = (("subgroup", "term"), values[p:].reshape(fit.alpha.shape))
    if fit.further or fit.time:
        for name, frame in {"effect": effects_table(fit), "variance": _variances(fit)}.items():
            variables |= {f"{name}_{c}": ((name,), own.to_numpy()) for c, own in frame.items()}
    by_unit = {
        "labels": ((), fit.labels.to_numpy()),
        "outlier": ((), fit.solution.units.outlying),
        "count": ((), fit.count),
        "membership": (("subgroup",), fit.membership.to_numpy()),
        "unit_coefs": (("term",), fit.unit_coefs.to_numpy()),
        "unit_estimates": (("term",), fit.unit_estimates.to_numpy()),
    }
    for name, (dims, values) in by_unit.items():
        if fit.grid is None:
            variables[name] = (("unit", *dims), values)
        else:
            variables[name] = ((*fit.grid, *dims), _on_grid(fit, values))

    terms = list(fit.design.heterogeneous)
    coords = {
        "subgroup": fit.subgroups.to_numpy(),
        "term": terms,
        "other_term": terms,
        "global_term": np.array(fit.beta.index, str),
        "candidate": ("candidate", fit.candidates, {"long_name": "number of components"}),
        **(fit.grid or encode_index(fit.units, "unit")),
    }
    names = ("formula", "family", "method", "penalty", "n_rows", "n_dropped", "sigma2", "loglik")
    attrs = {name: getattr(fit, name) for name in names}
    attrs |= {"n_components": fit.n_components}
    attrs |= {"singular": int(fit.singular), "converged": int(fit.converged)}
    if fit.time:
        attrs |= {"time": fit.time, **fit.drift.add_prefix("drift_").to_dict()}
    path = path_dataset(fit)
    renamed = path.rename({name: f"path_{name}" for name in path.data_vars})
    return xr.Dataset(variables, coords, attrs).assign(renamed.data_vars)


def _on_grid(fit: Model, values: np.ndarray) -> np.ndarray:
    """Return per-unit `values` over the grid's dimensions, NaN or empty text elsewhere."""
    assert fit.grid is not None
    places = [
        pd.Index(axis).get_indexer(fit.units.get_level_values(dim))
        for dim, axis in fit.grid.items()
    ]
    inside = np.all([place >= 0 for place in places], axis=0)
    shape = (*map(len, fit.grid.values()), *values.shape[1:])
    cells = np.full(shape, "", object) if values.dtype == object else np.full(shape, np.nan)
    cells[tuple(place[inside] for place in places)] = values[inside]
    return cells
