"""How much memory is left, and the refusal of a step that needs more."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from mtl_stream.errors import LimitError

# Kept back for what no estimate counts: blocks in flight, compiling, and the allocator's slack.
_RESERVE = 200_000_000
_SLIGHT = 4_000_000  # a need this small is covered by the reserve, and not worth a system call
_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@cache
def _container_limit() -> float:
    """Return the lowest limit of this process's control group and those above it."""
    limits = [float("inf")]
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # versions 2 and 1
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(int((_GROUPS / controllers / folder / name).read_text()))
    return min(limits)


def free_memory() -> float:
    """Return the bytes that this process may still take, by the machine, container and ulimit."""
    process = psutil.Process()
    used = process.memory_info()
    room = [psutil.virtual_memory().available, _container_limit() - used.rss]
    for name, taken in (("RLIMIT_RSS", "rss"), ("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
        if hasattr(psutil, name) and (limit := process.rlimit(getattr(psutil, name))[0]) > 0:
            room.append(limit - getattr(used, taken))
    return max(min(room) - _RESERVE, 0)


def require_memory(needed: float, what: str, remedy: str, kind: type = LimitError) -> None:
    """Refuse `what`, before it allocates the bytes `needed`, if they are not free."""
    if needed > _SLIGHT and needed > (free := free_memory()):
        raise kind(
            f"{what} needs {needed / 1e9:,.2f} GB more memory, and {free / 1e9:,.2f} GB are free. "
            + remedy
        )
