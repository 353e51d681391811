"""Reference distributions for the likelihood ratio statistic: χ², F and Bartlett's correction."""

from typing import NamedTuple

import jax.numpy as jnp
import jax.scipy.special
import scipy.special
from jax import Array, lax

from jaxel._density.chunks import TermBatch
from jaxel._density.evaluation import map_terms
from jaxel._density.information import MomentScale, compute_whitener
from jaxel._density.log_density import LogDensity
from jaxel._density.terms import PLAIN_EL
from jaxel._runtime.arrays import AnyArray, get_namespace, is_on_host, run_loop
from jaxel._runtime.mapping import map_members
from jaxel._solver.solution import CriterionSpec

CALIBRATIONS = ("chi2", "f", "bartlett")
LOG_CRITICAL_VALUE_RANGE = 700.0  # on each side of zero
BISECTION_STEPS = 60


class Reference(NamedTuple):
    """The distribution of statistic / `divisor`: χ²(df), or a multiple of F given a sample size."""

    df: AnyArray
    divisor: AnyArray = 1.0
    sample_size: AnyArray | None = None

    def compute_pvalue(self, statistic: AnyArray) -> AnyArray:
        """With n, the multiple of F(df, n − df) is df·(n − 1)/(n − df), as for Hotelling's T²."""
        special = scipy.special if is_on_host(statistic) else jax.scipy.special
        df, statistic, n = self.df, statistic / self.divisor, self.sample_size
        if n is None:
            return special.gammaincc(df / 2, statistic / 2)
        return special.betainc((n - df) / 2, df / 2, (n - 1) / (n - 1 + statistic))

    def compute_critical_value(self, alpha: AnyArray) -> AnyArray:
        """The statistic whose p-value is `alpha`. JAX has no χ² or F quantile, so this bisects."""
        xp = get_namespace(alpha)
        if self.sample_size is None and self.df == 1:
            special = scipy.special if is_on_host(alpha) else jax.scipy.special
            return self.divisor * special.ndtri(alpha / 2) ** 2

        def bisect(state: tuple[AnyArray, AnyArray], _: AnyArray) -> tuple[AnyArray, AnyArray]:
            log_value, step = state
            direction = xp.sign(self.compute_pvalue(xp.exp(log_value)) - alpha)
            return log_value + step * direction, step / 2

        min_step = LOG_CRITICAL_VALUE_RANGE / 2**BISECTION_STEPS
        initial = xp.zeros(1), xp.full(1, LOG_CRITICAL_VALUE_RANGE / 2)
        return xp.exp(run_loop(lambda state: state[1] > min_step, bisect, initial)[0][0])


class TestedModel(NamedTuple):
    """What decides whether a calibration applies."""

    density: LogDensity
    criteria: tuple[CriterionSpec, ...]
    position: AnyArray
    equation_count: int
    is_smooth: bool
    has_blocks: bool


def build_reference(calibration: str, df: int, model: TestedModel) -> Reference:
    """The distribution of a test of `df` constraints. It raises on options, never on values."""
    if calibration == "chi2":
        return Reference(df)
    if calibration == "f":
        sizes = map_terms(_compute_sample_size, None, model.density, model.position[None])
        return Reference(df, sample_size=sizes[0])
    if calibration != "bartlett":
        raise ValueError(f"calibration must be one of {CALIBRATIONS}, not {calibration!r}.")
    obstacles = {
        "the criterion is not EL": model.criteria != (PLAIN_EL,),
        "some parameters are profiled out": df < len(model.position),
        "the model is over-identified": model.equation_count > len(model.position),
        "the rows are in blocks": model.has_blocks,
        "the estimating functions are not smooth": not model.is_smooth,
    }
    if causes := [cause for cause, is_present in obstacles.items() if is_present]:
        raise ValueError(
            "The Bartlett correction holds only for EL when every parameter of a smooth, "
            f"just-identified model is tested, but {' and '.join(causes)}. "
            'Use calibration="bootstrap".'
        )
    return Reference(
        df,
        map_members(_compute_bartlett_factor, model.density, model.position[None], capacity=1)[0],
    )


def _compute_sample_size(_: None, batch: TermBatch) -> AnyArray:
    return sum(term.compute_sample_size() for term in batch.terms)


def _compute_bartlett_factor(density: LogDensity, position: Array) -> Array:
    """1 + b/n, from the rows' third and fourth moments (DiCiccio, Hall and Romano 1991)."""
    (term,) = density.compute_components(position).terms
    sample_size, (root, scales) = term.compute_sample_size(), term.compute_covariance_root()
    (whitener,), (rank,) = compute_whitener(MomentScale(None, root[None], scales[None], None))
    fractions = term.get_counts() / sample_size
    columns = jnp.sqrt(sample_size) * whitener @ term.get_rows().T
    # One slice of the third moments at a time, so that memory is O(n·q) and not O(n·q²).
    squared_skews = lax.map(
        lambda x: (((columns * (fractions * x)) @ columns.T) ** 2).sum(), columns
    )
    kurtosis = (columns**2).sum(0) ** 2 @ fractions
    return 1 + (kurtosis / 2 - squared_skews.sum() / 3) / rank / sample_size
