"""Work that is shared among this machine's cores."""

import dask
import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream import cores
from tests.support.scenarios import MESSY, draw


@pytest.mark.parametrize("threads", [1, 3, 200])
def test_every_unit_counts_once(threads):
    values = np.arange(100.0)
    with cores.using_threads(threads):
        total, parts = cores.summed(lambda a, b: (values[a:b].sum(), 1), 100, 10**6)
    assert (total, parts) == (4950, min(threads, 100))


def test_threads_change_no_estimate(monkeypatch):
    sample = draw(MESSY["ragged"], seed=1)
    summaries = mtl.summarize(sample.data, sample.scenario.formula)
    alone = mtl.fuse(summaries)
    monkeypatch.setattr(cores, "_LEAST_PRODUCTS", 1000)
    with dask.config.set(num_workers=3):
        shared = mtl.fuse(summaries)
    pd.testing.assert_frame_equal(shared.coef_table(), alone.coef_table(), rtol=1e-7)
    pd.testing.assert_frame_equal(shared.unit_coefs, alone.unit_coefs, rtol=1e-7)


def test_a_fit_on_one_thread_starts_no_other(monkeypatch):
    sample = draw(MESSY["ragged"], seed=1)
    monkeypatch.setattr(cores, "_LEAST_PRODUCTS", 1000)
    sizes, pool = set(), cores.ThreadPoolExecutor
    monkeypatch.setattr(cores, "ThreadPoolExecutor", lambda n, name: sizes.add(n) or pool(n))
    with dask.config.set(num_workers=3):
        mtl.fit(sample.data, sample.scenario.formula, threads=1)
    assert not sizes
