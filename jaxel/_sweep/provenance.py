"""Evaluate an experiment together with the status of the solves behind each output.

A comparison hides a failed solve: `NaN < 3.84` is False. So the trace is interpreted with a second
array for each value that depends on a tagged solve, which contains the maximum status among the
solves that each entry depends on.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxel._runtime.tracing import TracedFunction, get_jaxpr, get_output_types
from jaxel._runtime.traversal import get_call_body, iterate_equations
from jaxel._solver.dual import Status
from jaxel._solver.tagging import STATUS_TAG

ELEMENTWISE_PRIMITIVES = {
    *("abs", "add", "div", "max", "min", "mul", "neg", "sign", "sub", "clamp", "floor"),
    *("and", "not", "or", "xor", "eq", "ge", "gt", "le", "lt", "ne"),
    *("exp", "expm1", "integer_pow", "log", "log1p", "logistic", "pow", "sqrt", "square"),
    *("erf", "erfc", "igamma", "igammac", "convert_element_type", "copy", "name", "stop_gradient"),
}
REARRANGING_PRIMITIVES = {
    *("broadcast_in_dim", "reshape", "rev", "squeeze", "transpose"),
    *("concatenate", "slice", "split", "stack", "unstack"),
}
CONTROL_FLOW_PRIMITIVES = {"cond", "scan", "while"}


class Tracked(NamedTuple):
    """A value, and each entry's status. The status is None if the value depends on no solve."""

    value: Array
    status: Array | None = None


def evaluate_with_status(function: TracedFunction, *args: Array) -> dict[str, Tracked]:
    """Evaluate a traced function that returns a flat dict, and track the status of each output."""
    inputs = [Tracked(leaf) for leaf in jax.tree.leaves((function, args))]
    outputs = _interpret_jaxpr(get_jaxpr(function), inputs)
    return dict(zip(sorted(get_output_types(function)), outputs, strict=True))


