"""A job that would not fit is refused before it allocates."""

import numpy as np
import psutil
import pytest

import mtl_stream as mtl
from mtl_stream import memory
from tests.support.fitted import FORMULA, draw
from tests.support.memory import leave_free


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": 2e9}),
        ("0::/pods/job", {"pods/memory.max": 2e9, "pods/job/memory.max": "max"}),
        ("4:memory:/job\n3:cpu:/", {"memory/job/memory.limit_in_bytes": 2e9}),
        ("4:memory:/as/the/host/sees/it", {"memory/memory.limit_in_bytes": 2e9}),
    ],
)
def test_a_containers_limit_is_read(own, files, tmp_path, monkeypatch):
    for name, value in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value if isinstance(value, str) else int(value)}\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_container_limit", memory._container_limit.__wrapped__)
    assert memory._container_limit() == 2e9
    assert memory.free_memory() <= max(2e9 - psutil.Process().memory_info().rss, 0)


def test_summaries_that_fit_are_not_fused_if_the_fit_would_not(monkeypatch):
    summaries = mtl.summarize(draw(), FORMULA)
    leave_free(monkeypatch, 2 * summaries.nbytes)
    with pytest.raises(mtl.LimitError, match="A fit of 45 units with 4 columns"):
        mtl.fuse(summaries)


def test_a_failed_allocation_is_our_error(monkeypatch):
    monkeypatch.setattr("mtl_stream.api.fit_model", lambda *_: np.empty(1 << 60, np.uint8))
    with pytest.raises(mtl.LimitError, match="Memory ran out"):
        mtl.fit(draw(), FORMULA)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_wide_block_is_read_in_pieces(family, monkeypatch):
    rows = draw().assign(kind=lambda d: d.index % 7, y=lambda d: d.y.abs().round())
    formula = "y ~ factor(kind) * x + (1 | unit)"
    whole = mtl.fit(rows, formula, family=family, n_subgroups=1)
    monkeypatch.setattr("mtl_stream.streaming.rows._MOST_VALUES", 2000)
    pieces = mtl.fit(rows, formula, family=family, n_subgroups=1)
    np.testing.assert_allclose(pieces.beta, whole.beta, atol=1e-8)
