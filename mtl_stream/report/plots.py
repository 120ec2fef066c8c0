"""Plots of a fit. Each returns a matplotlib Figure, and draws on `figure` if one is given."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.errors import ModelError
from mtl_stream.model.curves import usual_level
from mtl_stream.model.inference import coef_table, errors_named
from mtl_stream.model.record import Model
from mtl_stream.model.traits import to_level, traits
from mtl_stream.options import check_choice, checked
from mtl_stream.report import drawing
from mtl_stream.report.curves import draw_curves
from mtl_stream.report.drawing import GREY, INK, colour, literal, panels, prepare, span, tidy
from mtl_stream.report.forecasts import draw_forecasts
from mtl_stream.report.levels import Apart, set_apart
from mtl_stream.report.maps import draw_map

_MOST_LINES = 600  # of a path: more would fill the panel
_MOST_ROWS = 60  # of coefficients in one panel
_MOST_LEVELS = 400  # marks across a strip, which are then some two pixels apart
_PAIRED_TERMS = 4  # whose six pairs fill two rows of panels


class Plots:
    """`fit.plot.path()`, `.units()`, `.curves()`, `.coefficients()`, `.map()` and `.forecast()`."""

    def __init__(self, fit: Model) -> None:
        self._fit = fit

    def __repr__(self) -> str:
        return (
            "Plots of a fit: .path(), .units(), .curves(), .coefficients(), .map() or .forecast()"
        )

    def _terms(self, terms: str | Sequence[str] | None, most: int) -> list[str]:
        """Return `terms` checked, or else those in which the subgroups differ most."""
        fit = self._fit
        if terms is not None and len(terms):
            terms = [terms] if isinstance(terms, str) else list(terms)
            for term in terms:
                check_choice("heterogeneous term", term, fit.design.heterogeneous)
            return terms
        apart = fit.solution.population.share @ traits(fit).distance ** 2
        apart = apart.round(9) + np.isin(fit.design.heterogeneous, fit.group_on)  # those come first
        best = np.argsort(-apart, kind="stable")[:most]
        return [fit.design.heterogeneous[j] for j in sorted(best)]

    @checked
    def path(self, term: str | None = None, *, figure: Any = None) -> Any:
        """Draw one term's coefficients as lambda fuses them, and the criterion that chose."""
        fit = self._fit
        solution, path = fit.solution, fit.fusion_path
        if not len(path.lam):
            raise ModelError("This fit has no solution path, since its subgroups were given.")
        [term] = self._terms(term, 1)
        check_choice("term of group_on", term, fit.group_on or [term])
        figure = prepare(figure, 9, 4.4)
        from matplotlib.collections import LineCollection

        grid = figure.add_gridspec(2, 2, width_ratios=[3, 2], height_ratios=[3, 1])
        top = tidy(figure.add_subplot(grid[0, 0]))
        bottom = tidy(figure.add_subplot(grid[1, 0], sharex=top))
        theta = path.theta[:, :: -(-path.theta.shape[1] // _MOST_LINES)]
        values = fit.departures.theta(theta)
        values = values[:, :, fit.design.heterogeneous.index(term)]
        # A line takes the colour of the subgroup nearest to where it starts.
        terms = [fit.design.heterogeneous.index(each) for each in fit.group_on or fit.alpha]
        gaps = fit.departures.theta(theta[path.lam.argmin()])[:, None]
        gaps = np.nan_to_num(gaps - fit.alpha.to_numpy())[..., terms]
        spread = solution.basis.psi(np.linalg.pinv(solution.population.precision))
        precision = np.linalg.pinv(spread[np.ix_(terms, terms)])
        nearest = np.einsum("nsa,ab,nsb->ns", gaps, precision, gaps).argmin(1)
        colours = [colour(subgroup) for subgroup in nearest]
        if len(path.lam) > 1:
            lines = [np.column_stack([path.lam, line]) for line in values.T]
            top.add_collection(LineCollection(lines, colors=colours, linewidths=0.7, alpha=0.6))
        else:
            top.scatter(np.full(len(colours), path.lam[0]), values[0], 12, colours)
        top.set(ylabel=literal(term), ylim=span(values.ravel()))
        top.set_title("Fusion as lambda grows", loc="left", size=10)
        top.tick_params(labelbottom=False)

        counts = path.labels.max(axis=1) + 1
        bottom.plot(path.lam, counts, ".-", color=INK, linewidth=1, markersize=3)
        bottom.axhline(fit.n_subgroups, color=colour(3), linewidth=0.8, linestyle="--")
        bottom.set(xlabel="lambda", ylabel="groups", yscale="log")
        if path.lam.min() > 0:
            bottom.set_xscale("log")
            wide = path.lam.max() > 300 * path.lam.min()
            bottom.xaxis.get_major_locator().set_params(subs=[1] if wide else [1, 2, 5])
        for axis in (bottom.xaxis, bottom.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        self._draw_selection(tidy(figure.add_subplot(grid[:, 1])))
        return figure

    def _draw_selection(self, axes: Any) -> None:
        fit = self._fit
        scores = fit.selection[np.isfinite(fit.selection)]
        axes.plot(scores.index, scores, "o-", color=INK, linewidth=1, markersize=3.5)
        chosen = int(scores.abs().idxmin())
        axes.plot(chosen, 0, "o", color=colour(3), markersize=8, clip_on=False)
        # Linear where differences are close calls, and logarithmic beyond.
        axes.set_yscale("symlog", linthresh=10)
        axes.set_ylim(-1, max(10, 1.5 * scores.max()))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        name = "held-out deviance" if fit.chosen_by == "holdout" else "criterion"
        axes.set(xlabel="number of components", ylabel=f"{name} above the best")
        axes.set_title(
            f"Chosen: {chosen}" + f", joined into {fit.n_subgroups}" * (chosen > fit.n_subgroups),
            loc="left",
            size=10,
        )

    @checked
    def units(
        self, terms: Sequence[str] | None = None, *, shrunk: bool | None = None, figure: Any = None
    ) -> Any:
        """Draw each unit's estimates, coloured by subgroup, for each pair of `terms`.

        The default is the four terms in which subgroups differ most. The estimates come from each
        unit's rows alone; with `shrunk`, or if most units have too few rows, from `unit_coefs`.
        The intercept is shown as the level: the linear predictor at the mean of the features.
        Crosses mark `fit.outliers`, at the edge if they lie beyond it.
        """
        fit, terms = self._fit, self._terms(terms, _PAIRED_TERMS)
        if shrunk is None:
            shrunk = bool(fit.unit_estimates[terms].isna().any(axis=1).mean() > 0.5)
        table, alpha, names = self._centred(fit.unit_coefs if shrunk else fit.unit_estimates)
        labels = fit.solution.units.labels
        outlying = fit.solution.units.outlying
        limits = {
            term: span(table[term].to_numpy()[~outlying], alpha[term].to_numpy()) for term in terms
        }
        crosses = {term: table[term][outlying].clip(*limits[term]) for term in terms}
        pairs = list(combinations(terms, 2))
        rows, across = drawing.even_columns(len(pairs) or 1, 3)
        height = {0: 3.6, 1: 5.2}.get(len(pairs), 2.9 * rows + 0.3)
        figure = prepare(figure, 9, height + drawing.legend_height(fit.sizes))
        all_axes = panels(figure, len(pairs) or 1, across)
        if not pairs:
            self._draw_histogram(all_axes[0], table[terms[0]], alpha[terms[0]], limits[terms[0]])
            all_axes[0].set_xlabel(names[terms[0]])
            drawing.cross_out(all_axes[0], crosses[terms[0]], np.zeros(outlying.sum()))
        for axes, (x, y) in zip(all_axes, pairs, strict=False):
            drawing.scatter(axes, table[x].to_numpy(), table[y].to_numpy(), labels, 8000 / across)
            axes.set(xlabel=names[x], ylabel=names[y], xlim=limits[x], ylim=limits[y])
            drawing.cross_out(axes, crosses[x], crosses[y])
            drawing.number_subgroups(axes, alpha[[x, y]].to_numpy(), fit.subgroups)

        shown = np.all([table[term].between(*limits[term]) for term in terms], axis=0)
        title = "Units' coefficients, " + ("after pooling" if shrunk else "from their own rows")
        if hidden := np.count_nonzero(~shown & ~outlying):
            title += f" ({hidden:,} are off the scale or have too few rows)"
        if outlying.any():
            title += (
                f"\nCrosses mark outliers ({outlying.sum():,}), at the edge if they lie beyond it"
            )
        figure.suptitle(title, x=0.01, ha="left", size=10)
        drawing.legend(figure, fit.sizes)
        return figure

    def _centred(self, table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, str]]:
        """Return `table`, alpha and the axes' names, with the level in place of the intercept."""
        fit, basis, population = self._fit, self._fit.solution.basis, self._fit.solution.population
        names = {term: drawing.axis_label(term) for term in table}
        if fit.estimates or not 0 <= basis.intercept < basis.q or len(fit.design.features) == 1:
            return table, fit.alpha, names
        level, centre, rest = table.columns[basis.intercept], to_level(fit)[basis.intercept], 0.0
        with suppress(ModelError):  # without their means, the global terms stay at zero
            moved = basis.theta(population.alpha, population.beta) - fit.departures.theta(
                population.alpha
            )
            rest = usual_level(fit) + moved[0] @ centre
        names[level] = "level at the mean\nof the features"
        table, alpha = (
            t.assign(**{level: (t.fillna(0) @ centre + rest).mask(t[level].isna())})
            for t in (table, fit.alpha)
        )
        return table, alpha, names

    def _draw_histogram(
        self, axes: Any, values: pd.Series, means: pd.Series, limits: tuple[float, float]
    ) -> None:
        fit = self._fit
        edges = np.linspace(*limits, int(np.clip(3 * np.sqrt(len(values)), 15, 200)))
        below = np.zeros(len(edges) - 1)
        for subgroup, own in values.groupby(fit.solution.units.labels):
            above = below + np.histogram(own.dropna(), edges)[0]
            axes.stairs(above, edges, baseline=below, fill=True, color=colour(subgroup), lw=0)
            below = above
        top = max(below.max(), 1)
        axes.set(ylabel="units", xlim=limits, ylim=(0, 1.16 * top))
        axes.yaxis.get_major_locator().set_params(integer=True)
        drawing.number_subgroups(axes, np.c_[means, [1.08 * top] * fit.n_subgroups], fit.subgroups)

    @checked
    def curves(
        self,
        features: str | Sequence[str] | None = None,
        *,
        over: Any = None,
        level: float = 0.95,
        scale: str = "response",
        figure: Any = None,
    ) -> Any:
        """Draw each subgroup's fitted line or curve against each of `features`, with intervals.

        The default is up to three in which subgroups differ most. Other features stay at their
        means. A curve spans its subgroup's usual values, or `over=(low, high)`. `scale` is
        "response" or "link".
        """
        return draw_curves(self._fit, features, over, level, scale, figure)

    @checked
    def coefficients(
        self, *, level: float = 0.95, clustered: bool | None = None, figure: Any = None
    ) -> Any:
        """Draw the coefficients with their intervals: a panel a heterogeneous term, then beta.

        A term of more than a dozen coefficients comes last, in a strip of its own.
        """
        fit = self._fit
        table, long = set_apart(fit, coef_table(fit, level=level, clustered=clustered))
        common = table[table["subgroup"].isna()].iloc[:_MOST_ROWS]
        terms, n_shown = fit.design.heterogeneous, min(fit.n_subgroups, _MOST_ROWS)
        rows, across = drawing.even_columns(len(terms), 5)
        heights = [rows * (0.9 + n_shown * (0.22 if n_shown <= 12 else 0.125))]
        heights += [0.8 + 0.2 * len(common)] * bool(len(common)) + [1.7] * len(long)
        figure = prepare(figure, 9, sum(heights) + 0.3)
        parts = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights).ravel()
        for place, axes in enumerate(panels(parts[0], len(terms), across)):
            own = table[table["subgroup"].notna() & (table["term"] == terms[place])].iloc[:n_shown]
            _draw_intervals(axes, own, [colour(subgroup) for subgroup in range(n_shown)])
            axes.set_title(literal(terms[place]), size=9.5)
            axes.locator_params(axis="x", nbins=max(3, 9 // across))
            names = fit.subgroups[: n_shown if place % across == 0 else 0]
            axes.set_yticks(range(len(names)), map(literal, names))
            axes.tick_params(axis="y", labelsize=8.5 if n_shown <= 12 else 7)
            axes.set_ylabel("subgroup" if place % across == 0 else "")
        if len(common):
            axes = tidy(parts[1].subplots())
            _draw_intervals(axes, common, [INK] * len(common))
            axes.set_yticks(range(len(common)), map(literal, common["term"]))
            axes.set_title("Shared by all units", size=9.5)
        for part, each in zip(parts[len(parts) - len(long) :], long, strict=True):
            _draw_levels(tidy(part.subplots()), each)
        title = f"Coefficients, with {100 * level:g}% intervals" + errors_named(fit, clustered)
        if max(fit.n_subgroups, table["subgroup"].isna().sum()) > _MOST_ROWS:
            title += f" (the first {_MOST_ROWS} of each kind)"
        figure.suptitle(title, x=0.01, ha="left", size=10)
        return figure

    @checked
    def map(
        self, locations: pd.DataFrame | None = None, *, term: str | None = None, figure: Any = None
    ) -> Any:
        """Draw each unit where it lies, coloured by subgroup or by its coefficient of `term`.

        Cells of a grid need no `locations`. Otherwise that is a table with the unit's ids, as
        columns or as its index, and the columns lon and lat, or x and y.
        """
        return draw_map(self._fit, locations, term and self._terms(term, 1)[0], figure)

    @checked
    def forecast(
        self, data: Any, units: Any = None, *, interval: float = 0.95, figure: Any = None
    ) -> Any:
        """Draw each of `units` over time: its responses, the fit's values, and its forecasts.

        `data` holds past rows, and later ones that need no response. The default is its first six
        units. Rows of one unit and time are averaged.
        """
        return draw_forecasts(self._fit, data, units, interval, figure)


def _draw_intervals(axes: Any, table: pd.DataFrame, colours: list[str]) -> None:
    places = np.arange(len(table))
    axes.hlines(places, table["ci_low"], table["ci_high"], colours, linewidth=1.8)
    axes.scatter(table["estimate"], places, 20 if len(table) <= 12 else 11, colours, zorder=3)
    axes.margins(x=0.1)
    low, high = axes.get_xlim()
    axes.hlines(places, low, high, "#e8eaed", linewidth=0.6, zorder=0)
    axes.axvline(0, color=GREY, linewidth=0.7, zorder=1)
    axes.set(xlim=(low, high), ylim=(len(table) - 0.4, -0.6))


def _draw_levels(axes: Any, long: Apart) -> None:
    """Draw a term's levels in their order: of very many, each run's lowest and highest."""
    table = long.table.reset_index(drop=True)
    against = " and ".join(map(literal, long.term.references))
    title = f"{literal(long.term.name)}: {long.term.n_levels:,} levels"
    title += f", against {against}" * bool(against)
    if len(table) > _MOST_LEVELS:
        run = -(-2 * len(table) // _MOST_LEVELS)
        runs = table["estimate"].dropna().groupby(lambda place: place // run)
        table = table.loc[np.union1d(runs.idxmin(), runs.idxmax())]
        title += f" (the lowest and highest of every {run:,})"
    axes.vlines(table.index, table["ci_low"], table["ci_high"], GREY, linewidth=0.8)
    axes.scatter(table.index, table["estimate"], 7 if len(table) <= 100 else 3, INK, zorder=3)
    axes.axhline(0, color=GREY, linewidth=0.7, zorder=1)
    ticks = np.linspace(0, len(long.table) - 1, 6).round().astype(int)
    names = [
        ", ".join(re.findall(r"\[(.*?)\](?=:|$)", name)) for name in long.table["term"].iloc[ticks]
    ]
    axes.set_xticks(ticks, [literal(name) for name in names])
    axes.margins(x=0.02)
    axes.set_title(title, size=9.5)
