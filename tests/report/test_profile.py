"""What the subgroups are like, against cross-tables, simulated truth and public data."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.cli import main
from tests.support import ROOT, public
from tests.support.fitted import FORMULA, draw, erratic_rows, overlapping

ROWS = draw()


@pytest.fixture(scope="module")
def fit():
    return mtl.fit(ROWS, FORMULA)


def test_the_correction_undoes_misplacement():
    rows, facts = overlapping(6000, 0)
    fit = mtl.fit(rows, "y ~ x + (1 | unit)", n_subgroups=2)
    found = fit.profile(facts)
    size, urban = (found.features.query(q) for q in ("feature == 'size'", "level == 'urban'"))
    np.testing.assert_allclose(size.estimate, [10, 14], atol=0.17)
    np.testing.assert_allclose(urban.estimate, [0.2, 0.7], atol=0.035)
    np.testing.assert_allclose(size.by_label, facts["size"].groupby(fit.labels).mean())
    assert np.ptp(size.by_label) < 3.5
    np.testing.assert_allclose(found.means.query("column == 'y'").estimate, [0, 1.6], atol=0.08)
    assert found.features.feature.unique().tolist() == ["size", "place", "size is missing"]


def test_features_that_placed_the_units_are_not_corrected_again():
    rows, facts = overlapping(3000, 1)
    fit = mtl.fit(rows, "y ~ x + (1 | unit)", n_subgroups=2, unit_features=facts)
    size = fit.profile(facts).features.query("feature == 'size'")
    np.testing.assert_allclose(size.estimate, [10, 14], atol=0.25)


@pytest.mark.parametrize("n_subgroups", [3, 40])  # with many, the membership is sparse
def test_certain_labels_give_the_cross_table(n_subgroups):
    rows = draw(n_units=120, rows=6)
    own = rows.groupby("unit").mean()
    labels = pd.Series(own.index % n_subgroups, own.index)
    found = mtl.fit(rows, FORMULA, labels=labels).profile(own.x.rename("w"))
    for table, name in ((found.means.query("column == 'y'"), "y"), (found.features, "x")):
        np.testing.assert_allclose(table.estimate, own[name].groupby(labels).mean())
        np.testing.assert_allclose(table.std_error, own[name].groupby(labels).sem())
    assert "all units" in repr(found)


def test_terms_and_typical_units(fit):
    found = fit.profile()
    # The first kind's slope is 4 and 3 from the others', and a unit's estimate varies by 0.47.
    apart = found.terms.set_index(["subgroup", "term"]).distance[fit.labels[0]]
    assert apart.z == pytest.approx(np.hypot(4, 3) / np.sqrt(2) / 0.47, rel=0.2)
    assert apart.is_monotonic_decreasing
    np.testing.assert_allclose(found.terms.query("term == 'z'").estimate, fit.alpha.z)
    assert found.typical.subgroup.tolist() == fit.labels[found.typical.unit].tolist()
    gaps = fit.effects("unit").pow(2).sum(axis=1)
    assert len(found.typical) == 9
    assert gaps[found.typical.unit].mean() < gaps.mean() / 3


def test_outliers_have_no_say():
    fit = mtl.fit(erratic_rows(), FORMULA)
    found = fit.profile(pd.Series(1e6 * (fit.units == 7) + 2, fit.units, name="w"))
    np.testing.assert_allclose(found.features.estimate, 2)
    assert "Outliers are left out" in repr(found)


def test_awkward_tables(fit):
    table = pd.DataFrame({"unit": range(1, 47), "empty": None, "day": pd.Timestamp("1970-01-11")})
    table["some"] = np.where(table.unit % 3 == 0, "a", None)
    found = fit.profile(table)
    assert found.findings == [
        "The table has no row for 1 of the units: 0.",
        "The table has ids that are not in the data (2): 45, 46.",
        "empty has no value for these units, so it is left out.",
        "day is in days since 1970.",
    ]
    np.testing.assert_allclose(found.features.query("feature == 'day'").estimate, 10)
    some = found.features.query("feature == 'some'").set_index("subgroup").estimate
    assert some.dropna().to_dict() == {fit.labels[0]: 1}
    assert "some is missing" in repr(found)
    with pytest.raises(mtl.DataError, match="more than one row for 1 of its ids: 1"):
        fit.profile(pd.concat([table, table.head(1)]))


def test_a_binary_response_is_a_share():
    rows = ROWS.assign(y=ROWS.y > 0)
    labels = {unit: unit % 3 for unit in range(45)}
    means = mtl.fit(rows, FORMULA, family="binomial", labels=labels).profile().means
    np.testing.assert_allclose(means.estimate[:3], rows.y.groupby(rows.unit % 3).mean())


def test_fits_without_means_say_so(tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / "format-1.zip", tmp_path)
    old = mtl.load(tmp_path / "gaussian.zarr")
    assert old.profile().means.empty
    assert "saved by 0.1.0" in repr(old.profile())
    with pytest.raises(mtl.ModelError, match="Fit again"):
        old.plot.curves()


def test_the_command(fit, tmp_path, capsys):
    fit.save(saved := str(tmp_path / "fit.zarr"))
    table = pd.DataFrame({"unit": range(45), "kind": list("abc") * 15})
    table.to_csv(path := str(tmp_path / "units.csv"), index=False)
    assert main(["profile", saved, "--unit-features", path]) == 0
    assert capsys.readouterr().out == f"{fit.profile(table)}\n"
    assert main(["profile", saved, "--json"]) == 0
    means = pd.DataFrame(json.loads(capsys.readouterr().out)["means"])
    np.testing.assert_allclose(means.estimate, fit.profile().means.estimate)


def test_patients_whose_bilirubin_rises_die_more_often():
    rows = public.load("pbcseq").eval("year = day / 365.25")
    fit = mtl.fit(rows, "log(bili) ~ (1 + year | id)", n_subgroups=2)
    died = fit.profile(rows.groupby("id").status.first() == 2).features
    slow, fast = died.iloc[fit.alpha.year.argsort()].itertuples()
    assert slow.ci_high < 0.35 < 0.7 < fast.ci_low


def test_tiers_of_orange_juice_are_brands():
    rows = public.load("orangeJuice")
    prices = rows[[f"price{brand}" for brand in range(1, 12)]].to_numpy()
    rows["price"] = prices[np.arange(len(rows)), rows.brand - 1]
    fit = mtl.fit(rows, "logmove ~ deal + feat + (log(price) | store:brand)", n_subgroups=3)
    explained = fit.profile().features.groupby("feature", sort=False).explained.first()
    assert explained.index.tolist() == ["brand", "store"]
    assert explained.brand > 5 * explained.store
