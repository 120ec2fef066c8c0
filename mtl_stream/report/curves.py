"""Each subgroup's fitted line or curve, against a feature."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mtl_stream.errors import ModelError
from mtl_stream.families import FAMILIES
from mtl_stream.formula.syntax import Node
from mtl_stream.model import curves
from mtl_stream.model.inference import check_level, t_quantiles
from mtl_stream.model.record import Model
from mtl_stream.model.traits import traits
from mtl_stream.options import check_choice
from mtl_stream.report import drawing
from mtl_stream.report.drawing import colour, literal

_POINTS = 101  # along a curve, which then looks smooth
_MOST_PANELS = 3  # unless the features are named
_MOST_CURVES = 40  # as many subgroups as a default search finds
_LINKS = {"gaussian": "{}", "binomial": "log odds of {}"}
_MEANS = {"gaussian": "{}", "binomial": "chance of {}"}


def _chosen(fit: Model) -> list[Node]:
    """Return the variables in which the subgroups differ most, or else the first global one."""
    order = np.argsort(-(fit.solution.population.share @ traits(fit).distance), kind="stable")
    found = curves.variables(fit, [fit.design.features[j] for j in order])[:_MOST_PANELS]
    if not (found := found or curves.variables(fit, fit.design.features)[:1]):
        raise ModelError("The formula has no numeric feature. Use plot.coefficients().")
    return found


def _ends(over: Any, n_subgroups: int) -> np.ndarray:
    try:
        low, high = map(float, over)
    except (TypeError, ValueError):
        low = high = np.nan
    if not -np.inf < low < high < np.inf:
        raise ModelError(f"over is two rising numbers, such as (0, 10), not {over!r}.")
    return np.repeat([[low], [high]], n_subgroups, axis=1)


def _response(fit: Model, scale: str) -> str:
    name = literal(fit.design.response) + (f" = {literal(fit.outcomes[1])}" if fit.outcomes else "")
    if fit.family == "mixed":
        return f"{name}, on its link's scale"
    if scale == "link":
        return _LINKS.get(fit.family, "log mean of {}").format(name)
    return _MEANS.get(fit.family, "mean of {}").format(name)


def draw_curves(
    fit: Model,
    features: str | Sequence[str] | None,
    over: Any,
    level: float,
    scale: str,
    figure: Any,
) -> Any:
    check_level(level)
    check_choice("scale", scale, ("response", "link"))
    curves.means_of(fit)
    names = [features] if isinstance(features, str) else list(features or ())
    variables = [curves.find_variable(fit, name) for name in names] or _chosen(fit)
    if over is not None and len(variables) > 1:
        raise ModelError("over is the range of one feature. Name that feature.")
    is_linked = scale == "response" and fit.family != "mixed"
    inverse = FAMILIES[fit.family if is_linked else "gaussian"].inverse_link
    population, q = fit.solution.population, fit.solution.basis.q
    places = np.flatnonzero(~fit.solution.unidentified().any(axis=1))[:_MOST_CURVES]
    # An absorbed term's reference level shares in the errors, though not in the curve.
    has_bands = not fit.absorbed and len(places) <= drawing.DISTINCT_COLOURS
    widths = t_quantiles(np.nan_to_num(population.errors.df[places * q], posinf=1e9), level)

    rows, across = drawing.even_columns(len(variables), 3)
    height = (4.6 if across == 1 else 3.4) * rows + drawing.legend_height(fit.sizes)
    figure = drawing.prepare(figure, 9, height)
    all_axes = drawing.panels(figure, len(variables), across, sharey=True)
    for number, (axes, variable) in enumerate(zip(all_axes, variables, strict=True)):
        ends = curves.usual_range(fit, variable) if over is None else _ends(over, fit.n_subgroups)
        tips, bands = np.full((fit.n_subgroups, 2), np.nan), []
        for place, width in zip(places, widths, strict=True):
            grid = np.linspace(ends[0, place], ends[1, place], _POINTS)
            eta, error = curves.along(fit, variable, grid, place)
            with np.errstate(over="ignore"):
                low, line, high = (inverse(eta + side * width * error) for side in (-1, 0, 1))
            axes.plot(grid, line, color=colour(place), linewidth=2)
            tips[place] = grid[-1], line[-1]
            bands += [(grid, low, high, place)] * has_bands
        axes.margins(0.04, 0.12)
        for grid, low, high, place in bands:  # a wide one must not flatten the curves
            seen = axes.dataLim.frozen()
            axes.fill_between(grid, low, high, color=colour(place), alpha=0.2, linewidth=0)
            axes.dataLim.set(seen)
        axes.set_xlabel(literal(variable.name))
        axes.set_ylabel("" if number % across else _response(fit, scale))
        if fit.n_subgroups > 1:
            drawing.number_subgroups(axes, tips, fit.subgroups)

    title = "The average unit" + " of each subgroup" * (fit.n_subgroups > 1)
    title += f", with {100 * level:g}% intervals" * has_bands
    title += ". Other features are at their means"
    title += ", and the offset at 0" * bool(fit.design.parsed.offsets)
    if hidden := fit.n_subgroups - len(places):
        title += f"\nSubgroups left out, as too many or with an unknown coefficient: {hidden:,}"
    figure.suptitle(title, x=0.01, ha="left", size=10)
    drawing.legend(figure, fit.sizes)
    return figure
