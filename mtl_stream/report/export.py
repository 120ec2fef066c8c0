"""A fit as tables for other programs."""

import numpy as np
import pandas as pd
import pyarrow as pa

from mtl_stream.io.location import PathLike, StorageOptions, locate
from mtl_stream.io.tables import distinct_names, write_table
from mtl_stream.model.inference import coef_table
from mtl_stream.model.record import Model
from mtl_stream.options import check_choice, checked


def _beside_ids(units: pd.Index, *parts: pd.DataFrame) -> pd.DataFrame:
    frames = [frame.reset_index(drop=True) for frame in (units.to_frame(), *parts)]
    table = pd.concat(frames, axis=1)
    return table.set_axis(distinct_names(map(str, table.columns)), axis=1)


def unit_table(fit: Model) -> pd.DataFrame:
    """Return the unit's columns, `subgroup`, its `probability`, `n_rows` and each coefficient."""
    probabilities = fit.solution.units.probabilities
    facts = {
        "subgroup": fit.labels.to_numpy(),
        "probability": np.ones(fit.n_units) if probabilities is None else probabilities.max(axis=1),
        "n_estimates" if fit.estimates else "n_rows": fit.count,
    }
    return _beside_ids(fit.units, pd.DataFrame(facts), fit.unit_coefs)


@checked
def export(
    fit: Model,
    path: PathLike,
    *,
    table: str = "units",
    clustered: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write a table as .csv, .csv.gz or .parquet.

    `table` is "units" (each unit's subgroup and coefficients), "coefficients" (`coef_table`, to
    which `clustered` goes) or "membership" (each unit's probability of each subgroup).

    >>> fit.export("units.csv")
    """
    check_choice("table", table, ("units", "coefficients", "membership"))
    if table == "units":
        frame = unit_table(fit)
    elif table == "coefficients":
        frame = coef_table(fit, clustered=clustered)
    else:
        frame = _beside_ids(fit.units, fit.membership.add_prefix("subgroup_"))
    batches = pa.Table.from_pandas(frame, preserve_index=False).to_batches()
    write_table(batches, locate(path, storage_options), overwrite=overwrite)
