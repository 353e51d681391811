"""The disk cache saves compiles, and no state of it changes a result."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxel
from jaxel._runtime import disk_cache
from jaxel._runtime.executables import call_compiled, clear_executables
from tests.support import compute_mean_moments

X = np.arange(8.0)


def compute_masked_sines(x):
    return jnp.where(jnp.arange(len(x)) > x[1], jnp.sin(x), 0.0)


def call_from_disk():
    """Call a shared function as a new process would, and check its result."""
    clear_executables()
    actual = call_compiled(compute_masked_sines, (), X, is_shared=True)
    np.testing.assert_allclose(actual, np.sin(X) * (X > 1))


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXEL_CACHE_DIR", str(tmp_path))
    return tmp_path / "executables"


def test_a_second_call_loads_from_a_private_directory(directory, compilations):
    call_from_disk()
    call_from_disk()
    assert len(compilations) == 1
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "corrupt", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:-9] + b"x" * 9]
)
def test_a_corrupt_entry_is_replaced(directory, compilations, corrupt):
    call_from_disk()
    (path,) = directory.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    call_from_disk()
    call_from_disk()
    assert len(compilations) == 2


def test_an_entry_under_another_name_is_not_used(directory):
    call_from_disk()
    (first,) = directory.iterdir()
    call_compiled(_negate, (), X, is_shared=True)
    (second,) = set(directory.iterdir()) - {first}
    first.write_bytes(second.read_bytes())
    call_from_disk()


def _negate(x):
    return -x


def test_another_version_or_machine_has_its_own_entries(directory, compilations, monkeypatch):
    call_from_disk()
    monkeypatch.setattr(disk_cache, "describe_machine", lambda: "another")
    call_from_disk()
    assert len(compilations) == len(list(directory.iterdir())) == 2


def test_a_directory_that_cannot_be_created_or_written(directory, compilations, monkeypatch):
    directory.write_text("a file")
    call_from_disk()
    directory.unlink()
    call_from_disk()

    def refuse(*_, **__):
        raise PermissionError  # a mode of 0o500 would not stop the root user

    monkeypatch.setattr("tempfile.mkstemp", refuse)
    monkeypatch.setattr("pathlib.Path.touch", refuse)
    call_from_disk()
    assert len(compilations) == 2
    clear_executables()
    np.testing.assert_array_equal(call_compiled(_negate, (), X, is_shared=True), -X)


def test_a_directory_that_others_can_write_is_ignored(directory, compilations):
    call_from_disk()
    directory.chmod(0o777)
    call_from_disk()
    assert len(compilations) == 2


def test_the_cache_can_be_disabled(directory, monkeypatch):
    monkeypatch.setenv("JAXEL_DISABLE_CACHE", "1")
    call_from_disk()
    assert not directory.exists()


def test_the_least_recently_used_entries_are_evicted(directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 2500)
    for name in "ab":
        disk_cache.write_entry(name, bytes(1000))
    for path in directory.iterdir():
        os.utime(path, (0, 0))
    assert disk_cache.read_entry("a") == bytes(1000)
    disk_cache.write_entry("c", bytes(1000))
    assert [name for name in "abc" if disk_cache.read_entry(name)] == ["a", "c"]


def test_concurrent_writers_leave_a_whole_entry(directory):
    def write_and_read(index):
        disk_cache.write_entry("shared", bytes([index]) * 100_000)
        return disk_cache.read_entry("shared")

    with ThreadPoolExecutor(8) as pool:
        for content in pool.map(write_and_read, range(64)):
            assert content == content[:1] * 100_000


def test_jaxs_own_persistent_cache_does_not_supply_an_entry(directory):
    """XLA would serialise an executable from there without its machine code."""
    name = "jax_persistent_cache_min_compile_time_secs"
    original = jax.config.values[name]
    jax.config.update(name, 0)
    try:
        call_from_disk()
        next(directory.iterdir()).unlink()
        call_from_disk()
        call_from_disk()
    finally:
        jax.config.update(name, original)


def test_no_entry_holds_a_users_data_or_names(directory):
    def compute_confidential_moments(params, x):
        return compute_mean_moments({"t": params["confidential"]}, x * 1234.56789)

    x = np.random.default_rng(0).normal(size=30)
    clear_executables()
    jaxel.Model(compute_confidential_moments, x, {"confidential": 0.0}).fit()
    content = b"".join(path.read_bytes() for path in directory.iterdir())
    assert content
    for secret in (b"confidential", x[0].tobytes(), np.float64(1234.56789).tobytes(), b"1234.56"):
        assert secret not in content


@pytest.mark.slow
def test_processes_share_the_cache_and_leave_jaxs_settings(directory):
    script = (
        "import jax, jaxel; print(jaxel.models.mean([1.0, 2, 4, 9]).fit().conf_int().iloc[0, 1],"
        "jax.config.jax_compilation_cache_dir)"
    )
    env = {k: x for k, x in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}

    def run_process(_):
        return subprocess.check_output([sys.executable, "-c", script], env=env, text=True)

    with ThreadPoolExecutor(2) as pool:
        (output,) = set(pool.map(run_process, range(2)))
    entries = {path: path.stat().st_ino for path in directory.iterdir()}
    assert run_process(None) == output
    assert output.endswith(" None\n")
    assert entries
    assert entries == {path: path.stat().st_ino for path in directory.iterdir()}
