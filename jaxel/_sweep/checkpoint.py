"""A sweep's progress, stored in one netCDF-4 file that is replaced atomically."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import shutil
import time
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxel._runtime.memory import require_memory
from jaxel._sweep.grid import Grid
from jaxel._sweep.results import ResultBuffer
from jaxel._version import __version__, compute_source_digest

if TYPE_CHECKING:
    import xarray as xr

FORMAT = "jaxel sweep checkpoint"
FORMAT_VERSION = 2
IDENTITY_ATTRS = ("seed", "grid", "experiment", "versions")
TRACING_LIBRARIES = ("jax", "jaxlib", "numpy", "numpyro")
MIN_WRITE_INTERVAL = 1.0  # seconds
WRITE_INTERVAL_FACTOR = 30  # the interval between writes, relative to the last write's duration
RETRY_INTERVAL = 60.0  # seconds after a failed write
DEFAULT_FILE_MODE, PRIVATE_FILE_MODE = 0o666, 0o600


class StoredResults(NamedTuple):
    """A checkpoint's results, and whether the installed library versions wrote them."""

    buffer: ResultBuffer
    is_current: bool


class Checkpoint:
    """The file of one sweep, identified by its seed, its grid and its experiment's digest."""

    def __init__(self, path: str | os.PathLike, seed: int, grid: Grid, digest: str) -> None:
        from filelock import FileLock

        self._path, self._grid = Path(path).expanduser().resolve(), grid
        self._lock = FileLock(f"{self._path}.lock")
        self._attrs = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "seed": str(seed),
            "grid": json.dumps(grid.labels),
            "experiment": digest,
            "versions": describe_versions(),
        }
        self._next_write_time, self._saved_count = 0.0, 0

    def open(self, empty: ResultBuffer) -> StoredResults | None:
        """Lock the file and return its contents, or create it from `empty` if it does not exist."""
        from filelock import Timeout

        if self._path.is_dir():
            raise self.build_error("is a directory, not a file")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise self.build_error("is in use by a sweep that is still running") from None
        if not self._path.exists() or not self._path.stat().st_size:
            self._write(empty)  # an unwritable path must raise before any replicate runs
            return None
        dataset = self._read()
        is_current = dataset.attrs["versions"] == self._attrs["versions"]
        if is_current and dataset.attrs["experiment"] != self._attrs["experiment"]:
            raise self.build_error(
                "is of another experiment: its code, data that it reads, or the value of a grid "
                "label has changed"
            )
        buffer = ResultBuffer.from_dataset(self._grid, dataset)
        if (stored := buffer.get_output_types()) != (expected := empty.get_output_types()):
            raise self.build_error(
                f"is of another experiment, with outputs {stored}, not {expected}"
            )
        # A file from other versions is rewritten at the next save, even with no new replicates.
        self._saved_count = buffer.completed.sum() if is_current else -1
        return StoredResults(buffer, is_current)

    def save(self, buffer: ResultBuffer, force: bool = False) -> None:
        """Write `buffer` if it has new replicates. `force` ignores the write interval."""
        if not self._lock.is_locked or buffer.completed.sum() <= self._saved_count:
            return
        if force or time.monotonic() >= self._next_write_time:
            try:
                self._write(buffer)
            except OSError as error:  # raising would lose the results that are still in memory
                self._next_write_time = time.monotonic() + RETRY_INTERVAL
                warnings.warn(
                    f"The checkpoint {self._path} could not be updated ({error}), and contains an "
                    "earlier state. Save the results yourself when the sweep returns.",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def close(self) -> None:
        """Release the file lock."""
        self._lock.release()

    def build_error(self, reason: str) -> ValueError:
        """Return the error that rejects this file for `reason`."""
        return ValueError(
            f"The checkpoint {self._path} {reason}. The file was not modified. "
            "Pass a different checkpoint path to start a new sweep."
        )

    def _read(self) -> "xr.Dataset":
        import xarray as xr

        advice = "Resume it on a machine with more memory."
        require_memory(self._path.stat().st_size, f"Reading the checkpoint {self._path}", advice)
        try:
            # Without masking, every NaN keeps the bits that the checksum covers.
            dataset = xr.load_dataset(self._path, engine="h5netcdf", mask_and_scale=False)
        except Exception as error:  # damaged HDF5 metadata raises errors of many types
            raise self.build_error(f"is damaged, or is not a netCDF-4 file ({error})") from error
        attrs = dataset.attrs
        if attrs.get("format") != FORMAT:
            raise self.build_error("is not a sweep's checkpoint")
        if (format_version := attrs.get("format_version")) not in (1, FORMAT_VERSION):
            raise self.build_error(
                f"has the format version {format_version}, which needs a newer jaxel"
            )
        is_complete = "n_completed" in dataset and attrs.keys() >= set(IDENTITY_ATTRS)
        if not is_complete or (
            format_version > 1 and attrs.get("checksum") != _compute_checksum(dataset)
        ):
            raise self.build_error("is damaged: its contents do not match its checksum")
        for name in ("seed", "grid"):
            if attrs[name] != self._attrs[name]:
                raise self.build_error(
                    f"has the {name} {attrs[name]:.300}, not {self._attrs[name]:.300}"
                )
        return dataset

    def _write(self, buffer: ResultBuffer) -> None:
        start_time = time.monotonic()
        dataset = buffer.to_dataset(self._grid).assign_attrs(self._attrs)
        dataset.attrs["checksum"] = _compute_checksum(dataset)
        temporary_path = Path(f"{self._path}.partial")
        temporary_path.unlink(missing_ok=True)
        try:
            # Through a Python file, a full disk is an ordinary OSError.
            with open(temporary_path, "x+b", opener=self._create_temporary_file) as file:
                dataset.to_netcdf(file, engine="h5netcdf")
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(self._path)
        finally:
            temporary_path.unlink(missing_ok=True)
        self._saved_count, end_time = buffer.completed.sum(), time.monotonic()
        # The initial write has no results, and its duration includes importing the libraries.
        seconds = end_time - start_time if self._saved_count else 0
        self._next_write_time = end_time + max(MIN_WRITE_INTERVAL, WRITE_INTERVAL_FACTOR * seconds)

    def _create_temporary_file(self, path: str, flags: int) -> int:
        """Create `path` with the checkpoint's owner, group and mode, never with wider access."""
        if not self._path.exists():
            return os.open(path, flags, DEFAULT_FILE_MODE)
        descriptor, stat = os.open(path, flags, PRIVATE_FILE_MODE), self._path.stat()
        for owner in ((-1, stat.st_gid), (stat.st_uid, -1)) if os.name == "posix" else ():
            with contextlib.suppress(OSError):  # only root may change a file's owner
                os.chown(path, *owner)
        with contextlib.suppress(OSError):  # some file systems have no modes
            shutil.copystat(self._path, path)
        return descriptor


@functools.cache
def describe_versions() -> str:
    """Describe all non-user code that can change a trace, including a digest of jaxel's source."""
    libraries = ", ".join(f"{name} {version(name)}" for name in TRACING_LIBRARIES)
    jaxel_version = f"{__version__}+{compute_source_digest()}"
    return f"jaxel {jaxel_version}, {libraries}, python {platform.python_version()}"


def _compute_checksum(dataset: "xr.Dataset") -> str:
    digest = hashlib.sha256(json.dumps([dataset.attrs[name] for name in IDENTITY_ATTRS]).encode())
    for name in sorted(map(str, dataset.data_vars)):
        values = dataset[name].values
        digest.update(json.dumps([name, values.dtype.name, values.shape]).encode())
        digest.update(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data)
    return digest.hexdigest()
