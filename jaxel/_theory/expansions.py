"""The predictions of Ghosh and Chaudhuri's theorems for EL with one biased equation."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxel._inputs.validation import validate_moments
from jaxel._runtime.types import UserData
from jaxel._solver.dual import mask_zero_count_rows


class Expansions(NamedTuple):
    """Predictions of the EL solution. Weights are those of a single observation.

    With a the mean of the rows, the extreme row is the farthest on the other side of zero, and H is
    its distance from zero. The paper's results have a scale M, which is H unless one is given.

    Attributes:
        extreme: the index of the extreme row.
        reach: H.
        multiplier: sign(a)/M, Theorem 3.1.
        multiplier_second_order: sign(a)/M − 1/(n a), Theorem 3.2.
        largest_weight: |a|/M, on the extreme row, Theorem 3.3.
        second_weight: an upper bound on every other weight.
        smallest_weight: a lower bound on every weight.
        statistic: 2n|a|/M, Theorem 3.4.
        statistic_series: the series of Corollary 3.5.
        finite_multiplier: accurate at finite n, like the next two. All three are NaN where the
            bias is too small to concentrate weight on the extreme row.
        finite_largest_weight: the same for the extreme row's weight.
        finite_statistic: the same for the statistic.
    """

    extreme: Array
    reach: Array
    multiplier: Array
    multiplier_second_order: Array
    largest_weight: Array
    second_weight: Array
    smallest_weight: Array
    statistic: Array
    statistic_series: Array
    finite_multiplier: Array
    finite_largest_weight: Array
    finite_statistic: Array


def expansions(
    g: UserData, counts: UserData = None, *, scale: ArrayLike | None = None, terms: int = 4
) -> Expansions:
    """Predict the EL solution for one biased equation, without solving. JAX can trace it.

    Every prediction is NaN where zero is outside the range of the rows.

    Args:
        g: one estimating function, (n,) or (n, 1). Its bias may have either sign.
        counts: frequency weights, as for `solve`.
        scale: the paper's M, the typical size of the largest error. By default, H.
        terms: the number of terms of Corollary 3.5's series, which diverges as `terms` grows.
    """
    g, counts = validate_moments(g, counts)
    if g.size != len(g):
        raise ValueError(f"The theorems cover one equation, but g has {g.shape[1]} columns.")
    counts = jnp.ones(len(g)) if counts is None else jnp.asarray(counts, float)
    g, n = mask_zero_count_rows(counts, jnp.asarray(g, float).ravel()), counts.sum()
    sign = jnp.where(counts @ g < 0, -1.0, 1.0)
    h = sign * g
    bias = counts @ h / n
    distance = jnp.where((h.min() < 0) & (h.max() > 0), -h.min(), jnp.nan)
    scale = distance if scale is None else scale + 0 * distance  # propagates NaN
    series = sum(-(counts @ (-h / scale) ** j) / j for j in range(1, terms + 1))

    # Rows that tie for the extreme have equal weights.
    is_extreme = h == h.min()
    tie_count, other_rows = counts @ is_extreme, jnp.where(is_extreme, 0.0, h)
    multiplier, weight, statistic = _predict_finite_sample(other_rows, counts, distance, tie_count)
    return Expansions(
        extreme=h.argmin(),
        reach=distance,
        multiplier=sign / scale,
        multiplier_second_order=sign * (1 / scale - 1 / (n * bias)),
        largest_weight=bias / (scale * tie_count),
        second_weight=1 / (n * (1 + other_rows.min() / distance)),
        smallest_weight=1 / (n * (1 + h.max() / distance)),
        statistic=2 * n * bias / scale,
        statistic_series=2 * jnp.asarray(series),
        finite_multiplier=sign * multiplier,
        finite_largest_weight=weight,
        finite_statistic=statistic,
    )


def _predict_finite_sample(
    other_rows: Array, counts: Array, distance: Array, tie_count: Array
) -> tuple[Array, Array, Array]:
    """Return the multiplier, the extreme row's weight and the statistic, for a positive bias.

    `other_rows` is zero at the extreme rows. The other weights are evaluated at the pole
    λ = 1 / `distance`, and the moment constraint then determines the extreme row's weight.
    """
    n = counts.sum()
    other_moment = counts @ (other_rows / (1 + other_rows / distance)) / n
    multiplier = 1 / distance - tie_count / (n * other_moment)
    is_valid = (other_moment > 0) & (multiplier > 0)
    weight = jnp.where(is_valid, other_moment / (distance * tie_count), jnp.nan)
    other_log_terms = counts @ jnp.log1p(other_rows / distance)
    statistic = 2 * (other_log_terms - tie_count * (1 + jnp.log(n * weight)))
    return jnp.where(jnp.isnan(weight), jnp.nan, multiplier), weight, statistic
