"""Units on a map: cells of a grid, or points with two coordinates."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.columns.matching import find_units
from mtl_stream.errors import DataError
from mtl_stream.model.record import Model
from mtl_stream.report import drawing

# Across, then up.
_DEGREES = [(x, y) for x in ("lon", "long", "lng", "longitude") for y in ("lat", "latitude")]
_PAIRS = [*_DEGREES, ("x", "y"), ("easting", "northing")]
_MOST_CELLS = 1e7  # of a grid that is drawn as one: 80 MB
_SPARSEST = 10  # cells for each unit, up to which points with no known grid are taken for one
_INK = 60_000  # square points, for all units together


def _pair(names: Iterable[Any]) -> list[Any] | None:
    folded = {str(name).casefold(): name for name in names}
    return next(([folded[x], folded[y]] for x, y in _PAIRS if {x, y} <= set(folded)), None)


def coordinate_names(names: Iterable[Any], holder: str) -> list[Any]:
    """Return the two of `names` that run across and up a map."""
    if (pair := _pair(names)) is None:
        raise DataError(f"{holder} has no coordinates. Name two columns lon and lat, or x and y.")
    return pair


def _is_numeric(ids: pd.Index) -> bool:
    """A text file gives fractional ids as they are spelt."""
    if ids.dtype.kind == "O":
        return bool(pd.to_numeric(ids, errors="coerce").notna().all())
    return ids.dtype.kind in "iuf"


def _own_axes(fit: Model) -> list[str] | None:
    """Return the unit's columns, across then up, if they are coordinates."""
    units = fit.units
    if units.nlevels != 2 or not all(map(_is_numeric, units.levels)):
        return None
    return _pair(units.names) or (list(units.names)[::-1] if fit.grid else None)


def has_map(fit: Model) -> bool:
    """Tell whether the fit can be mapped without `locations`."""
    return _own_axes(fit) is not None


def _located(fit: Model, locations: pd.DataFrame) -> pd.DataFrame:
    """Return (M, 2) coordinates, NaN for a unit that `locations` lacks."""
    if not isinstance(locations, pd.DataFrame):
        raise DataError(f"locations is a pandas DataFrame, not a {type(locations).__name__}.")
    names, units = list(fit.units.names), fit.units
    if any(name is not None for name in locations.index.names):
        locations = locations.reset_index(drop=set(locations.index.names) <= set(locations))
    # A unit store:brand lies where its store does.
    if not (shared := [name for name in names if name in locations]):
        raise DataError(f"locations needs the unit's ids, in a column or index named {names[0]!r}.")
    pair = coordinate_names((name for name in locations if name not in shared), "locations")
    try:
        table = locations.astype(dict.fromkeys(pair, float)).dropna(subset=shared + pair)
    except (ValueError, TypeError):
        raise DataError(f"The coordinates {pair[0]!r} and {pair[1]!r} must be numbers.") from None
    table = table[shared + pair].drop_duplicates().set_index(shared)
    if table.index.has_duplicates:
        twice = table.index[table.index.duplicated()].tolist()[0]
        raise DataError(f"locations puts unit {twice!r} in two places. Give it one.")
    codes, ids = units.droplevel([name for name in names if name not in shared]).factorize()
    places = find_units(ids.set_names(shared if len(shared) > 1 else shared[0]), table.index)
    if not (places >= 0).any():
        raise DataError(
            f"locations has coordinates for none of the fit's units, such as {ids.tolist()[0]!r}. "
            "Check its ids, and look for an empty column."
        )
    table = table[places >= 0].set_axis(places[places >= 0])
    return table[~table.index.duplicated()].reindex(codes)


def _cells(points: pd.DataFrame, values: np.ndarray, grid: Any) -> tuple[np.ndarray, ...] | None:
    """Return the two sorted axes and the values over them, if the points fill enough of a grid."""
    x, y = (np.union1d(points[name], (grid or {}).get(name, points[name])) for name in points)
    if min(len(x), len(y)) < 2 or len(x) * len(y) > (
        _MOST_CELLS if grid else _SPARSEST * len(values)
    ):
        return None
    cells = np.full((len(y), len(x)), np.nan)
    cells[y.searchsorted(points.iloc[:, 1]), x.searchsorted(points.iloc[:, 0])] = values
    return x, y, cells


def draw_map(fit: Model, locations: pd.DataFrame | None, term: str | None, figure: Any) -> Any:
    drawing.require_matplotlib()
    from matplotlib.colors import ListedColormap

    if locations is not None:
        points = _located(fit, locations)
    elif own := _own_axes(fit):
        points = fit.units.to_frame(index=False)[own].apply(pd.to_numeric)
    else:
        raise DataError(
            "The units are not cells of a grid. Give locations: a table of the unit's ids with "
            "lon and lat, or x and y."
        )
    values = fit.solution.units.labels if term is None else fit.unit_coefs[term].to_numpy()
    placed = np.isfinite(points.to_numpy(float)).all(axis=1)
    points, values = points[placed].reset_index(drop=True), values[placed]
    x, y = points.to_numpy(float).T

    stretch = 1.0
    if tuple(str(name).casefold() for name in points) in _DEGREES:
        stretch = 1 / max(math.cos(math.radians((y.min() + y.max()) / 2)), 0.2)
    shape = stretch * np.ptp(y) / np.ptp(x) if np.ptp(x) else np.inf
    below = drawing.legend_height(fit.sizes) if term is None else 0
    figure = drawing.prepare(figure, 9, float(np.clip(8.2 * shape, 2, 6)) + 0.6 + below)
    axes = drawing.tidy(figure.subplots())
    axes.set(xlabel=drawing.literal(points.columns[0]), ylabel=drawing.literal(points.columns[1]))
    axes.set_aspect(stretch if 0.1 < shape < 10 else "auto")

    if term is None:
        colours = ListedColormap(list(map(drawing.colour, range(fit.n_subgroups))))
        scale = {"cmap": colours, "vmin": -0.5, "vmax": fit.n_subgroups - 0.5}
    else:
        scale = dict(zip(("vmin", "vmax"), drawing.span(values), strict=True))
    if locations is None and (cells := _cells(points, values, fit.grid)):
        drawn = axes.pcolormesh(*cells, shading="nearest", rasterized=True, **scale)
    elif term is None:
        drawing.scatter(axes, x, y, values, area=_INK)
    else:
        size = np.clip(_INK / len(x), 1.5, 50)
        drawn = axes.scatter(x, y, size, values, linewidths=0, rasterized=True, **scale)

    if term is not None:
        figure.colorbar(drawn, label=drawing.literal(term), shrink=0.8)
    else:
        drawing.legend(figure, fit.sizes)
        if fit.n_subgroups > drawing.DISTINCT_COLOURS:
            # The unit nearest to a subgroup's median, which itself may lie in another subgroup.
            off = (points - points.groupby(values).transform("median")).pow(2).sum(axis=1)
            middle = off.groupby(values).idxmin().reindex(range(fit.n_subgroups))
            drawing.number_subgroups(axes, points.reindex(middle).to_numpy(float), fit.subgroups)
    if not placed.all():
        axes.set_title(f"{(~placed).sum():,} units have no location", loc="right", size=8.5)
    return figure
