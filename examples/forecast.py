"""Forecast each US state's cigarette sales, and update the forecasts as the years come in.

    python examples/forecast.py Cigar.csv --plot forecast.png

The file is the table `Cigar` of the R package plm (data of Badi Baltagi and Dan Levin): packs sold
per head in 46 states, 1963-1992.
"""

import argparse

import numpy as np
import pandas as pd

import mtl_stream as mtl

FORMULA = "log(sales) ~ log(ndi / cpi) + (1 + log(price / cpi) | state)"
LAST_KNOWN = 1986


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", help="the cigarette table")
    parser.add_argument("--plot", default="forecast.png", help="the picture to write")
    args = parser.parse_args()
    rows = pd.read_csv(args.csv).eval("year = 1900 + year")
    past, future = rows[rows.year <= LAST_KNOWN], rows[rows.year > LAST_KNOWN]

    fit = mtl.fit(past, FORMULA, time="year")
    print(fit.summary())
    fit.plot.forecast(rows).savefig(args.plot)

    # The forecasts are for the prices and incomes that came to pass.
    plain, updated = mtl.fit(past, FORMULA), fit
    print(f"\nRMSE of log(sales): without a time, from {LAST_KNOWN}, and from the year before")
    for year, new in future.groupby("year"):
        errors = [each.score(new).rmse for each in (plain, fit, updated)]
        print(year, *np.round(errors, 3), sep="  ")
        updated = updated.with_units(new)
    print(f"\nWrote {args.plot}")


if __name__ == "__main__":
    main()
