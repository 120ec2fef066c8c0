"""What the plots share: figures, colours and labels. No global matplotlib state is touched."""

import io
import math
import re
import string
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from mtl_stream.extras import import_extra

GREY = "#8a9099"
INK = "#1f2933"

# Blue, amber, green, crimson, sky, indigo and pink. Each has its own hue or lightness, and they
# stay apart in simulations of the three kinds of colour blindness.
DISTINCT_COLOURS = 7
_PALETTE = (
    "#2166c4", "#f0a202", "#2a9d6f", "#b5123f", "#8fd3f4", "#2b1a5e", "#cc79a7",
    "#5c3d00", "#98df8a", "#005f5f", "#a0a0a0", "#f4c7b8", "#000000", "#8c564b",
    "#17becf", "#e7298a", "#637939", "#9b5fe0", "#c5b0d5", "#444444",
)  # fmt: skip
_LONGEST_LABEL = 32  # letters, which take a quarter of a figure's width
_LONGEST_MARK = 8  # letters. A longer name would hide the units that it marks
_MARK_INCHES, _LETTER_INCHES = (
    0.14,
    0.06,
)  # the height of a subgroup's mark, and each further letter
_AXIS_LETTERS = 22  # in a line that fits beside the smallest panel
_LEGEND_CHARACTERS, _BESIDE_A_NAME = 120, 12  # across a figure; for a patch, a count and a gap


def colour(subgroup: int) -> str:
    """Return a subgroup's colour. Past twenty they repeat, and the plots' numbers tell."""
    return _PALETTE[subgroup % len(_PALETTE)]


def require_matplotlib() -> ModuleType:
    return import_extra("matplotlib.figure", extra="plot", purpose="Plotting")


def to_png(figure: Any, dpi: int = 130) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=dpi, metadata={"Software": None})
    return picture.getvalue()


@cache
def _figure_class() -> Any:
    # Without pyplot, a plain Figure would show in a notebook as text.
    return type("Figure", (require_matplotlib().Figure,), {"_repr_png_": to_png})


def prepare(figure: Any, width: float, height: float) -> Any:
    """Return the caller's figure if there is one, or a new one of this size in inches."""
    if figure is None:
        figure = _figure_class()(figsize=(width, height))
    figure.set_layout_engine("constrained")
    return figure


def tidy(axes: Any) -> Any:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(color=GREY, labelsize=8.5)
    return axes


def panels(figure: Any, count: int, across: int, **options: Any) -> list[Any]:
    """Return `count` axes, in rows of `across`."""
    grid = figure.subplots(math.ceil(count / across), across, squeeze=False, **options).ravel()
    for spare in grid[count:]:
        spare.remove()
    return [tidy(axes) for axes in grid[:count]]


def even_columns(count: int, most: int) -> tuple[int, int]:
    """Return the rows and columns that hold `count` panels with the fewest gaps.

    >>> even_columns(6, 5)
    (2, 3)
    """
    rows = math.ceil(count / most)
    return rows, math.ceil(count / rows)


