"""The time and peak memory of each stage of a fit."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_INTERVAL = 0.01  # seconds between looks at the memory


class Stages:
    """Seconds and peak resident bytes of this process, by stage. A repeated stage adds up.

    A stage's seconds leave out those of any that is measured within it.
    """

    def __init__(self) -> None:
        self.records: dict[str, dict[str, float]] = {}

    def _seconds(self) -> float:
        return sum(record["seconds"] for record in self.records.values())

    @contextmanager
    def measure(self, stage: str) -> Iterator[None]:
        process, over = psutil.Process(), threading.Event()
        record = self.records.setdefault(stage, {"seconds": 0.0, "peak_bytes": 0})

        def look() -> None:
            record["peak_bytes"] = max(record["peak_bytes"], process.memory_info().rss)

        def watch() -> None:
            while not over.wait(_INTERVAL):
                look()

        watcher, start = threading.Thread(target=watch, daemon=True), time.perf_counter()
        within = self._seconds()
        watcher.start()
        try:
            yield
        finally:
            record["seconds"] += time.perf_counter() - start - (self._seconds() - within)
            over.set()
            watcher.join()
            look()
