"""A table of what is known about units, matched to ids and coded as standardised columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mtl_stream.columns.matching import find_units
from mtl_stream.columns.spelling import plain_all
from mtl_stream.columns.uniting import unite
from mtl_stream.errors import DataError, LimitError, ModelError, suggest
from mtl_stream.formula.features import label, sorted_labels
from mtl_stream.summaries.census import some

MAX_COLUMNS = 200  # Newton's method takes the square of their number for each unit


def by_ids(table: Any, names: Sequence[str], option: str) -> pd.DataFrame:
    """Return, indexed by unit, a table that has the unit's `names` as its columns or index."""
    table = table.to_frame() if isinstance(table, pd.Series) else table
    table = table.to_pandas() if hasattr(table, "to_pandas") else table
    if not isinstance(table, pd.DataFrame):
        raise ModelError(
            f"{option} is a table with a row for each unit, not a {type(table).__name__}."
        )
    if set(names) <= set(table.columns):
        table = table.set_index(list(names))
    elif set(table.index.names) == set(names) and len(names) > 1:
        table = table.reorder_levels(list(names))
    if table.index.nlevels != len(names):
        raise DataError(
            f"{option} needs the unit's columns, {', '.join(names)}, as columns or as its index."
        )
    table = table[table.index.to_frame().notna().all(axis=1).to_numpy()].rename(columns=str)
    table = table.set_axis(table.index.set_names(list(names)))
    if table.columns.has_duplicates:
        raise DataError(
            f"{option} has two columns named {table.columns[table.columns.duplicated()][0]!r}."
        )
    if len(table) and (twice := pd.Index(unite([table.index])[1][0]).duplicated()).any():
        raise DataError(
            f"{option} has more than one row for {twice.sum():,} of its ids: "
            f"{some(table.index[twice].unique())}. Give each unit one."
        )
    return table


def rows_of(
    table: pd.DataFrame, units: pd.Index, option: str, *, spare: bool = True
) -> tuple[pd.DataFrame, list[str]]:
    """Return the row of each of `units`, empty if it has none, and findings about unmatched ids.

    Without `spare`, the table's other ids are expected.
    """
    if ((places := find_units(table.index, units)) < 0).all():
        raise DataError(
            f"{option} has none of the units. Its ids look like {some(table.index)}, and "
            f"theirs like {some(units)}. Index it by {', '.join(map(str, units.names))}."
        )
    notes = []
    if len(lacking := units[places < 0]):
        notes.append(f"{option} has no row for {len(lacking):,} of the units: {some(lacking)}.")
    if spare and len(others := table.index.delete(places[places >= 0])):
        notes.append(
            f"{option} has ids that are not in the data ({len(others):,}): {some(others)}."
        )
    return table.reset_index(drop=True).reindex(places).set_axis(units), notes


class Column(NamedTuple):
    feature: str
    level: str | None  # the one that it marks, or None for a number
    absent: bool  # it marks a missing value instead
    centre: float = 0.0
    scale: float = 1.0

    @property
    def name(self) -> str:
        return self.feature + (
            " is missing" if self.absent else f"[{self.level}]" * (self.level is not None)
        )


def as_numbers(series: pd.Series) -> np.ndarray | None:
    """Return the values of a number, a flag or a date, and None for a category."""
    series = series.infer_objects()
    if pd.api.types.infer_dtype(series) in ("boolean", "decimal", "empty"):
        series = series.astype("Float64" if series.dtype != object else float)
    if series.dtype.kind in "Mm":
        series = (
            series - pd.Timestamp(0, tz=series.dt.tz) if series.dtype.kind == "M" else series
        ) / pd.Timedelta(days=1)
    if series.dtype.kind not in "iuf":
        return None
    if np.isinf(values := series.to_numpy(float, na_value=np.nan)).any():
        raise DataError(f"The unit feature {series.name!r} has an infinite value. Make it missing.")
    return values


