import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import BSpline, CubicSpline

import mtl_stream as mtl
from mtl_stream.fitting.driver import fit_model
from mtl_stream.fitting.options import FitOptions
from mtl_stream.formula.bases import evaluate_basis
from mtl_stream.ipd.supplier import IpdSupplier
from mtl_stream.streaming import sketches
from mtl_stream.streaming.passes import Reading

rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"u": np.arange(1500) % 30, "x": rng.gamma(3, size=1500) - 2})
ROWS["y"] = np.sin(ROWS.x) + rng.normal(size=30)[ROWS.u] + rng.normal(size=1500)
ROWS["won"], ROWS["g"] = ROWS.y > 0, rng.choice(["a", "b"], 1500)
X, PARTS = ROWS.x.to_numpy(), [ROWS[:100], ROWS[100:900], ROWS[900:]]


def columns(term, x=X, data=PARTS):
    constants = mtl.summarize(data, f"y ~ {term} + (1 | u)").constants
    return evaluate_basis(next(iter(constants)), {"x": x}, constants).T


def test_scale():
    np.testing.assert_allclose(columns("scale(x)")[:, 0], (X - X.mean()) / X.std(ddof=1))
    np.testing.assert_allclose(columns("scale(x, center=F)")[:, 0], X / np.sqrt(X @ X / 1499))


@pytest.mark.parametrize("origin", [0, 1e6])
def test_poly_is_the_orthonormal_basis_of_the_powers(origin):
    q, r = np.linalg.qr(np.vander(X, 5, increasing=True))
    found = columns(f"poly(x + {origin}, 4)")
    np.testing.assert_allclose(found, (q * np.sign(np.diag(r)))[:, 1:], atol=1e-8)


@pytest.mark.parametrize("n_bins", [16, 1 << 16])
def test_bs_has_its_knots_at_exact_quantiles(monkeypatch, n_bins):
    monkeypatch.setattr(sketches, "MAX_BINS", n_bins)
    knots = np.r_[[X.min()] * 4, np.quantile(X, [0.25, 0.5, 0.75]), [X.max()] * 4]
    expected = BSpline.design_matrix(X, knots, 3).toarray()[:, 1:]
    np.testing.assert_allclose(columns("bs(x, df = 6)"), expected, atol=1e-12)


def test_ns_is_natural_and_goes_on_straight():
    knots = np.quantile(X, [0, 1 / 3, 2 / 3, 1])
    spline = CubicSpline(knots, columns("ns(x, 3)", knots), bc_type="natural")
    np.testing.assert_allclose(columns("ns(x, 3)"), spline(X), atol=1e-12)
    beyond = spline(X.max()) + 5 * spline(X.max(), 1)
    np.testing.assert_allclose(columns("ns(x, 3)", X.max() + np.array([5.0]))[0], beyond)


def test_a_knot_at_an_end_moves_inside_as_in_r():
    x = np.tile([0.0, 0, 0, 1, 2, 4, 6, 6, 6, 6], 10)  # its quintiles are 0, 1.6, 4.8 and 6
    settled = mtl.summarize(ROWS[:100].assign(x=x), "y ~ splines::ns(x, 5) + (1 | u)").constants
    knots = [node.value for node in next(iter(settled.values())).walk() if node.op == "literal"]
    np.testing.assert_allclose(knots, [1.6 / 8, 1.6, 4.8, 6 - 1.2 / 8, 0, 6])


@pytest.mark.parametrize(("y", "family"), [("{y}", "gaussian"), ("I({y} > 1)", "binomial")])
def test_scale_inside_terms_and_the_response(tmp_path, y, family):
    formula = y + " ~ I({x}^2) + g:ns({x}, 2) + (1 | u)"
    rows = ROWS.assign(**{f"z{c}": (ROWS[c] - ROWS[c].mean()) / ROWS[c].std() for c in "xy"})
    typed, plain = (
        mtl.fit(rows, formula.format(x=x, y=y), family=family, n_subgroups=1)
        for x, y in [("scale(x)", "scale(y)"), ("zx", "zy")]
    )
    typed.save(tmp_path / "fit.zarr")
    typed, new = mtl.load(tmp_path / "fit.zarr"), rows[:200].assign(u=99)
    np.testing.assert_allclose(typed.beta, plain.beta, rtol=1e-5)
    np.testing.assert_allclose(typed.predict(new[["u", "x", "g"]]), plain.predict(new), rtol=1e-5)
    np.testing.assert_allclose(*(f.with_units(new).unit_coefs for f in (typed, plain)), rtol=1e-5)
    if family == "gaussian":
        with pytest.raises(mtl.ModelError, match=r"different columns for scale\(y\)"):
            mtl.merge([mtl.summarize(part, typed.formula) for part in PARTS])


