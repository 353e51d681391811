"""Evaluate a log density at a batch of positions: NumPy arrays on the host, or traced ones.

In traced code the model and the solver compile as one program. From the host they compile apart.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxel._density.chunks import (
    Chunk,
    TermBatch,
    fetch_chunk,
    map_chunks,
    pull_back_chunk,
    solve_chunk,
)
from jaxel._density.log_density import ComponentFunction, LogDensity
from jaxel._density.terms import LikelihoodTerm
from jaxel._runtime.arrays import AnyArray, is_on_host
from jaxel._runtime.mapping import map_members
from jaxel._runtime.types import PyTree
from jaxel._solver.solution import Solution

MAX_NUMPY_ENTRIES = 20_000  # of g; past it, reductions over rows are compiled with the model
FUSED_CAPACITY = 32
MAX_VALUE_CAPACITY, MAX_VALUE_ENTRIES = 4096, 2**20  # of the draws' named values in one call
MAX_VECTORISED_ENTRIES = 10**6  # of g; past it, traced code holds one member's rows at a time


class Evaluation(NamedTuple):
    """The log density at each position."""

    log_density: AnyArray
    status: AnyArray
    gradient: AnyArray | None = None


def compute_log_densities(
    density: LogDensity,
    positions: AnyArray,
    is_active: AnyArray | None = None,
) -> Evaluation:
    """The values alone."""
    if not is_on_host(positions):
        if is_active is None and density.entry_count <= MAX_VECTORISED_ENTRIES:
            return Evaluation(*jax.vmap(density.compute_log_density)(positions))
        return Evaluation(
            *map_members(LogDensity.compute_log_density, density, positions, is_active=is_active)
        )

    def evaluate_chunk(chunk: Chunk) -> Evaluation:
        return Evaluation(*solve_chunk(density, chunk)[:2])

    return map_chunks(evaluate_chunk, density, positions, is_active, density.is_coarse)


def compute_gradients(density: LogDensity, positions: AnyArray, is_active: AnyArray) -> Evaluation:
    """The values with their gradients, by reverse-mode differentiation of the model."""
    if not is_on_host(positions):
        return map_members(_compute_gradient, density, positions, is_active=is_active)

    def evaluate_chunk(chunk: Chunk) -> Evaluation:
        log_densities, statuses, results = solve_chunk(density, chunk)
        cotangents = [result.row_gradient for result in results]
        return Evaluation(
            log_densities, statuses, pull_back_chunk(density, chunk, cotangents, False)
        )

    return map_chunks(evaluate_chunk, density, positions, is_active, True)


def compute_solutions(density: LogDensity, positions: AnyArray) -> tuple[Solution, ...]:
    """Each term's solution at each position."""
    if not is_on_host(positions):
        return map_members(_compute_solutions, density, positions)

    def evaluate_chunk(chunk: Chunk) -> tuple[Solution, ...]:
        solutions = jax.device_get([result.solution for result in solve_chunk(density, chunk)[2]])
        return tuple(map(_remove_padding, solutions, density.term_shapes, chunk.shape.term_shapes))

    return map_chunks(evaluate_chunk, density, positions, None, True)


def map_terms[T](
    function: Callable[[PyTree, TermBatch], T],
    operand: object,
    density: LogDensity,
    positions: AnyArray,
    is_active: AnyArray | None = None,
) -> T:
    """Stack `function(operand, terms)` over the positions. It must allow a leading axis too.

    For a small model the host runs it in NumPy, which takes less time than any compile would.
    """
    if not is_on_host(positions) or density.entry_count > MAX_NUMPY_ENTRIES:
        operands = Partial(function), operand, density.compute_components
        return map_members(
            _apply_to_terms, operands, positions, is_active=is_active, capacity=FUSED_CAPACITY
        )

    def apply_to_chunk(chunk: Chunk) -> T:
        return function(operand, fetch_chunk(density, chunk, True))

    return map_chunks(apply_to_chunk, density, positions, is_active, density.is_coarse)


def compute_terms(density: LogDensity, position: np.ndarray) -> TermBatch:
    """The model at one position, as NumPy arrays."""
    batch = map_chunks(
        lambda chunk: fetch_chunk(density, chunk, False),
        density,
        position[None],
        None,
        density.is_coarse,
    )
    return jax.tree.map(lambda x: x[0], batch)


