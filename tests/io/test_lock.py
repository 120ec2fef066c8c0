import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mtl_stream.errors import StoreError
from mtl_stream.io import lock
from mtl_stream.io.location import locate


def test_holders_take_turns_and_leave_nothing(tmp_path):
    (counter := tmp_path / "counter").write_text("0")

    def add_one(_):
        with lock.locked(locate(counter)):
            count = int(counter.read_text())
            time.sleep(0.001)
            counter.write_text(str(count + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(24)))
    assert counter.read_text() == "24"
    assert os.listdir(tmp_path) == ["counter"]


def test_a_holder_that_stalled_does_not_go_on(tmp_path, monkeypatch):
    with lock.locked(locate(tmp_path / "total")) as confirm:
        confirm()
        monkeypatch.setattr(lock, "LEASE_SECONDS", 0)
        with pytest.raises(StoreError, match="stalled"):
            confirm()
