"""A model as a potential function, for NumPyro's `potential_fn=` or any other sampler."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxel._initialisation.modes import Explorer, find_modes
from jaxel._inputs.numpyro_model import TracedModel


class Potential(NamedTuple):
    """A posterior over unconstrained parameters.

    Attributes:
        potential_fn: minus the log density, of a dict like `init_params`; +inf outside the hull.
        init_params: a feasible point near the estimate.
        constrain: turns one such dict, or draws of them along leading axes, into the model's
            parameters and deterministic sites.
    """

    potential_fn: Callable[[Mapping[str, Array]], Array]
    init_params: dict[str, Array]
    constrain: Callable[[Mapping[str, Array]], dict[str, Array]]


def potential(model: Callable, *args: object, **kwargs: object) -> Potential:
    """The potential of `model(*args, **kwargs)`, and a feasible point to start from."""
    traced = TracedModel(model, args, kwargs)
    density, layout = traced.density, traced.layout
    origin, rng = np.zeros(layout.size), np.random.default_rng(0)
    mode = find_modes(Explorer(density), origin, rng, traced.description)[0]

    def flatten_params(params: Mapping[str, Array]) -> Array:
        return layout.flatten({name: jnp.asarray(params[name], float) for name in layout.shapes})

    return Potential(
        jax.jit(lambda params: -density.compute_log_density(flatten_params(params))[0]),
        jax.device_put(layout.unflatten(mode.position)),
        jax.jit(lambda params: traced.compute_values(flatten_params(params))),
    )
