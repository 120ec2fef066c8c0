"""Some units' histories, with their forecasts."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from mtl_stream.columns.blocks import slices, take
from mtl_stream.columns.matching import UnitFinder
from mtl_stream.errors import DataError, FormulaError, LimitError, ModelError
from mtl_stream.formula.expressions import evaluate
from mtl_stream.formula.terms import time_of
from mtl_stream.glm.response import ResponseReader
from mtl_stream.model.inference import check_level
from mtl_stream.model.record import Model
from mtl_stream.model.times import as_times
from mtl_stream.predict.predictor import Predictor
from mtl_stream.report import drawing
from mtl_stream.report.drawing import GREY, INK, colour, literal
from mtl_stream.sources.opening import open_source
from mtl_stream.streaming.rows import Request

_USUAL, _MOST = 6, 24  # panels


def _as_ids(fit: Model, units: Any) -> pd.Index:
    names = list(fit.units.names)
    is_one = not is_list_like(units) or (isinstance(units, tuple) and len(names) > 1)
    ids = pd.Index([units] if is_one else list(units)).unique()
    if not 0 < len(ids) <= _MOST:
        raise LimitError(f"The plot has room for 1 to {_MOST} units, and {len(ids):,} were given.")
    if ids.nlevels != len(names):
        raise DataError(f"A unit is named by {', '.join(names)}, and not as {ids[0]!r}.")
    return ids.set_names(names)


def _courses(fit: Model, data: Any, ids: pd.Index, most: int, interval: float) -> pd.DataFrame:
    """Return by place in `ids` and time the means of y and the outputs, for the first `most`."""
    predictor, source = Predictor(fit, "unit", interval, "response"), open_source(data)
    source.require(roles := predictor.roles(source.names), FormulaError)
    reader = ResponseReader(Request(fit.design.formula, constants=fit.design.constants))
    reader.outcomes, needed = fit.outcomes, reader.request.roles()
    if has_response := needed.keys() <= set(source.names):
        roles = needed | roles
    find, chosen, parts = UnitFinder(ids), np.zeros(0, int), []
    for block in (each for whole in source.blocks(roles) for each in slices(whole)):
        places = find([block[name] for name in fit.design.units])
        chosen = pd.unique(np.append(chosen, places[(places >= 0) & (places < len(ids))]))[:most]
        if (wanted := np.isin(places, chosen)).any():
            own = take(block, wanted)
            part = pd.DataFrame(dict(zip(predictor.outputs, predictor(own)[0], strict=True)))
            y = reader.evaluate(own).y if has_response else np.nan
            time = evaluate(time_of(str(fit.time)), own)
            parts.append(part.assign(y=y, place=places[wanted], time=time))
    if ids is fit.units and not parts:
        raise DataError("The data have none of the fit's units. Name some of theirs in units=.")
    if ids is not fit.units and len(chosen) < most:
        absent = ids.delete(chosen).tolist()[0]
        raise DataError(
            f"The data have no row of the unit {absent!r}. Choose units that they have."
        )
    return pd.concat(parts).groupby(["place", "time"]).mean()


def draw_forecasts(fit: Model, data: Any, units: Any, interval: float, figure: Any) -> Any:
    if (drift := fit.solution.drift) is None:
        raise ModelError("The fit has no time, and so no forecasts. Give time= to fit.")
    check_level(interval)
    ids = fit.units if units is None else _as_ids(fit, units)
    courses = _courses(fit, data, ids, _USUAL if units is None else len(ids), interval)
    if not len(places := courses.index.unique("place")):
        raise DataError(f"No row of these units has a {fit.time}. Give each row its time.")
    rows, across = drawing.even_columns(len(places), 2 if len(places) == 4 else 3)
    figure = drawing.prepare(figure, 9, 1.0 + (2.2 if across > 1 else 3.2) * rows)
    known = UnitFinder(fit.units)([ids.get_level_values(n)[places].to_numpy() for n in ids.names])
    ends = np.append(drift.ends.last, drift.shared.spans[1, -1])[known]
    ends = as_times(ends, drift.dated)
    all_axes = drawing.panels(figure, len(places), across)
    for axes, place, end in zip(all_axes, places, ends, strict=True):
        _draw_course(axes, courses.loc[place], end)
        named = (f"{name} {ids.get_level_values(name)[place]}" for name in ids.names)
        axes.set_title(literal(", ".join(named)), loc="left", size=9.5)
        if drift.dated:
            from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

            axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
            axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        else:
            axes.locator_params(axis="x", nbins=5, integer=True)
            axes.ticklabel_format(axis="x", useOffset=False)
    marks = {mark.get_label(): mark for axes in all_axes for mark in axes.lines}
    figure.legend(handles=list(marks.values()), loc="outside lower center", ncols=3, frameon=False)
    response = literal(fit.design.response)
    title = f"{response} by {literal(fit.time)}, with {100 * interval:g}% intervals"
    title += " for its mean" * (fit.family != "gaussian")
    figure.suptitle(title, x=0.01, ha="left", size=10)
    return figure


def _draw_course(axes: Any, course: pd.DataFrame, end: Any) -> None:
    """`end` is the time of the unit's last row in the fit."""
    size = float(np.clip(20 / np.sqrt(len(course)), 1.2, 3.5))
    if course.y.notna().any():
        axes.plot(course.y, "o", color=INK, markersize=size, mew=0, zorder=3, label="observed")
    course = course.dropna(subset="prediction")
    past, future = course[course.index <= end], course[course.index > end]
    for label, part, shade in (("fitted", past, GREY), ("forecast", future, colour(0))):
        if len(part):
            # The forecast's band starts at the last fitted time, so that one period has a width.
            band = part if part is past else course.iloc[max(len(past) - 1, 0) :]
            axes.fill_between(band.index, band.lower, band.upper, color=shade, alpha=0.22, lw=0)
            axes.plot(band.prediction, color=shade, linewidth=1.3, label=label)
