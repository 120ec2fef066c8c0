"""Time the verbs with many units or terms, or on a busy machine. `benchmark.py` runs these."""

import subprocess
import sys
import time
from functools import partial

import checkout  # noqa: F401
import numpy as np
import pandas as pd
from study_default import gmm_sweep
from threadpoolctl import threadpool_limits
from timing import best_of, seconds

import mtl_stream as mtl
from tests.support.scenarios import Scenario, draw


def _rows(theta, size, rng):
    """Return `size` rows for each unit with the coefficients `theta`, and their formula."""
    unit = np.repeat(np.arange(len(theta)), size)
    z, x = rng.normal(size=(len(unit), theta.shape[1])), rng.normal(size=len(unit))
    y = x + (z * theta[unit]).sum(axis=1) + rng.normal(size=len(unit))
    rows = pd.DataFrame(z).add_prefix("z")
    return rows.assign(unit=unit, x=x, y=y), f"y ~ x + (0 + {' + '.join(rows)} | unit)"


def _cpu(call):
    start = time.process_time()
    answer = call()
    return time.process_time() - start, answer


def _warm():
    """Load the kernels."""
    mtl.fit(*_rows((rng := np.random.default_rng(0)).gamma(2, size=(200, 2)), 20, rng))


def serving(options):
    """Small calls on a fit of two subgroups with text ids: the first, and the best later one."""
    table = {}
    for n_units in (30_000, 3_000_000):
        rng, labels = np.random.default_rng(0), np.arange(n_units) % 2
        rows, formula = _rows(rng.normal(6 * labels, 1)[:, None], 4, rng)
        ids = "unit-" + pd.RangeIndex(n_units).astype(str)
        rows["unit"] = pd.Categorical.from_codes(rows.unit, ids)
        fit = mtl.fit(rows, formula, n_subgroups=2)
        few = rows.sample(80, random_state=0).astype({"unit": str})
        own = fit.unit_coefs.z0[few.unit].to_numpy() * few.z0 + fit.beta.x * few.x
        new = few.assign(unit="new-" + few.unit)
        calls = {
            "`predict`, 80 rows": partial(fit.predict, few),
            "the same, with intervals": partial(fit.predict, few, interval=0.95),
            "the same, of unseen units": partial(fit.predict, new),
            "`donors`": partial(fit.donors, "unit-7"),
            "`with_units`, 80 new": partial(fit.with_units, new),
        }
        for name, call in calls.items():
            first, later = best_of(call, 1)[0], best_of(call)[0]
            table.setdefault(name, {"call": name}).update(
                {f"{n_units:,}, first": seconds(first), f"{n_units:,}, later": seconds(later)}
            )
        np.testing.assert_allclose(fit.predict(few), own + fit.beta.get("Intercept", 0), atol=1e-9)
    return list(table.values())


def busy(options):
    """`heterogeneity` of 1,000 units and 8 columns, beside two processes that never rest."""
    sample = draw(Scenario(1000, 3, 40, q=3, p=5), seed=0)
    call = partial(mtl.heterogeneity, mtl.summarize(sample.data, sample.scenario.formula))
    call()
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        times = {}
        for threads in (1, 2):
            with threadpool_limits(threads, "blas"):
                times[threads] = best_of(call, 2)[0]
    finally:
        for other in others:
            other.kill()
            other.wait()
    row = {"one BLAS thread": seconds(times[1]), "two": seconds(times[2])}
    return [row | {"time, as a multiple": f"{times[2] / times[1]:.2f}"}]


def wide_fuse(options):
    """`fuse` of 20,000 units in 3 subgroups, with 32 heterogeneous terms."""
    _warm()
    rng, labels = np.random.default_rng(0), np.arange(20_000) % 3
    summaries = mtl.summarize(*_rows(rng.normal(rng.normal(size=(3, 32))[labels], 0.3), 60, rng))
    with threadpool_limits(1, "blas"):
        elapsed, fit = _cpu(partial(mtl.fuse, summaries))
    return [{"CPU time": seconds(elapsed), "sizes": ", ".join(map(str, fit.sizes))}]


def _skewed(n_units, *, peer):
    _warm()
    rng = np.random.default_rng(0)
    summaries = mtl.summarize(*_rows(rng.gamma(2, 0.7, (n_units, 2)), 20, rng))
    ours, fit = best_of(partial(mtl.fuse, summaries), 1)
    row = {"units": f"{n_units:,}", "fuse": seconds(ours), "components": fit.n_components}
    if peer:
        theirs = best_of(partial(gmm_sweep, fit.unit_estimates.to_numpy()), 1)[0]
        row["scikit-learn"] = f"{seconds(theirs)} ({theirs / ours:.1f}x)"
    return row | {"subgroups": fit.n_subgroups}


def skewed(options):
    """`fuse` of one population whose two coefficients have a gamma distribution of shape 2."""
    return [_skewed(n_units, peer=True) for n_units in (10_000, 100_000)]


def large_skewed(options):
    """The same with a million units."""
    return [_skewed(1_000_000, peer=False)]
