"""What this process may use of the machine, container limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from jaxinput.errors import ConfigError

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores that this process may run on, capped by any CPU quota and by $JAXINPUT_CORES."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if allowed := os.environ.get("JAXINPUT_CORES"):
        if not allowed.isdecimal():
            raise ConfigError(f"JAXINPUT_CORES={allowed!r} is not a number of cores.")
        cores = min(cores, int(allowed))
    for folder in _cgroups("cpu"):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return max(cores, 1)


def total_memory() -> int:
    """The bytes of the machine, or of a container's limit."""
    limits = [_numbers(each / "memory.max") or _numbers(each / "memory.limit_in_bytes") for each in _cgroups("memory")]
    return min([psutil.virtual_memory().total, *(limit[0] for limit in limits if limit)])


def available_memory() -> int:
    """The bytes that can still be taken without swapping or meeting a container's limit."""
    available = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        limit = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
        used = _numbers(folder / "memory.current") or _numbers(folder / "memory.usage_in_bytes")
        if limit:
            available = min(available, limit[0] - sum(used) + _reclaimable(folder))
    return max(available, 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, in version 1 and version 2 layouts."""
    for line in _text(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            for folder in (relative, *relative.parents):
                yield _CGROUP_ROOT / controllers / folder


def _reclaimable(folder: Path) -> int:
    """The page cache charged to a group, which the kernel gives up on demand."""
    stats = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
    return sum(int(stats.get(f"total_{key}", stats.get(key, 0))) for key in ("inactive_file", "active_file"))


def _numbers(path: Path) -> list[int]:
    """A control file's numbers; none if it is missing or says "no limit" ("max" or -1)."""
    words = _text(path).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
