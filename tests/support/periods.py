"""A panel with shocks by week, and comparisons of its fits."""

import numpy as np
import pandas as pd

import mtl_stream as mtl

ABSORBED = "y ~ x + factor(week) + (1 + z | u)"
CROSSED = "y ~ x + (1 + z | u) + (1 | week)"
PLAIN = {"n_subgroups": 1, "noise": "common"}


def weekly(n_units=24, n_weeks=70):
    """Two subgroups, by the parity of `u`. The coefficient of x is 1, and x follows the shocks."""
    rng, n = np.random.default_rng(0), n_units * n_weeks
    u, week = np.divmod(np.arange(n), n_weeks)
    shock, site = rng.normal(size=n_weeks)[week], rng.integers(9, size=n)
    x, z, noise = rng.normal(size=(3, n))
    own = rng.normal(0, 0.5, (2, n_units))[:, u]
    y = x + 2 * shock + own[0] + (np.where(u % 2, 3, -3) + own[1]) * z + site / 4 + noise
    columns = {"u": u, "week": week, "site": site, "x": x + shock, "z": z, "y": y}
    return pd.DataFrame(columns | {"w": rng.uniform(0.5, 2, n), "g": rng.choice(["a", "b"], n)})


def dated(rows):
    return rows.assign(week=pd.Timestamp("2020-01-06") + pd.to_timedelta(7 * rows.week, "D"))


def plain(data, formula=None, **options):
    """Return the fit of one subgroup and one noise variance, to rows or to summaries."""
    if isinstance(data, mtl.Summaries):
        return mtl.fuse(data, formula=formula, **PLAIN)
    return mtl.fit(data, formula, **PLAIN, **options)


def with_columns(monkeypatch, call, *arguments, **options):
    """Return what `call` gives when nothing is absorbed unasked."""
    with monkeypatch.context() as patch:
        patch.setattr("mtl_stream.streaming.summarize.MOST_EXPANDED", 0)
        return call(*arguments, **options)


def assert_same_fit(found, expected, tolerance=1e-4):
    """Compare the coefficients by name, their errors under the model, and the likelihood."""
    ours, theirs = (
        fit.coef_table(clustered=False).set_index("term")[["estimate", "std_error"]].sort_index()
        for fit in (found, expected)
    )
    pd.testing.assert_frame_equal(ours, theirs, atol=tolerance, rtol=tolerance)
    np.testing.assert_allclose(found.loglik, expected.loglik, atol=tolerance, rtol=0)