def as_labels(series: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each unit's place among the spelt levels, or -1."""
    codes, levels = series.factorize()
    return codes, list(plain_all(np.array(list(map(label, np.asarray(levels))), object)))


def _columns(name: str, series: pd.Series) -> list[Column]:
    found = [Column(name, None, absent=True)] * bool(series.isna().any())
    if as_numbers(series) is not None:
        return [Column(name, None, absent=False), *found]
    levels = sorted_labels(as_labels(series)[1])
    if isinstance(series.dtype, pd.CategoricalDtype) and series.dtype.ordered:
        levels = tuple(
            each for each in as_labels(pd.Series(series.cat.categories))[1] if each in levels
        )
    if len(levels) > MAX_COLUMNS:
        raise LimitError(
            f"The unit feature {name!r} is text with {len(levels):,} different values, and the "
            f"limit is {MAX_COLUMNS}. Leave out a name or an id, and store numbers as numbers."
        )
    return [*(Column(name, level, absent=False) for level in levels[1:]), *found]


@dataclass(frozen=True)
class Coding:
    """The F columns that a table's features make. A missing value counts as the mean one."""

    columns: Sequence[Column]
    references: dict[str, str]  # the level of each category that has no column

    @classmethod
    def of(cls, rows: pd.DataFrame) -> "Coding":
        plain = [column for name, series in rows.items() for column in _columns(str(name), series)]
        if len(plain) > MAX_COLUMNS:
            raise LimitError(
                f"unit_features makes {len(plain):,} columns, and the limit is {MAX_COLUMNS}."
            )
        references = {}
        for name in dict.fromkeys(each.feature for each in plain if each.level is not None):
            [references[name]] = set(as_labels(rows[name])[1]) - {
                c.level for c in plain if c.feature == name
            }
        found = []
        for column, values in zip(plain, cls(plain, references)._values(rows), strict=True):
            if len(known := values[~np.isnan(values)]) and np.ptp(known):
                found.append(column._replace(centre=float(known.mean()), scale=float(known.std())))
        if not found:
            raise DataError("unit_features has no column that differs between the units.")
        return cls(found, references)

    def _values(self, rows: pd.DataFrame) -> np.ndarray:
        """Return (F, m) the columns as they are; NaN is a missing value or an unknown level."""
        found = np.empty((len(self.columns), len(rows)))
        read: dict[str, tuple[np.ndarray, list[str]]] = {}
        for values, (name, level, absent, *_) in zip(found, self.columns, strict=True):
            if name not in rows:
                raise DataError(
                    f"unit_features lacks the column {name!r}. {suggest(name, rows.columns)}"
                )
            if absent:
                values[:] = rows[name].isna()
            elif level is None:
                if (numbers := as_numbers(rows[name])) is None:
                    raise DataError(
                        f"The unit feature {name!r} was a number in the fit, and is text here."
                    )
                values[:] = numbers
            else:
                codes, labels = read[name] = read.get(name) or as_labels(rows[name])
                known = {
                    self.references[name],
                    *(c.level for c in self.columns if c.feature == name),
                }
                marks = [each == level if each in known else np.nan for each in labels]
                values[:] = np.array([*marks, np.nan])[codes]
        return found

    def matrix(self, rows: pd.DataFrame) -> np.ndarray:
        """Return (1 + F, m) ones, and the standardised columns."""
        centre, scale = np.array([column[-2:] for column in self.columns]).T[:, :, None]
        return np.vstack([np.ones(len(rows)), np.nan_to_num((self._values(rows) - centre) / scale)])

    @property
    def to_user(self) -> np.ndarray:
        """(1 + F, 1 + F) turns coefficients of `matrix` into those of the columns as they are."""
        centre, scale = np.array([column[-2:] for column in self.columns]).T
        return np.block([[1.0, -centre / scale], [np.zeros((len(scale), 1)), np.diag(1 / scale)]])

    def to_json(self) -> dict[str, Any]:
        return {"columns": [list(each) for each in self.columns], "references": self.references}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Coding":
        return cls([Column(*each) for each in stored["columns"]], stored["references"])
