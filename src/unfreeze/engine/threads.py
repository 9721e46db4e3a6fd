"""How many threads the compiled engine uses."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from pathlib import Path

from unfreeze._util.errors import EngineError

_chosen: int | None = None


def set_threads(count: int | None) -> None:
    """Sets the number of threads for later calls in this process. None restores the default."""
    global _chosen
    if count is not None and (isinstance(count, bool) or not isinstance(count, int) or count < 1):
        raise EngineError(f"expected a positive number of threads or None, got {count!r}")
    _chosen = count


def get_threads() -> int:
    """The number that was set, or else `UNFREEZE_THREADS`, or else what the CPU affinity and cgroup limit allow."""
    return _chosen or _default()


@functools.cache
def _default() -> int:
    if setting := os.environ.get("UNFREEZE_THREADS"):
        if not (setting.isdecimal() and int(setting) > 0):
            raise EngineError(f"expected UNFREEZE_THREADS to be a positive integer, got {setting!r}")
        return int(setting)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cpus, *cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def cgroup_limits(membership: Path, root: Path) -> list[int]:
    """The CPU quota of each cgroup that this process is in, and of their parents, in both versions of the interface."""
    try:
        groups = [Path(line.split(":", 2)[-1].lstrip("/")) for line in membership.read_text().splitlines()]
    except OSError:
        return []
    limits = []
    for group in {folder for own in groups for folder in (own, *own.parents)}:
        for files in (
            [root / group / "cpu.max"],
            [root / "cpu" / group / f"cpu.cfs_{n}_us" for n in ("quota", "period")],
        ):
            with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0 and period > 0:
                    limits.append(math.ceil(quota / period))
    return limits


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_default.cache_clear)
