"""What a fit keeps between calls is built once, is never stale, and goes with the fit."""

import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.columns import matching
from mtl_stream.predict import predictor
from tests.support.scenarios import Scenario, draw

SAMPLE = draw(Scenario(40, 2, 20), 0)
ROWS = SAMPLE.data.assign(unit="id" + SAMPLE.data.unit.astype(str))
NEW = ROWS.head(20).assign(unit="new")


@pytest.fixture
def fit():
    return mtl.fit(ROWS, SAMPLE.scenario.formula)


def test_later_calls_build_nothing_and_agree_with_a_fresh_fit(fit, monkeypatch):
    rows, stored = pd.concat([ROWS[::37], NEW]), pickle.dumps(fit)
    settings = [{}, {"interval": 0.5}, {"interval": 0.9}, {"level": "subgroup"}]
    expected = [pickle.loads(stored).predict(rows, **each) for each in settings]
    for each in settings:
        fit.predict(ROWS.head(1), **each)
    for kind in (matching._Directory, matching._Keys, predictor.Predictor):
        monkeypatch.setattr(kind, "__init__", None)
    for each, values in zip(settings, expected, strict=True):
        np.testing.assert_array_equal(fit.predict(rows, **each), values)
    assert fit.donors("id3").sum() == pytest.approx(1)
    assert not any(name in pickle.dumps(fit) for name in (b"Predictor", b"matching"))


def test_new_units_belong_to_the_new_fit_alone(fit):
    before = fit.predict(NEW)
    grown = fit.with_units(NEW)
    own = NEW[grown.unit_coefs.columns] @ grown.unit_coefs.loc["new"]
    np.testing.assert_allclose(grown.predict(NEW), own + NEW[fit.beta.index] @ fit.beta)
    np.testing.assert_array_equal(fit.predict(NEW), before)
    np.testing.assert_allclose(before, fit.predict(NEW, level="population"))


def test_the_tables_go_with_the_fit():
    fit = mtl.fit(ROWS, SAMPLE.scenario.formula)
    fit.predict(NEW, interval=0.9)
    kept = [predictor._kept(fit, "unit", 0.9, "response"), matching._Directory.of(fit.units), fit]
    kept = [weakref.ref(each) for each in kept]
    del fit
    gc.collect()
    assert [each() for each in kept] == [None] * 3
