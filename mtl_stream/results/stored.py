"""The stored format of a `Fit`: arrays named `part_field`, and everything else as attributes."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np

from mtl_stream import storage
from mtl_stream.formula.design import Design
from mtl_stream.fusion.grouping import Path
from mtl_stream.fusion.mixture import Mixture
from mtl_stream.fusion.solution import Population, Solution, Units
from mtl_stream.mixed.basis import Basis

if TYPE_CHECKING:
    import xarray as xr

    from mtl_stream.results.fit import Fit

_PARTS = {
    "basis": Basis,
    "population": Population,
    "mixture": Mixture,
    "units": Units,
    "path": Path,
}
_DIMS = {
    "basis_centre": "column",
    "basis_matrix": "column column2",
    "population_alpha": "subgroup z",
    "population_beta": "x",
    "population_share": "subgroup",
    "population_factor": "z z2",
    "population_covariance": "coefficient coefficient2",
    "population_clustered": "coefficient coefficient2",
    "population_blind": "subgroup z z2",
    "population_precision": "z z2",
    "population_df": "term",
    "mixture_alpha": "subgroup z",
    "mixture_beta": "x",
    "mixture_share": "subgroup",
    "mixture_factor": "z z2",
    "units_labels": "unit",
    "units_probabilities": "unit subgroup",
    "units_theta": "unit z",
    "units_borrowed": "unit z z2",
    "units_own": "unit z",
    "units_information": "unit",
    "path_lam": "step",
    "path_criterion": "step",
    "path_iterations": "step",
    "path_converged": "step",
    "path_labels": "step node",
    "path_theta": "step node z",
    "solution_sizes": "candidate",
    "solution_criterion": "candidate",
    "fit_count": "unit",
    "fit_unit_family": "unit",
}
_APART = {*_PARTS, "solution", "design", "grid"}


def encode(fit: "Fit") -> "xr.Dataset":
    import xarray as xr

    parts = {name: getattr(fit.solution, name) for name in _PARTS}
    parts |= {"solution": fit.solution, "fit": fit}
    values = {
        f"{name}_{field.name}": getattr(part, field.name)
        for name, part in parts.items()
        for field in fields(part)
        if field.name not in _APART
    }
    arrays = {
        name: (_DIMS[name].split(), value)
        for name, value in values.items()
        if isinstance(value, np.ndarray)
    }
    attrs = {name: value for name, value in values.items() if name not in arrays}
    coords = storage.encode_index(fit.units, "unit") | storage.encode_grid(fit.grid)
    return xr.Dataset(arrays, coords, attrs | {"design": fit.design.to_dict()})


def decode(dataset: "xr.Dataset") -> dict[str, Any]:
    """Return the fields of the `Fit`."""
    values = dataset.attrs | {str(name): array.values for name, array in dataset.data_vars.items()}

    def of(part: str) -> dict[str, Any]:
        prefix = f"{part}_"
        return {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}

    parts = {name: kind(**of(name)) for name, kind in _PARTS.items()}
    return of("fit") | {
        "solution": Solution(**parts, **of("solution")),
        "design": Design.from_dict(dataset.attrs["design"]),
        "units": storage.decode_index(dataset, "unit"),
        "grid": storage.decode_grid(dataset),
    }
