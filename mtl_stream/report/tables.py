"""A fit's numbers as HTML tables."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mtl_stream.model.inference import coef_table, errors_named, feature_table
from mtl_stream.model.record import Model
from mtl_stream.report import drawing, plain, text
from mtl_stream.report.levels import set_apart
from mtl_stream.report.markup import NO_NUMBER, Markup, footnote, number, table_of, tag

_MOST_ROWS = 200  # more than anyone reads, and given labels may make a subgroup of every unit


def _size(n_bytes: float) -> str:
    power = min(int(np.log10(max(n_bytes, 1)) // 3), 4)
    return f"{n_bytes / 1000**power:,.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _subgroup(fit: Model, place: int) -> Markup:
    dot = tag("span", "● ", style=f"color: {drawing.colour(place)}")
    return tag("span", dot, fit.subgroups[place])


def _estimate(row: Any) -> Markup:
    """The estimate beside its interval, both to the digits that the interval warrants."""
    width = row.ci_high - row.ci_low
    if not 0 < width < np.inf:
        return tag("span", number(row.estimate))
    digits = max(0, 1 - int(np.floor(np.log10(width))))
    form = f"z,.{digits}f" if digits < 9 else "z.4g"
    interval = f"{row.ci_low:{form}} to {row.ci_high:{form}}"
    small = tag("small", interval, style="display: block; opacity: 0.7")
    return tag("span", f"{row.estimate:{form}}", small)


def _shared(title: str, rows: Iterable[Any]) -> Markup:
    cells = (
        [row.term, _estimate(row), number(row.std_error), _p_value(row.p_value)] for row in rows
    )
    return table_of([title, "estimate", "std. error", "p"], cells)


def coefficients(fit: Model, clustered: bool | None, most: int = _MOST_ROWS) -> list[Markup]:
    """Return the table of the subgroups, that of any global terms, and one for each long term."""
    table, long = set_apart(fit, coef_table(fit, clustered=clustered))
    rows = list(table.itertuples())
    p, q = table["subgroup"].isna().sum(), len(fit.design.heterogeneous)
    by_subgroup = [
        [_subgroup(fit, s), f"{size:,}", *map(_estimate, rows[p + s * q : p + (s + 1) * q])]
        for s, size in enumerate(fit.sizes.iloc[:most])
    ]
    parts = [table_of(["subgroup", "units", *fit.design.heterogeneous], by_subgroup)]
    parts += [_shared("shared by all units", rows[:p][:most])] * bool(p)
    note = "Below each estimate is its 95% interval" + errors_named(fit, clustered) + "."
    note += _cut(max(p, fit.n_subgroups), "coef_table()", most)
    parts.append(footnote(note))
    for each in long:
        about = tag("p", tag("code", each.term.name), f": {each.description}")
        parts += [about, _shared("level", each.extremes.itertuples())]
    return parts


def features(fit: Model) -> list[Markup]:
    """Return the table of what `unit_features` tell, if the fit has any."""
    if fit.coding is None or not len(table := feature_table(fit)):
        return []
    of = table.columns[1]  # "subgroup", or without subgroups "term"
    rows = (
        [row.feature, row[2], _estimate(row), number(row.std_error), _p_value(row.p_value)]
        for row in table.iloc[:_MOST_ROWS].itertuples()
    )
    changed = "a unit's coefficient of the term"
    if of == "subgroup":
        changed = f"the log odds of the subgroup against subgroup {fit.subgroups[0]}"
    note = "Below each estimate is its 95% interval." + _cut(len(table), "feature_table()")
    return [
        tag("p", f"How much each feature changes {changed}."),
        table_of(["feature", of, "estimate", "std. error", "p"], rows),
        footnote(note),
    ]


def _cut(n_rows: int, rest: str, most: int = _MOST_ROWS) -> str:
    return f" These are the first {most} rows; {rest} has all." if n_rows > most else ""


def shape(fit: Model) -> list[Markup]:
    """Return the tables of the valleys between the subgroups, and of the spread within each."""
    parts = []
    if valleys := [
        [_subgroup(fit, one), _subgroup(fit, other), f"{height:.0%}", f"{evidence:,.0f}"]
        for one, other, evidence, height in fit.boundaries.itertuples(index=False)
    ]:
        note = (
            "The height is the valley's density as a share of the lower peak's. The evidence is "
            "twice the log-likelihood that it gains over a single peak."
        )
        header = ["subgroup", "neighbour", "height of the valley", "evidence"]
        parts += [tag("h3", "Boundaries"), table_of(header, valleys), footnote(note)]
    variances = np.einsum("saa->sa", fit.subgroup_psi.to_numpy().reshape(-1, *fit.psi.shape))
    deviations = np.sqrt(variances[:_MOST_ROWS].clip(0))
    spreads = [[_subgroup(fit, s), *map(number, row)] for s, row in enumerate(deviations)]
    note = "The standard deviation of units' coefficients around their own subgroup's."
    note += _cut(fit.n_subgroups, "subgroup_psi")
    table = table_of(["subgroup", *fit.design.heterogeneous], spreads)
    parts += [tag("h3", "Spread within subgroups"), table, footnote(note)]
    return parts + [tag("p", line) for line in text.further_spreads(fit)]


def _p_value(value: float) -> str:
    return NO_NUMBER if np.isnan(value) else plain.p_value(value)


def dropped(fit: Model) -> list[Markup]:
    """Return the columns that caused rows to be dropped, and the units that lost every row."""
    parts = []
    if fit.n_dropped:
        total = fit.n_rows + fit.n_dropped
        parts.append(tag("p", f"The fit leaves out {fit.n_dropped:,} of {total:,} rows."))
    if len(causes := fit.dropped):
        rows = ([column, cause, f"{n:,}"] for column, cause, n in causes.to_numpy()[:_MOST_ROWS])
        parts.append(table_of(["column", "cause", "rows"], rows))
        if causes["rows"].sum() > fit.n_dropped:
            parts.append(footnote("A row with several causes counts under each."))
    if len(lost := fit.lost_units):
        ids = lost[:_MOST_ROWS].to_frame().astype(str).to_numpy()
        more = f" and {len(lost) - len(ids):,} more; lost_units has all" * (len(lost) > len(ids))
        names = ", ".join(map(":".join, ids))
        gone = f"{plain.counted(len(lost), 'unit')} lost every row and left the fit."
        parts.append(tag("p", f"{gone} By {':'.join(fit.design.units)}: {names}{more}."))
    return parts


def details(fit: Model) -> list[Markup]:
    path = fit.fusion_path
    method = "subgroups given" if fit.method == "labels" else f"{fit.method}, {fit.penalty.upper()}"
    facts = [
        ("Rows used", f"{fit.n_rows:,}"),
        ("Rows dropped", f"{fit.n_dropped:,}"),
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
        facts.append(("Standard deviation of the noise", number(np.sqrt(fit.sigma2))))
    for term, deviation in text.deviations_of(fit.psi).items():
        facts.append((f"Standard deviation of {term} within subgroups", number(deviation)))
    if fit.bytes_read:
        facts.append(("Data summarised", _size(fit.bytes_read)))
    facts.append(("Summaries kept", _size(fit.bytes_kept)))
    stages = [
        (row.Index, f"{row.seconds:,.2f}", _size(row.peak_bytes))
        for row in fit.resources.itertuples()
    ]
    return [table_of(["the fit", ""], facts), table_of(["stage", "seconds", "peak memory"], stages)]
