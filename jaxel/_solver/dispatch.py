"""Run BFGS with a Newton fallback, and define how each platform batches the two under `vmap`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap

from jaxel._solver.bfgs import solve_bfgs
from jaxel._solver.dual import DualSolution, SolverOptions, Status, mask_zero_count_rows
from jaxel._solver.newton import solve_newton
from jaxel._solver.reductions import transpose_to_columns
from jaxel._solver.sharding import define_sharded_vmap

MAX_VECTORISED_SIZE = 400  # entries of g; up to it, scheduling overhead dominates a CPU iteration
VMAP_CHUNK_SIZE = 32  # the maximum number of such problems that a CPU solves at once

type _Solver = Callable[[Array, Array | None], DualSolution]
type _Fallback = Callable[[DualSolution, Array, Array | None], DualSolution]
type _BatchedSolution = tuple[DualSolution, DualSolution]  # values, and whether each is batched


def solve_dual(options: SolverOptions, g: Array, counts: Array | None) -> DualSolution:
    """Solve one problem. Under `vmap`, a CPU loops over the batch and a GPU vectorises it."""
    solve_vectorised = functools.partial(_solve_with_fallback, options, False)
    # In a loop, each problem stays in the CPU cache and runs only its own number of iterations.
    solve_on_cpu = sequential_vmap(solve_vectorised)
    if g.size <= MAX_VECTORISED_SIZE:
        solve_element = functools.partial(_solve_with_fallback, options, True)
        solve_on_cpu = _define_chunked_vmap(solve_vectorised, solve_element)

    def solve_on_platform(g: Array, counts: Array | None) -> DualSolution:
        return lax.platform_dependent(g, counts, cpu=solve_on_cpu, default=solve_vectorised)

    return define_sharded_vmap(solve_on_platform)(g, counts)


@jax.jit(static_argnums=(0, 1))
def _solve_with_fallback(
    options: SolverOptions, is_fallback_sequential: bool, g: Array, counts: Array | None
) -> DualSolution:
    columns = mask_zero_count_rows(counts, transpose_to_columns(g))
    contrast, rank_tolerance, method = options
    if method == "newton":
        return solve_newton(contrast, rank_tolerance, columns, counts, jnp.bool(True))
    bfgs_solution = solve_bfgs(contrast, rank_tolerance, columns, counts)
    if method == "bfgs":
        return bfgs_solution
    fallback: _Fallback = functools.partial(_run_fallback, options)
    if is_fallback_sequential:
        fallback = sequential_vmap(functools.partial(_run_unless_converged, fallback))
    return _run_unless_converged(fallback, bfgs_solution, columns, counts)


def _run_unless_converged(
    fallback: _Fallback, solution: DualSolution, columns: Array, counts: Array | None
) -> DualSolution:
    needs_fallback = _any_in_batch(solution.status != Status.CONVERGED)
    return lax.cond(needs_fallback, fallback, lambda same, *_: same, solution, columns, counts)


def _run_fallback(
    options: SolverOptions, bfgs_solution: DualSolution, columns: Array, counts: Array | None
) -> DualSolution:
    """Replace `bfgs_solution` with the result of Newton's method, unless it converged."""
    is_active = bfgs_solution.status != Status.CONVERGED
    solution = solve_newton(options.contrast, options.rank_tolerance, columns, counts, is_active)
    solution = solution._replace(iterations=bfgs_solution.iterations + solution.iterations)
    return jax.tree.map(functools.partial(jnp.where, is_active), solution, bfgs_solution)


def _define_chunked_vmap(solve_unbatched: _Solver, solve_element: _Solver) -> _Solver:
    """Give `solve_unbatched` a `vmap` rule: loop over equal chunks, vectorising `solve_element`."""
    solve = custom_vmap(solve_unbatched)

    @solve.def_vmap
    def solve_batch(size: int, is_batched: list, *args: Array | None) -> _BatchedSolution:
        chunk_count = max(-(-size // VMAP_CHUNK_SIZE), 1)
        chunk_size = -(-size // chunk_count)
        padded_size = chunk_count * chunk_size

        def split_chunks(array: Array, has_batch_axis: bool) -> Array:
            array = array if has_batch_axis else jnp.broadcast_to(array, (size, *array.shape))
            padded = jnp.concatenate([array, jnp.repeat(array[:1], padded_size - size, axis=0)])
            return padded.reshape(chunk_count, chunk_size, *array.shape[1:])

        # An outer `vmap` would enlarge the chunks, so it becomes a loop.
        @sequential_vmap
        def solve_chunks(*chunks: Array | None) -> DualSolution:
            return lax.map(lambda chunk: jax.vmap(solve_element)(*chunk), chunks)

        solutions = solve_chunks(*jax.tree.map(split_chunks, args, tuple(is_batched)))
        fields = (field.reshape(padded_size, *field.shape[2:])[:size] for field in solutions)
        return DualSolution(*fields), jax.tree.map(lambda _: True, solutions)

    return solve


@custom_vmap
def _any_in_batch(flag: Array) -> Array:
    """Return `flag`; under `vmap`, an unbatched `any`, so that `cond` does not become `select`."""
    return flag


@_any_in_batch.def_vmap
def _reduce_batch_flags(_size: int, _is_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_in_batch(flags.any()), False
