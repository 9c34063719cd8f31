"""The CPU quota of a container. Python's own counts include all the CPUs of the host."""

import contextlib
import functools
import math
import sys
from pathlib import Path


@functools.cache
def get_cpu_quota(root: Path = Path("/")) -> int:
    """Return the minimum CPU limit of this process's Linux cgroup and of its ancestors."""
    quota = sys.maxsize
    for directory in _list_cgroup_directories(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                text = " ".join((directory / name).read_text() for name in names)
                allowed, period = map(int, text.split())
                if allowed > 0:
                    quota = min(quota, math.ceil(allowed / period))
    return quota


def _list_cgroup_directories(root: Path) -> list[Path]:
    directories = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
                cgroup = Path(path[1:])
                directories += [mount / ancestor for ancestor in (cgroup, *cgroup.parents)]
    return directories
