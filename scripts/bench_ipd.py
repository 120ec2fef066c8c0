"""Time and peak memory of the streamed and the full-data (IPD) method, against the rows.

    python scripts/bench_ipd.py FOLDER --rows 1e5 1e6
    python scripts/bench_ipd.py FOLDER --docs

Each size is simulated into a store in FOLDER, compared, and deleted. 100M rows need 7 GB of disk
and 8 GB of memory, and as much again for the file cache.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from pages import Page, hardware, markdown

import mtl_stream as mtl
from mtl_stream.datasets import simulate

NAMES = {"streamed": "streamed", "ipd": "full data (IPD)"}
AXES = {"seconds": "seconds", "MB": "peak memory, MB"}


def measure(data: object, formula: str, repeats: int, **options: object) -> dict[str, float]:
    """Return each method's median cost, and their worst disagreement."""
    results = [mtl.compare(data, formula, **options) for _ in range(repeats)]
    if not all(result.same_labels for result in results):
        raise SystemExit(f"The two methods disagree:\n{results[0]}")
    costs = {"difference": max(result.max_abs_difference for result in results)}
    for method in NAMES:
        runs = [getattr(result, method) for result in results]
        costs[f"{method} seconds"] = np.median([run.seconds for run in runs])
        costs[f"{method} MB"] = np.median([run.peak_bytes for run in runs]) / 1e6
    costs["loading"] = np.median([each.ipd.fit.stages["load"]["seconds"] for each in results])
    return costs


def cells(costs: pd.Series) -> dict[str, str]:
    """Return the columns that every table of costs has."""
    return {
        "Streamed, s": f"{costs['streamed seconds']:.2f}",
        "IPD, s (of which loading)": f"{costs['ipd seconds']:.2f} ({costs['loading']:.2f})",
        "Speed-up": f"{costs['ipd seconds'] / costs['streamed seconds']:.1f}x",
        "Streamed, MB": f"{costs['streamed MB']:,.0f}",
        "IPD, MB": f"{costs['ipd MB']:,.0f}",
        "Share of memory": f"{costs['streamed MB'] / costs['ipd MB']:.0%}",
        "Largest difference": f"{costs['difference']:.0e}",
    }


def plot(costs: pd.DataFrame) -> Figure:
    figure = Figure((8.5, 3.3), layout="constrained")
    for axes, (unit, label) in zip(figure.subplots(1, 2), AXES.items(), strict=True):
        for method, name in NAMES.items():
            axes.loglog(costs.index, costs[f"{method} {unit}"], "o-", label=name)
        axes.set(xlabel="rows", ylabel=label)
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:,g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the stores and the figure")
    parser.add_argument("--rows", type=float, nargs="+", default=[1e4, 1e5, 1e6, 5e6, 2e7, 1e8])
    parser.add_argument("--units", type=int, default=250)
    parser.add_argument("--interleaved", action="store_true", help="units take turns by row")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--docs", action="store_true", help="update docs/paper.md")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    found = {}
    for size in args.rows:
        per_unit = round(size / args.units)
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            truth = simulate(
                Path(scratch) / "rows.zarr",
                n_units=args.units,
                rows_per_unit=per_unit,
                n_subgroups=5,
                interleaved=args.interleaved,
            )
            found[per_unit * args.units] = measure(truth.data, truth.formula, args.repeats)
    costs, page = pd.DataFrame(found).T, Page(args.folder, args.docs)
    table = markdown([{"Rows": f"{rows:,}"} | cells(row) for rows, row in costs.iterrows()])
    order = "interleaved" if args.interleaved else "sorted"
    note = f"{args.units:,} {order} units. Median of {args.repeats} on {hardware()}."
    page.figure("ipd_scaling", plot(costs))
    page.table(
        "scaling", f"![Time and memory by rows](images/ipd_scaling.png)\n\n{table}\n\n{note}"
    )


if __name__ == "__main__":
    main()
