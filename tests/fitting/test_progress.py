"""The progress of the search."""

import threading

import pytest

import mtl_stream as mtl
from mtl_stream.fitting import progress
from tests.support.fitted import FORMULA, draw

ROWS = draw()


def check_steps(calls):
    done, totals = zip(*calls, strict=True)
    assert done[-1] > 5
    assert list(dict.fromkeys(done)) == list(range(done[-1] + 1))
    assert totals == (None,) * (len(calls) - 1) + (done[-1],)


@pytest.mark.parametrize("method", ["refined", "paper"])
def test_fuse_counts_its_steps(method):
    calls = []
    mtl.fuse(mtl.summarize(ROWS, FORMULA), method=method, progress=lambda *c: calls.append(c))
    check_steps(calls)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_fit_keeps_rows_and_steps_apart(family):
    rows, steps = [], []
    mtl.fit(
        ROWS if family == "gaussian" else ROWS.assign(y=ROWS["y"] > 0),
        FORMULA,
        family=family,
        progress=lambda *call: rows.append(call),
        search_progress=lambda *call: steps.append(call),
    )
    check_steps(steps)
    assert {total for _, total in rows} == {len(ROWS)}


def test_a_long_step_is_not_silent_and_can_be_stopped(monkeypatch):
    monkeypatch.setattr(progress, "_LONGEST_SILENCE", 0.001)
    heard, ours = threading.Event(), threading.current_thread()

    def stop(done, total):
        if threading.current_thread() is not ours:
            heard.set()
            raise InterruptedError(done, total)

    with pytest.raises(InterruptedError), progress.counting(stop):
        assert heard.wait(60)
