"""A fit as one self-contained HTML page, and as a notebook's output."""

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream import __version__
from mtl_stream.io.atomic import atomic_file, check_destination
from mtl_stream.io.location import PathLike, StorageOptions, locate
from mtl_stream.model.inference import coef_table, errors_named
from mtl_stream.model.record import Model
from mtl_stream.options import checked
from mtl_stream.report import drawing, maps, text
from mtl_stream.report.export import units_overview
from mtl_stream.report.levels import set_apart
from mtl_stream.report.plots import Plots

_NOTEBOOK_ROWS = 40
_NO_NUMBER = "\N{EN DASH}"


class _Markup(str):
    """HTML of our own. Every other string is escaped on its way into the page."""


def _tag(name: str, *children: object, **attributes: str) -> _Markup:
    opening = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inner = "".join(c if isinstance(c, _Markup) else escape(str(c)) for c in children)
    return _Markup(f"<{name}{opening}>" + ("" if name == "img" else f"{inner}</{name}>"))


def _number(value: float) -> str:
    if not np.isfinite(value):
        return _NO_NUMBER
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def _size(n_bytes: float) -> str:
    power = min(int(np.log10(max(n_bytes, 1)) // 3), 4)
    return f"{n_bytes / 1000**power:,.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> _Markup:
    head = _tag("tr", *(_tag("th", cell) for cell in header))
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    table = _tag("table", _tag("thead", head), _tag("tbody", *body))
    return _tag("div", table, style="overflow-x: auto")


def _subgroup(number: int) -> _Markup:
    return _tag("span", _tag("span", "● ", style=f"color: {drawing.colour(number)}"), number)


def _estimate(row: Any) -> _Markup:
    """The estimate beside its interval, both to the digits that the interval warrants."""
    width = row.ci_high - row.ci_low
    if not 0 < width < np.inf:
        return _tag("span", _number(row.estimate))
    digits = max(0, 1 - int(np.floor(np.log10(width))))
    form = f",.{digits}f" if digits < 9 else ".4g"
    interval = f"{row.ci_low:{form}} to {row.ci_high:{form}}"
    small = _tag("small", interval, style="display: block; opacity: 0.7")
    return _tag("span", f"{row.estimate:{form}}", small)


def _shared(title: str, rows: Iterable[Any]) -> _Markup:
    cells = (
        [row.term, _estimate(row), _number(row.std_error), _p_value(row.p_value)] for row in rows
    )
    return _table([title, "estimate", "std. error", "p"], cells)


def _coefficients(fit: Model, clustered: bool | None, most: int | None = None) -> list[_Markup]:
    """Return the table of the subgroups, that of any global terms, and one for each long term."""
    table, long = set_apart(fit, coef_table(fit, clustered=clustered))
    rows = list(table.itertuples())
    p, q = table["subgroup"].isna().sum(), len(fit.design.heterogeneous)
    by_subgroup = [
        [_subgroup(s), f"{size:,}", *map(_estimate, rows[p + s * q : p + (s + 1) * q])]
        for s, size in enumerate(fit.sizes.iloc[:most])
    ]
    parts = [_table(["subgroup", "units", *fit.design.heterogeneous], by_subgroup)]
    parts += [_shared("shared by all units", rows[:p][:most])] * bool(p)
    note = "Below each estimate is its 95% interval" + errors_named(fit, clustered) + "."
    if most and max(p, fit.n_subgroups) > most:
        note += f" These are the first {most} rows; coef_table() has all."
    parts.append(_tag("p", _tag("small", note)))
    for each in long:
        about = _tag("p", _tag("code", each.term.name), f": {each.description}")
        parts += [about, _shared("level", each.extremes.itertuples())]
    return parts


def _shape(fit: Model) -> list[_Markup]:
    """Return the tables of the valleys between the subgroups, and of the spread within each."""
    parts = []
    if valleys := [
        [_subgroup(one), _subgroup(other), f"{height:.0%}", f"{evidence:,.0f}"]
        for one, other, evidence, height in fit.boundaries.itertuples(index=False)
    ]:
        note = (
            "The height is the valley's density as a share of the lower peak's. The evidence is "
            "twice the log-likelihood that it gains over a single peak."
        )
        header = ["subgroup", "neighbour", "height of the valley", "evidence"]
        parts += [_tag("h2", "Boundaries"), _table(header, valleys), _tag("p", _tag("small", note))]
    variances = np.einsum("saa->sa", fit.subgroup_psi.to_numpy().reshape(-1, *fit.psi.shape))
    spreads = [
        [_subgroup(s), *map(_number, row)] for s, row in enumerate(np.sqrt(variances.clip(0)))
    ]
    note = "The standard deviation of units' coefficients around their own subgroup's."
    table = _table(["subgroup", *fit.design.heterogeneous], spreads)
    parts += [_tag("h2", "Spread within subgroups"), table, _tag("p", _tag("small", note))]
    return parts + [_tag("p", line) for line in text.further_spreads(fit)]


def _p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else _NO_NUMBER if np.isnan(value) else f"{value:.3f}"


def _model(fit: Model) -> _Markup:
    family = "" if fit.family == "gaussian" else f", family {fit.family}"
    counts = text.size(fit) + family
    return _tag("p", _tag("code", fit.formula), _Markup("<br>"), counts, class_="model")


def _findings(fit: Model) -> _Markup:
    return _tag("ul", *(_tag("li", note) for note in text.findings(fit)))


def notebook_html(fit: Model) -> str:
    """Return the answer and the coefficients, without scripts or style sheets."""
    # The classes keep MathJax away from dollar signs in names.
    parts = [_tag("p", _tag("strong", text.answer(fit))), _model(fit), _findings(fit)]
    parts += _coefficients(fit, None, _NOTEBOOK_ROWS)
    return str(_tag("div", *parts, class_="tex2jax_ignore mathjax_ignore"))


def _figures(fit: Model, locations: pd.DataFrame | None, clustered: bool | None) -> list[_Markup]:
    figures, plot = [], Plots(fit)
    if locations is not None or maps.has_map(fit):
        figures.append((plot.map(locations), "Where the subgroups lie."))
    figures += [
        (plot.units(), "The units by subgroup. A circled number marks a subgroup's mean."),
        (
            plot.coefficients(clustered=clustered),
            "An interval is for a subgroup's mean, and its units spread more widely.",
        ),
    ]
    if len(fit.fusion_path.lam):
        caption = "How units fuse as the penalty grows, and how each number of components scored."
        figures.append((plot.path(), caption))
    return [
        _tag(
            "figure",
            _tag(
                "img", src=f"data:image/png;base64,{_base64(drawing.to_png(figure))}", alt=caption
            ),
            _tag("figcaption", caption),
        )
        for figure, caption in figures
    ]


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _details(fit: Model) -> list[_Markup]:
    path, deviations = fit.fusion_path, np.sqrt(np.maximum(np.diag(fit.psi), 0))
    method = "subgroups given" if fit.method == "labels" else f"{fit.method}, {fit.penalty.upper()}"
    facts = [
        ("Rows used", f"{fit.n_rows:,}"),
        ("Rows dropped (a missing value, or no weight)", f"{fit.n_dropped:,}"),
        ("Passes over the rows", f"{fit.n_passes}"),
    ]
    if fit.estimates:
        facts = [("Estimates used", f"{fit.n_rows:,}")]
    facts += [("Method", method), ("Converged", "yes" if fit.converged else "NO")]
    if fit.n_components > fit.n_subgroups:
        facts.append(("Normal components that describe the units", f"{fit.n_components}"))
    if len(path.lam):
        facts.append(("Lambdas that converged", f"{path.converged.sum()} of {len(path.lam)}"))
    if np.isfinite(fit.loglik):
        facts.append(("Log-likelihood", f"{fit.loglik:,.2f}"))
    if text.has_noise(fit):
        facts.append(("Standard deviation of the noise", _number(np.sqrt(fit.sigma2))))
    for term, deviation in zip(fit.psi, deviations, strict=True):
        facts.append((f"Standard deviation of {term} within subgroups", _number(deviation)))
    if fit.bytes_read:
        facts.append(("Data summarised", _size(fit.bytes_read)))
    facts.append(("Summaries kept", _size(fit.bytes_kept)))
    stages = [
        (row.Index, f"{row.seconds:,.2f}", _size(row.peak_bytes))
        for row in fit.resources.itertuples()
    ]
    return [_table(["the fit", ""], facts), _table(["stage", "seconds", "peak memory"], stages)]


def _units_json(fit: Model) -> _Markup:
    """Return the table of units by column. Ids are text, since JavaScript would round long ones."""
    table, n_ids = units_overview(fit), fit.units.nlevels
    if not len(fit.outliers):
        table = table.iloc[:, :-1]
    columns = []
    for place, (_, column) in enumerate(table.items()):
        if place < n_ids:
            columns.append(json.dumps(column.astype(str).tolist(), separators=(",", ":")))
            continue
        spread = column.std() if column.dtype.kind == "f" else 0
        digits = 4 - int(np.log10(spread)) if 0 < spread < np.inf else 8
        rounded = column.round(3 if place == n_ids + 1 else max(digits, 0))
        columns.append(rounded.to_json(orient="values", double_precision=15))
    colours = [drawing.colour(subgroup) for subgroup in range(fit.n_subgroups)]
    head = json.dumps({"names": list(table.columns), "nIds": n_ids, "colours": colours})
    # With no "<" in it, nothing in the text can end the script element.
    return _Markup(f'{head[:-1]}, "columns": [{",".join(columns)}]}}'.replace("<", r"\u003c"))


@checked
def report(
    fit: Model,
    path: PathLike,
    *,
    title: str | None = None,
    locations: pd.DataFrame | None = None,
    clustered: bool | None = None,
    plots: bool = True,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write one self-contained HTML page: the answer, plots, the units, and how the fit went.

    `locations` adds a map, as in `plot.map`. `clustered` is as in `coef_table`. Without
    `plots`, the page does not need matplotlib.

    >>> fit.report("report.html", plots=False)
    """
    check_destination(target := locate(path, storage_options), overwrite=overwrite)
    page, style, script = (
        (files(__package__) / "assets" / f"report.{ending}").read_text("utf-8")
        for ending in ("html", "css", "js")
    )
    figures = [_tag("h2", "Plots"), *_figures(fit, locations, clustered)] if plots else []
    html = Template(page).substitute(
        title=escape(title or f"Subgroups of {':'.join(fit.design.units)}"),
        answer=escape(text.answer(fit)),
        summary=_model(fit) + _findings(fit),
        coefficients="".join(_coefficients(fit, clustered)),
        shape="".join(_shape(fit)),
        figures="".join(figures),
        details="".join(_details(fit)),
        units=_units_json(fit),
        version=__version__,
        style=style,
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )
    with atomic_file(target, overwrite=overwrite) as file:
        file.write(html.encode())
