"""How many cores this process may keep busy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """The cores in the process's affinity mask, or its cgroup's CPU quota if that is less."""
    quotas = cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    # Rounded down: threads that overrun a quota get the whole process paused, its loop included.
    return max(1, int(min([os.process_cpu_count() or 1, *quotas])))


def cgroup_quotas(memberships: Path, root: Path) -> Iterator[float]:
    """The quotas, in cores, of the process's cgroup and of those above it."""
    with suppress(OSError):
        for line in memberships.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                mount, files = root, ["cpu.max"]
            elif "cpu" in controllers.split(","):  # Version 1.
                mount, files = root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            group = Path(path.lstrip("/"))
            for level in group, *group.parents:
                with suppress(OSError):
                    text = " ".join((mount / level / name).read_text() for name in files)
                    quota, period = text.split()
                    if quota.isdigit():  # No limit is "max" or -1.
                        yield int(quota) / int(period)
