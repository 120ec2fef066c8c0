import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import public

# For the workers of `pytest -n` and other child processes, whose spare BLAS threads only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Seeded, and without a deadline: the first call of a kernel compiles it.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def climate():
    return public.climate()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two worker processes on loopback that start with no compiled kernel."""
    distributed = pytest.importorskip("distributed")
    cache = tmp_path_factory.mktemp("numba")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path_factory.mktemp("workers"),
        env={"NUMBA_CACHE_DIR": str(cache)},
    ) as running:
        yield running
    assert list(cache.rglob("kernels.add_rows*"))
