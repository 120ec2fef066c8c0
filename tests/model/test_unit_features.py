import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import log_softmax

import mtl_stream as mtl
from mtl_stream.cli import main
from tests.support.described import FORMULA, described, holds_truth, unseen


def rmse(predictions, rows):
    return np.sqrt(np.mean((predictions - rows.y) ** 2))


@pytest.fixture(scope="module")
def drawn():
    return described(0)


@pytest.fixture(scope="module")
def summaries(drawn):
    return mtl.summarize(drawn.rows, FORMULA)


@pytest.fixture(scope="module")
def fit(drawn, summaries):
    return mtl.fuse(summaries, unit_features=drawn.features)


def test_known_labels_give_a_multinomial_logit(drawn, summaries):
    fit = mtl.fuse(summaries, labels=pd.Series(drawn.labels), unit_features=drawn.features)
    f = drawn.features
    design = np.column_stack([np.ones(len(f)), f["size"], f.age, f.kind == "town"])

    def loss(flat):
        odds = np.pad(design @ flat.reshape(4, 2), [(0, 0), (1, 0)])
        return -log_softmax(odds, axis=1)[np.arange(len(f)), fit.solution.units.labels].sum()

    assert_allclose(fit.feature_table().estimate, minimize(loss, np.zeros(8)).x, atol=5e-3)


def test_one_population_matches_the_features_written_in_the_formula():
    drawn = described(1, subgroups=1)
    fit = mtl.fit(drawn.rows, FORMULA, unit_features=drawn.features[["size", "age"]])
    rows = drawn.rows.join(drawn.features, on="unit")
    written = mtl.fit(rows, "y ~ x + size + age + size:z + age:z + (1 + z | unit)", n_subgroups=1)
    wanted = written.coef_table().set_index("term").loc[["size", "size:z", "age", "age:z"]]
    table = fit.feature_table()
    assert (abs(table.estimate - wanted.estimate.to_numpy()) < 0.2 * table.std_error).all()
    assert_allclose(table.std_error, wanted.std_error, rtol=0.1)
    plain = mtl.fit(drawn.rows, FORMULA).predict(rows)
    gaps = [np.std(each - written.predict(rows)) for each in (fit.predict(rows), plain)]
    assert gaps[0] < gaps[1] / 4


@pytest.mark.parametrize(
    "case",
    [{}, {"subgroups": 1}, {"subgroups": 2, "binary": True, "n_rows": 60, "n_units": 150}],
    ids=str,
)
def test_unseen_units_are_predicted_nearly_as_the_truth_would(case):
    drawn, new = described(2, **case), unseen(2, **case)
    family = "binomial" if case.get("binary") else "gaussian"
    fit = mtl.fit(drawn.rows, FORMULA, family=family, unit_features=drawn.features)
    found = fit.predict(new.rows, unit_features=new.features, interval=0.95)
    assert rmse(found.prediction, new.rows) < 1.05 * rmse(new.expected, new.rows)
    assert rmse(found.prediction, new.rows) < rmse(fit.predict(new.rows), new.rows)
    assert holds_truth(fit, drawn) >= 0.75
    if family == "gaussian":
        assert 0.92 < new.rows.y.between(found.lower, found.upper).mean() < 0.98


@pytest.mark.parametrize("subgroups", [1, 3])
def test_useless_features_cost_under_one_percent(subgroups):
    case = {"subgroups": subgroups, "useless": 10, "strength": 0.0}
    drawn, new = described(3, **case), unseen(3, **case)
    fit = mtl.fit(drawn.rows, FORMULA, unit_features=drawn.features)
    found = fit.predict(new.rows, unit_features=new.features)
    assert rmse(found, new.rows) < 1.01 * rmse(fit.predict(new.rows), new.rows)


@pytest.mark.parametrize("subgroups", [1, 3])
def test_a_first_row_adds_to_what_features_told(subgroups):
    drawn, new = described(4, subgroups=subgroups), unseen(4, subgroups=subgroups)
    fit = mtl.fit(drawn.rows, FORMULA, unit_features=drawn.features)
    first = ~new.rows.unit.duplicated()
    later = new.rows[~first]
    both = fit.with_units(new.rows[first], unit_features=new.features).predict(later)
    assert rmse(both, later) < rmse(fit.with_units(new.rows[first]).predict(later), later)
    assert rmse(both, later) < rmse(fit.predict(later, unit_features=new.features), later)


def test_a_time_and_further_bars_take_features_too(drawn):
    new = unseen(0)
    rows = drawn.rows.assign(t=drawn.rows.groupby("unit").cumcount())
    for formula, time in [(FORMULA, "t"), (FORMULA + " + (1 | t)", None)]:
        fit = mtl.fit(rows, formula, time=time, unit_features=drawn.features)
        found = fit.predict(new.rows.assign(t=12), unit_features=new.features)
        assert rmse(found, new.rows) < 1.05 * rmse(new.expected, new.rows)


