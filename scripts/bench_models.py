"""Time the estimators beside their peers. `benchmark.py` runs these and checks the answers."""

import subprocess
import time
import warnings

import checkout  # noqa: F401
import numpy as np
from sklearn.metrics import adjusted_rand_score
from study_default import gmm_sweep
from timing import best_of, fresh, seconds

import mtl_stream as mtl
from mtl_stream.datasets import read_nclimdiv
from tests.support import glm_scenarios
from tests.support.scenarios import Scenario, draw

_R = """
suppressMessages(library(lme4))
arguments <- commandArgs(TRUE)
rows <- read.csv(arguments[1])
formula <- as.formula(arguments[2])
elapsed <- system.time(fit <- if (arguments[3] == "gaussian") lmer(formula, rows) else
    glmer(formula, rows, family = binomial))[["elapsed"]]
cat(elapsed, fixef(fit)[2], "\\n")
"""


def lme4(rscript, data, formula, family, folder):
    """Return the seconds of the fit alone, and the coefficient of the formula's first term."""
    (folder / "fit.R").write_text(_R)
    data.to_csv(folder / "r.csv", index=False)
    command = [rscript, folder / "fit.R", folder / "r.csv", formula, family]
    return tuple(map(float, subprocess.check_output(command).split()))


def fuse(options):
    """`fuse` against a scikit-learn sweep over the unit estimates."""
    rows = []
    for n_units, size in ((150, 256), (10_000, 20), (100_000, 20)):
        sample = draw(Scenario(n_units, 5, size), seed=0)
        summaries = mtl.summarize(sample.data, sample.scenario.formula)
        ours, fit = best_of(lambda summaries=summaries: mtl.fuse(summaries))
        points = fit.unit_estimates.to_numpy()
        theirs, mixture = best_of(lambda points=points: gmm_sweep(points), 2)
        assert adjusted_rand_score(fit.labels, mixture.predict(points)) > 0.95
        times = {"fuse": seconds(ours), "scikit-learn": seconds(theirs)}
        rows.append({"units": f"{n_units:,}", **times, "speed-up": f"{theirs / ours:.1f}x"})
    return rows


def _fit_store(store, formula, family):
    mtl.fit(store, formula, family=family, where="unit < 50")  # loads the kernels
    elapsed, fit = best_of(lambda: mtl.fit(store, formula, family=family), 1)
    return elapsed, fit.sizes.tolist(), fit.n_passes


def many_units(options):
    """A whole fit from Zarr, of units with 20 rows, one subgroup of which holds 0.1% of them."""
    rows = []
    for n_units in (100_000, 1_000_000):
        sample = draw(Scenario(n_units, 3, 20, shares=(0.6, 0.399, 0.001)), seed=0)
        store = mtl.convert(sample.data, options.folder / "units.zarr", overwrite=True)
        (elapsed, sizes, _), peak = fresh(_fit_store, store, sample.scenario.formula, "gaussian")
        found = {"time": seconds(elapsed), "peak": f"{peak:,.0f} MB"}
        rows.append({"units": f"{n_units:,}", **found, "sizes": ", ".join(map(str, sizes))})
    return rows


def reml(options):
    """The one-subgroup mixed model from a DataFrame."""
    import mixedlm_rs
    import statsmodels.formula.api as smf

    small = draw(Scenario(125_000, 1, 4, q=2, p=2, intercept=True), seed=0).data
    cases = {"125,000 units of 4 rows": (small, "y ~ x0 + x1 + z1", "z1", "unit")}
    if options.climate:
        climate = read_nclimdiv(options.climate).query("year <= 2016")
        fixed = "tavg ~ summer + fall + winter + pdsi + phdi + pcpn + zndx"
        climate = climate.astype(dict.fromkeys(["summer", "fall", "winter"], float))
        cases = {"nClimDiv": (climate, fixed, "pcpn + zndx", "division")} | cases
    rows = []
    for name, (data, fixed, slopes, unit) in cases.items():
        formula = f"{fixed} + ({slopes} | {unit})"
        ours, fit = best_of(lambda d=data, f=formula: mtl.fit(d, f, n_subgroups=1))
        row, found = {"data": name, "mtl_stream": seconds(ours)}, {}
        for peer, build, repeats in (
            ("mixedlm-rs", mixedlm_rs.mixedlm, 3),
            ("statsmodels", smf.mixedlm, 1),
        ):
            if peer == "statsmodels" and not options.slow_peers:
                continue

            def run(build=build, arguments=(fixed, data), groups=data[unit], slopes=slopes):
                return build(*arguments, groups=groups, re_formula=f"~{slopes}").fit()

            with warnings.catch_warnings(action="ignore"):
                elapsed, result = best_of(run, repeats)
            found[peer] = elapsed, np.asarray(result.fe_params)[1]
        if options.rscript:
            found["lme4"] = lme4(options.rscript, data, formula, "gaussian", options.folder)
        for peer, (elapsed, first) in found.items():
            assert abs(first - fit.beta.iloc[0]) < 0.1 * fit.coef_table().std_error[0], peer
            row[peer] = f"{seconds(elapsed)} ({elapsed / ours:.1f}x)"
        rows.append(row)
    return rows


