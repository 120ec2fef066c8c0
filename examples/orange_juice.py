"""Which stores share a price sensitivity? From a CSV file to a report.

    python examples/orange_juice.py orangeJuice_yx.csv.gz --report orange_juice.html

The file is the table `orangeJuice$yx` of the R package bayesm (Peter Rossi; data of Alan
Montgomery, 1997): weekly sales of 11 brands in 83 Dominick's stores in Chicago.
"""

import argparse

import numpy as np
import pandas as pd

import mtl_stream as mtl

# The coefficient of log(price) is an elasticity. Each store has its own level for each brand, so a
# brand is compared only with itself. With group_on, those levels have no say in the subgroups.
FORMULA = "logmove ~ log(rivals) + deal + feat + (1 + factor(brand) + log(price) | store)"
PRICE = "log(price)"


def read_sales(path: str) -> pd.DataFrame:
    """Return the table with each brand's own price, and the geometric mean of its rivals'."""
    table = pd.read_csv(path)
    prices = table[[f"price{brand}" for brand in range(1, 12)]].to_numpy()
    own = prices[np.arange(len(table)), table["brand"] - 1]
    return table.assign(price=own, rivals=(prices.prod(axis=1) / own) ** (1 / 10))


def describe(elasticities: pd.Series) -> str:
    return ", ".join(f"store {store} ({value:.2f})" for store, value in elasticities.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", help="the orange juice table")
    parser.add_argument("--report", default="orange_juice.html", help="the page to write")
    parser.add_argument("--overwrite", action="store_true", help="replace the page if it exists")
    args = parser.parse_args()
    table = read_sales(args.csv)

    fit = mtl.fit(table, FORMULA, group_on=PRICE)
    print(fit.summary())
    elasticity = fit.unit_coefs[PRICE].sort_values()
    print(f"\nMost sensitive:  {describe(elasticity.head(4))}")
    print(f"Least sensitive: {describe(elasticity.tail(4)[::-1])}")

    # Stores can differ without forming subgroups. If the differences are real, tiers from the early
    # weeks hold in the later ones. They were chosen without those weeks, so can be tested there.
    is_early = table["week"] <= table["week"].median()
    tiers = mtl.fit(table[is_early], FORMULA, group_on=PRICE, n_subgroups=3)
    tested = mtl.fit(table[~is_early], FORMULA, labels=tiers.labels)
    late = tested.coef_table().query("term == @PRICE").set_index("subgroup")
    print("\nThree tiers from the early weeks, with their elasticity then and in the late weeks:")
    for tier, early in tiers.alpha[PRICE].sort_values().items():
        stores = tiers.units[tiers.labels == tier]
        row = late.loc[tier]
        print(f"  {early:.2f}, then {row.estimate:.2f} ({row.ci_low:.2f} to {row.ci_high:.2f})")
        print(f"    {len(stores)} stores: {' '.join(map(str, stores))}")

    title = "Which stores share a price sensitivity?"
    fit.report(args.report, title=title, clustered=True, overwrite=args.overwrite)
    print(f"\nWrote {args.report}")


if __name__ == "__main__":
    main()
