"""Estimating equations with a prior and constraints, as a NumPyro model."""

from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro.distributions import Distribution, ImproperUniform, Normal
from numpyro.distributions.constraints import Constraint, real

from jaxel._inputs.factor import add_factor
from jaxel._inputs.moment_model import MomentModel
from jaxel._inputs.numpyro_model import is_real

type Prior = Distribution | Mapping[str, Distribution]


def define_numpyro_model(
    definition: MomentModel,
    constraints: Mapping[str, Constraint],
    prior: Prior | None,
    slacks: np.ndarray | None,
) -> Callable[[object], None]:
    """Return a NumPyro model that takes the data as its argument.

    `prior=None` is a flat prior, and `slacks` is as in `Model.trace_model`.
    """
    shapes = definition.layout.shapes
    prior = ImproperUniform(real, (), ()) if prior is None else prior
    priors = dict.fromkeys(shapes, prior) if isinstance(prior, Distribution) else prior
    require_names(priors, "prior", list(shapes))

    def model(data: object) -> None:
        params = {
            name: _sample_parameter(name, shape, priors[name], constraints.get(name))
            for name, shape in shapes.items()
        }
        if constraints:
            numpyro.factor("[constraints]", compute_constraint_penalty(constraints, params))
        g = definition.moments(params, data)
        if slacks is not None:
            shift = numpyro.sample("[slack]", Normal().expand([len(slacks)])) @ slacks
            g = jnp.reshape(g, (jnp.shape(g)[0], -1)) - shift
        add_factor("[moments]", g, definition.design, definition.criterion)

    return model


def compute_constraint_penalty(
    constraints: Mapping[str, Constraint], params: Mapping[str, Array]
) -> Array | float:
    """Return 0 if `params` satisfy every constraint, and otherwise −inf."""
    flags = [jnp.all(constraint(params[name])) for name, constraint in constraints.items()]
    return jnp.where(jnp.array(flags).all(), 0.0, -jnp.inf) if flags else 0.0


def is_proper(prior: Prior | None) -> bool:
    """Return whether no parameter has a flat prior."""
    priors = prior.values() if isinstance(prior, Mapping) else [prior]
    return not any(value is None or isinstance(value, ImproperUniform) for value in priors)


def require_names(
    values: Mapping[str, object], argument: str, expected: Sequence[str], is_complete: bool = True
) -> None:
    """Reject keys that are not in `expected` and, if `is_complete`, missing keys."""
    if not hasattr(values, "keys"):
        raise TypeError(
            f"{argument} must be a dict by parameter name, not {type(values).__name__}."
        )
    names = list(values.keys())
    if set(names) - set(expected) or (is_complete and set(expected) - set(names)):
        raise ValueError(f"{argument} names {names}, but the parameters are {list(expected)}.")


def _sample_parameter(
    name: str, shape: tuple[int, ...], prior: Distribution, constraint: Constraint | None
) -> Array:
    if not isinstance(prior, Distribution):
        raise TypeError(f"The prior of {name!r} must be a NumPyro distribution, not {prior!r}.")
    trailing_sizes = zip(prior.shape()[::-1], shape[::-1], strict=False)
    is_broadcastable = all(size in (1, expected) for size, expected in trailing_sizes)
    if len(prior.shape()) > len(shape) or not is_broadcastable:
        raise ValueError(f"{name!r} has shape {shape}, but its prior has shape {prior.shape()}.")
    prior = prior.expand(shape[: len(shape) - prior.event_dim])
    if constraint is None or not is_real(prior.support):
        return jnp.asarray(numpyro.sample(name, prior))
    # Sampling through the constraint's bijection mixes better than rejecting values outside it.
    value = numpyro.sample(name, ImproperUniform(constraint, (), shape))
    numpyro.factor(f"[prior of {name}]", prior.log_prob(value))
    return jnp.asarray(value)