def glm(options):
    """A logistic model with a random intercept and slope, on 500,000 rows in 1,000 units."""
    import gpboost

    data = glm_scenarios.draw(
        glm_scenarios.Scenario(("binomial",), 1000, 500, 1, -1.0, psi=0.3), 0
    ).data
    formula = "y ~ x1 + x2 + z + (1 + z | unit)"
    ours, fit = best_of(lambda: mtl.fit(data, formula, family="binomial", n_subgroups=1))
    searched, _ = best_of(lambda: mtl.fit(data, formula, family="binomial"))

    def boost(method):
        model = gpboost.GPModel(
            group_data=data["unit"].to_numpy(),
            group_rand_coef_data=data["z"].to_numpy(),
            ind_effect_group_rand_coef=[1],
            likelihood="bernoulli_logit",
            matrix_inversion_method=method,
        )
        model.fit(y=data["y"], X=data[["x1", "x2", "z"]].assign(one=1.0))
        return float(np.ravel(model.get_coef())[0])

    found = {"GPBoost": min(best_of(lambda m=m: boost(m), 1) for m in ("cholesky", "iterative"))}
    if options.rscript:
        found["glmer"] = lme4(options.rscript, data, formula, "binomial", options.folder)
    rows = [
        {"fit": "mtl_stream, one subgroup", "time": seconds(ours), "against ours": ""},
        {"fit": "mtl_stream, with the search", "time": seconds(searched), "against ours": ""},
    ]
    for peer, (elapsed, first) in found.items():
        assert abs(first - fit.beta.iloc[0]) < 0.3 * fit.coef_table().std_error[0], peer
        rows.append(
            {"fit": peer, "time": seconds(elapsed), "against ours": f"{elapsed / ours:.0f}x"}
        )
    return rows


def many_glm(options):
    """A default logistic fit of 200,000 units of 20 rows in 2 subgroups, from a DataFrame."""
    scenario = glm_scenarios.Scenario(("binomial",), 200_000, 20, 2, 0.0, gap=3.0, psi=0.2)
    data, formula = glm_scenarios.draw(scenario, 0).data, glm_scenarios.FORMULA
    mtl.fit(data[:100_000], formula, family="binomial")  # loads the kernels
    start = time.process_time()
    elapsed, fit = best_of(lambda: mtl.fit(data, formula, family="binomial"), 1)
    times = {"time": seconds(elapsed), "CPU time": seconds(time.process_time() - start)}
    return [{"units": "200,000", **times, "sizes": ", ".join(map(str, fit.sizes))}]


def large_glm(options):
    """A default logistic fit of 50 million rows in 1,000 units and 3 subgroups, from Zarr."""
    folder, scenario = (
        options.folder / "binary",
        glm_scenarios.Scenario(("binomial",), 1000, 50_000, 3, -1.0),
    )
    store = mtl.convert(glm_scenarios.draw(scenario, 0).data, folder, overwrite=True)
    (elapsed, sizes, passes), peak = fresh(_fit_store, store, glm_scenarios.FORMULA, "binomial")
    row = {
        "rows": "50,000,000",
        "time": seconds(elapsed),
        "passes": passes,
        "peak": f"{peak:.0f} MB",
    }
    return [row | {"sizes": ", ".join(map(str, sizes))}]
