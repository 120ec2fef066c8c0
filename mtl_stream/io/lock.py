"""A lock on a path, on any file system whose listings show a write at once, as S3's do.

A process writes a ticket in a folder beside the path, and then lists that folder. It holds the
lock if it sees no other ticket: of two at once, at least one sees the other. The holder keeps
rewriting its ticket, so that of a killed process grows old and is thrown away.
"""

import posixpath
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from mtl_stream.errors import StoreError
from mtl_stream.io.location import Location

LEASE_SECONDS = 20.0  # far above a slow request, and short for someone who starts again
_RENEWALS = 10  # in one lease, so that several may fail
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0  # seconds; doubling lets any number of rivals take turns


class _Ticket:
    def __init__(self, target: Location) -> None:
        parent, name = posixpath.split(target.path)
        self._target, self._folder = target, target.at(posixpath.join(parent, f".{name}.mtl-lock"))
        self._own, self._fs = self._folder / uuid.uuid4().hex, target.fs
        self._written = 0.0

    def _write(self) -> None:
        now = time.time()  # unlike the monotonic clock, it runs while the machine sleeps
        self._fs.pipe_file(self._own.path, b"\n")
        self._written = now

    def _is_live(self, other: str) -> bool:
        try:
            # Both times are by the file system's clock.
            age = self._fs.modified(self._own.path) - self._fs.modified(other)
            if age.total_seconds() <= LEASE_SECONDS:
                return True
            self._fs.rm_file(other)
        except FileNotFoundError:
            return True  # look again
        return False

    def take(self) -> bool:
        try:
            self._folder.make_folder()
            self._write()
        except (FileNotFoundError, FileExistsError):
            if self._fs.async_impl:  # there are no folders, so the bucket is missing
                raise
            return False  # the last holder was removing the folder
        return not any(map(self._is_live, self._folder.entries().keys() - {self._own.path}))

    def confirm(self) -> None:
        if time.time() - self._written > LEASE_SECONDS / 2:
            raise StoreError(
                f"This process stalled while it saved {self._target}, and another may have taken "
                "its turn. Run it again."
            )

    def renew_until(self, done: threading.Event) -> None:
        while not done.wait(LEASE_SECONDS / _RENEWALS):
            with suppress(Exception):  # `confirm` tells the holder
                self.confirm()
                self._write()

    def drop(self) -> None:
        with suppress(Exception):  # a ticket that stays behind expires
            self._fs.rm_file(self._own.path)
            self._folder.remove_if_empty()


@contextmanager
def locked(target: Location) -> Iterator[Callable[[], None]]:
    """Wait for the lock on `target`, and yield a function that raises if it may have been lost."""
    ticket, done, pause = _Ticket(target), threading.Event(), _FIRST_PAUSE
    renewing = threading.Thread(target=ticket.renew_until, args=[done], daemon=True)
    try:
        while not ticket.take():
            ticket.drop()
            time.sleep(random.SystemRandom().uniform(0, pause))  # rivals may share a seed
            pause = min(2 * pause, _LONGEST_PAUSE)
        renewing.start()
        yield ticket.confirm
    finally:
        done.set()
        if renewing.is_alive():
            renewing.join()
        ticket.drop()
