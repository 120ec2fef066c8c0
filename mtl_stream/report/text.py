"""A fit in words."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.columns.spelling import differing_in_case
from mtl_stream.formula.features import INTERCEPT
from mtl_stream.formula.terms import key_name
from mtl_stream.model.inference import coef_table, errors_named
from mtl_stream.model.record import Model
from mtl_stream.options import checked
from mtl_stream.report import plain
from mtl_stream.report.levels import set_apart
from mtl_stream.summaries.census import some

_MOST_BOUNDARIES = 8  # in words; `Fit.boundaries` has them all
_MOST_NAMED = 5  # columns in a sentence
_MOST_PAIRS = 10  # of correlations: all those of five terms
_NO_CORRELATION = 1e-9  # what rounding leaves where the formula allows none
_WIDTH = 96  # characters in a line


class Summary(str):
    """Text that shows as itself in a notebook or at the prompt."""

    def __repr__(self) -> str:
        return str(self)


def _listing(numbers: pd.Series) -> str:
    shown = [f"{number:,}" for number in numbers.iloc[: plain.MOST_TOLD]]
    if len(numbers) > len(shown):
        return f"{', '.join(shown)}, ..."
    return f"{', '.join(shown[:-1])} and {shown[-1]}"


def answer(fit: Model) -> str:
    """Return the finding in one sentence."""
    if fit.n_subgroups > 1:
        asked = " as asked" * (fit.chosen_by == "user" and fit.method != "labels")
        return f"{fit.n_subgroups} subgroups{asked}, of {_listing(fit.sizes)} units."
    if fit.chosen_by in ("user", "limit"):
        return "One subgroup, as asked."
    return "There are no subgroups: the units vary around one common mean."


def _about_the_subgroups(fit: Model) -> list[str]:
    notes, boundaries = [], fit.boundaries.nsmallest(_MOST_BOUNDARIES, "evidence")
    if fit.group_on:
        notes.append(f"Only {', '.join(fit.group_on)} had a say in the subgroups.")
    if len(boundaries):
        which = "The weakest are between" if len(boundaries) < fit.n_subgroups - 1 else "Between"
        valleys = "; ".join(
            f"{a} and {b}: evidence {evidence:,.0f}, height {height:.0%}"
            for a, b, evidence, height in boundaries.itertuples(index=False)
        )
        notes.append(
            "A valley parts each subgroup from its neighbour (evidence up to about 8 can be "
            f"chance, and height is a share of the lower peak). {which} {valleys}."
        )
    elif fit.n_subgroups > 1:
        distances = fit.separation.to_numpy() + np.diag(np.full(fit.n_subgroups, np.inf))
        one, other = fit.subgroups[sorted(np.unravel_index(distances.argmin(), distances.shape))]
        origin = "asked for, not found" if fit.chosen_by == "user" else "not tested for valleys"
        origin = "given, not found" if fit.method == "labels" else origin
        notes.append(
            f"These subgroups were {origin}. The closest, {one} and {other}, are "
            f"{distances.min():.1f} standard deviations apart."
        )
    elif fit.chosen_by not in ("user", "limit"):
        shape = ", though not a normal one" * (fit.n_components > 1)
        notes.append(
            f"The units form a continuum{shape}: no valley parts them. To cut it into k tiers all "
            "the same, give n_subgroups=k."
        )
    if fit.n_subgroups > 1 and (probabilities := fit.solution.units.probabilities) is not None:
        sure = np.count_nonzero(probabilities.max(axis=1) >= plain.SURE)
        notes.append(
            f"{sure:,} of {fit.n_units:,} units are placed with probability {plain.SURE} or more."
        )
    if len(outliers := fit.outliers):
        notes.append(
            f"Outliers, far from every subgroup, are {len(outliers):,} of the units: "
            f"{some(outliers)}. They keep their own coefficients, and have no say in alpha or Psi."
        )
    return notes


def _about_time(fit: Model) -> list[str]:
    if fit.solution.drift is None:
        return []
    drift, steps = fit.drift, "days" if fit.solution.drift.dated else f"units of {fit.time}"
    own, shared = "The units show no drift about their own lines.", "They share no effect of time."
    if drift.unit:
        own = (
            f"Each unit drifts about its own line, with a standard deviation of {drift.unit:.3g}. "
            f"Half of a departure is left after {plain.number(drift.half_life)} {steps}."
        )
    if drift.shared:
        season = f", and repeats every {plain.number(drift.season)} {steps}" * bool(
            drift.season > 0
        )
        shared = f"The effect of time that they share varies by {drift.shared:.3g}{season}."
    return [f"{own} {shared}"]


def findings(fit: Model) -> list[str]:
    """What a reader should know before trusting the answer, a sentence or two each."""
    notes = _about_the_subgroups(fit)
    if fit.chosen_by == "holdout":
        notes.append("No other mixture predicts the held-out rows clearly better.")
    if fit.chosen_by == "limit":
        notes.append("The search stopped at max_subgroups, and more may fit better.")
    if fit.solution.mixture.tail:
        notes.append(
            "Units scatter around their subgroup with heavy tails "
            f"(Student's t, {1 / fit.solution.mixture.tail:.1f} degrees of freedom)."
        )
    notes += [*_about_time(fit), *fit.cautions, *_about_the_columns(fit), *_about_the_rows(fit)]
    if np.isfinite(fit.solution.population.noise.df):
        low, high = np.sqrt(fit.unit_sigma2.quantile([0.1, 0.9]))
        notes.append(
            f"The noise differs between units: its standard deviation is from {low:.3g} to "
            f"{high:.3g} in four fifths of them. Each unit is judged by its own."
        )
    if fit.outcomes:
        notes.append(f"The model is for the chance that the response is {fit.outcomes[1]!r}.")
    if fit.survey:
        notes.append("The weights are taken as survey weights: each row is one observation.")
    for family, dispersion in fit.dispersion.items():
        if family == "negative_binomial":
            notes.append(f"A count of mean m has the variance m + {dispersion:.3g} m^2.")
        elif family != "gaussian" and dispersion > 1:
            notes.append(
                f"The response varies {dispersion:.2f} times as much as the {family} family "
                "allows. The intervals, and any search for subgroups, take that into account."
                + " family='negative_binomial' would model it."
                * (family == "poisson")
            )
    if fit.singular:
        notes.append(
            "Psi is singular: some combination of the heterogeneous terms does not vary within "
            "subgroups."
        )
    if not fit.converged:
        notes.append("THE FIT DID NOT CONVERGE, so the estimates may be off.")
    return notes


def _named(columns: list[str]) -> str:
    return ", ".join(columns[:_MOST_NAMED]) + ", ..." * (len(columns) > _MOST_NAMED)


def _about_the_columns(fit: Model) -> list[str]:
    rest = " Its alpha is each subgroup's departure from them." * (fit.n_subgroups > 1)
    notes = [
        f"{name} stands only inside the bar, and the terms outside make it. They carry its effect, "
        f"and its mean over the units is zero.{rest}"
        for name in fit.departures.terms
    ]
    shown = {feature.name for feature in fit.departures.features}
    dropped = {name: each for name, each in fit.design.aliases.items() if name not in shown}
    if len(dropped) > _MOST_NAMED:
        return [
            *notes,
            f"{len(dropped)} columns are constant or linear combinations of others, so they were "
            f"dropped from the model: {_named(list(dropped))} (design.aliases has all).",
        ]
    for name, alias in dropped.items():
        others = _named([other for other in alias if other != INTERCEPT])
        cause = f"is a linear combination of {others}" if others else "is the same in every row"
        notes.append(f"{name} {cause}, so it was dropped from the model.")
    return notes


def _about_the_rows(fit: Model) -> list[str]:
    notes = []
    if fit.losses.counts:
        notes.append(f"{fit.n_dropped:,} rows were dropped: {fit.losses.causes()}.")
    if len(lost := fit.lost_units):
        notes.append(
            f"The fit lacks {plain.counted(len(lost), 'unit')} that lost every row: {some(lost)}."
        )
    for factor, labels in fit.design.levels.items():
        if len(labels) == 1:
            notes.append(f"{factor.name} is {labels[0]!r} in every row, so it has no effect here.")
    texts = {name: fit.units.unique(name) for name in fit.units.names}
    texts |= {factor.name: pd.Index(labels) for factor, labels in fit.design.levels.items()}
    for name, values in texts.items():
        if pair := differing_in_case(values):
            notes.append(
                f"{name} holds both {pair[0]!r} and {pair[1]!r}, which count as different. If "
                "they are one, spell them alike."
            )
    return notes


def size(fit: Model) -> str:
    counts = f"{fit.n_rows:,} {'estimates from' if fit.estimates else 'rows in'} {fit.n_units:,}"
    return f"{counts} units" + f" ({fit.n_dropped:,} more were dropped)" * bool(fit.n_dropped)


def has_noise(fit: Model) -> bool:
    """Tell whether sigma2 is a variance of the response."""
    return (fit.family == "gaussian" and not fit.estimates) or "gaussian" in fit.dispersion


def of_family(fit: Model) -> str:
    return "" if fit.family == "gaussian" else f", family {fit.family}"


def headline(fit: Model) -> str:
    return (
        f"Fit of {fit.formula}{of_family(fit)}\n"
        f"  {size(fit)}\n"
        f"  {answer(fit)}{'' if fit.converged else ' It did not converge.'}"
    )


def wrapped(sentences: list[str], indent: str) -> list[str]:
    return [
        textwrap.fill(each, _WIDTH, initial_indent=indent, subsequent_indent="  ")
        for each in sentences
    ]


def _as_text(table: pd.DataFrame) -> str:
    formats = {"p_value": plain.p_value}
    is_global = table["subgroup"].isna().all()
    table = table.drop(columns="subgroup") if is_global else table.astype({"subgroup": object})
    table = table.set_index(["term"] if is_global else ["subgroup", "term"])
    return table.to_string(float_format="{:.5g}".format, formatters=formats)


def deviations_of(covariance: pd.DataFrame) -> pd.Series:
    return pd.Series(np.sqrt(np.maximum(np.diag(covariance), 0)), covariance.index)


def _deviations(covariance: pd.DataFrame) -> str:
    return ", ".join(f"{term} {sd:.4g}" for term, sd in deviations_of(covariance).items())


def correlations(covariance: pd.DataFrame) -> list[str]:
    """Name the correlation of each pair of terms that vary, or of the strongest pairs."""
    deviations = deviations_of(covariance).to_numpy()
    pairs = [
        (f"{covariance.index[a]} and {covariance.index[b]}", covariance.iloc[a, b] / scale)
        for a, b in zip(*np.triu_indices(len(covariance), 1), strict=True)
        if (scale := deviations[a] * deviations[b]) > 0
    ]
    pairs = [pair for pair in pairs if abs(pair[1]) > _NO_CORRELATION]
    name = "The strongest correlations" if len(pairs) > _MOST_PAIRS else "Correlations"
    strongest = sorted(pairs, key=lambda pair: -abs(pair[1]))[:_MOST_PAIRS]
    told = "; ".join(f"{terms} {value:.2f}" for terms, value in strongest)
    return wrapped([f"{name}: {told}"] * bool(pairs), "  ")


def references(fit: Model, terms: pd.Series) -> list[str]:
    """Name the level that each category's coefficients among `terms` are measured against."""
    shown, features = set(terms), [*fit.design.features, *fit.departures.features]
    used: dict[Any, set[Any]] = {}
    for feature in features:
        for node, level in feature.parts:
            if level is not None and feature.name in shown:
                used.setdefault((frozenset(feature.term), node), set()).add(level)
    levels = fit.design.levels
    found = {node: levels[node][0] for (_, node), own in used.items() if levels[node][0] not in own}
    told = ", ".join(f"{node.name} = {level!r}" for node, level in found.items())
    return wrapped([f"Reference levels: {told}"] * bool(found), "")


