"""The cores and the memory that this process may use."""

import contextlib
import math
import os
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUPS / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def memory_limit() -> tuple[int, str]:
    """Return the bytes, and whose limit that is: the `machine`'s or the `container`'s."""
    installed = psutil.virtual_memory().total
    allowed = min(cgroup_limits(), default=installed)
    if allowed < installed:
        return allowed, "container"
    return installed, "machine"


def memory_in_use() -> int:
    """Return the bytes that this process holds, without mapped files, which the system can take back."""
    usage = psutil.Process().memory_info()
    return usage.rss - getattr(usage, "shared", 0)


def cgroup_limits(membership: Path = Path("/proc/self/cgroup"), mount: Path = _CGROUPS) -> list[int]:
    """Return the memory limits of this process's control group and its ancestors, under either version of cgroups."""
    if not membership.is_file():
        return []
    limits = []
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            folder, name = mount, "memory.max"
        elif "memory" in controllers.split(","):
            folder, name = mount / "memory", "memory.limit_in_bytes"
        else:
            continue
        relative = Path(group.lstrip("/"))
        for ancestor in (relative, *relative.parents):
            file = folder / ancestor / name
            if file.is_file() and file.read_text().strip().isdigit():
                limits.append(int(file.read_text()))
    return limits
