"""A fit as tables for other programs."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa

from mtl_stream.errors import MtlError, suggest
from mtl_stream.results.tables import write_table
from mtl_stream.storage import Options, Path

if TYPE_CHECKING:
    from mtl_stream.results.fit import Fit

_TABLES = ("units", "coefficients", "membership")


def distinct_names(names: Iterable[str]) -> list[str]:
    """Add underscores to a name that an earlier one has taken.

    >>> distinct_names(["store", "subgroup", "subgroup"])
    ['store', 'subgroup', 'subgroup_']
    """
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)


def _beside_ids(units: pd.Index, *parts: pd.DataFrame) -> pd.DataFrame:
    frames = [frame.reset_index(drop=True) for frame in (units.to_frame(), *parts)]
    table = pd.concat(frames, axis=1)
    return table.set_axis(distinct_names(map(str, table.columns)), axis=1)


def unit_table(fit: "Fit") -> pd.DataFrame:
    """Return the unit's columns, `subgroup`, its `probability`, `n_rows` and each coefficient."""
    probabilities = fit.solution.units.probabilities
    facts = {
        "subgroup": fit.labels.to_numpy(),
        "probability": np.ones(fit.n_units) if probabilities is None else probabilities.max(axis=1),
        "n_estimates" if fit.estimates else "n_rows": fit.count,
    }
    return _beside_ids(fit.units, pd.DataFrame(facts), fit.unit_coefs)


def export(
    fit: "Fit",
    path: Path,
    *,
    table: str = "units",
    clustered: bool = False,
    overwrite: bool = False,
    storage_options: Options = None,
) -> None:
    """Write a table as .csv, .csv.gz or .parquet.

    `table` is "units" (each unit's subgroup and coefficients), "coefficients" (`coef_table`, to
    which `clustered` goes) or "membership" (each unit's probability of each subgroup).
    """
    if table == "units":
        frame = unit_table(fit)
    elif table == "coefficients":
        frame = fit.coef_table(clustered=clustered)
    elif table == "membership":
        frame = _beside_ids(fit.units, fit.membership.add_prefix("subgroup_"))
    else:
        raise MtlError(f"There is no table {table!r}. {suggest(str(table), _TABLES)}")
    batches = pa.Table.from_pandas(frame, preserve_index=False).to_batches()
    write_table(batches, path, overwrite=overwrite, storage_options=storage_options)
