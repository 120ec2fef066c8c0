"""Which units and rows some data hold, and which were lost on the way."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.columns.matching import find_units
from mtl_stream.columns.uniting import unite
from mtl_stream.io.indexes import decode_index, encode_index

MISSING, NO_WEIGHT, WILD, TOO_FEW = "missing", "zero", "wild", "under min_unit_size"
_MOST_NAMED = 5  # in a sentence


@dataclass(frozen=True, eq=False)
class Losses:
    """The rows that were dropped."""

    n_rows: int = 0
    # By column and cause. A row that lacks several values counts under each.
    counts: Mapping[tuple[str, str], int] = field(default_factory=dict)
    units: pd.Index | None = None  # those that lost every row

    def causes(self) -> str:
        """Name the main causes, as in "price missing in 12, weight zero in 3"."""
        most = Counter(self.counts).most_common(_MOST_NAMED)
        return ", ".join(f"{column} {cause} in {n:,}" for (column, cause), n in most)


def some(units: pd.Index) -> str:
    """Name the first few of `units`."""
    return ", ".join(map(repr, units[:_MOST_NAMED].tolist())) + ", ..." * (len(units) > _MOST_NAMED)


def add_losses(parts: Sequence[Losses], kept: pd.Index | None = None) -> Losses:
    """Return the losses of all `parts`, where the units `kept` still have rows."""
    counts: Counter[tuple[str, str]] = Counter()
    for part in parts:
        counts.update(part.counts)
    lost = [part.units for part in parts if part.units is not None and len(part.units)]
    units = unite(lost)[0] if lost else None
    if units is not None and kept is not None and len(kept):
        units = units[find_units(kept, units) < 0]
    return Losses(sum(part.n_rows for part in parts), dict(+counts), units)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Census:
    """Which units some data hold, and how many rows."""

    units: pd.Index  # (M,) ids, named as the unit's columns
    count: np.ndarray  # (M,) rows, int64
    losses: Losses = field(default_factory=Losses)
    bytes_read: int = 0
    grid: Mapping[str, np.ndarray] | None = None  # for gridded units, each dimension's coordinates
    estimates: bool = False  # they hold estimates of known covariance, and `count` is of those

    @property
    def n_rows(self) -> int:
        return int(self.count.sum())

    @property
    def n_units(self) -> int:
        return len(self.units)

    @property
    def n_dropped(self) -> int:
        return self.losses.n_rows

    @property
    def dropped(self) -> pd.DataFrame:
        """The dropped `rows` by `column` and `cause`. One that lacks two values counts twice."""
        counts = sorted(self.losses.counts.items(), key=lambda item: (-item[1], item[0]))
        return pd.DataFrame([(*key, n) for key, n in counts], columns=["column", "cause", "rows"])

    @property
    def lost_units(self) -> pd.Index:
        """The units of which every row was dropped."""
        return self.units[:0] if self.losses.units is None else self.losses.units

    def encode(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the coordinates `unit`, `lost` and `grid0`, `grid1` ..., and the attributes."""
        coords = encode_index(self.units, "unit")
        if len(self.lost_units):
            coords |= encode_index(self.lost_units, "lost")
        for place, (dim, axis) in enumerate((self.grid or {}).items()):
            coords |= encode_index(pd.Index(axis, name=dim), f"grid{place}")
        return coords, {"dropped": [[*key, n] for key, n in self.losses.counts.items()]}


def decode_census(dataset: Any, n_dropped: int) -> dict[str, Any]:
    """Return the `units`, `grid` and `losses` that `Census.encode` put in a Dataset."""
    names = sorted(map(str, dataset.variables))
    axes = [decode_index(dataset, name) for name in names if name.startswith("grid")]
    counts = {(column, cause): n for column, cause, n in dataset.attrs.get("dropped", ())}
    lost = decode_index(dataset, "lost") if {"lost", "lost_0"} & set(names) else None
    return {
        "units": decode_index(dataset, "unit"),
        "grid": {axis.name: np.asarray(axis) for axis in axes} or None,
        "losses": Losses(n_dropped, counts, lost),
    }
