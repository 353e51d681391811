"""The compiled calls behind an evaluation from the host, on a fixed number of positions each.

Two programs are compiled for a model: its padded terms, and their pullback. The solver between them
is shared by all models of about that size.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxel._density.log_density import ComponentFunction, LogDensity, combine_log_ratios
from jaxel._density.padding import BatchShape, choose_batch_shape
from jaxel._density.terms import LikelihoodTerm
from jaxel._runtime.arrays import AnyArray
from jaxel._runtime.executables import call_compiled
from jaxel._runtime.mapping import (
    join_chunks,
    map_prefix,
    pad_members,
    put_member,
    split_members,
    take_member,
)
from jaxel._runtime.threads import count_cores, map_in_threads
from jaxel._solver.dual import Method, Status
from jaxel._solver.solution import Solution

MAX_GROUPED_SIZE = 400  # entries of g; up to here, the solver is faster on a group of members
GROUP_SIZE = 16
# Of g, over a batch's members: the work that repays a thread, and what all threads hold at once.
MIN_ENTRIES_PER_THREAD, MAX_CONCURRENT_ENTRIES = 40_000, 2**25


class Chunk(NamedTuple):
    """The members of one call."""

    shape: BatchShape
    is_coarse: bool
    indices: np.ndarray  # in the whole batch
    positions: np.ndarray  # padded to the capacity

    @property
    def member_count(self) -> np.int32:
        """Of the positions that are not padding."""
        return np.int32(len(self.indices))


class TermBatch(NamedTuple):
    """A model at one position, or at several along a leading axis."""

    base_log_density: AnyArray
    terms: tuple[LikelihoodTerm, ...]
    base_gradient: AnyArray


class TermResult(NamedTuple):
    """What the shared solver returns. The last two are for coarse batches only."""

    log_ratio: Array
    status: Array
    solution: Solution | None = None
    row_gradient: Array | None = None


def map_chunks[T](
    run_chunk: Callable[[Chunk], T],
    density: LogDensity,
    positions: np.ndarray,
    is_active: np.ndarray | None,
    is_coarse: bool,
) -> T:
    """Run the active positions a chunk at a time, and join the results. The rest get zeros."""
    shape = choose_batch_shape(density.term_shapes, is_coarse)
    active_count = len(positions) if is_active is None else np.count_nonzero(is_active)
    thread_count = _count_threads(int(active_count), density.entry_count)
    chunks = split_members(len(positions), is_active, shape.capacity, thread_count)

    def run(indices: np.ndarray) -> T:
        members = pad_members(positions[indices], shape.capacity)
        return run_chunk(Chunk(shape, is_coarse, indices, members))

    results = map(run, chunks) if thread_count == 1 else map_in_threads(run, chunks, thread_count)
    return join_chunks(iter(results), chunks, len(positions))


def fetch_chunk(density: LogDensity, chunk: Chunk, needs_gradient: bool) -> TermBatch:
    """The terms as NumPy arrays, without padding."""
    batch = _compute_chunk(density, chunk, needs_gradient)
    batch = jax.tree.map(lambda array: np.asarray(array)[: len(chunk.indices)], batch)
    pairs = zip(batch.terms, density.term_shapes, strict=True)
    return batch._replace(terms=tuple(term.trim(*shape) for term, shape in pairs))


def solve_chunk(
    density: LogDensity, chunk: Chunk
) -> tuple[np.ndarray, np.ndarray, list[TermResult]]:
    """The log densities, the statuses and each term's results.

    Most members need only BFGS, so Newton's method is compiled when a member first needs it.
    """
    base, terms, _ = _compute_chunk(density, chunk, False)
    static, count = (chunk.is_coarse,), chunk.member_count
    results = [call_compiled(_solve_by_bfgs, static, term, count, is_shared=True) for term in terms]
    base, outcomes = np.asarray(base)[:count], []
    for index, term in enumerate(terms):
        statuses = np.asarray(results[index].status)[:count]
        if len(unsolved := np.flatnonzero((statuses != Status.CONVERGED) & (base != -np.inf))):
            selection = pad_members(unsolved, chunk.shape.capacity), np.int32(len(unsolved))
            results[index] = call_compiled(
                _solve_by_newton, static, term, results[index], *selection, is_shared=True
            )
            statuses = np.asarray(results[index].status)[:count]
        outcomes.append((np.asarray(results[index].log_ratio)[:count], statuses))
    return *combine_log_ratios(base, outcomes), results


def pull_back_chunk(
    density: LogDensity, chunk: Chunk, cotangents: Sequence[AnyArray], is_for_sums: bool
) -> Array:
    """The gradient of the rows' inner product with `cotangents`, plus the base log density.

    With `is_for_sums`, the rows are multiplied by their counts, and the base is left out.
    """
    operands = density.compute_components, np.bool_(is_for_sums)
    return call_compiled(
        map_prefix, (_pull_back,), operands, chunk.member_count, chunk.positions, cotangents
    )


def _count_threads(member_count: int, entry_count: int) -> int:
    if (useful_count := member_count * entry_count // MIN_ENTRIES_PER_THREAD) < 2:
        return 1
    memory_limit = max(MAX_CONCURRENT_ENTRIES // entry_count, 1)
    return min(useful_count, member_count, memory_limit, count_cores())


def _compute_chunk(density: LogDensity, chunk: Chunk, needs_gradient: bool) -> TermBatch:
    operands = density.compute_components, np.bool_(needs_gradient)
    return call_compiled(
        _compute_padded_terms,
        (chunk.shape.term_shapes,),
        operands,
        chunk.member_count,
        chunk.positions,
    )


def _compute_padded_terms(
    shapes: tuple, operands: tuple[ComponentFunction, Array], count: Array, positions: Array
) -> TermBatch:
    compute_components, needs_gradient = operands

    def compute_member(_: None, position: Array) -> TermBatch:
        base, terms, _values = compute_components(position)
        gradient = lax.cond(
            needs_gradient, jax.grad(lambda x: compute_components(x)[0]), jnp.zeros_like, position
        )
        return TermBatch(
            base,
            tuple(term.pad(*shape) for term, shape in zip(terms, shapes, strict=True)),
            gradient,
        )

    return map_prefix(compute_member, None, count, positions)


def _pull_back(
    operands: tuple[ComponentFunction, Array], position: Array, cotangents: Sequence[Array]
) -> Array:
    compute_components, is_for_sums = operands

    def compute_inner_product(position: Array) -> Array:
        base, terms, _ = compute_components(position)
        total = jnp.where(is_for_sums, 0.0, base)
        for term, cotangent in zip(terms, cotangents, strict=True):
            row_count, column_count = term.shape
            factors = jnp.where(is_for_sums, lax.stop_gradient(term.get_counts()), 1.0)[:, None]
            total += (term.get_rows() * (factors * cotangent[:row_count, :column_count])).sum()
        return total

    return jax.grad(compute_inner_product)(position)


def _solve_term(is_coarse: bool, method: Method, term: LikelihoodTerm) -> TermResult:
    if not is_coarse:
        return TermResult(*term.compute_log_ratio(method))

    def solve(rows: Array) -> tuple[Array, Solution]:
        solution = term.replace_rows(rows).compute_solution(method)
        return solution.log_ratio, solution

    row_gradient, solution = jax.grad(solve, has_aux=True)(term.get_rows())
    return TermResult(solution.log_ratio, solution.status, solution, row_gradient)


def _solve_by_bfgs(is_coarse: bool, terms: LikelihoodTerm, count: Array) -> TermResult:
    def solve(_: None, term: LikelihoodTerm) -> TermResult:
        return _solve_term(is_coarse, "bfgs", term)

    capacity = len(jax.tree.leaves(terms)[0])
    if is_coarse or np.prod(terms.shape) > MAX_GROUPED_SIZE or capacity < GROUP_SIZE:
        return map_prefix(solve, None, count, terms)
    groups = jax.tree.map(lambda x: x.reshape(-1, GROUP_SIZE, *x.shape[1:]), terms)
    group_count = (count + GROUP_SIZE - 1) // GROUP_SIZE
    return jax.tree.map(jnp.ravel, map_prefix(jax.vmap(solve), None, group_count, groups))


def _solve_by_newton(
    is_coarse: bool, terms: LikelihoodTerm, results: TermResult, indices: Array, count: Array
) -> TermResult:
    def solve(step: Array, results: TermResult) -> TermResult:
        term = take_member(terms, indices[step])
        return put_member(results, _solve_term(is_coarse, "newton", term), indices[step])

    return lax.fori_loop(jnp.int32(0), count, solve, results)