def literal(name: object, most: int = _LONGEST_LABEL) -> str:
    """Return a user's name, shortened, so that matplotlib does not read it as mathematics."""
    text = str(name)
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[1 - most // 2 :]}"
    return text.replace("$", r"\$")


def axis_label(name: object) -> str:
    """As `literal`, in lines that do not run into those of the next panel.

    >>> axis_label("advertising_spend_in_previous_week").split()
    ['advertising_spend_in_', 'previous_week']
    """
    # A line ends at a space or a sign if it can, and never inside an escaped dollar sign.
    line = rf".{{1,{_AXIS_LETTERS}}}(?:$|(?<=[ _:,]))|.{{1,{_AXIS_LETTERS}}}(?<!\\)"
    return "\n".join(map(str.strip, re.findall(line, literal(name, 2 * _AXIS_LETTERS))))


def _letters(names: Any) -> str:
    """Return the letters that mark the subgroups, or none if their own names are short enough."""
    return (
        string.ascii_uppercase + string.ascii_lowercase if _longest(names) > _LONGEST_MARK else ""
    )


def _longest(names: Any) -> int:
    return min(max(len(str(name)) for name in names[: 2 * len(_PALETTE)]), _LONGEST_LABEL)


def span(values: np.ndarray, *shown: np.ndarray) -> tuple[float, float]:
    """Return limits that leave out far outliers of `values`, but none of `shown`."""
    values = values[np.isfinite(values)]
    limits = [0.0]
    if len(values):
        low, high = np.quantile(values, [0.02, 0.98])
        reach = 0.6 * (high - low)
        limits = [max(low - reach, values.min()), min(high + reach, values.max())]
    every = np.concatenate([limits, *shown])
    low, high = np.nanmin(every), np.nanmax(every)
    margin = 0.05 * (high - low) or 0.05 * abs(high) or 1.0
    return low - margin, high + margin


def number_subgroups(axes: Any, centres: np.ndarray, names: Any) -> None:
    """Mark `centres` (S, 2) with their names, leaving out any that would hide an earlier one."""
    inches = axes.get_position().size * axes.figure.get_size_inches()
    per_value = inches / np.abs([np.diff(axes.get_xlim())[0], np.diff(axes.get_ylim())[0]])
    letters = _letters(names)
    taken = np.empty((0, 2, 2))  # each mark's centre and size, in inches
    for subgroup, centre in enumerate(centres[: 2 * len(_PALETTE)]):
        name = letters[subgroup] if letters else literal(names[subgroup])
        own = np.array([centre * per_value, [_MARK_INCHES] * 2])
        own[1, 0] += _LETTER_INCHES * (len(name) - 1)
        apart = np.abs(taken[:, 0] - own[0]) > (taken[:, 1] + own[1]) / 2
        if np.isfinite(centre).all() and apart.any(axis=1).all():
            taken = np.vstack([taken, [own]])
            shape = "circle" if len(name) <= 2 else "round"
            box = {"boxstyle": f"{shape},pad=0.2", "fc": "white", "ec": colour(subgroup)}
            text = axes.text(*centre, name, size=7.5, ha="center", va="center", bbox=box)
            text.set_in_layout(False)


def scatter(axes: Any, x: np.ndarray, y: np.ndarray, labels: np.ndarray, area: float) -> None:
    """Draw points by subgroup, the smallest subgroups on top. `area` is the ink for all of them."""
    size = float(np.clip(np.sqrt(area / max(len(x), 1)), 1.2, 7))
    for subgroup in np.unique(labels):
        rows = labels == subgroup
        axes.plot(
            x[rows],
            y[rows],
            "o",
            color=colour(subgroup),
            markersize=size if np.count_nonzero(rows) > 200 else max(size, 3),
            markeredgewidth=0,
            alpha=0.85,
            rasterized=len(x) > 2000,
        )


def cross_out(axes: Any, x: Any, y: Any) -> None:
    """Mark outliers. A cross on the edge of the axes shows whole."""
    if len(x):
        axes.plot(x, y, "x", color=INK, markersize=7, clip_on=False, zorder=4, gid="outliers")


def legend(figure: Any, sizes: Any) -> None:
    """List the subgroups and their sizes below the plot."""
    from matplotlib.patches import Patch

    if 1 < len(sizes) <= 2 * len(_PALETTE):
        labels = [f"{literal(name)} ({size:,})" for name, size in sizes.items()]
        if letters := _letters(sizes.index):
            labels = [f"{letter}: {each}" for letter, each in zip(letters, labels, strict=False)]
        patches = [Patch(color=colour(place)) for place in range(len(sizes))]
        legend_below(figure, patches, labels, "subgroup (units)", _legend_shape(sizes)[1])


def legend_below(figure: Any, handles: Any, labels: list[str], title: str, across: int) -> None:
    figure.legend(
        handles,
        labels,
        title=title,
        loc="outside lower center",
        ncols=across,
        frameon=False,
        fontsize=8.5,
        title_fontsize=8.5,
        handlelength=1,
        columnspacing=1,
    )


def _legend_shape(sizes: Any) -> tuple[int, int]:
    longest = _longest(sizes.index) + len("A: ") * bool(_letters(sizes.index))
    return even_columns(len(sizes), min(8, _LEGEND_CHARACTERS // (longest + _BESIDE_A_NAME)))


def legend_height(sizes: Any) -> float:
    return 0.3 + 0.2 * _legend_shape(sizes)[0] if 1 < len(sizes) <= 2 * len(_PALETTE) else 0.0
