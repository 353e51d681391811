import errno
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxel
from jaxel import Status, kernels
from jaxel._sweep import checkpoint
from jaxel._sweep.workers import WorkerPool
from tests.support import REFERENCE

GRID = {"kind": ["a", "b"], "scale": [1.0, 2.0]}


def build_experiment(coefficients=(1.0, 2.0), offset=0.0, function=jax.numpy.sin):
    def run_experiment(key, kind, scale):
        x = function(jax.random.normal(key, (2,))) * np.array(coefficients) * scale + offset
        return {"x": x, "positive": x[0] > 0, "count": (x > 0).sum()}

    return run_experiment


def run_sweep(path, **options):
    defaults = {"experiment": build_experiment(), "grid": GRID, "replicates": 50, "progress": False}
    return jaxel.sweep(checkpoint=path, **defaults | options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new directory" / "study.nc"


@pytest.fixture
def round_sizes(monkeypatch):
    """A list that records the size of each round."""
    sizes, original = [], WorkerPool.run_range

    def record_size(self, start, stop):
        sizes.append(stop - start)
        return original(self, start, stop)

    monkeypatch.setattr(WorkerPool, "run_range", record_size)
    return sizes


def test_a_finished_run_is_extended_and_never_shortened(path, round_sizes):
    run_sweep(path)
    longer, shorter = run_sweep(path, replicates=80), run_sweep(path, replicates=10)
    assert sum(round_sizes) == 4 * 80
    xr.testing.assert_identical(longer, run_sweep(None, replicates=80))
    xr.testing.assert_identical(shorter, run_sweep(None, replicates=10))
    assert [x.dtype for x in shorter.values()] == [x.dtype for x in run_sweep(None).values()]
    stored = xr.load_dataset(path)
    assert stored.attrs["format_version"] == 2
    xr.testing.assert_equal(stored["x"], longer["x"])


def test_an_interrupt_saves_the_completed_replicates(path, monkeypatch):
    original = WorkerPool.run_range

    def interrupt_second_round(self, start, stop):
        if start:
            raise KeyboardInterrupt
        return original(self, start, stop)

    with monkeypatch.context() as patch:
        patch.setattr(WorkerPool, "run_range", interrupt_second_round)
        with pytest.raises(KeyboardInterrupt):
            run_sweep(path, replicates=5000, batch_size=1)
    assert 0 < xr.load_dataset(path)["n_completed"].sum() < 5000
    xr.testing.assert_allclose(
        run_sweep(path, replicates=5000), run_sweep(None, replicates=5000), rtol=1e-12
    )


@pytest.mark.parametrize(
    ("change", "message_pattern"),
    [
        ({"seed": 1}, "has the seed 0, not 1"),
        ({"grid": GRID | {"scale": [1.0, 2.5]}}, r"has the grid .*2\.0.*, not .*2\.5"),
        ({"experiment": build_experiment(coefficients=(1.0, 3.0))}, "another experiment"),
        ({"experiment": build_experiment(offset=1e-9)}, "another experiment"),
        ({"experiment": build_experiment(function=jax.numpy.cos)}, "another experiment"),
    ],
)
def test_another_sweep_is_rejected(path, change, message_pattern):
    run_sweep(path)
    content = path.read_bytes()
    with pytest.raises(ValueError, match=message_pattern):
        run_sweep(path, replicates=60, **change)
    assert path.read_bytes() == content
    run_sweep(path)


def test_each_criterion_is_another_experiment(path):
    def run_study(criterion):
        def run_experiment(key):
            return jaxel.log_ratio(jax.random.normal(key, (9,)), criterion=criterion)

        return run_sweep(path, experiment=run_experiment, grid=None)

    run_study(jaxel.CressieRead(0.5))
    with pytest.raises(ValueError, match="another experiment"):
        run_study(jaxel.CressieRead(0.6))


@pytest.mark.parametrize(
    ("corrupt_file", "message_pattern"),
    [
        (lambda path: path.write_text("notes"), "not a netCDF-4 file"),
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "damaged"),
        (lambda path: xr.Dataset({"x": 1}).to_netcdf(path), "not a sweep's checkpoint"),
        (
            lambda path: xr.load_dataset(path).assign_attrs(format_version=3).to_netcdf(path),
            "format version 3, which needs a newer",
        ),
    ],
)
def test_an_invalid_file_is_rejected_and_not_modified(path, corrupt_file, message_pattern):
    run_sweep(path)
    corrupt_file(path)
    content = path.read_bytes()
    with pytest.raises(ValueError, match=message_pattern):
        run_sweep(path)
    assert path.read_bytes() == content


def test_a_directory_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="is a directory"):
        run_sweep(tmp_path)


