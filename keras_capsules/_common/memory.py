"""How much memory this process could ever get."""

import contextlib
import math
import os
from pathlib import Path

# A container's memory limit, in cgroups v2 and v1.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_bytes() -> float:
    """Returns infinity where the system does not tell, as on Windows."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(ImportError):
        import resource

        # These are the limits that `ulimit -v` and `ulimit -d` set.
        limits += [resource.getrlimit(x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for name in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(each for each in limits if each > 0)


def memory_shortage(needed: float) -> str | None:
    """Returns None if `needed` bytes fit in memory, and otherwise a phrase for an error message."""
    if needed <= (total := total_bytes()):
        return None
    return f"at least {needed / 1e9:,.1f} GB of memory, and the limit here is {total / 1e9:,.1f} GB"
