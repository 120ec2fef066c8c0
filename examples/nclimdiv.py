"""Section 6 of Cheng, Qiao and Cheng (2020): which US climate divisions behave alike?

    python examples/nclimdiv.py PATH

PATH is a table of NOAA's nClimDiv data, or a folder of NOAA's own fixed-width files
(climdiv-tmpcdv-*, -pcpndv-, -pdsidv-, -phdidv- and -zndxdv-).
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

import mtl_stream as mtl
from mtl_stream.datasets import read_nclimdiv

FORMULA = "tavg ~ summer + fall + winter + pdsi + phdi + (1 + pcpn + zndx | division)"

# The paper's Table 3.
PAPER_BETA = pd.Series({"summer": 18.26, "fall": 4.06, "winter": -15.12, "pdsi": 0.18, "phdi": 0.2})
PAPER_ALPHA = pd.DataFrame(
    [
        [41, 64.97, -0.37, -0.07],
        [132, 49.53, 0.85, -1.51],
        [79, 35.32, 5.44, -4.05],
        [81, 24.74, 7.28, -5.16],
        [11, 9.90, 9.14, -6.54],
    ],
    columns=["divisions", "Intercept", "pcpn", "zndx"],
)


def subgroups(fit):
    """Return each subgroup's size and coefficients, in the order of Table 3."""
    table = fit.alpha.assign(divisions=fit.labels.value_counts())[PAPER_ALPHA.columns]
    return table.sort_values("Intercept", ascending=False, ignore_index=True)


def show(title, table):
    print(f"\n{title}\n{table.to_string(float_format='{:.2f}'.format)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="the table, or a folder of NOAA's files")
    path = parser.parse_args().path

    with tempfile.TemporaryDirectory() as folder:
        try:
            store = mtl.convert(read_nclimdiv(path), Path(folder) / "climate.zarr")
        except mtl.MtlError as error:
            parser.exit(1, f"{error}\n")
        summaries = mtl.summarize(store, FORMULA, where="year <= 2016")
    print(f"{summaries.n_rows:,} rows from {summaries.n_units} divisions, to 2016")

    fit = mtl.fuse(summaries)
    show("Global coefficients", pd.DataFrame({"ours": fit.beta, "Table 3": PAPER_BETA}))
    show(" ".join(fit.findings[:1]), subgroups(fit))

    five = subgroups(mtl.fuse(summaries, n_subgroups=5))
    beside = pd.concat({"ours": five, "Table 3": PAPER_ALPHA}, axis=1)
    show("Asked for five subgroups, as in the paper", beside)


if __name__ == "__main__":
    main()
