"""What must not change a fit."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mtl_stream as mtl
from tests.support.dense import FORMULA, make_case

few = settings(max_examples=8)


def messy(seed):
    sizes = np.random.default_rng(seed).integers(1, 40, 90)
    return make_case(seed, sizes, n_subgroups=1 + seed % 3, gap=3.0).data


def numbers(fit):
    table = fit.coef_table()
    parts = [table.estimate, table.std_error, fit.psi, fit.sigma2, fit.unit_coefs, fit.membership]
    return np.concatenate([np.ravel(part) for part in parts])


@pytest.mark.parametrize("method", ["refined", "paper"])
@few
@given(seed=st.integers(0, 1000), chunk=st.integers(50, 900), threads=st.integers(1, 4))
def test_row_order_chunks_and_threads(method, seed, chunk, threads):
    data = messy(seed)
    shuffled = data.sample(frac=1, random_state=seed).reset_index(drop=True)
    chunked = shuffled.to_xarray().chunk(index=chunk)
    one = mtl.fit(data, FORMULA, method=method)
    other = mtl.fit(chunked, FORMULA, method=method, threads=threads)
    assert one.labels.equals(other.labels)
    np.testing.assert_allclose(numbers(one), numbers(other), rtol=0, atol=1e-9)


@pytest.mark.parametrize("column", ["y", "x1", "z"])
@few
@given(seed=st.integers(0, 1000))
def test_a_huge_offset_leaves_the_slopes(column, seed):
    data = messy(seed)
    plain = mtl.fit(data, FORMULA)
    shifted = mtl.fit(data.assign(**{column: data[column] + 1e8}), FORMULA)
    assert plain.labels.equals(shifted.labels)
    np.testing.assert_allclose(shifted.beta, plain.beta, rtol=0, atol=1e-6)
    np.testing.assert_allclose(shifted.alpha.z, plain.alpha.z, rtol=0, atol=1e-6)


@few
@given(seed=st.integers(0, 1000), powers=st.lists(st.integers(-8, 8), min_size=3, max_size=3))
def test_units_of_measurement(seed, powers):
    data, (y, x, z) = messy(seed), 10.0 ** np.array(powers)
    plain = mtl.fit(data, FORMULA)
    scaled = mtl.fit(data.assign(y=data.y * y, x1=data.x1 * x, z=data.z * z), FORMULA)
    assert plain.labels.equals(scaled.labels)
    np.testing.assert_allclose(scaled.alpha / [y, y / z], plain.alpha, rtol=1e-7)
    np.testing.assert_allclose(scaled.coef_table().p_value, plain.coef_table().p_value, atol=1e-7)


def test_every_run_gives_the_same_answer():
    summaries = mtl.summarize(messy(2), FORMULA)
    np.testing.assert_array_equal(numbers(mtl.fuse(summaries)), numbers(mtl.fuse(summaries)))


def test_another_split_needs_no_second_pass():
    data, formula = messy(1), "y ~ z + (1 + x2 | unit)"
    refitted = mtl.fuse(mtl.summarize(data, FORMULA), formula=formula)
    pd.testing.assert_frame_equal(refitted.coef_table(), mtl.fit(data, formula).coef_table())
