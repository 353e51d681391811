"""The memory that this process may use."""

import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller, which is "" in version 2: the files of the limit and the usage, and the prefix of
# the entries of memory.stat that include descendants.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
MEMORY_CHECK_THRESHOLD = 2**25  # bytes; a smaller request does not query the free memory


def get_free_bytes(device: "jax.Device | None" = None) -> int:
    """The free memory of an accelerator, or else of the host within this process's limits."""
    stats = device and device.platform != "cpu" and device.memory_stats()
    if stats and stats.get("bytes_limit"):
        return stats["bytes_limit"] - stats["bytes_in_use"]
    limits = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        limits += [*_read_cgroup_free_bytes(), *_read_rlimit_free_bytes()]
    return max(min(limits), 0)


def require_memory(
    byte_count: float, request: str, advice: str, device: "jax.Device | None" = None
) -> None:
    """Raise `MemoryError` if `byte_count` is not free. `request` is the message's subject."""
    if byte_count > MEMORY_CHECK_THRESHOLD and byte_count > (free_bytes := get_free_bytes(device)):
        raise MemoryError(
            f"{request} can take {byte_count / 2**30:,.2f} GiB, and {free_bytes / 2**30:,.2f} GiB "
            f"is free. {advice}"
        )


def _read_cgroup_free_bytes() -> Iterator[int]:
    """What each enclosing cgroup still allows. Containers and Slurm set limits this way."""
    lines = PROCESS_CGROUP_FILE.read_text().splitlines() if PROCESS_CGROUP_FILE.exists() else []
    for line in lines:
        _, controller, group = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = CGROUP_FILES[controller]
        relative_path = Path(group.lstrip("/"))
        for ancestor in (relative_path, *relative_path.parents):
            directory = CGROUP_ROOT / controller / ancestor
            try:
                limit = int((directory / limit_file).read_text())
                usage = int((directory / usage_file).read_text())
                stats = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # the level is not mounted here, or its limit is "max"
                continue
            # The usage includes the page cache, which the kernel reclaims on demand.
            cache = sum(
                int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive")
            )
            yield limit - usage + cache


def _read_rlimit_free_bytes() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` still allow."""
    process = psutil.Process()
    for resource, field in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            yield limit - getattr(process.memory_info(), field)
