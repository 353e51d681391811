"""`factor` and `potential` under NumPyro's own samplers."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, MCMC, NUTS
from numpyro.infer.util import log_density

import jaxel
from tests.support import (
    MODELS,
    POSTERIORS,
    assert_moments_match,
    define_engel_model,
    define_qin_lawless_model,
    stack_draws,
)

X = np.array(POSTERIORS["qin_lawless"]["x"])
KERNELS = {"nuts": NUTS, "hmc": lambda *args, **kwargs: HMC(*args, trajectory_length=1.5, **kwargs)}


def run_mcmc(kernel, *args, **kwargs):
    mcmc = MCMC(kernel, num_warmup=500, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0), *args, **kwargs)
    return mcmc.get_samples(group_by_chain=True)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.slow
def test_factor(kernel):
    expected = POSTERIORS["qin_lawless"]
    draws = run_mcmc(KERNELS[kernel](define_qin_lawless_model), X)
    assert_moments_match(stack_draws(draws), expected["mean"], expected["sd"])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.slow
def test_potential(kernel):
    potential = jaxel.potential(define_engel_model, *MODELS["engel"][1])
    numpyro_kernel = KERNELS[kernel](potential_fn=potential.potential_fn, dense_mass=True)
    draws = potential.constrain(run_mcmc(numpyro_kernel, init_params=potential.init_params))
    assert_moments_match(stack_draws(draws), POSTERIORS["engel"]["mean"], POSTERIORS["engel"]["sd"])


def define_multi_site_model(x):
    scale = numpyro.sample("scale", dist.HalfNormal(2))
    mean = numpyro.sample("mean", dist.Normal(0, scale))
    numpyro.deterministic("ratio", mean / scale)
    numpyro.sample("y", dist.Normal(mean, scale), obs=0.3)
    jaxel.factor("first", x - mean)
    with numpyro.handlers.scale(scale=0.5):
        jaxel.factor("second", x**2 - scale**2)
    with numpyro.handlers.mask(mask=False):
        jaxel.factor("masked", x + 100)


def test_the_potential_is_numpyros_density_with_the_jacobian():
    potential = jaxel.potential(define_multi_site_model, X)
    unconstrained = potential.init_params
    values = potential.constrain(unconstrained)
    assert values["ratio"] == pytest.approx(values["mean"] / np.exp(unconstrained["scale"]))
    expected = log_density(define_multi_site_model, (X,), {}, values)[0] + unconstrained["scale"]
    assert -potential.potential_fn(unconstrained) == pytest.approx(float(expected), rel=1e-10)
    assert potential.potential_fn(unconstrained | {"mean": 50.0}) == np.inf


def test_a_plate_cannot_multiply_the_likelihood():
    def model():
        with numpyro.plate("rows", len(X)):
            jaxel.factor("el", X - 0.3)

    with pytest.raises(ValueError, match="out of the plate"):
        log_density(model, (), {}, {})
