"""The examples of Ghosh and Chaudhuri's paper and Grendár's slides, as inputs to `jaxel.sweep`."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxel._solve import log_ratio, solve
from jaxel._solver.criteria import Criterion
from jaxel._theory.expansions import Expansions, expansions

MAX_NODES = 7

# A distribution that satisfies Qin and Lawless's equations for no θ.
SUPPORT = np.array([-1.0, 0.0, 2.0, 4.0])
PROBABILITIES = np.array([0.1, 0.6, 0.2, 0.1])

# For each distribution: its sampler, and the paper's scale M as a function of n.
_ERROR_DISTRIBUTIONS = {
    "gaussian": (jax.random.normal, lambda n: math.sqrt(2 * math.log(n))),
    "laplace": (jax.random.laplace, math.log),
}


def biased_mean(
    key: Array, n: int, errors: str = "gaussian", bias: ArrayLike = 1.0
) -> dict[str, Any]:
    """One replicate of EL on h = errors + bias, with the predictions of Theorems 3.1 to 3.4.

    `observed` has the solution, `with_M` the `Expansions` with the paper's scale M, and `with_H`
    those with the extreme row's distance H substituted for M.
    """
    if errors not in _ERROR_DISTRIBUTIONS:
        raise ValueError(f"errors must be one of {list(_ERROR_DISTRIBUTIONS)}, not {errors!r}.")
    sample_errors, compute_scale = _ERROR_DISTRIBUTIONS[errors]
    xi = sample_errors(key, (n,))
    solution = solve(xi + bias)
    max_weight_index = solution.weights.argmax()
    observed = {
        "multiplier": solution.multiplier[0],
        "statistic": -2 * solution.log_ratio,
        "heaviest": max_weight_index,
        "largest_weight": solution.weights[max_weight_index],
        "second_weight": solution.weights.at[max_weight_index].set(0).max(),
        "smallest_weight": solution.weights.min(),
        "unbiased_weight": solve(xi).weights[max_weight_index],
    }

    def select_asymptotic(predictions: Expansions) -> dict[str, Array]:
        # A sweep counts NaN as a failure, and the finite_* fields are NaN where inapplicable.
        return {k: v for k, v in predictions._asdict().items() if not k.startswith("finite")}

    return {
        "status": solution.status,
        "M": compute_scale(n),
        "observed": observed,
        "with_M": select_asymptotic(expansions(xi + bias, scale=compute_scale(n))),
        "with_H": select_asymptotic(expansions(xi + bias)),
    }


def bivariate_normal(key: Array, n: int) -> Array:
    """The data of Figure 3: standard normal pairs with correlation ½."""
    return jax.random.multivariate_normal(key, jnp.zeros(2), jnp.array([[1, 0.5], [0.5, 1]]), (n,))


def triangle_counts(nodes: int = 7) -> np.ndarray:
    """The number of triangles in each graph on these labelled nodes; bit k of its index is edge k.

    >>> triangle_counts(3).tolist()
    [0, 0, 0, 0, 0, 0, 0, 1]
    """
    if nodes not in range(1, MAX_NODES + 1):
        raise ValueError(f"nodes must be from 1 to {MAX_NODES}: 8 nodes give 2²⁸ graphs.")
    edge_bits = {edge: 1 << k for k, edge in enumerate(itertools.combinations(range(nodes), 2))}
    graphs = np.arange(2 ** len(edge_bits), dtype=np.int32)
    triangles = np.zeros_like(graphs)
    for vertices in itertools.combinations(range(nodes), 3):
        edge_mask = sum(edge_bits[edge] for edge in itertools.combinations(vertices, 2))
        triangles += graphs & edge_mask == edge_mask
    return triangles


def qin_lawless(params: Mapping[str, Any], x: Any) -> Array:
    """The moments (X − θ, X² − 2θ² − 1), of the parameter "theta"."""
    return jnp.stack([x - params["theta"], x**2 - 2 * params["theta"] ** 2 - 1], axis=1)


def misspecified_counts(key: Array, n: int) -> Array:
    """The count of each point of `SUPPORT` in n draws with `PROBABILITIES`."""
    return jax.random.multinomial(key, float(n), PROBABILITIES)


def misspecified_log_ratios(thetas: Array, counts: Array, criterion: Criterion = "el") -> Array:
    """The log ratio of `qin_lawless` at each θ, for a sample with these counts on `SUPPORT`."""
    return lax.map(
        lambda theta: log_ratio(qin_lawless({"theta": theta}, SUPPORT), counts, criterion), thetas
    )
