"""The default fit of public data sets, and how well random halves of each unit's rows agree."""

import argparse
from pathlib import Path
from typing import NamedTuple

import checkout  # noqa: F401
import numpy as np
import pandas as pd
from pages import Page, markdown
from sklearn.metrics import adjusted_rand_score

import mtl_stream as mtl
from tests.support import public

_MOST_SIZES = 6  # that fit in a cell of the table


class Case(NamedTuple):
    name: str
    formula: str
    slope: str = ""  # a second fit groups on this term
    family: str = "gaussian"

    @property
    def label(self) -> str:
        if self.name == "gapminder":
            return f"{self.name}, {self.formula.partition(' ~')[0]}"
        return self.name + f", {self.family}" * (self.family != "gaussian")


CASES = [
    Case("sleepstudy", "Reaction ~ (1 + Days | Subject)", "Days"),
    Case("Exam", "normexam ~ sex + (1 + standLRT | school)", "standLRT"),
    Case("Hsb82", "mAch ~ meanses + sector + (1 + cses | school)", "cses"),
    Case("cheese", "log(VOLUME) ~ DISP + (1 + log(PRICE) | RETAILER)", "log(PRICE)"),
    Case("orangeJuice", "logmove ~ deal + feat + (1 + log(price) | store:brand)", "log(price)"),
    Case("Contraception", "use ~ age + I(age^2) + urban + livch + (1 | district)", "", "binomial"),
    Case("grouseticks", "TICKS ~ factor(YEAR) + cHEIGHT + (1 | BROOD)", "", "poisson"),
    Case("Cigar", "log(sales) ~ log(ndi / cpi) + (1 + log(price / cpi) | state)", "log(price/cpi)"),
    Case("Guns", "log(violent) ~ law + log(income) + (1 + year | state)", "year"),
    Case("countymurders", "murdrate ~ (1 + year | countyid)", "year"),
    Case("countymurders", "murders ~ year + offset(log(popul)) + (1 | countyid)", "", "poisson"),
    Case("airfare", "log(passen) ~ factor(year) + (1 + log(fare) | id)", "log(fare)"),
    Case("wagepan", "lwage ~ union + married + educ + (1 + exper | nr)", "exper"),
    Case("egsingle", "math ~ (1 + year | childid)", "year"),
    Case("pbcseq", "log(bili) ~ (1 + day | id)", "day"),
    Case("ScotsSec", "attain ~ sex + (1 + verbal | primary)", "verbal"),
    Case("Penicillin", "diameter ~ sample + (1 | plate)"),
    Case("guImmun", "immun ~ kid2p + rural + (1 | comm)", "", "binomial"),
    Case("nclimdiv", "tavg ~ summer + fall + winter + pdsi + phdi + (1 + pcpn + zndx | division)"),
    Case("BodyWeight", "weight ~ (1 + Time | Rat)"),
    *(
        Case("gapminder", f"{response} ~ (1 + decade | country)", "decade")
        for response in ("log(pop)", "lifeExp", "log(gdpPercap)")
    ),
]


def rows_of(name: str) -> pd.DataFrame:
    if name == "nclimdiv":
        return public.climate().query("year <= 2016")
    table = public.load(name)
    if name == "orangeJuice":
        prices = table[[f"price{brand}" for brand in range(1, 12)]].to_numpy()
        table["price"] = prices[np.arange(len(table)), table.brand - 1]
    return table.eval("decade = (year - 1980) / 10") if name == "gapminder" else table


def halves(rows: pd.DataFrame, units: list[str]) -> list[pd.DataFrame]:
    """Deal each unit's rows at random into two halves."""
    shuffled = rows.sample(frac=1, random_state=0)
    groups = shuffled.groupby(units)
    turn = (groups.cumcount() + groups.ngroup()) % 2
    return [shuffled[turn == half] for half in (0, 1)]


def study(case: Case, group_on: str | None) -> tuple[mtl.Fit, dict]:
    rows, options = rows_of(case.name), {"family": case.family, "group_on": group_on}
    fit = mtl.fit(rows, case.formula, **options)
    parts = [mtl.fit(half, case.formula, **options) for half in halves(rows, fit.units.names)]
    both = pd.concat([part.labels for part in parts], axis=1, join="inner").to_numpy()
    sizes = ", ".join(f"{size:,}" for size in fit.sizes[:_MOST_SIZES])
    is_parted = max(part.n_subgroups for part in parts) > 1
    return fit, {
        "data": case.label,
        "group_on": f"`{group_on}`" if group_on else "",
        "units": f"{fit.n_units:,}",
        "components": fit.n_components,
        "S": fit.n_subgroups,
        "sizes": (sizes + ", ..." * (fit.n_subgroups > _MOST_SIZES)) * (fit.n_subgroups > 1),
        "weakest evidence": f"{fit.boundaries.evidence.min():.0f}" * (fit.n_subgroups > 1),
        "outliers": len(fit.outliers),
        "S of halves": ", ".join(str(part.n_subgroups) for part in parts),
        "ARI of halves": f"{adjusted_rand_score(*both.T):.2f}" * is_parted,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of data sets; by default all")
    parser.add_argument("--docs", action="store_true", help="write to docs/accuracy.md")
    parser.add_argument("--plots", type=Path, help="a folder for each fit's plot of its units")
    options, table = parser.parse_args(), []
    for case in (case for case in CASES if case.name in options.names or not options.names):
        for group_on in dict.fromkeys([None, case.slope or None]):
            fit, row = study(case, group_on)
            table.append(row)
            if options.plots:
                name = case.label + ", slope" * bool(group_on)
                Page(options.plots, False).figure(name, fit.plot.units())
            if options.docs and (case.label, group_on) == ("gapminder, log(pop)", None):
                Page(Path(), True).figure("countries", fit.plot.units())  # for the README
    Page(Path(), options.docs, "accuracy.md").table("real", markdown(table))


if __name__ == "__main__":
    main()
