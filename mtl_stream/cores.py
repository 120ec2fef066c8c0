"""How many of this machine's cores a fit uses, and work that is shared among them."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import dask
import dask.system

Sums: TypeAlias = tuple[Any, ...]  # of numbers and arrays

_LEAST_PRODUCTS = 1_000_000  # for a thread: about a millisecond, of which starting it is a tenth
_allowed: ContextVar[int | None] = ContextVar("threads", default=None)


def local_threads(threads: int | None) -> int:
    """Return how many tasks run at once on this machine."""
    return threads or dask.config.get("num_workers", None) or dask.system.CPU_COUNT


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """Set `allowed_threads` to the user's number, for work that is not a task of a pass."""
    token = _allowed.set(threads)
    try:
        yield
    finally:
        _allowed.reset(token)


def allowed_threads() -> int:
    return local_threads(_allowed.get())


def summed(work: Callable[[int, int], Sums], n_units: int, products: int) -> Sums:
    """Add up `work(start, stop)` over runs of the units, each of which takes so many `products`."""
    n_parts = n_units * products // _LEAST_PRODUCTS
    if n_parts < 2 or (n_parts := min(n_parts, allowed_threads())) < 2:
        return work(0, n_units)
    ends = [n_units * part // n_parts for part in range(n_parts + 1)]
    with ThreadPoolExecutor(n_parts, "mtl_stream") as pool:
        others = pool.map(work, ends[1:-1], ends[2:])
        return tuple(map(sum, zip(work(0, ends[1]), *others, strict=True)))
