"""Checkpoints, held-out rows, heterogeneity and stability, for binary and count responses."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import mtl_stream as mtl
from mtl_stream.cli import main
from mtl_stream.glm import passes
from mtl_stream.streaming.passes import Pass
from mtl_stream.streaming.tasks import _Job
from tests.glm.test_likelihood import fitted, log_density, on_a_grid
from tests.support.glm_scenarios import FORMULA, Scenario, draw

TWO = draw(Scenario(("binomial",), 90, 50, 2, 0.0, gap=4.0), 0)


def counted(monkeypatch, owner, name, most=np.inf):
    """Return the list of the calls of a method, which fails after the `most`."""
    calls, method = [], getattr(owner, name)

    def call(*arguments):
        if len(calls) >= most:
            raise KeyboardInterrupt
        calls.append(arguments)
        return method(*arguments)

    monkeypatch.setattr(owner, name, call)
    return calls


def test_a_killed_fit_reads_only_the_parts_that_it_had_not_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "_FEW_ROWS", 0)
    rows = TWO.data.query("unit % 5 > 0 or index % 4 == 0")  # some units keep their rows
    rows = rows.assign(y=np.where(rows.y, "yes", "no"))
    (path := tmp_path / "rows").mkdir()
    for number in range(3):
        rows[number::3].to_parquet(path / f"{number}.parquet")

    def run(most=np.inf, family="binomial"):
        with monkeypatch.context() as patch:
            parts = counted(patch, _Job, "_blocks", most)
            options = {"checkpoint": tmp_path / "kept", "threads": 1}
            return mtl.fit(path, FORMULA, family=family, **options), len(parts)

    whole, n_parts = run()
    assert n_parts == 3 * whole.n_passes >= 15
    for most in (2, 9, 2):
        with pytest.raises(KeyboardInterrupt):
            run(most)
    assert len([*(tmp_path / "kept").iterdir()]) == 1 + 4 + 1  # the start, passes' sums, a part
    resumed, n_left = run()
    assert n_left == n_parts - 13
    pd.testing.assert_frame_equal(resumed.coef_table(), whole.coef_table())
    assert not (tmp_path / "kept").exists()


def test_a_checkpoint_of_another_family_is_not_taken_up(tmp_path, monkeypatch):
    TWO.data.to_parquet(path := tmp_path / "rows.parquet")
    options = {"checkpoint": tmp_path / "kept", "n_subgroups": 1}
    with monkeypatch.context() as patch:
        counted(patch, Pass, "run", 1)
        with pytest.raises(KeyboardInterrupt):
            mtl.fit(path, FORMULA, family="binomial", **options)
    fresh = mtl.fit(path, FORMULA, family="poisson", n_subgroups=1)
    assert mtl.fit(path, FORMULA, family="poisson", **options).loglik == pytest.approx(fresh.loglik)


@pytest.mark.parametrize("few_rows", [0, 20_000])
@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(("binomial",), 40, 80, 2, 0.4, gap=5.0, psi=0.2, slope=False, trials=(2, 9)),
        Scenario(("poisson",), 40, 80, 1, -1.0, psi=0.5, slope=False),
        Scenario(("negative_binomial",), 40, 80, 2, 1.0, 6.0, 0.2, shape=3.0, slope=False),
    ],
)
def test_scores_equal_a_dense_grid_and_the_predictions(scenario, few_rows, monkeypatch):
    monkeypatch.setattr(passes, "_FEW_ROWS", few_rows)
    rows = (sample := draw(scenario, 0)).data
    early, late = rows[rows.index % 2 == 0], rows[rows.index % 2 == 1]
    fit = fitted(replace(sample, data=early), n_subgroups=scenario.n_subgroups)
    both, before, alone = (on_a_grid(fit, each, 241)[0] for each in (rows, early, late))
    for others, loglik in ((late, both - before), (late.eval("unit = unit + 40"), alone)):
        score, errors = fit.score(others), others.y - fit.predict(others)
        assert score.log_density * len(late) == pytest.approx(loglik, abs=0.5)
        squares = np.average(errors**2, weights=others.get("n"))
        assert score.rmse == pytest.approx(np.sqrt(squares))


def test_each_unit_is_scored_in_its_own_family():
    sample = draw(Scenario(("binomial", "gaussian", "poisson"), 30, 20, 1, 0.0), 0)
    fit, rows = fitted(sample, psi=0.0, n_subgroups=1), sample.data
    eta, names = fit.predict(rows, scale="link"), rows.unit.map(sample.family)
    logs = [log_density(n, rows.y, eta, fit.sigma2)[names == n] for n in names.unique()]
    assert fit.score(rows).log_density == pytest.approx(np.concatenate(logs).mean())
    new = rows.eval("unit = unit + 30")
    assert fit.score(new, family={u + 30: n for u, n in sample.family.items()}).log_density == (
        pytest.approx(np.concatenate(logs).mean())
    )
    with pytest.raises(mtl.DataError, match="no family for unit 30"):
        fit.score(new)


def test_held_out_rows_choose_the_number():
    others = TWO.data.query("unit >= 50")
    fit = fitted(TWO, where="unit < 50", holdout=others)
    one = fitted(TWO, where="unit < 50", n_subgroups=1)
    assert (fit.n_subgroups, fit.chosen_by) == (2, "holdout")
    gain = fit.score(others).log_density - one.score(others).log_density
    assert fit.selection[1] == pytest.approx(2 * len(others) * gain, abs=0.1)
    # Units that lie between the two subgroups speak for one.
    between = draw(Scenario(("binomial",), 40, 50, 1, 0.0), 1).data.eval("unit = unit + 90")
    assert fitted(TWO, holdout=between).n_subgroups == 1
    with pytest.raises(mtl.ModelError, match="no summaries"):
        fitted(TWO, holdout=mtl.summarize(others, FORMULA))
    with pytest.raises(mtl.FormulaError, match="x2"):
        fitted(TWO, holdout=others.drop(columns="x2"))


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(("binomial",), 1500, 5, 1, -1.0, psi=1.0),
        Scenario(("poisson",), 60, 400, 1, 1.0, psi=0.25),
    ],
)
def test_heterogeneity_finds_the_slope_in_tiny_units_and_in_a_sample(scenario, monkeypatch):
    monkeypatch.setattr("mtl_stream.glm.varying._OF_A_UNIT", 100)
    sample = draw(scenario, 0)
    rows = sample.data.eval("y = 5 * y") if sample.family == "poisson" else sample.data  # in clumps
    found = mtl.heterogeneity(rows, "y ~ x2 + z + (x1 | unit)", family=sample.family)
    assert (found.table.p_value < 0.01).tolist() == [True, False, False, True]
    np.testing.assert_allclose(found.table.sd[["Intercept", "z"]], scenario.psi**0.5, rtol=0.25)
    assert found.unit_coefs.shape == (scenario.n_units, 4)


def test_heterogeneity_takes_rows_of_any_family():
    rows, formula = TWO.data, "cbind(y, 1 - y) ~ z + (1 | unit)"
    found = mtl.heterogeneity(rows, formula, family="binomial")
    assert found.formula == "cbind(y, 1 - y) ~ (1 + z | unit)"
    without, both = (
        mtl.fit(rows, each, family="binomial", n_subgroups=1) for each in (formula, found.formula)
    )
    assert found.table.statistic.z == pytest.approx(2 * (both.loglik - without.loglik), abs=0.05)
    linear = mtl.heterogeneity(summaries := mtl.summarize(rows, FORMULA))
    pd.testing.assert_frame_equal(mtl.heterogeneity(rows, FORMULA).table, linear.table)
    with pytest.raises(mtl.MtlError, match="family needs the rows"):
        mtl.heterogeneity(summaries, family="binomial")


@pytest.mark.parametrize("few_rows", [0, 20_000])
def test_refits_read_no_rows_and_drop_a_column_that_their_units_lack(few_rows, monkeypatch):
    monkeypatch.setattr(passes, "_FEW_ROWS", few_rows)
    rows = TWO.data.assign(rare=TWO.data.x1**2 * (TWO.data.unit == 0))
    formula, runs = f"{FORMULA} + rare", counted(monkeypatch, Pass, "run")
    found = mtl.stability(rows, formula=formula, family="binomial", refits=4)
    assert (found.n_subgroups, found.share, found.failures) == (2, 1.0, ())
    assert (found.table.jaccard > 0.95).all()
    assert len(runs) == mtl.fit(rows, formula, family="binomial").n_passes


def test_group_on_parts_the_units_by_that_term_alone():
    rng, unit = np.random.default_rng(0), np.arange(8000) // 100
    z = rng.normal(size=8000)
    y = rng.random(8000) < expit(np.where(unit % 2, 1.2, -1.2) + np.where(unit < 40, 1, -1) * z)
    rows = pd.DataFrame({"unit": unit, "z": z, "y": y})
    for term, tiers in (("z", np.arange(80) // 40), ("Intercept", np.arange(80) % 2)):
        fit = mtl.fit(rows, "y ~ (z | unit)", family="binomial", group_on=term)
        assert fit.labels.tolist() == tiers.tolist()


def test_group_on_takes_no_skew_of_tiny_units_for_a_component():
    sample = draw(Scenario(("binomial",), 3000, 7, 1, -1.0, psi=4.0), 0)
    assert fitted(sample, group_on="Intercept").n_components == 1


def test_further_factors_go_with_every_verb(tmp_path, monkeypatch):
    day = np.arange(len(TWO.data)) % 7
    rows = draw(Scenario(("poisson",), 90, 50, 2, 0.0), 0).data.assign(day=day)
    rows["y"] = np.random.default_rng(0).binomial(rows.y, 0.2 + day / 10)
    model = {"formula": f"{FORMULA} + (1 | day)", "family": "poisson"}
    early, late = rows.query("unit < 60"), rows.query("unit >= 60")
    early.to_parquet(path := tmp_path / "rows.parquet")
    fit = mtl.fit(early, **model, holdout=late)
    assert fit.n_subgroups == 2
    for others in (early, late.assign(day=9)):
        errors = others.y - fit.predict(others)
        assert fit.score(others).rmse == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert np.isnan(fit.score(late.assign(day=9)).log_density)
    assert mtl.stability(early, **model, refits=2).share == 1
    assert mtl.heterogeneity(early, **model).formula.endswith("z | unit) + (1 | day)")

    options = {"checkpoint": tmp_path / "kept", "threads": 1}
    with monkeypatch.context() as patch:
        counted(patch, _Job, "_blocks", 5)
        with pytest.raises(KeyboardInterrupt):
            mtl.fit(path, **model, **options)
    parts, resumed = counted(monkeypatch, _Job, "_blocks"), mtl.fit(path, **model, **options)
    n_left, whole = len(parts), mtl.fit(path, **model, **options)
    assert len(parts) == 2 * n_left + 5
    assert resumed.loglik == whole.loglik == pytest.approx(mtl.fit(path, **model).loglik, abs=1e-6)


def test_the_commands(tmp_path, monkeypatch, capsys):
    def run(command, *words):
        assert main([command, "a.parquet", FORMULA, "--family", "binomial", *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mtl_stream.cli.commands.REFITS", 2)
    TWO.data.query("unit < 50").to_parquet("a.parquet")
    TWO.data.query("unit >= 50").to_parquet("b.parquet")
    judged = run("fit", "--holdout", "b.parquet", "--checkpoint", "kept")
    assert judged["n_subgroups"] == 2
    TWO.data.query("unit >= 50").assign(z=lambda d: d.z[::-1].to_numpy()).to_parquet("b.parquet")
    assert run("fit", "--holdout", "b.parquet")["n_subgroups"] == 1
    assert run("fit", "--stability")["stability"]["share"] == 1
    assert "z | unit" in run("heterogeneity")["formula"]
