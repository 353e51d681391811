import gc
import os
from pathlib import Path

import jax
import matplotlib
import pytest

matplotlib.use("agg")

# Most of the suite's time goes to compiling, so the workers, the processes that they start and
# later runs share both caches. A size limit makes JAX lock its cache while it writes.
CACHE_DIRECTORY = Path(__file__).parent.parent / ".jax_cache"
os.environ["JAXEL_CACHE_DIR"] = str(CACHE_DIRECTORY / "jaxel")
CACHE_OPTIONS = {
    "jax_compilation_cache_dir": str(CACHE_DIRECTORY / "jax"),
    "jax_compilation_cache_max_size": 2**31,
    "jax_persistent_cache_min_compile_time_secs": 0.1,
}
for name, value in CACHE_OPTIONS.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)

jax.config.update("jax_traceback_in_locations_limit", 0)  # source locations slow the lowering

# The other workers keep the cores busy.
XLA_FLAGS = ["--xla_cpu_parallel_codegen_split_count=1", os.environ.get("XLA_FLAGS", "")]
os.environ["XLA_FLAGS"] = " ".join(XLA_FLAGS).strip()
gc.set_threshold(100_000)  # the collector is slow to traverse JAX's caches


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Without LLVM's optimiser a model compiles in half the time, and most tests run it briefly."""
    plain = item.get_closest_marker("optimised") is None
    jax.config.update("jax_disable_most_optimizations", plain)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(plain)


@pytest.fixture
def compilations():
    """A list that grows by one at each XLA compilation."""
    seen = []

    def listen(event, _duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="module")
def _compiled_code():
    """Thousands of live executables would exhaust the process's memory maps, so release them."""
    yield
    jax.clear_caches()
