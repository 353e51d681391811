"""A hashable description of a trace, which is equal for traces that compute the same."""

import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

CUSTOM_DERIVATIVE_PRIMITIVES = ("custom_jvp_call", "custom_vjp_call")

# By `is_differentiated`. JAX reuses the traces of jitted functions, so each is described once.
_nested_structures: tuple[weakref.WeakKeyDictionary, ...] = (
    weakref.WeakKeyDictionary(),
    weakref.WeakKeyDictionary(),
)


def describe_structure(jaxpr: Jaxpr, is_differentiated: bool) -> Hashable:
    """The equations with numbered variables. The values of the outermost constants are left out."""
    numbers: dict[Var, int] = {}

    def describe_atom(atom: Var | Literal) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, get_bytes(atom.val)
        return atom.aval, numbers.setdefault(atom, len(numbers))

    inputs = tuple(map(describe_atom, [*jaxpr.constvars, *jaxpr.invars]))
    equations = tuple(
        (
            equation.primitive,
            equation.ctx,  # options such as jax_threefry_partitionable
            *map(describe_atom, [*equation.invars, *equation.outvars]),
            _describe_parameters(equation, is_differentiated),
        )
        for equation in jaxpr.eqns
    )
    return inputs, equations, tuple(map(describe_atom, jaxpr.outvars))


def get_bytes(array: Any) -> bytes:
    """The contents of an array, a scalar or a random key."""
    if jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array).tobytes()


def _describe_parameters(equation: JaxprEqn, is_differentiated: bool) -> Hashable:
    params = equation.params
    if equation.primitive.name not in CUSTOM_DERIVATIVE_PRIMITIVES:
        return tuple((key, _describe_value(x, is_differentiated)) for key, x in params.items())
    # The rule is a new Python object at each trace, so its own trace stands for it.
    function = _describe_value(params["call_jaxpr"], False)
    return (function, _describe_derivative(equation)) if is_differentiated else function


def _describe_derivative(equation: JaxprEqn) -> Hashable:
    types: list = [variable.aval for variable in equation.invars]
    varying = [
        index
        for index in range(equation.params["num_consts"], len(types))
        if jnp.issubdtype(types[index].dtype, jnp.inexact)
    ]

    def pull_back(*args: jax.Array) -> tuple:
        def call(replacements: dict[int, jax.Array]) -> list[jax.Array]:
            operands = (replacements.get(index, arg) for index, arg in enumerate(args))
            params = equation.primitive.get_bind_params(equation.params)
            results = equation.primitive.bind(*operands, **params)
            return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]

        results, transpose = jax.vjp(call, {index: args[index] for index in varying})
        return results, transpose(results)

    try:
        return _describe_nested(jax.make_jaxpr(pull_back)(*types), False)
    except Exception:  # the model may never differentiate it; this trace then equals no other
        return object()


def _describe_value(value: object, is_differentiated: bool) -> Hashable:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        structures = _nested_structures[is_differentiated]
        if value not in structures:
            structures[value] = _describe_nested(value, is_differentiated)
        return structures[value]
    if isinstance(value, tuple):
        return tuple(_describe_value(entry, is_differentiated) for entry in value)
    return value


def _describe_nested(closed: ClosedJaxpr, is_differentiated: bool) -> Hashable:
    constants = tuple(map(get_bytes, closed.consts))
    return describe_structure(closed.jaxpr, is_differentiated), constants
