"""Table 2, Figures 4 and 5 and the coverage of intervals, from the simulation study."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from pages import markdown
from paper_study import CASES, FORMULA, METHODS, PENALTIES, draw

import mtl_stream as mtl

# Table 2 of the paper: the mean, median, least and most of S; NMI; perfect recovery.
PUBLISHED = {
    (1, "MCP"): (2, 2, 2, 2, 0.998, 0.99),
    (1, "SCAD"): (2, 2, 2, 2, 0.998, 0.99),
    (1, "TLP"): (2, 2, 2, 2, 0.998, 0.99),
    (1, "L1"): (2, 2, 1, 4, 0.947, 0.62),
    (1, "k-means"): (2, 2, 2, 3, 0.989, 0.95),
    (7, "MCP"): (5, 5, 5, 6, 0.999, 0.98),
    (7, "SCAD"): (5, 5, 5, 5, 0.999, 0.99),
    (7, "TLP"): (5, 5, 5, 6, 0.999, 0.99),
    (7, "L1"): (63.2, 100, 1, 100, 0.587, 0.0),
    (7, "k-means"): (5, 5, 5, 5, 0.976, 0.37),
    (9, "MCP"): (7, 7, 7, 7, 0.999, 0.99),
    (9, "SCAD"): (7.3, 7, 7, 9, 0.998, 0.77),
    (9, "TLP"): (7.2, 7, 7, 9, 0.998, 0.81),
    (9, "L1"): (150, 150, 150, 150, 0.62, 0.0),
    (9, "k-means"): (7, 7, 7, 7, 0.978, 0.2),
}
ORDER = [
    *PENALTIES,
    "L1, no refit",
    "k-means",
    "k-means, 10 starts",
    "MCP, Psi estimated",
    "default",
]


def _cells(mean, median, least, most, nmi, perfect) -> list[str]:
    sizes = f"{round(mean, 1):g}, {median:g} ({least:g}, {most:g})"
    return [sizes, f"{nmi:.3f}", f"{perfect:.2f}"]


def _recovery(draws: pd.DataFrame) -> list[str]:
    sizes = draws["n_subgroups"].agg(["mean", "median", "min", "max"])
    return _cells(*sizes, draws["nmi"].mean(), draws["perfect"].mean())


def recovery_table(results: pd.DataFrame, cases: list[int]) -> str:
    """Return Table 2 for `cases`, with the paper's figures beside ours where it has any."""
    groups, rows = results.groupby(["case", "method"]), []
    for case in cases:
        for method in ORDER:
            row = {"Case": case, "Method": method}
            names = ["S", "NMI", "Perfect"]
            row |= dict(zip(names, _recovery(groups.get_group((case, method))), strict=True))
            if (case, "MCP") in PUBLISHED:
                printed = PUBLISHED.get((case, method))
                theirs = _cells(*printed) if printed else [""] * 3
                row |= {f"Paper: {name}": cell for name, cell in zip(names, theirs, strict=True)}
            rows.append(row)
    return markdown(rows)


def perfect_table(results: pd.DataFrame) -> str:
    rates = results.pivot_table("perfect", "case", "method")[ORDER].map("{:.2f}".format)
    return markdown(
        [
            {"Case": case, "n, M, S": f"{size.rows}, {size.n_units}, {size.n_subgroups}", **row}
            for case, row in rates.iterrows()
            for size in [CASES[case]]
        ]
    )


def inference_table(results: pd.DataFrame) -> str:
    """Return the coverage of 95% intervals, and variances as a share of the best unit's."""

    def row(name: object, draws: pd.DataFrame) -> dict:
        means = draws.groupby("method").mean()
        default = draws[draws["method"] == "default"]
        cells = {"Case": name}
        for part in ("beta", "alpha"):
            covered = means.loc[["MCP", "default", "oracle"], f"{part}_covered"]
            cells[f"Coverage of {part}"] = " / ".join(covered.map("{:.3f}".format))
        for part in ("beta", "alpha"):
            cells[f"Squared error of {part}"] = f"{default[f'{part}_mse_ratio'].mean():.3f}"
        worst = default[["beta_variance_ratio", "alpha_variance_ratio"]].max().max()
        return cells | {"Largest variance": f"{worst:.3f}"}

    return markdown([*(row(*each) for each in results.groupby("case")), row("All", results)])


def error_figure(results: pd.DataFrame) -> Figure:
    """Return Figure 5."""
    figure, cases = Figure((8.5, 6.6), layout="constrained"), sorted(set(results["case"]))
    methods = ["MCP", "SCAD", "TLP", "default", "oracle", "best unit"]
    panels = {
        "alpha_rmse": "RMSE of alpha\nagainst the truth",
        "alpha_oracle_rmse": "RMSE of alpha\nagainst the oracle",
        "beta_rmse": "RMSE of beta\nagainst the truth",
    }
    groups = results.groupby(["method", "case"])
    for axes, (column, label) in zip(figure.subplots(3, sharex=True), panels.items(), strict=True):
        for place, method in enumerate(methods):
            if "oracle" in column and method in ("oracle", "best unit"):
                continue
            axes.boxplot(
                [groups.get_group((method, case))[column] for case in cases],
                positions=np.arange(len(cases)) + (place - 2.5) * 0.135,
                widths=0.11,
                patch_artist=True,
                label=method,
                boxprops={"facecolor": f"C{place}", "linewidth": 0.5},
                medianprops={"color": "black"},
                flierprops={"markersize": 3, "markerfacecolor": f"C{place}", "markeredgewidth": 0},
            )
        axes.set(ylabel=label, xlim=(-0.5, len(cases) - 0.5))
    axes.set_xticks(range(len(cases)), [f"Case {case}" for case in cases])
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    return figure


def path_figure() -> Figure:
    """Return Figure 4: the paths of the first draw of Case 5."""
    truth, figure = draw(5, 0), Figure((8.5, 5.4), layout="constrained")
    summaries = mtl.summarize(truth.data, FORMULA)
    for axes, name in zip(figure.subplots(2, 2, sharey=True).flat, PENALTIES, strict=True):
        fit = mtl.fuse(summaries, **METHODS[name])
        lam, criterion = np.log10(fit.path.lam.values), fit.path.criterion.values
        bars = axes.twinx()
        bars.vlines(lam, 0, criterion, color="0.85", linewidth=5)
        bars.set(ylabel="BIC less its minimum", ylim=(0, None))
        axes.set(zorder=1, facecolor="none", xlabel="log10 lambda", ylabel="theta of z1")
        for subgroup, value in enumerate(truth.alpha["z1"]):
            theta = fit.path.theta.values[:, truth.labels.to_numpy() == subgroup, 0]
            axes.plot(lam, theta, color=f"C{subgroup}", linewidth=0.5)
            axes.axhline(value, color="black", linestyle="--", linewidth=0.8)
        axes.axvline(lam[np.nanargmin(criterion)], color="black")
        axes.set_title(f"{name}: {fit.n_subgroups} subgroups")
    return figure