@pytest.mark.parametrize(("y", "family"), [("y", "gaussian"), ("won", "binomial")])
def test_a_saved_fit_keeps_its_knots_for_other_rows(tmp_path, y, family):
    knots = f"knots = {np.median(X)}, Boundary.knots = c({X.min()}, {X.max()})"
    learnt, given = (
        mtl.fit(ROWS, f"{y} ~ g * ns(x, {how}) + (1 | u)", family=family, n_subgroups=1)
        for how in ("2", knots)
    )
    learnt.save(tmp_path / "fit.zarr")
    learnt, new = mtl.load(tmp_path / "fit.zarr"), ROWS[:200].assign(u=99)
    assert learnt.n_passes == given.n_passes + 1
    np.testing.assert_allclose(learnt.predict(new), given.predict(new))
    np.testing.assert_allclose(learnt.with_units(new).unit_coefs, given.with_units(new).unit_coefs)
    if family == "gaussian":
        np.testing.assert_allclose(learnt.score(new), given.score(new))


def test_saved_summaries_and_the_full_data_method_agree(tmp_path):
    rows = ROWS.assign(x=ROWS.x.mask(ROWS.index < 3))
    formula = "y ~ g + bs(x, 4) + (1 + scale(x^2) | u)"
    mtl.summarize(rows, formula).save(tmp_path / "summaries.zarr")
    fit = mtl.fuse(mtl.load(tmp_path / "summaries.zarr"), n_subgroups=1)
    full = fit_model(IpdSupplier(rows, formula, Reading()), FitOptions(n_subgroups=1))
    assert (fit.n_dropped, fit.n_passes) == (3, 2)
    np.testing.assert_allclose(fit.beta, full.beta, rtol=1e-4)
    assert np.isnan(fit.predict(rows)).sum() == 3


@pytest.mark.parametrize("term", ["scale(x)", "poly(x, 2)", "ns(x, 3)", "bs(x, 4, degree = 2)"])
def test_parts_merge_and_are_cached_once_the_constants_are_written_out(tmp_path, term):
    formula = f"y ~ {term} + (1 | u)"
    parts = [mtl.summarize(part, formula) for part in PARTS]
    with pytest.raises(mtl.ModelError, match="different columns"):
        mtl.fuse(parts[1], n_subgroups=1).score(parts[2])
    with pytest.raises(mtl.ModelError, match="write in every formula") as caught:
        mtl.merge(parts)
    ROWS.to_parquet(path := tmp_path / "rows.parquet")
    with pytest.raises(mtl.MtlError, match="A cache cannot serve"):
        mtl.summarize(path, formula, cache=tmp_path / "cache")
    formula = formula.replace(term, str(caught.value).partition("every formula ")[2])
    merged = mtl.merge([mtl.summarize(part, formula) for part in PARTS])
    cached = mtl.summarize(path, formula, cache=tmp_path / "cache")
    np.testing.assert_allclose(merged.cross, cached.cross, atol=1e-9)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("poly(x > 0, 2)", "more than 2 different values"),
        ("poly(x * 1e20, 9)", "out of range"),
        ("ns(pmax(x, 2), 3)", "strictly between"),
        ("bs(x, df = 2)", "from 3 to"),
        ("scale(log(x))", "infinite or undefined"),
    ],
)
def test_a_column_that_cannot_have_the_basis(term, message):
    with pytest.raises(mtl.MtlError, match=message):
        mtl.summarize(ROWS, f"y ~ {term} + (1 | u)")
