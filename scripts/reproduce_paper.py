"""Reproduce the tables and figures of Cheng, Qiao and Cheng (2020).

    python scripts/reproduce_paper.py FOLDER --quick
    python scripts/reproduce_paper.py FOLDER --docs --climate path/to/nclimdiv
    python scripts/reproduce_paper.py FOLDER --docs --only cost

FOLDER keeps each finished case of the study, so a stopped run resumes. Use a new folder after
changing the estimators.
"""

import argparse
import tempfile
from pathlib import Path

import bench_ipd
import pandas as pd
import paper_climate
import paper_results
from matplotlib.figure import Figure
from pages import Page, hardware, markdown
from paper_study import CASES, FORMULA, METHODS, draw, study_case
from threadpoolctl import threadpool_limits

import mtl_stream as mtl

PARTS = ["study", "paths", "climate", "cost"]
IN_TABLE_2 = [1, 7, 9]
CONCAVE = ["MCP", "SCAD", "TLP"]


def study(page: Page, cases: list[int], n_draws: int) -> None:
    # The matrices are tiny, so further threads only wait for each other.
    with threadpool_limits(1):
        results = pd.concat(study_case(case, n_draws, page.folder) for case in cases)
    if published := [case for case in cases if case in IN_TABLE_2]:
        page.table("recovery", paper_results.recovery_table(results, published))
    page.table("perfect", paper_results.perfect_table(results))
    if others := [case for case in cases if case not in IN_TABLE_2]:
        page.table("other cases", paper_results.recovery_table(results, others))
    page.table("inference", paper_results.inference_table(results))
    page.figure("paper_errors", paper_results.error_figure(results))


def cost(page: Page, cases: list[int], penalties: list[str]) -> None:
    """Make Figure 3, from the first draw of each case in a store."""
    found = {}
    for case in cases:
        with tempfile.TemporaryDirectory(dir=page.folder) as scratch:
            store = mtl.convert(draw(case, 0).data, Path(scratch) / "rows.zarr")
            for name in penalties:
                found[case, name] = bench_ipd.measure(store, FORMULA, 1, **METHODS[name])
    costs, figure = pd.DataFrame(found).T, Figure((8.5, 4.6), layout="constrained")
    panels = zip(figure.subplots(2, sharex=True), bench_ipd.AXES.items(), strict=True)
    for axes, (unit, label) in panels:
        bars = {
            f"{penalty}, {name}": costs[f"{method} {unit}"].xs(penalty, level=1)
            for penalty in penalties
            for method, name in bench_ipd.NAMES.items()
        }
        table = pd.DataFrame(bars).rename("Case {}".format)
        colours = ["#1f77b4", "#aec7e8", "#ff7f0e", "#ffbb78", "#2ca02c", "#98df8a"]
        table.plot.bar(ax=axes, ylabel=label, color=colours, width=0.8, rot=0, legend=False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    page.figure("paper_cost", figure)

    typical = costs.groupby(level=0).agg(dict.fromkeys(costs, "median") | {"difference": "max"})
    table = markdown([{"Case": case} | bench_ipd.cells(row) for case, row in typical.iterrows()])
    note = f"Median over {', '.join(penalties)} on {hardware()}."
    page.table("cost", f"![Time and memory by case](images/paper_cost.png)\n\n{table}\n\n{note}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for cached results and the figures")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="5 draws of Cases 1, 7 and 9")
    mode.add_argument("--docs", action="store_true", help="update docs/paper.md")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", nargs="+", type=int, choices=list(CASES), help="of Table 1")
    parser.add_argument("--draws", type=int, help="of each case; 100 unless --quick")
    parser.add_argument(
        "--climate", type=Path, help="folder of nClimDiv, with the centroids in divisions.csv"
    )
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    page = Page(args.folder, args.docs)
    cases = sorted(args.cases or (IN_TABLE_2 if args.quick else CASES))

    if "study" in args.only:
        study(page, cases, args.draws or (5 if args.quick else 100))
    if "paths" in args.only:
        page.figure("paper_paths", paper_results.path_figure())
    if "climate" in args.only and args.climate is None:
        print("Figure 2 and Table 3 are skipped: they need --climate.", end="\n\n")
    elif "climate" in args.only:
        fits = paper_climate.fit_divisions(args.climate)
        page.table("climate", paper_climate.tables(fits))
        page.figure("paper_climate", paper_climate.map_figure(fits, args.climate))
    if "cost" in args.only:
        cost(page, cases, CONCAVE[:1] if args.quick else CONCAVE)


if __name__ == "__main__":
    main()
