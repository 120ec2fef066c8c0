"""The data behind the report's list of units, cut to the room that the page has left."""

import json
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.io.tables import FORMULA_START, NUMBER, distinct_names
from mtl_stream.model.record import Model
from mtl_stream.report import drawing
from mtl_stream.report.export import units_overview

_MOST_UNITS = 100_000  # that a browser searches and sorts without a noticeable wait
_TRIAL_UNITS = 1_000  # enough to tell how many bytes a unit takes
_MARGIN = 0.97  # of the room, so that the next try seldom overshoots
_SPARE_DECIMALS = 3  # beyond those shown, for sorting and the download
_PROBABILITY_DECIMALS = 3
_LEAST_WIDTH = 1e-4  # of the values' size, so that equal values do not show their rounding error


def decimals(values: np.ndarray) -> int:
    """Return the decimals that give three digits of a usual deviation, whatever outliers do.

    >>> decimals(np.array([0.1, 0.4, 0.7, 5000]))
    3
    """
    if not len(values := values[np.isfinite(values)]):
        return 0
    middle = np.median(values)
    width = max(np.median(np.abs(values - middle)), _LEAST_WIDTH * abs(middle))
    return max(2 - int(np.floor(np.log10(width or np.ptp(values) or 1))), 0)


def _evenly(places: np.ndarray, count: int) -> np.ndarray:
    return places[np.arange(count) * len(places) // max(count, 1)]


def _sample(kinds: list[np.ndarray], count: int) -> np.ndarray:
    """Return `count` places, shared equally among `kinds` as far as each has them."""
    chosen = []
    for done, places in enumerate(sorted(kinds, key=len)):
        chosen.append(_evenly(places, min(len(places), count // (len(kinds) - done))))
        count -= len(chosen[-1])
    return np.sort(np.concatenate(chosen))


def _column(name: str, kind: str, values: Any, shown: int = 0) -> dict[str, Any]:
    """`kind` tells the script how to show, sort and write `values`; `shown` is their decimals."""
    if values.dtype.kind == "f":
        rounded = np.round(np.asarray(values), shown + _SPARE_DECIMALS)
        values = np.ma.masked_invalid(rounded)  # which `tolist` makes None
    return {"name": name, "kind": kind, "decimals": shown, "values": values.tolist()}


def _placing(fit: Model, places: np.ndarray, table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the columns of each unit's subgroup, and of its second where it is uncertain."""
    units, first = fit.solution.units, fit.units.nlevels
    (subgroup, probability), labels = table.columns[first : first + 2], units.labels[places]
    columns = [_column(subgroup, "subgroup", labels)]
    if units.probabilities is not None:
        others = np.array(units.probabilities[places], float)
        others[np.arange(len(places)), labels] = 0
        chance = others.max(axis=1)
        uncertain = chance >= 10.0**-_PROBABILITY_DECIMALS
        names = distinct_names([*table.columns, "second_subgroup", "second_probability"])[-2:]
        columns += [
            _column(probability, "probability", table[probability], _PROBABILITY_DECIMALS),
            _column(names[0], "subgroup", np.ma.array(others.argmax(axis=1), mask=~uncertain)),
            _column(
                names[1], "probability", np.where(uncertain, chance, np.nan), _PROBABILITY_DECIMALS
            ),
        ]
    return columns


def _as_json(fit: Model, places: np.ndarray) -> str:
    table, n_ids = units_overview(fit, places), fit.units.nlevels
    count, *terms, outlier = table.columns[n_ids + 2 :]
    # Ids are text, since JavaScript would round long ones.
    columns = [_column(name, "id", table[name].astype(str)) for name in table.columns[:n_ids]]
    if fit.n_subgroups > 1:
        columns += _placing(fit, places, table)
    columns += [_column(t, "number", table[t], decimals(table[t].to_numpy())) for t in terms]
    columns.append(_column(count, "number", table[count]))
    if table[outlier].any():
        columns.append(_column(outlier, "flag", table[outlier]))
    present = np.unique(fit.solution.units.labels[places]).tolist()
    if (shares := fit.solution.units.probabilities) is not None:
        present = list(range(shares.shape[1]))  # any may be a unit's second
    names = fit.subgroups
    data = {
        "total": fit.n_units,
        "subgroups": {s: [str(names[s]), drawing.colour(s)] for s in present},
        "patterns": [FORMULA_START, NUMBER],
        "columns": columns,
    }
    # With no "<" in it, nothing in the text can end the script element.
    return json.dumps(data, separators=(",", ":")).replace("<", r"\u003c")


def unit_list(fit: Model, room: int) -> str:
    """Return the units as JSON of at most `room` bytes: all of them, or else a sample.

    The sample takes equally from each subgroup and from the outliers, so that a small subgroup is
    there in full. Only the sample's rows are ever formatted.
    """
    units = fit.solution.units
    kind = np.where(units.outlying, -1, units.labels)
    kinds = list(pd.Series(kind).groupby(kind).indices.values())
    trial = min(fit.n_units, _TRIAL_UNITS)
    found = _as_json(fit, _sample(kinds, trial))
    count = min(fit.n_units, _MOST_UNITS, max(trial * room // len(found), 1))
    if count != trial:
        found = _as_json(fit, _sample(kinds, count))
    while len(found) > room and count > 1:
        count = max(int(_MARGIN * count * room / len(found)), 1)
        found = _as_json(fit, _sample(kinds, count))
    return found
