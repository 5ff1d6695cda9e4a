"""How many threads this process can keep busy."""

import math
import os
from pathlib import Path


def default_threads(root: Path = Path("/")) -> int:
    """One for each physical core that the process may use, within its CPU quota. `root` holds `proc` and `sys`.

    A second thread on a core only takes its cache. Threads past a quota use it up spinning, and then all are paused.
    """
    return max(1, int(min(_physical_cores(root), _quota(root))))


def _physical_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    cpus = root / "sys/devices/system/cpu"
    return len({_text(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)})


def _quota(root: Path) -> float:
    """In cores: the least limit on the process's control group and those above it, of either version."""
    limits = [math.inf]
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            match " ".join(_text(root / "sys/fs/cgroup" / controllers / folder / file) for file in files).split():
                case [quota, period] if quota.isdigit():
                    limits.append(int(quota) / int(period))
    return min(limits)


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
