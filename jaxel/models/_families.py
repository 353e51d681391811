"""The links and variance functions of generalised linear models."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit, ndtr, ndtri, xlogy

# Outside these ranges of the predictor, a probability or its complement underflows and the score
# is 0/0.
PROBIT_PREDICTOR_RANGE = (-20, 20)
CLOGLOG_PREDICTOR_RANGE = (-200, 5)

type ElementwiseFunction = Callable[[Array], Array]


class Link(NamedTuple):
    """A link function, its inverse, and `1 - inverse` computed without cancellation."""

    forward: ElementwiseFunction
    inverse: ElementwiseFunction
    complement: ElementwiseFunction | None = None
    clip_range: tuple[float, float] | None = None


LINKS = {
    "identity": Link(lambda mu: mu, lambda eta: eta),
    "log": Link(jnp.log, jnp.exp),
    "inverse": Link(jnp.reciprocal, jnp.reciprocal),
    "sqrt": Link(jnp.sqrt, jnp.square),
    "logit": Link(logit, jax.nn.sigmoid, lambda eta: jax.nn.sigmoid(-eta)),
    "probit": Link(ndtri, ndtr, lambda eta: ndtr(-eta), PROBIT_PREDICTOR_RANGE),
    "cloglog": Link(
        lambda mu: jnp.log(-jnp.log1p(-mu)),
        lambda eta: -jnp.expm1(-jnp.exp(eta)),
        lambda eta: jnp.exp(-jnp.exp(eta)),
        CLOGLOG_PREDICTOR_RANGE,
    ),
}

_REAL_LINE, _POSITIVE = (-math.inf, math.inf), (0, math.inf)

# Each family's links, the canonical one first, with the linear predictors that give a valid mean.
FAMILIES: dict[str, dict[str, tuple[float, float]]] = {
    "gaussian": {"identity": _REAL_LINE, "log": _REAL_LINE, "inverse": _REAL_LINE},
    "binomial": {
        "logit": _REAL_LINE,
        "probit": _REAL_LINE,
        "cloglog": _REAL_LINE,
        "log": (-math.inf, 0),
        "identity": (0, 1),
    },
    "poisson": {"log": _REAL_LINE, "sqrt": _POSITIVE, "identity": _POSITIVE},
    "gamma": {"inverse": _POSITIVE, "log": _REAL_LINE, "identity": _POSITIVE},
}


class RowTerms(NamedTuple):
    """Each row's contribution to the model at a linear predictor."""

    mean: Array
    score: Array  # the derivative of the quasi-likelihood with respect to the predictor
    expected_information: Array
    quasi_likelihood: Array


class Family(NamedTuple):
    """The names of a variance function and of a link."""

    name: str
    link: str

    def is_valid_predictor(self, eta: Array | np.ndarray) -> Array | np.bool_ | bool:
        """Return whether every row's mean is valid: the constant `True` if any predictor is."""
        lower, upper = bounds = FAMILIES[self.name][self.link]
        return bounds == _REAL_LINE or ((eta > lower) & (eta < upper)).all()

    def evaluate_rows(self, y: Array, eta: Array) -> RowTerms:
        """Evaluate each row's terms. Under `jit`, unused fields are not computed.

        The quasi-likelihood is that of Wedderburn (1974), Biometrika 61, 439-447.
        """
        link = LINKS[self.link]
        eta = jnp.clip(eta, *link.clip_range) if link.clip_range else eta
        mean, derivative = jax.jvp(link.inverse, (eta,), (jnp.ones_like(eta),))
        residual = y - mean
        match self.name:  # score_factor is μ'(η) / V(μ)
            case "gaussian":
                score_factor, likelihood = derivative, -(residual**2) / 2
            case "poisson":
                score_factor, likelihood = derivative / mean, xlogy(y, mean) - mean
            case "gamma":
                score_factor, likelihood = derivative / mean / mean, -y / mean - jnp.log(mean)
            case _:
                complement = link.complement(eta) if link.complement else 1 - mean
                residual = y * complement - (1 - y) * mean
                score_factor = derivative / (mean * complement)
                likelihood = xlogy(y, mean) + xlogy(1 - y, complement)
        canonical_link = next(iter(FAMILIES[self.name]))
        if self.link == canonical_link:
            score_factor = jnp.full_like(eta, -1.0 if self.name == "gamma" else 1.0)
        return RowTerms(mean, residual * score_factor, derivative * score_factor, likelihood)


def resolve_family(name: str, link: str | None) -> Family:
    """Validate the arguments `family` and `link` of `glm`. The default link is canonical."""
    if not isinstance(name, str) or name.lower() not in FAMILIES:
        raise ValueError(f"family must be one of {list(FAMILIES)}, not {name!r}.")
    links = list(FAMILIES[name.lower()])
    if link is not None and link not in links:
        raise ValueError(f"link must be one of {links} for the {name} family, not {link!r}.")
    return Family(name.lower(), link or links[0])
