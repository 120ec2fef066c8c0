"""The limit on BLAS threads holds for as long as anyone needs it, and no longer."""

from threadpoolctl import threadpool_info, threadpool_limits

import mtl_stream as mtl
from mtl_stream.blas import one_blas_thread
from mtl_stream.fitting import heterogeneity
from tests.support.scenarios import Scenario, draw


def threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def test_limits_that_overlap_end_with_the_last():
    first, second = one_blas_thread(), one_blas_thread()
    with threadpool_limits(2, "blas"):
        before = threads()  # a library that was built without threads stays at one
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == before


def test_heterogeneity_runs_on_one_thread(monkeypatch):
    sample, seen, eliminate = draw(Scenario(30, 1, 20), 0), [], heterogeneity.eliminate
    monkeypatch.setattr(
        heterogeneity, "eliminate", lambda *a, **k: seen.append(threads()) or eliminate(*a, **k)
    )
    with threadpool_limits(2, "blas"):
        before = threads()
        mtl.heterogeneity(sample.data, sample.scenario.formula)
        assert (seen, threads()) == ([{1}], before)
