"""A fit as one self-contained HTML page, and as a notebook's output."""

import hashlib
from html import escape
from importlib.resources import files
from string import Template

import pandas as pd

from mtl_stream import __version__
from mtl_stream.io.atomic import atomic_file, check_destination
from mtl_stream.io.location import PathLike, StorageOptions, locate
from mtl_stream.model.record import Model
from mtl_stream.options import checked
from mtl_stream.report import plain, tables, text
from mtl_stream.report.markup import Markup, tag, to_base64
from mtl_stream.report.pictures import pictures
from mtl_stream.report.unit_list import unit_list

_NOTEBOOK_ROWS = 40  # of a table, which is about a screen
_MOST_BYTES = 9_500_000  # a page stays under 10 MB, which mail takes and a phone opens


def _model(fit: Model) -> Markup:
    size = text.size(fit) + text.of_family(fit)
    return tag("p", tag("code", fit.formula), tag("br"), size, class_="model")


def _bullets(sentences: list[str]) -> Markup:
    return tag("ul", *(tag("li", sentence) for sentence in sentences))


def _sentences(fit: Model) -> list[Markup]:
    return [tag("p", sentence) for sentence in plain.answer(fit)]


def notebook_html(fit: Model) -> str:
    """Return the answer and the coefficients, without scripts or style sheets."""
    # The classes keep MathJax away from dollar signs in names.
    parts = [tag("p", tag("strong", text.answer(fit))), *_sentences(fit)]
    parts += [_model(fit), _bullets(text.findings(fit))]
    parts += tables.coefficients(fit, None, _NOTEBOOK_ROWS)
    return str(tag("div", *parts, class_="tex2jax_ignore mathjax_ignore"))


def _alerts(fit: Model) -> list[Markup]:
    """Return what must not wait for the sections below, each with a link to its own."""
    alerts = {}
    if fit.cautions:
        alerts["findings"] = (
            f"Before you rely on this, read {plain.counted(len(fit.cautions), 'caution')}."
        )
    if fit.n_dropped:
        lost = len(fit.lost_units)
        units = f", and with them {plain.counted(lost, 'whole unit')}" * bool(lost)
        alerts["dropped"] = f"The fit leaves out {plain.counted(fit.n_dropped, 'row')}{units}."
    return [
        tag("p", tag("a", words, href=f"#{name}"), class_="alert") for name, words in alerts.items()
    ]


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text("utf-8")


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
    figures = pictures(fit, locations, clustered) if plots else []
    every = {
        "findings": ("What to know", [_model(fit), _bullets(text.findings(fit))]),
        "coefficients": ("Coefficients", tables.coefficients(fit, clustered) + tables.shape(fit)),
        "features": ("Features of units", tables.features(fit)),
        "plots": ("Plots", figures[1:]),
        "units": ("Units", [Markup(_asset("units.html"))]),
        "dropped": ("Dropped rows", tables.dropped(fit)),
        "details": ("How the fit went", tables.details(fit)),
    }
    sections = [(name, heading, parts) for name, (heading, parts) in every.items() if parts]
    script, page = _asset("report.js"), Template(_asset("report.html"))
    fields = {
        "title": escape(title or f"Subgroups of {':'.join(fit.design.units)}"),
        "answer": escape(text.answer(fit)),
        "links": "".join(tag("a", heading, href=f"#{name}") for name, heading, _ in sections),
        "picture": "".join(figures[:1]),
        "sentences": "".join([*_sentences(fit), *_alerts(fit)]),
        "sections": "\n".join(
            tag("section", tag("h2", heading), *parts, id=name) for name, heading, parts in sections
        ),
        "version": __version__,
        "style": _asset("report.css"),
        "script": script,
        "script_hash": to_base64(hashlib.sha256(script.encode()).digest()),
    }
    room = _MOST_BYTES - len(page.substitute(fields, units="").encode())
    with atomic_file(target, overwrite=overwrite) as file:
        file.write(page.substitute(fields, units=unit_list(fit, room)).encode())