def test_an_update_with_a_time_takes_features(drawn):
    new = unseen(0)
    rows, others = (d.rows.assign(t=d.rows.groupby("unit").cumcount()) for d in (drawn, new))
    first, later = others[others.t == 0], others[others.t > 0]
    timed, plain = (
        mtl.fit(rows, FORMULA, time=t, unit_features=drawn.features) for t in ("t", None)
    )
    expected = plain.with_units(first, unit_features=new.features).predict(later)  # nothing drifts
    found = timed.with_units(first, unit_features=new.features).predict(later)
    assert (found - expected).std() < (timed.with_units(first).predict(later) - expected).std() / 10


def test_units_order_and_the_features_own_units_change_nothing(drawn, summaries, fit):
    table = drawn.features.assign(size=1e6 + 1e3 * drawn.features["size"])
    table = table.sample(frac=1, random_state=0).reset_index().astype({"unit": str})
    again = mtl.fuse(summaries, unit_features=table)
    assert_allclose(again.membership, fit.membership, atol=1e-6)
    ours, theirs = (f.feature_table().query("feature == 'size'").estimate for f in (fit, again))
    assert_allclose(1e3 * theirs, ours, rtol=1e-6)


def test_missing_values_and_new_levels_count_as_average(drawn, summaries):
    table = drawn.features.mask(np.random.default_rng(0).random(drawn.features.shape) < 0.1)
    fit = mtl.fuse(summaries, unit_features=table)
    assert {"size is missing", "kind is missing"} <= set(fit.feature_table().feature)
    new = pd.DataFrame({"size": 0.0, "age": 1.0, "kind": ["city", "port", "town"]}, [-1, -2, -3])
    rows = pd.DataFrame({"unit": new.index, "x": 0.0, "z": 0.0})
    city, port, town = fit.predict(rows, unit_features=new)
    assert city < port < town


def test_a_feature_that_tells_the_subgroup_stays_finite(drawn, summaries):
    fit = mtl.fuse(summaries, unit_features=pd.DataFrame({"tier": drawn.labels.astype(str)}))
    assert np.isfinite(fit.feature_table().std_error).all()
    assert (pd.crosstab(fit.labels.to_numpy(), drawn.labels) > 0).sum().sum() == 3


def test_unmatched_ids_are_named(drawn, summaries):
    found = mtl.fuse(summaries, unit_features=drawn.features.rename({7: 7000})).findings
    assert "unit_features has no row for 1 of the units: 7." in found
    assert "unit_features has ids that are not in the data (1): 7000." in found


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.rename({7: 8}), "more than one row for 1 of its ids: 8"),
        (lambda f: f.rename(lambda unit: f"u{unit}"), "none of the units"),
        (lambda f: f.assign(size=np.inf), "'size' has an infinite value"),
        (lambda f: f.assign(name=f.index.astype(str)), "'name' is text with 300 different"),
        (lambda f: f[[]].assign(one=1), "no column that differs"),
        (lambda f: f.to_numpy(), "a table with a row for each unit"),
    ],
)
def test_a_bad_table_is_refused(drawn, summaries, change, message):
    with pytest.raises(mtl.MtlError, match=message):
        mtl.fuse(summaries, unit_features=change(drawn.features))


def test_prediction_refuses_what_it_cannot_use(summaries, fit):
    new = unseen(0)
    with pytest.raises(mtl.MtlError, match="lacks the column 'age'"):
        fit.predict(new.rows, unit_features=new.features.drop(columns="age"))
    with pytest.raises(mtl.MtlError, match="'age' was a number"):
        fit.predict(new.rows, unit_features=new.features.assign(age="old"))
    with pytest.raises(mtl.MtlError, match="needs a fit that was given some"):
        mtl.fuse(summaries).predict(new.rows, unit_features=new.features)


def test_the_cli_takes_files_and_the_store_keeps_the_features(drawn, fit, tmp_path, capsys):
    new, at = unseen(0), {n: str(tmp_path / f"{n}.csv") for n in ("rows", "units", "new", "out")}
    drawn.rows.to_csv(at["rows"], index=False)
    new.rows.to_csv(at["new"], index=False)
    pd.concat([drawn.features, new.features]).to_csv(at["units"])
    store, given = str(tmp_path / "fit.zarr"), ["--unit-features", at["units"]]
    assert main(["fit", at["rows"], FORMULA, *given, "-o", store, "--json"]) == 0
    told = pd.DataFrame(json.loads(capsys.readouterr().out)["features"])
    assert_allclose(told.estimate, fit.feature_table().estimate, atol=1e-5)
    assert main(["predict", store, at["new"], *given, "-o", at["out"]]) == 0
    wanted = fit.predict(new.rows, unit_features=new.features)
    assert_allclose(pd.read_csv(at["out"]).prediction, wanted, atol=1e-5)
    assert main(["update", store, at["new"], *given, "-o", store, "--overwrite"]) == 0
    wanted = fit.with_units(new.rows, unit_features=new.features).membership
    assert_allclose(mtl.load(store).membership, wanted, atol=1e-5)
