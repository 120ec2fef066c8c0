"""What sets each subgroup apart, as tables and as text."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from mtl_stream.model import profile as tables
from mtl_stream.model.curves import lack_of_means
from mtl_stream.model.inference import check_level
from mtl_stream.model.record import Model
from mtl_stream.options import checked
from mtl_stream.report.plain import MOST_TOLD, answer, number
from mtl_stream.report.text import wrapped

_MOST_ROWS = 12  # of terms, of columns, and of one category's levels
_LITTLE = 0.005  # of a feature's variation: it shows as 0%
_FEWER_ROWS = 3  # of a category that has more, and says little


def _across(table: pd.DataFrame, names: pd.Series, shown: pd.Index, errors: bool = True) -> str:
    """Return a line for each of `names`, with a column for each subgroup and one for all units."""
    table = table[table["subgroup"].isin(shown)]
    cells = table["estimate"].map(number)
    if errors:
        cells += table["std_error"].map(lambda e: "" if pd.isna(e) else f" ({number(e, 2)})")
    lines = {}
    for name, own in table.assign(cell=cells).groupby(names, sort=False):
        lines[name] = [*own["cell"], number(own["overall"].iloc[0])]
    return pd.DataFrame.from_dict(lines, "index").to_string(header=[*map(str, shown), "all units"])


def _main_levels(own: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of a feature's levels that differ most between the subgroups."""
    if own["level"].nunique() <= _MOST_ROWS:
        return own
    gaps = (own["estimate"] - own["overall"]).abs().groupby(own["level"]).max()
    most = _MOST_ROWS if own["explained"].iloc[0] >= _LITTLE else _FEWER_ROWS
    return own[own["level"].isin(gaps.nlargest(most).index)]


@dataclass(frozen=True, repr=False, eq=False)
class Profile:
    """What the subgroups are like. It prints as text."""

    answer: list[str]  # the summary's opening sentences
    sizes: pd.Series
    terms: pd.DataFrame
    means: pd.DataFrame
    features: pd.DataFrame
    typical: pd.DataFrame
    findings: list[str]

    def _features(self, shown: pd.Index) -> list[str]:
        groups = self.features.groupby("feature", sort=False)
        table = pd.concat([_main_levels(own) for _, own in groups])
        figures, is_share = ["estimate", "std_error", "overall"], table["level"].notna()
        table.loc[is_share, figures] = table.loc[is_share, figures].round(3)
        names = table["feature"] + table["level"].map(lambda x: "" if pd.isna(x) else f"[{x}]")
        lines = ["", "Features of the units: means and shares (standard errors)"]
        lines += [_across(table, names, shown)]
        if len(table) < len(self.features):
            lines += ["Of a long category, these levels differ most; .features has all."]
        if len(self.sizes) > 1:
            shares = groups["explained"].first().iloc[:_MOST_ROWS]
            told = ", ".join(f"{share:.0%} in {name}" for name, share in shares.items())
            lines += wrapped([f"Of the variation, the subgroups account for {told}."], "")
        return lines

    def __repr__(self) -> str:
        shown, lines = self.sizes.index[:MOST_TOLD], wrapped(self.answer, "")
        if len(self.sizes) > 1:
            best = self.terms.groupby("term")["distance"].max().nlargest(_MOST_ROWS).index
            terms = pd.concat(self.terms[self.terms["term"] == term] for term in best)
            lines += [
                "",
                "Terms, from the one that separates most. A level is against the average unit's",
            ]
            lines += [_across(terms, terms["term"], shown, errors=False)]
        if len(means := self.means.iloc[: _MOST_ROWS * len(self.sizes)]):
            lines += ["", "The response and the features: means over units (standard errors)"]
            lines += [_across(means, means["column"], shown)]
        if len(self.features):
            lines += self._features(shown)
        ids = self.typical.iloc[:, :-3].astype(str).agg(":".join, axis=1)
        typical = ids.groupby(self.typical.iloc[:, -3]).agg(", ".join).reindex(shown).dropna()
        lines += ["", "Typical units", *(f"  {name}: {own}" for name, own in typical.items())]
        return "\n".join([*lines, *[""] * bool(self.findings), *wrapped(self.findings, "")])


@checked
def profile(fit: Model, table: Any = None, *, level: float = 0.95) -> Profile:
    """Return what sets each subgroup apart: `.terms`, `.means`, `.typical` and `.features`.

    `table` holds numbers and categories that are known of the units, indexed by unit or with the
    unit's columns. Their means and shares by subgroup are corrected for units that may be
    misplaced, and have intervals at `level`.

    >>> fit.profile(rows.groupby("unit")[["x1"]].max()).features.feature.tolist()
    ['x1', 'x1']
    """
    check_level(level)
    features, notes = tables.features_table(fit, table, level)
    if fit.means is None:
        notes.append(lack_of_means(fit))
    if len(fit.outliers):
        notes.append("Outliers are left out of the means and shares.")
    if fit.n_subgroups == 1:
        notes.append("There is one population. To compare tiers of it, fit with n_subgroups=k.")
    return Profile(
        answer(fit),
        fit.sizes,
        tables.terms_table(fit),
        tables.means_table(fit),
        features,
        tables.typical_units(fit),
        notes,
    )
