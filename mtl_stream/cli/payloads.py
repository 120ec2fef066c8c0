"""Results as strict JSON."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.api import Fit
from mtl_stream.datasets.simulation import Simulation
from mtl_stream.fitting.stability import Stability
from mtl_stream.report.plain import answer
from mtl_stream.report.text import findings
from mtl_stream.summaries.summaries import Summaries


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    if isinstance(value, Mapping | pd.Series):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    absent = value is pd.NA or (isinstance(value, float) and not math.isfinite(value))
    return None if absent else value


def to_json(payload: Mapping[str, Any]) -> str:
    """Return JSON in which a table is a list of rows, and NaN and infinity are null."""
    return json.dumps(_plain(payload), indent=2, allow_nan=False)


def _keys(units: pd.Index) -> list[str]:
    """Return the ids as text. Several columns are joined by ':', and their own ':' is escaped."""
    if units.nlevels == 1:
        return list(map(str, units))
    escapes = str.maketrans({":": r"\:", "\\": r"\\"})
    return [":".join(str(part).translate(escapes) for part in unit) for unit in units]


def _by_unit(values: pd.Series) -> dict[str, Any]:
    return dict(zip(_keys(values.index), values.tolist(), strict=True))


def _attributes(owner: Any, names: str) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names.split()}


def of_summaries(summaries: Summaries) -> dict[str, Any]:
    return _attributes(summaries, "formula n_rows n_units n_dropped dropped bytes_read") | {
        "bytes_kept": summaries.nbytes
    }


def _of_stability(stability: Stability) -> dict[str, Any]:
    return _attributes(stability, "refits n_drawn share counts failures") | {
        "subgroups": stability.table.reset_index()
    }


def of_fit(
    fit: Fit, *, clustered: bool | None = None, stability: Stability | None = None
) -> dict[str, Any]:
    return {
        **_attributes(fit, "formula family method penalty n_rows n_units n_dropped n_subgroups"),
        "subgroups": fit.subgroups.tolist(),
        "sizes": fit.sizes.tolist(),
        **_attributes(fit, "n_components group_on boundaries"),
        "outliers": _keys(fit.outliers),
        "stability": stability and _of_stability(stability),
        "answer": answer(fit),
        "findings": findings(fit),
        **_attributes(fit, "dropped converged singular beta alpha sigma2 dispersion loglik"),
        "psi": fit.psi.to_dict(),
        "variances": {name: each.to_dict() for name, each in fit.variances.items()},
        "subgroup_psi": [fit.subgroup_psi.loc[s].to_dict() for s in fit.subgroups],
        "clustered": clustered,
        "features": fit.feature_table() if fit.coding else None,
        "time": fit.time,
        "drift": fit.drift if fit.time else None,
        "clustered_by": fit.clustered,
        "coefficients": fit.coef_table(clustered=clustered),
        "resources": fit.stages,
        **_attributes(fit, "n_passes bytes_read bytes_kept"),
        "labels": _by_unit(fit.labels),
    }


def of_truth(truth: Simulation) -> dict[str, Any]:
    return _attributes(truth, "formula beta alpha sigma2") | {
        "psi": truth.psi.to_dict(),
        "labels": _by_unit(truth.labels),
    }
