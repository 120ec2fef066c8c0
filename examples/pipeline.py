"""Keep a fit current as daily files arrive, reading each file once.

    python examples/pipeline.py

Each day's step summarises the whole folder. The cache holds what was read before, so only new and
corrected files are read, and a step that is run twice counts nothing twice.
"""

import tempfile
from pathlib import Path

import pandas as pd

import mtl_stream as mtl
from mtl_stream.datasets import simulate

N_UNITS, N_DAYS = 60, 4


def update(folder, formula, event):
    """Bring the saved summaries up to date with the files in `days`."""
    summaries = mtl.summarize(folder / "days", formula, cache=folder / "cache")
    summaries.save(folder / "total.zarr", overwrite=True)
    print(f"{event}: now {summaries.n_rows:,} rows in {summaries.n_units} units")


def main():
    truth = simulate(n_units=N_UNITS, rows_per_unit=1000, interleaved=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "days").mkdir()
        for day, rows in truth.data.groupby(truth.data.index * N_DAYS // len(truth.data)):
            file = folder / "days" / f"day-{day + 1}.parquet"
            rows.to_parquet(file, index=False)
            update(folder, truth.formula, f"{file.name} arrives")
        rows[:-10].to_parquet(file, index=False)
        update(folder, truth.formula, f"{file.name} is corrected")
        fit = mtl.fuse(mtl.load(folder / "total.zarr"))

    print(f"\n{fit.summary()}")
    agreeing = pd.crosstab(fit.labels, truth.labels).max().sum()
    print(f"\n{agreeing} of {N_UNITS} units are in their true subgroup")


if __name__ == "__main__":
    main()
