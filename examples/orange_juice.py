"""Which stores share a price sensitivity? From a CSV file to a report.

    python examples/orange_juice.py orangeJuice_yx.csv.gz --report orange_juice.html

The file is the table `orangeJuice$yx` of the R package bayesm (Peter Rossi; data of Alan
Montgomery, 1997): weekly sales of 11 brands in 83 Dominick's stores in Chicago.
"""

import argparse

import numpy as np
import pandas as pd

import mtl_stream as mtl

# Sales and prices are logarithms, so the coefficient of `price` is an elasticity. It alone is in
# the bar: with the intercept there too, stores would also be grouped by their size.
FORMULA = "sales ~ 0 + rivals + deal + feat + (0 + price | store)"
MEASURED = ["sales", "price", "rivals", "deal", "feat"]
TIERS = ["most sensitive", "middle", "least sensitive"]


def read_sales(path: str) -> pd.DataFrame:
    """Return log sales, the brand's log price, its rivals' mean log price, and the promotions."""
    table = pd.read_csv(path)
    prices = np.log(table[[f"price{brand}" for brand in range(1, 12)]].to_numpy())
    own = prices[np.arange(len(table)), table["brand"] - 1]
    return table.assign(sales=table["logmove"], price=own, rivals=(prices.sum(axis=1) - own) / 10)


def within_brands(table: pd.DataFrame) -> pd.DataFrame:
    """Compare a brand only with itself in one store, since brands differ in more than price."""
    centred = table[MEASURED] - table.groupby(["store", "brand"])[MEASURED].transform("mean")
    return centred.assign(store=table["store"])


def describe(elasticities: pd.Series) -> str:
    return ", ".join(f"store {store} ({value:.2f})" for store, value in elasticities.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", help="the orange juice table")
    parser.add_argument("--report", default="orange_juice.html", help="the page to write")
    parser.add_argument("--overwrite", action="store_true", help="replace the page if it exists")
    args = parser.parse_args()
    table = read_sales(args.csv)

    fit = mtl.fit(within_brands(table), FORMULA)
    print(fit.summary())
    elasticity = fit.unit_coefs["price"].sort_values()
    print(f"\nMost sensitive:  {describe(elasticity.head(4))}")
    print(f"Least sensitive: {describe(elasticity.tail(4)[::-1])}")

    # Stores can differ without forming groups. If the differences are real, a ranking from the
    # early weeks holds in the later ones. Tiers chosen without the later weeks can be tested there.
    is_early = table["week"] <= table["week"].median()
    early, late = (
        mtl.summarize(within_brands(table[rows]), FORMULA) for rows in (is_early, ~is_early)
    )
    first, second = (
        mtl.fuse(half, n_subgroups=1).unit_estimates["price"] for half in (early, late)
    )
    tiers = pd.qcut(first, len(TIERS), labels=TIERS)
    tested = mtl.fuse(late, labels=tiers)
    by_subgroup = tested.coef_table().dropna(subset="subgroup").set_index("subgroup")
    print(
        f"\nStores' elasticities in the early and late weeks correlate at {first.corr(second):.2f}."
    )
    print("Thirds of the stores by the early weeks, with their elasticity in the late weeks:")
    for tier, stores in tiers.groupby(tiers, observed=True).groups.items():
        row = by_subgroup.loc[tested.labels[stores[0]]]
        print(f"  {tier:15} {row.estimate:.2f} ({row.ci_low:.2f} to {row.ci_high:.2f})")
        print(f"    stores {' '.join(map(str, stores))}")

    title = "Which stores share a price sensitivity?"
    fit.report(args.report, title=title, clustered=True, overwrite=args.overwrite)
    print(f"\nWrote {args.report}")


if __name__ == "__main__":
    main()
