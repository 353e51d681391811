"""Empirical likelihood in JAX. Importing it switches JAX to 64-bit floats."""

import jax

from jaxel import datasets, kernels, models, papers, plots
from jaxel._bayes.evidence import Evidence, log_evidence
from jaxel._bayes.potential import Potential, potential
from jaxel._bayes.predictive import posterior_means, posterior_predictive, posterior_weights
from jaxel._bayes.sample import sample
from jaxel._errors import ConvergenceError, EmptySetError, SamplingWarning, UnidentifiedError
from jaxel._estimation.fit import Fit
from jaxel._estimation.summary import TestResult
from jaxel._inputs.factor import factor
from jaxel._model import Model
from jaxel._solve import hull_position, log_ratio, separating_direction, solve
from jaxel._solver.contrasts import Contrast
from jaxel._solver.criteria import Adjusted, CressieRead, contrast
from jaxel._solver.dual import Status
from jaxel._solver.hull import Hull
from jaxel._solver.solution import Solution
from jaxel._sweep.rates import rate
from jaxel._sweep.sweep import sweep
from jaxel._theory.concentration import concentration
from jaxel._theory.degeneracy import Degeneracy, degeneracy
from jaxel._theory.expansions import Expansions, expansions
from jaxel._version import __version__ as __version__

jax.config.update("jax_enable_x64", True)

__all__ = [
    "Adjusted",
    "Contrast",
    "ConvergenceError",
    "CressieRead",
    "Degeneracy",
    "EmptySetError",
    "Evidence",
    "Expansions",
    "Fit",
    "Hull",
    "Model",
    "Potential",
    "SamplingWarning",
    "Solution",
    "Status",
    "TestResult",
    "UnidentifiedError",
    "concentration",
    "contrast",
    "datasets",
    "degeneracy",
    "expansions",
    "factor",
    "hull_position",
    "kernels",
    "log_evidence",
    "log_ratio",
    "models",
    "papers",
    "plots",
    "posterior_means",
    "posterior_predictive",
    "posterior_weights",
    "potential",
    "rate",
    "sample",
    "separating_direction",
    "solve",
    "sweep",
]
