"""Checks that need two devices, which must be configured before JAX initialises its backend."""

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxel

# One shape on each side of dispatch.MAX_VECTORISED_SIZE.
SHAPES = [(30, 2), (60, 7)]


def build_batch(shape):
    """Return `g` and `counts` for four problems, of which the last is infeasible."""
    rng = np.random.default_rng(0)
    g = rng.normal(size=(4, *shape)) + np.array([0, 0, 0, 9])[:, None, None]
    return g, rng.integers(0, 4, (4, shape[0])).astype(float)


def shard_first_axis(arrays):
    mesh = Mesh(jax.devices("cpu"), ("batch",), axis_types=(AxisType.Explicit,))
    return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("batch")))


def assert_trees_close(actual, expected):
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*leaves, rtol=1e-10)


def check_shard_map():
    g, _ = build_batch(SHAPES[0])
    function = jax.vmap(jax.value_and_grad(jaxel.log_ratio))
    mesh, spec = Mesh(jax.devices("cpu"), ("batch",)), PartitionSpec("batch")
    sharded_function = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
    assert_trees_close(jax.jit(sharded_function)(g), function(g))


def check_sharded_rows_are_rejected():
    with np.testing.assert_raises_regex(TypeError, "explicit mesh axis"):
        jaxel.log_ratio(shard_first_axis(np.ones(SHAPES[0])))


def check_explicit_batch(function, *arrays):
    actual = jax.jit(function)(*shard_first_axis(arrays))
    assert_trees_close(actual, jax.jit(function)(*arrays))
    assert not any(leaf.is_fully_replicated for leaf in jax.tree.leaves(actual))


def compute_multiplier(g, counts):
    solution = jaxel.solve(g, counts)
    return solution.multiplier[0], solution


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    check_shard_map()
    check_sharded_rows_are_rejected()
    for shape in SHAPES:
        g, counts = build_batch(shape)
        check_explicit_batch(jax.vmap(jax.value_and_grad(jaxel.log_ratio)), g)
        differentiate_solution = jax.grad(compute_multiplier, (0, 1), has_aux=True)
        check_explicit_batch(jax.vmap(differentiate_solution), g, counts)
    check_explicit_batch(jax.vmap(jaxel.hull_position), g, counts)
    # Only the counts are batched, and only the outer of two batch axes is sharded.
    bootstrap = jax.vmap(jax.vmap(lambda counts: jaxel.log_ratio(g[0], counts)))
    check_explicit_batch(bootstrap, counts.reshape(2, 2, -1))


if __name__ == "__main__":
    main()
