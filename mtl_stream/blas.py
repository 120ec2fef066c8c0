"""A limit on the threads of the linear algebra library."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_lock, _limit, _holders = threading.Lock(), ExitStack(), 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Run many small products on one thread: on a busy machine, more only wait for each other.

    The setting is the whole process's, so the last of the threads that hold it puts it back.
    """
    from threadpoolctl import threadpool_limits

    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(threadpool_limits(1, "blas"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()
