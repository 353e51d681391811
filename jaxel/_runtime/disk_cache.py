"""Executables that contain no user's code or data, kept on disk between processes.

Loading an executable runs it, so the directory must be private. Every fault of the cache is a miss.
"""

import contextlib
import functools
import hashlib
import os
import platform
import stat
import tempfile
from pathlib import Path

import jax
import jaxlib
import platformdirs

from jaxel._version import compute_source_digest

DIRECTORY_VARIABLE = "JAXEL_CACHE_DIR"
DISABLING_VARIABLE = "JAXEL_DISABLE_CACHE"
MAX_CACHE_BYTES = 2**28
SUFFIX = ".jaxel"
CHECKSUM_SIZE = hashlib.sha256().digest_size


def read_entry(description: str) -> bytes | None:
    """The bytes stored under this description on this kind of machine, if they are intact."""
    with contextlib.suppress(OSError):
        if (path := _get_entry_path(description)) is not None:
            content = path.read_bytes()
            if content[:CHECKSUM_SIZE] == _compute_checksum(path, content[CHECKSUM_SIZE:]):
                with contextlib.suppress(OSError):
                    path.touch()  # eviction removes the least recently used first
                return content[CHECKSUM_SIZE:]
    return None


def write_entry(description: str, content: bytes) -> None:
    """Store the bytes atomically, and evict old entries past `MAX_CACHE_BYTES`."""
    with contextlib.suppress(OSError):
        if (path := _get_entry_path(description)) is not None:
            # A temporary file that a killed process leaves has the suffix too, and so is evicted.
            descriptor, temporary_path = tempfile.mkstemp(SUFFIX, dir=path.parent)
            with open(descriptor, "wb") as file:
                file.write(_compute_checksum(path, content) + content)
            os.replace(temporary_path, path)
            _evict_entries(path.parent)


def is_enabled() -> bool:
    """Whether the environment allows the cache."""
    return os.environ.get(DISABLING_VARIABLE, "0").lower() in ("", "0", "false")


def _get_entry_path(description: str) -> Path | None:
    if not is_enabled():
        return None
    root = os.environ.get(DIRECTORY_VARIABLE) or platformdirs.user_cache_dir("jaxel")
    directory = Path(root).expanduser() / "executables"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.name == "posix":
        info = directory.stat()
        if info.st_uid != os.geteuid() or info.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return None
    settings = [os.environ.get("XLA_FLAGS"), jax.config.values["jax_disable_most_optimizations"]]
    key = repr([describe_machine(), settings, description])
    return directory / (hashlib.sha256(key.encode()).hexdigest() + SUFFIX)


@functools.cache
def describe_machine() -> str:
    """The versions and the hardware. XLA generates code for this processor's instruction sets."""
    device, cpu_file = jax.local_devices()[0], Path("/proc/cpuinfo")
    if cpu_file.exists():
        lines = cpu_file.read_text().splitlines()
        processor = sorted({x for x in lines if x.startswith(("model name", "flags", "Features"))})
    else:
        processor = [platform.node(), platform.processor()]
    versions = [
        compute_source_digest(),
        jax.__version__,
        jaxlib.__version__,
        platform.python_version(),
    ]
    return repr([versions, processor, device.client.platform_version, device.device_kind])


def _compute_checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _evict_entries(directory: Path) -> None:
    entries = [(path.stat(), path) for path in directory.glob(f"*{SUFFIX}")]
    total_bytes = 0
    for info, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total_bytes += info.st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
