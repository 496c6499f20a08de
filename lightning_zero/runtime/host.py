"""What the host, or the container on it, leaves to this process."""

import ctypes
import os
import socket
from collections.abc import Iterator
from pathlib import Path

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")


def identity() -> str:
    """The same for processes that share a kernel and a host name."""
    return f"{socket.gethostname()} {(_PROC / 'sys/kernel/random/boot_id').read_text().strip()}"


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and its ancestors, in either version's layout."""
    for line in (_PROC / "self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, own = _CGROUPS / controllers, Path(path.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []


def available_memory() -> int:
    """Bytes that can still be taken without swapping or meeting a container's limit."""
    info = _words(_PROC / "meminfo")
    available = [int(info[info.index("MemAvailable:") + 1]) * 1024]
    for group in _control_groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0] != "max":
            used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
            stat = _words(group / "memory.stat")
            file_cache = sum(int(stat[stat.index(key) + 1]) for key in ("active_file", "inactive_file") if key in stat)
            available.append(int(limit[0]) - int(used[0]) + file_cache)
    return min(available)


def return_freed_memory() -> None:
    """glibc keeps what was freed between live blocks, which can add up to the size of the whole model."""
    ctypes.CDLL(None).malloc_trim(0)


def resident_memory() -> int:
    status = _words(_PROC / "self/status")
    return int(status[status.index("VmRSS:") + 1]) * 1024


def usable_cores(ranks_on_host: int) -> int:
    """This rank's share of the cores. `OMP_NUM_THREADS` is no guide, since torchrun sets it to 1."""
    shared = [os.cpu_count() or 1]
    for group in _control_groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0] not in ("max", "-1"):
            shared.append(int(quota[0]) // int(quota[1]))
    return max(1, min(len(os.sched_getaffinity(0)), min(shared) // ranks_on_host))