def compute_jacobians(
    density: LogDensity,
    positions: AnyArray,
    whiteners: AnyArray,
    weights: Sequence[AnyArray] | None,
    is_active: AnyArray | None,
) -> AnyArray:
    """The Jacobian of `whitener @ moment sums`, with axes (member, equation, coordinate).

    `weights` has a factor on each row of each term. Each row of a whitener is the cotangent of one
    reverse-mode pass. Whitening a finished Jacobian would square the data's condition number.
    """
    if not is_on_host(positions) or density.entry_count > MAX_NUMPY_ENTRIES:
        operands = density.compute_components, weights
        return map_members(
            _compute_jacobian, operands, positions, whiteners, is_active=is_active, capacity=1
        )
    members = np.arange(len(positions)).repeat(density.equation_count)
    whitener_rows = whiteners.reshape(len(members), density.equation_count)

    def pull_back_equations(chunk: Chunk) -> Array:
        cotangents = [np.zeros((chunk.shape.capacity, *shape)) for shape in chunk.shape.term_shapes]
        rows, start = whitener_rows[chunk.indices, None], 0
        for index, (row_count, column_count) in enumerate(density.term_shapes):
            block = rows[..., start : (start := start + column_count)]
            block = block if weights is None else block * weights[index][:, None]
            cotangents[index][: len(rows), :row_count, :column_count] = block
        return pull_back_chunk(density, chunk, cotangents, True)

    is_active = None if is_active is None else is_active[members]
    rows = map_chunks(pull_back_equations, density, positions[members], is_active, True)
    return rows.reshape(len(positions), -1, positions.shape[1])


def compute_values(
    density: LogDensity, positions: AnyArray, value_size: int
) -> dict[str, AnyArray]:
    """The named values, `value_size` numbers in all, at positions along any leading axes."""
    capacity = int(np.clip(MAX_VALUE_ENTRIES // max(value_size, 1), 1, MAX_VALUE_CAPACITY))
    flat = positions.reshape(-1, positions.shape[-1])
    values = map_members(_compute_values, density.compute_components, flat, capacity=capacity)
    return {name: x.reshape(positions.shape[:-1] + x.shape[1:]) for name, x in values.items()}


def reweight_terms(
    terms: Sequence[LikelihoodTerm], weights: Sequence[AnyArray] | None
) -> Sequence[LikelihoodTerm]:
    """Multiply each term's counts by its `weights`, if there are any."""
    return (
        terms
        if weights is None
        else [term.reweight(x) for term, x in zip(terms, weights, strict=True)]
    )


def _compute_gradient(density: LogDensity, position: Array) -> Evaluation:
    differentiate = jax.value_and_grad(density.compute_log_density, has_aux=True)
    (value, status), gradient = differentiate(position)
    return Evaluation(value, status, gradient)


def _compute_solutions(density: LogDensity, position: Array) -> tuple[Solution, ...]:
    return tuple(term.compute_solution() for term in density.compute_components(position).terms)


def _compute_values(compute_components: ComponentFunction, position: Array) -> dict[str, Array]:
    return compute_components(position).values


def _apply_to_terms(
    operands: tuple[Callable, object, ComponentFunction], position: Array
) -> PyTree:
    function, operand, compute_components = operands
    differentiate = jax.value_and_grad(lambda x: compute_components(x)[:2], has_aux=True)
    (base_log_density, terms), gradient = differentiate(position)
    return function(operand, TermBatch(base_log_density, terms, gradient))


def _compute_jacobian(
    operands: tuple[ComponentFunction, Sequence[Array] | None], position: Array, whitener: Array
) -> Array:
    compute_components, weights = operands

    def compute_sums(position: Array) -> Array:
        terms = reweight_terms(compute_components(position).terms, weights)
        return jnp.concatenate([jnp.zeros(0), *(term.compute_moment_sums() for term in terms)])

    _, pull_back = jax.vjp(compute_sums, position)
    return lax.map(lambda cotangent: pull_back(cotangent)[0], whitener)


def _remove_padding(
    solution: Solution, shape: tuple[int, int], padded_shape: tuple[int, int]
) -> Solution:
    weights: AnyArray = np.delete(solution.weights, slice(shape[0], padded_shape[0]), axis=1)
    return solution._replace(multiplier=solution.multiplier[:, : shape[1]], weights=weights)
