"""Fit on a Dask cluster. Workers read their own chunks, and only summaries travel.

    python examples/cluster.py      # starts two worker processes on this machine
    python examples/cluster.py --scheduler tcp://host:8786 --folder /shared/disk

Every worker needs mtl_stream installed, and must see the store at the same path or URL.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from distributed import Client

import mtl_stream as mtl
from mtl_stream.datasets import simulate

N_UNITS = 60


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scheduler", help="the address of a running scheduler")
    parser.add_argument("--rows", type=int, default=600_000, help="72 bytes of disk each")
    parser.add_argument("--folder", help="where the temporary store goes")
    arguments = parser.parse_args()
    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}

    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
        Client(arguments.scheduler) if arguments.scheduler else Client(**local) as client,
    ):
        truth = simulate(
            Path(folder, "rows.zarr"), n_units=N_UNITS, rows_per_unit=arguments.rows // N_UNITS
        )
        # The open Client is used without being named.
        summaries = mtl.summarize(truth.data, truth.formula)
        print(
            f"{len(client.nthreads())} workers reduced {summaries.bytes_read / 1e6:,.0f} MB of "
            f"rows to {summaries.nbytes / 1e3:,.0f} kB\n"
        )

    # Fusion needs neither the cluster nor the rows.
    fit = mtl.fuse(summaries)
    print(fit.summary())
    agreeing = pd.crosstab(fit.labels, truth.labels).max().sum()
    print(f"\n{agreeing} of {N_UNITS} units are in their true subgroup")


if __name__ == "__main__":
    main()
