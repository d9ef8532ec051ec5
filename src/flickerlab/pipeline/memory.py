"""The memory that this process may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil


def get_memory_limit(root: Path = Path("/")) -> int:
    """Return, in bytes, the minimum of the physical memory and the limits of this cgroup and its ancestors."""
    limits = [psutil.virtual_memory().total]
    for path in _list_limit_files(root):
        with suppress(OSError, ValueError):  # An unlimited cgroup holds "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _list_limit_files(root: Path) -> Iterator[Path]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controllers and "memory" not in controllers.split(","):
            continue
        # cgroup v2 has one unnamed hierarchy. A container may mount its own group as the root, which `parents` covers.
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        relative = PurePosixPath(group.lstrip("/"))
        yield from (root / "sys/fs/cgroup" / controllers / level / name for level in (relative, *relative.parents))
