"""Figure 2 and Table 3: the subgroups of NOAA's climate divisions."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from pages import markdown

import mtl_stream as mtl
from mtl_stream.datasets import read_nclimdiv

FORMULA = "tavg ~ summer + fall + winter + pdsi + phdi + (1 + pcpn + zndx | division)"
FITS = {
    "paper, 5 subgroups asked for": {"method": "paper", "n_subgroups": 5},
    "paper": {"method": "paper"},
    "default": {},
    "default, 5 subgroups asked for": {"n_subgroups": 5},
}
# Table 3 of the paper. Each subgroup has its divisions, intercept, pcpn and zndx.
PUBLISHED_BETA = [18.26, 4.06, -15.12, 0.18, 0.20]
PUBLISHED_SUBGROUPS = [
    (41, 64.97, -0.37, -0.07),
    (132, 49.53, 0.85, -1.51),
    (79, 35.32, 5.44, -4.05),
    (81, 24.74, 7.28, -5.16),
    (11, 9.90, 9.14, -6.54),
]
COLOURS = ["tab:red", "tab:blue", "tab:green", "tab:purple", "tab:orange"]


def fit_divisions(folder: Path) -> dict[str, mtl.Fit]:
    summaries = mtl.summarize(read_nclimdiv(folder), FORMULA, where="year <= 2016")
    return {name: mtl.fuse(summaries, **options) for name, options in FITS.items()}


def _warmest_first(fit: mtl.Fit) -> pd.DataFrame:
    return pd.concat([fit.sizes, fit.alpha], axis=1).sort_values("Intercept", ascending=False)


def tables(fits: dict[str, mtl.Fit]) -> str:
    five = next(iter(fits.values()))
    found = {name: (fit.n_subgroups, fit.beta) for name, fit in fits.items()}
    common = [
        {"Fit": name, "Subgroups": size}
        | {term: f"{value:.2f}" for term, value in zip(five.beta.index, beta, strict=True)}
        for name, (size, beta) in ({"as published": (5, PUBLISHED_BETA)} | found).items()
    ]
    cell, name = "{:.0f}: {:.2f}, {:.2f}, {:.2f}".format, "divisions: Intercept, pcpn, zndx"
    subgroups = [
        {"Subgroup": colour[4:], f"Ours, {name}": cell(*ours), "As published": cell(*theirs)}
        for colour, ours, theirs in zip(
            COLOURS, _warmest_first(five).to_numpy(), PUBLISHED_SUBGROUPS, strict=True
        )
    ]
    return f"{markdown(common)}\n\n{markdown(subgroups)}"


def map_figure(fits: dict[str, mtl.Fit], folder: Path) -> Figure:
    centroids = pd.read_csv(folder / "divisions.csv", dtype={"division": str}, index_col="division")
    figure = Figure((9.5, 3.1), layout="constrained")
    shown = [name for name in fits if "n_subgroups" in FITS[name]]
    for axes, name in zip(figure.subplots(1, 2, sharey=True), shown, strict=True):
        fit = fits[name]
        for rank, subgroup in enumerate(_warmest_first(fit).index):
            places = centroids.loc[fit.units[fit.labels == subgroup]]
            axes.scatter(places["lon"], places["lat"], 16, COLOURS[rank])
        axes.set(title=name, xlabel="longitude", aspect=1.3)
    figure.axes[0].set_ylabel("latitude")
    return figure
