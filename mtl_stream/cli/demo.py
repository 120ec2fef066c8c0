"""A whole run on simulated rows, whose truth is known."""

import os
import tempfile
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream import api
from mtl_stream.api import Fit
from mtl_stream.cli import payloads
from mtl_stream.cli.console import progress
from mtl_stream.datasets import Simulation, simulate
from mtl_stream.report.text import headline


def _beside_truth(fit: Fit, truth: Simulation) -> tuple[pd.DataFrame, int]:
    """Return the coefficients with their true values, and how many units are rightly placed."""
    from scipy.optimize import linear_sum_assignment

    overlap = pd.crosstab(fit.labels, truth.labels).reindex(fit.subgroups, fill_value=0).to_numpy()
    table = fit.coef_table()
    table["truth"] = np.append(truth.beta, truth.alpha.iloc[overlap.argmax(axis=1)])
    table["subgroup"] = table["subgroup"].astype(object).fillna("all")
    shown = table.set_index(["subgroup", "term"])[["truth", "estimate", "ci_low", "ci_high"]]
    return shown, int(overlap[linear_sum_assignment(overlap, maximize=True)].sum())


def run_demo(**size: Any) -> tuple[str, dict[str, Any]]:
    """Return the result as text and as a JSON payload. `size` goes to `simulate`."""
    with tempfile.TemporaryDirectory(prefix="mtl-stream-demo-") as folder:
        with progress("Simulating") as advance:
            truth = simulate(os.path.join(folder, "rows.zarr"), progress=advance, **size)
        with progress("Reading") as advance, progress("Searching", "steps") as searching:
            fit = api.fit(truth.data, truth.formula, progress=advance, search_progress=searching)
    table, placed = _beside_truth(fit, truth)
    inside = table["truth"].between(table["ci_low"], table["ci_high"]).sum()
    lines = [
        f"Simulated a Zarr store, and streamed its {fit.bytes_read / 1e6:,.1f} MB into "
        f"{fit.bytes_kept / 1e3:,.1f} kB of summaries.",
        "",
        headline(fit),
        f"  The truth has {len(truth.alpha)}. "
        f"{placed:,} of {fit.n_units:,} units are in their true subgroup.",
        "",
        table.to_string(float_format="{:.3f}".format),
        "",
        f"{inside} of the {len(table)} true values lie inside their 95% interval.",
    ]
    extra = {"units_placed_rightly": placed, "truth": payloads.of_truth(truth)}
    return "\n".join(lines), payloads.of_fit(fit) | extra
