"""A fit as tables for other programs."""

from itertools import repeat

import numpy as np
import pandas as pd
import pyarrow as pa

from mtl_stream.formula.features import INTERCEPT
from mtl_stream.formula.terms import key_name
from mtl_stream.io.location import PathLike, StorageOptions, locate
from mtl_stream.io.tables import beside_ids, write_table
from mtl_stream.model.inference import coef_table, effects, feature_table, unit_table
from mtl_stream.model.record import Model
from mtl_stream.options import check_choice, checked
from mtl_stream.summaries.cells import labels_of

_TABLES = (
    "units",
    "unit_table",
    "coefficients",
    "membership",
    "boundaries",
    "subgroup_psi",
    "effects",
    "features",
)


def units_overview(fit: Model, places: np.ndarray | slice = slice(None)) -> pd.DataFrame:
    """Return the unit's columns, `subgroup`, its `probability`, `n_rows`, each term, `outlier`."""
    units, ids = fit.solution.units, fit.units[places]
    shares = np.ones((len(ids), 1)) if units.probabilities is None else units.probabilities[places]
    facts = {
        "subgroup": fit.subgroups.to_numpy()[units.labels[places]],
        "probability": shares.max(axis=1),
        "n_estimates" if fit.estimates else "n_rows": fit.count[places],
    }
    values = fit.departures.theta(units.theta[places])
    coefs = pd.DataFrame(values, columns=list(fit.design.heterogeneous))
    outlier = pd.DataFrame({"outlier": units.outlying[places]})
    return beside_ids(ids, pd.DataFrame(facts), coefs, outlier)


def effects_table(fit: Model) -> pd.DataFrame:
    """Return a row for each level and term of every further bar, absorbed term and time."""
    rows: list[tuple[str, str, str, float, float]] = []
    for part, features, own in fit.further:
        labels = (labels_of(own.levels, place) for place in range(own.levels.nlevels))
        levels, factor = list(map(":".join, zip(*labels, strict=True))), key_name(part.key)
        for feature, values, errors in zip(features, own.values, own.errors, strict=True):
            rows += zip(repeat(factor), levels, repeat(feature.name), values, errors)
    if fit.time:
        shared, doubt = (effects(fit, fit.time, errors=each)[INTERCEPT] for each in (False, True))
        rows += zip(repeat(fit.time), shared.index.astype(str), repeat(INTERCEPT), shared, doubt)
    table = pd.DataFrame(rows, columns=["factor", "level", "term", "estimate", "std_error"])
    return table.astype(
        {"factor": str, "level": str, "term": str, "estimate": float, "std_error": float}
    )


@checked
def export(
    fit: Model,
    path: PathLike,
    *,
    table: str = "units",
    clustered: bool | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write a table as .csv, .csv.gz or .parquet.

    `table` is "units" (each unit's subgroup and coefficients), "coefficients" (`coef_table`, to
    which `clustered` goes), "unit_table", "membership" (each unit's probability of each
    subgroup), "boundaries", "subgroup_psi", "effects" (of further factors and the time) or
    "features" (`feature_table`).

    >>> fit.export("units.csv")
    """
    check_choice("table", table, _TABLES)
    if table == "units":
        frame = units_overview(fit)
    elif table == "unit_table":
        frame = unit_table(fit)
    elif table == "coefficients":
        frame = coef_table(fit, clustered=clustered)
    elif table == "effects":
        frame = effects_table(fit)
    elif table == "features":
        frame = feature_table(fit)
    elif table == "boundaries":
        frame = fit.boundaries
    elif table == "subgroup_psi":
        frame = beside_ids(fit.subgroup_psi.index, fit.subgroup_psi)
    else:
        frame = beside_ids(fit.units, fit.membership.add_prefix("subgroup_"))
    arrow = pa.Table.from_pandas(frame, preserve_index=False)
    batches = arrow.to_batches() or [pa.RecordBatch.from_pylist([], arrow.schema)]  # for a header
    write_table(batches, locate(path, storage_options), overwrite=overwrite)
