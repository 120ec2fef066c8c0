"""The progress of work whose steps are uneven, and often not known in number."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeAlias

from mtl_stream.errors import MtlError

StepProgress: TypeAlias = Callable[[int, int | None], object]  # (done, total)

_LONGEST_SILENCE = 1.0  # seconds. One step on a million units can take many


def check_progress(progress: object) -> None:
    if progress is not None and not callable(progress):
        raise MtlError(f"Progress goes to a function of (done, total), not to {progress!r}.")


@contextmanager
def counting(
    progress: StepProgress | None, total: int | None = None
) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. `progress` ends with (done, done).

    During a long step another thread repeats the last call. What `progress` raises there stops the
    work when that step ends.
    """
    if progress is None:
        yield lambda: None
        return
    done, over, one_at_a_time = 0, threading.Event(), threading.Lock()

    def report() -> None:
        with one_at_a_time:
            progress(done, total)

    def repeat() -> None:
        while not over.wait(_LONGEST_SILENCE):
            report()

    def advance() -> None:
        nonlocal done
        if repeating.done():
            repeating.result()
        done += 1
        report()

    report()
    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield advance
        finally:
            over.set()
    repeating.result()
    if total is None:
        progress(done, done)
