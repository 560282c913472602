"""How much memory this process may have."""

from pathlib import Path

import psutil

_MOST_FOR_CHECKING = 2 * 10**9


def memory_limit() -> tuple[int, str]:
    """Bytes, and whose limit that is: the `machine`'s or the `container`'s."""
    limits = [(psutil.virtual_memory().total, "machine"), *((limit, "container") for limit in cgroup_limits())]
    return min(limits, key=lambda limit: limit[0])


def allowance() -> int:
    """The most that checking lets caches, buffers and batches hold together."""
    return min(_MOST_FOR_CHECKING, memory_limit()[0] // 8)


def cgroup_limits(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> list[int]:
    """The limits on this process's control group and its ancestors, under either version of cgroups."""
    limits = []
    for line in membership.read_text().splitlines() if membership.is_file() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        folder, name = (mount / "memory", "memory.limit_in_bytes") if controllers else (mount, "memory.max")
        relative = Path(group.lstrip("/"))
        for file in (folder / ancestor / name for ancestor in (relative, *relative.parents)):
            if file.is_file() and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return limits


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB" if size < 999.5 else f"{size:,.0f} TB"
