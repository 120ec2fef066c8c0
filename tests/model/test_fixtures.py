"""Stores of every format version still load, whole."""

import shutil

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.io.atomic import FORMAT_VERSION
from tests.support import ROOT


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stores(request, tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / f"format-{request.param}.zip", tmp_path)
    return tmp_path


def load_as_saved(stores, name):
    fit = mtl.load(stores / f"{name}.zarr")
    table = pd.read_csv(stores / f"{name}-coefficients.csv", dtype={"subgroup": "Int64"})
    pd.testing.assert_frame_equal(fit.coef_table(), table)
    predictions = pd.read_csv(stores / f"{name}-predictions.csv")
    np.testing.assert_allclose(fit.predict(stores / "rows.zarr", interval=0.9), predictions)
    return fit


def test_summaries_equal_those_of_the_stored_rows(stores):
    saved = mtl.load(stores / "summaries.zarr")
    fresh = mtl.summarize(stores / "rows.zarr", saved.formula, weights="w")
    assert saved.units.tolist()[:2] == [("00", 2020), ("00", 2021)]
    assert saved.n_rows == 320
    pd.testing.assert_frame_equal(mtl.fuse(saved).coef_table(), mtl.fuse(fresh).coef_table())


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_fits_give_what_they_gave_when_saved(stores, family):
    fit = load_as_saved(stores, family)
    assert fit.to_xarray().attrs["family"] == family
    assert "320 rows in 16 units" in fit.summary()


@pytest.mark.parametrize("stores", range(2, FORMAT_VERSION + 1), indirect=True)
def test_further_factors_load(stores):
    fit, saved = load_as_saved(stores, "further"), mtl.load(stores / "cells.zarr")
    assert fit.effects("site").shape == (8, 2)
    fresh = mtl.fit(stores / "rows.zarr", saved.formula, clustered="site")
    pd.testing.assert_frame_equal(mtl.fuse(saved).coef_table(), fresh.coef_table())


@pytest.mark.parametrize("stores", range(2, FORMAT_VERSION + 1), indirect=True)
def test_a_time_loads(stores):
    fit, saved = load_as_saved(stores, "drifting"), mtl.load(stores / "timed.zarr")
    assert (fit.drift[["unit", "shared"]] > 0).all()
    assert fit.effects("day").index[-1] == pd.Timestamp("2020-01-20")
    fresh = mtl.fit(stores / "rows.zarr", saved.formula, time="day")
    pd.testing.assert_frame_equal(mtl.fuse(saved).coef_table(), fresh.coef_table())


@pytest.mark.parametrize("stores", range(2, FORMAT_VERSION + 1), indirect=True)
def test_features_of_units_load(stores):
    table, saved = load_as_saved(stores, "described").feature_table(), stores / "features.csv"
    pd.testing.assert_frame_equal(table, pd.read_csv(saved), check_dtype=False)
