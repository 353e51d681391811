"""The samplers by name, and the choice between them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxel._bayes.hamiltonian_adaptation import warm_up_hamiltonian
from jaxel._bayes.independence_adaptation import warm_up_independence
from jaxel._bayes.runner import ChainRunner, Sampler
from jaxel._initialisation.modes import Explorer, Mode

MAX_INDEPENDENCE_SIZE = 25  # parameters; with more, independent proposals are rarely accepted
# Independent proposals are preferred only when they fit so well that no region lacks them. In one
# or two dimensions, a lower efficiency still covers the posterior.
MIN_EFFICIENCY, MIN_PLANAR_EFFICIENCY = 0.5, 0.25


class Method(NamedTuple):
    """A sampler. `warm_up` takes a runner, starts, modes, a number of steps and a generator."""

    warm_up: Callable[
        [ChainRunner, np.ndarray, list[Mode], int | None, np.random.Generator], Sampler
    ]
    max_thinning: int
    crosses_modes: bool


METHODS = {
    "nuts": Method(functools.partial(warm_up_hamiltonian, "nuts"), 8, False),
    "hmc": Method(functools.partial(warm_up_hamiltonian, "hmc"), 8, False),
    "independence": Method(lambda *args: warm_up_independence(*args)[0], 64, True),
}


def prepare_sampler(
    runner: ChainRunner,
    modes: list[Mode],
    method: str | None,
    warmup: int | None,
    rng: np.random.Generator,
) -> Sampler:
    """Start the chains apart, and warm up `method`, or else the one that suits the model."""
    explorer, size = Explorer(runner.density), len(modes[0].position)
    starts = explorer.disperse_starts(modes, runner.chain_count, rng)
    if method is None and not explorer.is_smooth(modes[0]):
        method = "independence"
    if method is None and size <= MAX_INDEPENDENCE_SIZE:
        sampler, efficiency = warm_up_independence(runner, starts, modes, warmup, rng)
        if efficiency > (MIN_PLANAR_EFFICIENCY if size <= 2 else MIN_EFFICIENCY):
            return sampler
    return METHODS[method or "nuts"].warm_up(runner, starts, modes, warmup, rng)
