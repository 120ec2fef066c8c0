"""Which terms differ between units, as a table and a plot."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.report import drawing
from mtl_stream.report.drawing import GREY, colour, literal, panels, prepare, span, tidy


@dataclass(frozen=True, repr=False)
class Heterogeneity:
    """How much each term differs between units, and the formula that follows."""

    table: pd.DataFrame  # by term; NaN for one that could not be tested
    formula: str
    unit_coefs: pd.DataFrame  # unit x column, with every tested term heterogeneous

    def __repr__(self) -> str:
        table = self.table.to_string(float_format="{:.3g}".format, na_rep="untested")
        return f"{table}\n\nSuggested formula: {self.formula}"

    def plot(self, *, figure: Any = None) -> Any:
        """Return a Figure of what each term's differences explain, and each one's spread."""
        table, coefs = self.table.dropna(subset="variance_explained"), self.unit_coefs
        rows, across = drawing.even_columns(coefs.shape[1], 4)
        heights = [0.9 + 0.22 * len(table), 1.6 * rows + 0.3]
        figure = prepare(figure, 9, sum(heights))
        top, bottom = figure.subfigures(2, 1, height_ratios=heights)
        varies = table["heterogeneous"].to_dict()

        axes = tidy(top.subplots())
        colours = [colour(0) if flag else GREY for flag in varies.values()]
        bars = axes.barh(range(len(table)), table["variance_explained"], color=colours)
        verdicts = [
            f"{'heterogeneous' if flag else 'global'}, p {'< 0.001' if p < 0.001 else f'= {p:.3f}'}"
            for flag, p in zip(varies.values(), table["p_value"], strict=True)
        ]
        axes.bar_label(bars, verdicts, padding=4, size=8.5)
        axes.set_yticks(range(len(table)), map(literal, table.index))
        axes.set_xlim(0, 1.35 * table["variance_explained"].max() or 1)
        axes.invert_yaxis()
        axes.set_title("Variance explained by differences between units", loc="left", size=10)

        for axes, (name, values) in zip(
            panels(bottom, coefs.shape[1], across), coefs.items(), strict=True
        ):
            edges = np.linspace(
                *span(values.to_numpy()), int(np.clip(len(values) ** 0.5, 12, 50)) + 1
            )
            # A category's column is named as its term, with a level after each factor.
            term = (
                name if name in varies else ":".join(p.partition("[")[0] for p in name.split(":"))
            )
            counts = np.histogram(values.dropna(), edges)[0]
            axes.stairs(counts, edges, fill=True, color=colour(0) if varies.get(term) else GREY)
            axes.set(yticks=[], xlabel=literal(name))
            axes.spines["left"].set_visible(False)
            axes.locator_params(axis="x", nbins=4)
        bottom.suptitle("Each coefficient over the units", x=0.01, ha="left", size=10)
        return figure
