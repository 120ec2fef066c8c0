"""The report's plots, each drawn once for a wide screen and once for a phone."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.errors import ModelError
from mtl_stream.model.record import Model
from mtl_stream.model.traits import traits
from mtl_stream.report import drawing, maps
from mtl_stream.report.markup import Markup, scrolling, tag, to_base64
from mtl_stream.report.plots import Plots

_NARROW_SCREEN = "(max-width: 800px)"  # as in the style sheet
_PHONE_INCHES = 3.9
_PIXELS_PER_INCH = 90  # 3.9 inches fill a 390 px screen, and 8.5 point text is 10.6 px high
_PHONE_DPI = 2 * _PIXELS_PER_INCH  # a phone has two or more dots to a pixel
_PANEL_INCHES = 1.3  # the least width in which a panel's ticks stay apart
_GAP_INCHES = 0.15  # between panels
_STACKED_INCHES = 2.3  # the height of a panel above another
_LINE_INCHES = 0.2
_LEGEND_LETTERS = 48  # across a phone
_KEY_LETTERS = 5  # the room of a legend's colour and gap


def _plots(fit: Model, locations: pd.DataFrame | None, clustered: bool | None) -> Iterator[Any]:
    """Yield each figure with its caption, the one that says most to a newcomer first."""
    plot, parted, terms = Plots(fit), fit.n_subgroups > 1, fit.design.heterogeneous
    if locations is not None or maps.has_map(fit):
        if parted:
            yield plot.map(locations), "Where the subgroups lie."
        else:  # a map of the one subgroup would be of one colour
            yield plot.map(locations, term=terms[-1]), f"Each unit's coefficient of {terms[-1]}."
    elif len(terms) > 2:  # a panel for every pair is too much to open with
        best = np.sort(np.argsort(-traits(fit).distance.max(axis=0), kind="stable")[:2])
        caption = "The units, in two of their coefficients. The plots below have more."
        yield plot.units([terms[place] for place in best]), caption
    yield (
        plot.units(),
        "The units by subgroup. A label marks each subgroup's mean."
        if parted
        else "The units around their common mean, which is circled.",
    )
    with suppress(ModelError):  # a fit without a numeric feature, or its means, has no curves
        yield plot.curves(), "What the fit expects of an average unit as a feature changes."
    yield (
        plot.coefficients(clustered=clustered),
        "An interval is for a subgroup's mean, and its units spread more widely.",
    )
    if len(fit.fusion_path.lam):
        caption = "How units fuse as the penalty grows, and how each number of components scored."
        yield plot.path(), caption


def _narrow_legends(figure: Any) -> float:
    """Give the legends fewer columns, and return the inches by which that makes them taller."""
    taller = 0.0
    for legend in list(figure.legends):
        labels = [each.get_text() for each in legend.get_texts()]
        across = max(_LEGEND_LETTERS // (max(map(len, labels)) + _KEY_LETTERS), 1)
        rows, across = drawing.even_columns(len(labels), across)
        legend.remove()
        title = legend.get_title().get_text()
        drawing.legend_below(figure, legend.legend_handles, labels, title, across)
        taller += _LINE_INCHES * (rows - 1)
    return taller


def _least_width(figure: Any, panels: list[Any], across: int) -> float:
    """Return the inches that a row of panels needs for its titles and the labels at its left."""
    titles = [
        axes.title.get_window_extent().width / figure.dpi
        for axes in panels
        if axes.get_gridspec().ncols == across > 1
    ]
    boxes = [(axes.bbox, axes.yaxis.get_tightbbox()) for axes in panels]
    labels = max((own.x0 - box.x0 for own, box in boxes if box), default=0) / figure.dpi
    return labels + across * (max([_PANEL_INCHES, *titles]) + _GAP_INCHES)


def _narrow(figure: Any) -> float:
    """Lay a figure out anew for a phone, with text of the same size. Return its width in inches.

    Panels that name their own axes are stacked. Those that share a row's labels stay side by
    side, and the picture scrolls if they need more than the screen.
    """
    from matplotlib.text import Text
    from matplotlib.ticker import MaxNLocator

    width, height = figure.get_size_inches()
    panels = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
    across = max(axes.get_gridspec().ncols for axes in panels)
    if across > 1 and not figure.subfigs and all(axes.get_ylabel() for axes in panels):
        grid = figure.add_gridspec(len(panels), 1)
        for place, axes in enumerate(panels):
            axes.set_subplotspec(grid[place])
        across, height = 1, _STACKED_INCHES * len(panels)
    narrow = max(_PHONE_INCHES, _least_width(figure, panels, across))
    if len(panels) == 1:  # keep its shape, beside the room for its labels and legend
        height = min(height, height * narrow / width + _STACKED_INCHES / 2)
    for axes in panels:
        if isinstance(axes.xaxis.get_major_locator(), MaxNLocator):
            axes.xaxis.get_major_locator().set_params(nbins=3 if across > 1 else 5)
    # Of a figure's texts, only titles are long enough to wrap.
    for words in figure.findobj(Text):
        if len(words.get_text()) > _LEGEND_LETTERS:
            words.set_wrap(True)
    figure.set_size_inches(narrow, height + _LINE_INCHES + _narrow_legends(figure))
    return narrow


def _address(png: bytes) -> str:
    return f"data:image/png;base64,{to_base64(png)}"


def pictures(fit: Model, locations: pd.DataFrame | None, clustered: bool | None) -> list[Markup]:
    """Return the figures of the report. It opens with the first."""
    found = []
    for figure, caption in _plots(fit, locations, clustered):
        wide = _address(drawing.to_png(figure))
        pixels = round(_narrow(figure) * _PIXELS_PER_INCH)
        picture = tag(
            "picture",
            tag(
                "source", media=_NARROW_SCREEN, srcset=_address(drawing.to_png(figure, _PHONE_DPI))
            ),
            tag("img", src=wide, alt=caption, style=f"--narrow: {pixels}px"),
        )
        found.append(tag("figure", scrolling(picture), tag("figcaption", caption)))
    return found
