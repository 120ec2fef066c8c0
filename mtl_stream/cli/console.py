"""What goes to stderr: notes, warnings and progress."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

PROGRAM = "mtl-stream"
_BAR_DELAY = 0.5  # seconds; quicker work shows no bar
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"
_COUNT_FORMAT = "{desc}: {n_fmt}{unit} [{elapsed}]"  # where the total is not known


def note(message: str) -> None:
    """Write one line, above any bar."""
    clear = "\r\x1b[J" if sys.stderr.isatty() else ""
    print(f"{clear}{PROGRAM}: {' '.join(message.splitlines())}", file=sys.stderr, flush=True)


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"warning: {message}")


@contextmanager
def progress(task: str, unit: str = "rows") -> Iterator[Callable[[int, int | None], None] | None]:
    """Yield the `progress` callback that draws a bar, or None if stderr is not a terminal.

    The bar is there only while its task is under way, so that tasks can take turns.
    """
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    bar = None

    def close() -> None:
        nonlocal bar
        if bar is not None:
            bar.close()
        bar = None

    def advance(done: int, total: int | None) -> None:
        nonlocal bar
        if bar is None:  # with miniters=0, a call that brings no news still moves the clock
            bar = tqdm(desc=task, unit=f" {unit}", leave=False, delay=_BAR_DELAY, miniters=0)
        bar.total, bar.bar_format = total, _BAR_FORMAT if total else _COUNT_FORMAT
        bar.unit_scale = (total or done) > 9999
        if done < bar.n:  # another pass has begun
            bar.reset()
        bar.update(done - bar.n)
        if done == total:
            close()

    try:
        yield advance
    finally:
        close()


@contextmanager
def announce_compiling() -> Iterator[None]:
    """Say so, once, if Numba has to compile: that happens only where its cache has no kernel."""
    from numba.core import event

    class Announcer(event.Listener):
        told = False

        def on_start(self, _: Any) -> None:
            if not self.told:
                self.told = True
                note("compiling for this machine; later runs skip this step")

        def on_end(self, _: Any) -> None:
            pass

    with event.install_listener("numba:compile", Announcer()):
        yield
