"""Trace a user's function, so that compiled code is reused exactly when it computes the same.

A cache keyed on the function would go stale when a global that it reads changes. So the function is
traced at every call. Its arrays become arguments, and the rest of the trace is the cache's key.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.tree_util import Partial, PyTreeDef

from jaxel._runtime.precision import require_float64
from jaxel._runtime.structure import describe_structure
from jaxel._runtime.traversal import iterate_equations
from jaxel._runtime.types import PyTree

# A `Partial` whose function is a hashable trace, and whose leaves are that trace's constants.
type TracedFunction = Callable[..., PyTree]


def trace_to_pytree(
    function: Callable, *examples: object, is_differentiated: bool = False
) -> TracedFunction:
    """Trace `function` now. The result computes the same, and can be passed to compiled code.

    With `is_differentiated`, two results are equal only if their custom derivatives are too.
    """
    closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
    # A NumPy constant is a view of the caller's array, which the caller may go on to change.
    with jax.core.eval_context():
        constants = [
            x if isinstance(x, jax.Array) else jax.device_put(np.array(x)) for x in closed.consts
        ]
    structure = describe_structure(closed.jaxpr, is_differentiated)
    # The caches keep the trace, so it must not keep the data.
    jaxpr = ClosedJaxpr(closed.jaxpr, [None] * len(constants)).jaxpr
    return Partial(_intern(jaxpr, structure, jax.tree.structure(shapes)), constants)


def get_jaxpr(traced: TracedFunction) -> Jaxpr:
    """The trace of a traced function. Its constants are the function's leaves, in order."""
    return get_program(traced).jaxpr


def get_output_types(traced: TracedFunction) -> PyTree:
    """The pytree that a traced function returns, with abstract arrays as its leaves."""
    program = get_program(traced)
    outputs = program.jaxpr.outvars[: program.outputs.num_leaves]
    return program.outputs.unflatten([variable.aval for variable in outputs])


def list_primitives(traced: TracedFunction) -> set[str]:
    """The names of the operations that a traced function uses, at any depth."""
    return {equation.primitive.name for equation in iterate_equations(get_jaxpr(traced))}


def select_first_output(traced: TracedFunction) -> TracedFunction:
    """Of a traced function that returns a tuple, the one that returns the first member."""
    program = get_program(traced)
    first = _intern(program.jaxpr, program.key[0], program.outputs.children()[0])
    return Partial(first, jax.tree.leaves(traced))


def get_program(traced: TracedFunction) -> "HashableJaxpr":
    """The trace without its constants."""
    return cast(Any, traced).func


class HashableJaxpr:
    """A trace as a function of its constants and arguments. Equal traces are one object."""

    def __init__(self, jaxpr: Jaxpr, structure: Hashable, outputs: PyTreeDef) -> None:
        self.jaxpr, self.outputs, self.key = jaxpr, outputs, (structure, outputs)

    def __call__(self, constants: list, *args: object) -> PyTree:
        require_float64()
        flat = jax.core.eval_jaxpr(self.jaxpr, constants, *jax.tree.leaves(args))
        # A literal output is a NumPy scalar, which algorithms would take for a call from the host.
        return self.outputs.unflatten(map(jnp.asarray, flat[: self.outputs.num_leaves]))

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __reduce__(self) -> tuple:
        """Pickle the function and its reverse-mode derivative as StableHLO, with no Python code."""

        def call_flat(constants: list, args: list) -> list:
            return jax.tree.leaves(self(jax.lax.stop_gradient(constants), *args))

        types = [
            [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in cast(Any, variables)]
            for variables in (self.jaxpr.constvars, self.jaxpr.invars)
        ]
        exported = jax.export.export(jax.jit(call_flat))(*types)
        return ExportedFunction, (bytes(exported.serialize(vjp_order=1)), self.outputs)


@dataclasses.dataclass(frozen=True, repr=False)
class ExportedFunction:
    """What a `HashableJaxpr` unpickles as."""

    content: bytes
    outputs: PyTreeDef

    def __call__(self, constants: list, *args: object) -> PyTree:
        """Call it as the `HashableJaxpr` is called."""
        exported = jax.export.deserialize(bytearray(self.content))
        return self.outputs.unflatten(exported.call(constants, jax.tree.leaves(args)))


_programs: weakref.WeakValueDictionary[Hashable, HashableJaxpr] = weakref.WeakValueDictionary()


def _intern(jaxpr: Jaxpr, structure: Hashable, outputs: PyTreeDef) -> HashableJaxpr:
    return _programs.setdefault((structure, outputs), HashableJaxpr(jaxpr, structure, outputs))
