"""Fit more rows than fit in memory, on one machine.

    python examples/workstation.py                      # a million rows
    python examples/workstation.py --rows 500_000_000 --folder /big/disk    # 36 GB

The rows are simulated into a temporary store. For your own data, make the store with
`mtl.convert("sales/*.csv.gz", "sales.zarr")`, or give `summarize` the files themselves.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

import mtl_stream as mtl
from mtl_stream.datasets import simulate

N_UNITS = 100


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000, help="72 bytes of disk each")
    parser.add_argument("--folder", help="where the temporary store goes")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        truth = simulate(
            folder / "rows.zarr", n_units=N_UNITS, rows_per_unit=arguments.rows // N_UNITS
        )
        # The one pass over the rows. Memory depends on the units and features, not on the rows.
        mtl.summarize(truth.data, truth.formula).save(folder / "summaries.zarr")

        # Any number of fits can follow, in this process or another, and none reads a row.
        fit = mtl.fuse(mtl.load(folder / "summaries.zarr"))

    print(fit.summary())
    agreeing = pd.crosstab(fit.labels, truth.labels).max().sum()
    print(f"\n{agreeing} of {N_UNITS} units are in their true subgroup")


if __name__ == "__main__":
    main()