def _interpret_jaxpr(jaxpr: Jaxpr, inputs: Sequence[Tracked]) -> list[Tracked]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read_atom(atom: Var | Literal) -> Tracked:
        return Tracked(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _apply_equation(equation, list(map(read_atom, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_atom, jaxpr.outvars))


def _call_body(body: ClosedJaxpr, operands: Sequence[Tracked]) -> list[Tracked]:
    return _interpret_jaxpr(body.jaxpr, [*map(Tracked, body.consts), *operands])


def _apply_equation(equation: JaxprEqn, operands: list[Tracked]) -> list[Tracked]:
    name = equation.primitive.name
    is_tracked = any(operand.status is not None for operand in operands)
    if _is_tag(equation):
        status = jnp.maximum(operands[0].value.astype(jnp.int8), _get_status(operands[0]))
        return [Tracked(operands[0].value, status)]
    has_tag = any(map(_contains_tag, jaxprs_in_params(equation.params)))
    if has_tag and name == "scan":
        return _apply_scan(equation, operands)
    if has_tag and name == "cond":
        return _apply_cond(equation, operands)
    if has_tag and name == "while" and not equation.params["cond_jaxpr"].out_avals[0].shape:
        return _apply_while(equation, operands)
    if name == "jit" and equation.params["name"] == "nan_to_num":  # it handles a failure
        return list(
            map(Tracked, _bind_primitive(equation, [operand.value for operand in operands]))
        )
    if name in ("jit", "remat2", "custom_jvp_call", "custom_vjp_call") and (has_tag or is_tracked):
        body = get_call_body(equation)
        if body is not None and (has_tag or not _contains_control_flow(body.jaxpr)):
            return _call_body(body, operands)
    results = _bind_primitive(equation, [operand.value for operand in operands])
    if not is_tracked or _tests_for_nan(equation):
        return list(map(Tracked, results))
    statuses = _propagate_status(equation, operands, len(results))
    return list(map(_broadcast_status, results, statuses))


def _bind_primitive(equation: JaxprEqn, values: list) -> list:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*values, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _propagate_status(equation: JaxprEqn, operands: list[Tracked], count: int) -> list[Array]:
    """Propagate elementwise if the primitive allows; otherwise use the operands' maximum status."""
    name = equation.primitive.name
    statuses = [operand.status for operand in operands if operand.status is not None]
    if name == "select_n":
        condition_status, *case_statuses = map(_get_status, operands)
        return [jnp.maximum(condition_status, lax.select_n(operands[0].value, *case_statuses))]
    if name in REARRANGING_PRIMITIVES:
        return _bind_primitive(equation, [_get_status(operand) for operand in operands])
    if name.startswith(("reduce_", "arg")) and "axes" in equation.params:
        return [statuses[0].max(equation.params["axes"], initial=0)]
    if name not in ELEMENTWISE_PRIMITIVES:
        statuses = [status.max(initial=0) for status in statuses]
    return [functools.reduce(jnp.maximum, statuses)] * count


def _broadcast_status(value: Array, status: Array) -> Tracked:
    """Broadcast `status`, and clear INFEASIBLE where a float `value` is finite and non-zero.

    An infeasible solve returns only infinities, NaN and zeros, so any other value has handled it.
    """
    status = jnp.broadcast_to(status, jnp.shape(value))
    if jnp.issubdtype(jax.typeof(value).dtype, jnp.floating):
        is_handled = (status == Status.INFEASIBLE) & jnp.isfinite(value) & (value != 0)
        status = jnp.where(is_handled, jnp.int8(Status.CONVERGED), status)
    return Tracked(value, status)


def _get_status(tracked: Tracked) -> Array:
    """Return the status, or CONVERGED for each entry if the value depends on no solve."""
    if tracked.status is not None:
        return tracked.status
    return jnp.zeros(jnp.shape(tracked.value), jnp.int8)


def _fill_status(tracked: Tracked) -> Tracked:
    return Tracked(tracked.value, _get_status(tracked))


def _merge_status(results: Sequence[Tracked], status: Array) -> list[Tracked]:
    return [_broadcast_status(x.value, jnp.maximum(_get_status(x), status)) for x in results]


def _apply_cond(equation: JaxprEqn, operands: list[Tracked]) -> list[Tracked]:
    def run_branch(body: ClosedJaxpr) -> list[Tracked]:
        return list(map(_fill_status, _call_body(body, operands[1:])))

    index, index_status = operands[0].value, _get_status(operands[0])
    branches = [functools.partial(run_branch, body) for body in equation.params["branches"]]
    return _merge_status(lax.switch(index, branches), index_status)


def _apply_scan(equation: JaxprEqn, operands: list[Tracked]) -> list[Tracked]:
    body = equation.params["jaxpr"]

    def count_unstacked(variables: Sequence, avals: Sequence) -> int:
        return sum(x.aval.ndim == aval.ndim for x, aval in zip(variables, avals, strict=True))

    # The operands are constants, carries and stacked inputs; the results, carries and stacks.
    carry_count = count_unstacked(equation.outvars, body.out_avals)
    carry_end = count_unstacked(equation.invars, body.in_avals)
    constants = operands[: carry_end - carry_count]
    initial = operands[carry_end - carry_count : carry_end]

    def run_step(carry: list[Tracked], inputs: list[Tracked]) -> tuple[list, list]:
        results = _call_body(body, [*constants, *carry, *inputs])
        return list(map(_fill_status, results[:carry_count])), results[carry_count:]

    options = {key: equation.params[key] for key in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(
        run_step, list(map(_fill_status, initial)), operands[carry_end:], **options
    )
    return [*carry, *stacked]


def _apply_while(equation: JaxprEqn, operands: list[Tracked]) -> list[Tracked]:
    params = equation.params
    body_start = params["cond_nconsts"]
    carry_start = params["cond_nconsts"] + params["body_nconsts"]

    def evaluate_condition(carry: Sequence[Tracked], status: Array) -> tuple[list, Array, Array]:
        (condition,) = _call_body(params["cond_jaxpr"], [*operands[:body_start], *carry])
        status = jnp.maximum(status, _get_status(condition))
        return list(map(_fill_status, carry)), condition.value, status

    def run_step(state: tuple[list, Array, Array]) -> tuple[list, Array, Array]:
        inputs = [*operands[body_start:carry_start], *state[0]]
        return evaluate_condition(_call_body(params["body_jaxpr"], inputs), state[2])

    initial = evaluate_condition(operands[carry_start:], jnp.int8(Status.CONVERGED))
    carry, _, status = lax.while_loop(lambda state: state[1], run_step, initial)
    return _merge_status(carry, status)


def _is_tag(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "name" and equation.params["name"] == STATUS_TAG


def _tests_for_nan(equation: JaxprEqn) -> bool:
    """Return whether this is `isnan` or `isfinite`, whose result is valid after a failed solve."""
    name = equation.primitive.name
    return name == "is_finite" or (
        name in ("eq", "ne") and equation.invars[0] is equation.invars[1]
    )


def _contains_tag(jaxpr: Jaxpr) -> bool:
    return any(map(_is_tag, iterate_equations(jaxpr)))


def _contains_control_flow(jaxpr: Jaxpr) -> bool:
    return any(
        equation.primitive.name in CONTROL_FLOW_PRIMITIVES for equation in iterate_equations(jaxpr)
    )
