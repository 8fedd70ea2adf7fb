"""Whether the kernel has killed a process for want of memory. Only Linux tells."""

import contextlib
import re
from pathlib import Path

_COUNT = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)


def oom_kills(root: Path = Path("/")) -> int:
    """So far, in this process's cgroup, or on the whole machine if the cgroup does not say."""
    for counter in (*_cgroup_counters(root), root / "proc/vmstat"):
        with contextlib.suppress(OSError):
            if match := _COUNT.search(counter.read_text()):
                return int(match[1])
    return 0


def _cgroup_counters(root: Path) -> list[Path]:
    counters, mount = [], root / "sys/fs/cgroup"
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if "memory" in controllers.split(","):
                counters.append(mount / "memory" / group.lstrip("/") / "memory.oom_control")
            elif not controllers:
                counters.append(mount / group.lstrip("/") / "memory.events")
    return counters