def test_a_full_disk_loses_neither_the_results_nor_the_old_file(path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_sweep(path)
    content = path.read_bytes()
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.warns(RuntimeWarning, match="could not be updated"):
        results = run_sweep(path, replicates=80)
    xr.testing.assert_identical(results, run_sweep(None, replicates=80))
    assert path.read_bytes() == content


def assert_rejected(path, message_pattern, **options):
    content = path.read_bytes()
    with pytest.raises(ValueError, match=message_pattern):
        run_sweep(path, **options)
    assert path.read_bytes() == content


def test_the_float_value_of_a_label_is_part_of_the_experiment(path):
    run_sweep(path, grid={"kind": ["a"], "scale": {"small": 0.1}})
    assert_rejected(path, "another experiment", grid={"kind": ["a"], "scale": {"small": 0.5}})


def test_the_random_number_implementation_is_part_of_the_experiment(path):
    run_sweep(path)
    with jax.threefry_partitionable(False):
        assert_rejected(path, "another experiment")


def test_a_callback_is_checked_by_recomputation(path):
    threshold = 0.5

    def run_experiment(key):
        result_type = jax.ShapeDtypeStruct((), bool)
        compare = lambda u: np.asarray(u) < threshold  # noqa: E731
        return jax.pure_callback(
            compare, result_type, jax.random.uniform(key), vmap_method="expand_dims"
        )

    options = {"experiment": run_experiment, "grid": None, "replicates": 2000}
    xr.testing.assert_identical(run_sweep(path, **options), run_sweep(path, **options))
    threshold = 0.503
    assert_rejected(path, "replicate .* of 'value' is stored as 0, and is now 1", **options)


def test_no_damaged_byte_changes_the_results(path):
    expected, rejection_count = run_sweep(path, replicates=200), 0
    content = path.read_bytes()
    start = content.index(expected["x"].values[0, 0, 0].tobytes())
    for offset in range(start, start + expected["x"].nbytes, 997):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        assert_rejected(path, "damaged", replicates=200)
        rejection_count += 1
    assert rejection_count > 10


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_file_keeps_its_mode(path, mode):
    run_sweep(path)
    path.chmod(mode)
    run_sweep(path, replicates=60)
    assert path.stat().st_mode & 0o777 == mode


def build_study(transform=lambda x: x, threshold=None):
    def run_experiment(key, kind, scale):
        x = transform(jax.random.normal(key) * scale)
        return {"x": x} if threshold is None else {"x": x, "is_large": x > threshold}

    return {"experiment": run_experiment, "replicates": 1000}


@pytest.fixture
def simulate_upgrade(monkeypatch):
    return lambda: monkeypatch.setattr(checkpoint, "describe_versions", lambda: "jaxel 9")


def test_an_upgrade_that_changes_only_rounding_resumes(path, simulate_upgrade, round_sizes):
    expected = run_sweep(path, **build_study())
    simulate_upgrade()
    round_sizes.clear()
    upgraded = build_study(lambda x: x * (1 + 1e-12))
    xr.testing.assert_identical(run_sweep(path, **upgraded), expected)
    assert 0 < sum(round_sizes) <= 4 * 18
    round_sizes.clear()
    xr.testing.assert_identical(run_sweep(path, **upgraded), expected)
    assert not round_sizes


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (build_study(), build_study(lambda x: 1.0001 * x)),
        (build_study(), build_study(lambda x: jnp.minimum(x, 5.0))),
        (build_study(), build_study(threshold=1.0)),
        (build_study(threshold=1.0), build_study(threshold=1.01)),
    ],
)
def test_an_upgrade_does_not_accept_another_experiment(path, simulate_upgrade, before, after):
    run_sweep(path, **before)
    simulate_upgrade()
    assert_rejected(path, "another experiment", **after)


def run_wilks(key, n, shift):
    return {"statistic": -2 * jaxel.log_ratio(jax.random.normal(key, (n,)) + shift)}


def test_a_version_1_file_resumes(tmp_path, round_sizes):
    source = REFERENCE / "checkpoint_v1.nc"
    path = shutil.copy(source, tmp_path / "study.nc")
    options = {"grid": {"n": [20, 50], "shift": [0.0, 0.1]}, "replicates": 60, "seed": 3}
    assert_rejected(
        path,
        "another experiment",
        **options,
        experiment=lambda key, n, shift: run_wilks(key, n, shift + 0.01),
    )
    round_sizes.clear()
    results = run_sweep(path, experiment=run_wilks, **options)
    assert sum(round_sizes) <= 4 * (18 + 20)
    np.testing.assert_array_equal(
        results["statistic"][..., :40], xr.load_dataset(source)["statistic"]
    )
    xr.testing.assert_allclose(
        results, run_sweep(None, experiment=run_wilks, **options), rtol=1e-10
    )
    assert xr.load_dataset(path).attrs["format_version"] == 2


def run_fit(key):
    """The experiment of checkpoint_v1_failures.nc, in which some fits fail or are infeasible."""
    x = jax.random.normal(key, (8, 2)) + jnp.array([0.0, 1.5])
    x = jnp.where(x > 3.5, jnp.nan, x)
    estimate = kernels.fit(lambda params, x: x - params["mean"], x, {"mean": 0.0})
    statistic = -2 * estimate.log_ratio
    return {"statistic": statistic, "rejected": statistic > 3.841, "status": estimate.status}


@pytest.mark.slow
def test_a_version_1_file_gains_its_statuses(tmp_path):
    path = shutil.copy(REFERENCE / "checkpoint_v1_failures.nc", tmp_path / "study.nc")
    stored = xr.load_dataset(path)
    assert set(stored["status"].values) == {Status.CONVERGED, Status.INFEASIBLE, Status.NOT_FINITE}
    options = {"experiment": run_fit, "grid": None, "replicates": 40}
    results, is_converged = run_sweep(path, **options), stored["status"].values == Status.CONVERGED
    np.testing.assert_array_equal(
        results["statistic"][is_converged], stored["statistic"][is_converged]
    )
    xr.testing.assert_allclose(results, run_sweep(None, **options), rtol=1e-9)