def further_spreads(fit: Model) -> list[str]:
    """Return a line for each further bar's factor."""
    sizes = {key_name(part.key): len(effects.levels) for part, _, effects in fit.further}
    return [
        f"Standard deviation of the {sizes[name]:,} levels of {name}: {_deviations(covariance)}"
        for name, covariance in list(fit.variances.items())[1:]
    ]


@checked
def summary(fit: Model, *, clustered: bool | None = None) -> Summary:
    """Return the findings and the coefficients as text. `clustered` is as in `coef_table`.

    >>> "2 subgroups" in fit.summary()
    True
    """
    table, long = set_apart(fit, coef_table(fit, clustered=clustered))
    lines = [*wrapped(plain.answer(fit), ""), "", headline(fit), *wrapped(findings(fit), "  ")]
    is_global, intervals = table["subgroup"].isna(), "95% intervals" + errors_named(fit, clustered)
    lines += ["", f"Coefficients of each subgroup, with {intervals}", _as_text(table[~is_global])]
    if is_global.any():
        lines += ["", "Coefficients that all units share", _as_text(table[is_global])]
    lines += [*references(fit, table["term"]), ""]
    lines += [f"Standard deviation of units around their subgroup: {_deviations(fit.psi)}"]
    lines += correlations(fit.psi)
    for line, covariance in zip(further_spreads(fit), [*fit.variances.values()][1:], strict=True):
        lines += [line, *correlations(covariance)]
    if has_noise(fit):
        lines += [f"Standard deviation of the noise: {np.sqrt(fit.sigma2):.4g}"]
    if np.isfinite(fit.loglik):
        lines += [f"Log-likelihood: {fit.loglik:,.2f}"]
    for each in long:
        about = textwrap.fill(f"{each.term.name}: {each.description}", _WIDTH)
        lines += ["", about, _as_text(each.extremes)]
    return Summary("\n".join(lines))
