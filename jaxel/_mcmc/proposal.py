"""A mixture of t distributions, fitted by importance-weighted EM (Cappé et al. 2008)."""

import math
from typing import NamedTuple

from jaxel._mcmc.random import ProposalNoise
from jaxel._runtime.arrays import AnyArray, get_namespace, ignore_float_errors

HEAVY_TAIL_DF, LIGHT_TAIL_DF = 20, 100
# Each component has a wider copy, which bounds the importance weights in the tails.
WIDE_SCALE, WIDE_FRACTION = 4.0, 0.03
MIN_COMPONENT_MASS = 0.02
MIN_POSITIVE = 1e-300


class Proposal(NamedTuple):
    """The components, followed by their wide copies. They share their degrees of freedom."""

    log_fractions: AnyArray  # (component,)
    centres: AnyArray  # (component, size)
    scale_factors: AnyArray  # (component, size, size)
    inverse_factors: AnyArray
    log_determinants: AnyArray

    def transform_noise(self, noise: ProposalNoise) -> AnyArray:
        """Turn standard t variables into draws from the mixture."""
        xp = get_namespace(noise.standard_t)
        thresholds = xp.cumsum(xp.exp(self.log_fractions))[:-1]
        components = (noise.component_uniform[..., None] > thresholds).sum(-1)
        draws = xp.zeros(noise.standard_t.shape)
        for index, (centre, factor) in enumerate(
            zip(self.centres, self.scale_factors, strict=True)
        ):
            draws = xp.where(
                (components == index)[..., None], centre + noise.standard_t @ factor.T, draws
            )
        return draws

    def whiten(self, positions: AnyArray) -> AnyArray:
        """Each component's standard t variables, with axes (component, coordinate, position)."""
        return self.inverse_factors @ (positions.T - self.centres[..., None])

    def compute_log_density(self, whitened: AnyArray, df: int) -> tuple[AnyArray, AnyArray]:
        """The mixture's log density, and each component's fraction of it."""
        xp, size = get_namespace(whitened), whitened.shape[1]
        constant = (
            math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(df * math.pi)
        )
        logs = -(df + size) / 2 * xp.log1p((whitened**2).sum(1) / df)
        logs += (constant + self.log_fractions - self.log_determinants)[:, None]
        largest = logs.max(0)
        densities = xp.exp(logs - largest)
        total = densities.sum(0)
        return largest + xp.log(total), densities / total


def build_proposal(masses: AnyArray, centres: AnyArray, scale_factors: AnyArray) -> Proposal:
    """The mixture of these components and their wide copies."""
    xp, fractions = get_namespace(scale_factors), masses / masses.sum()
    fractions = xp.concat([(1 - WIDE_FRACTION) * fractions, WIDE_FRACTION * fractions])
    factors = xp.concat([scale_factors, WIDE_SCALE * scale_factors])
    return Proposal(
        xp.log(fractions),
        xp.concat([centres, centres]),
        factors,
        xp.linalg.inv(factors),
        xp.linalg.slogdet(factors)[1],
    )


@ignore_float_errors
def refit_proposal(proposal: Proposal, points: AnyArray, log_weights: AnyArray) -> Proposal:
    """One EM step from points drawn with heavy tails. A component and its copy move together."""
    xp, size, count = get_namespace(points), points.shape[1], len(proposal.centres) // 2
    weights = xp.exp(log_weights - xp.maximum(log_weights.max(), -1 / MIN_POSITIVE))
    # Truncation (Ionides 2008) keeps one large weight from deciding the fit.
    weights = xp.minimum(weights, len(weights) ** 0.5 * weights.mean())
    whitened = proposal.whiten(points)
    memberships = proposal.compute_log_density(whitened, HEAVY_TAIL_DF)[1]
    memberships = (
        (memberships[:count] + memberships[count:]) * weights / (weights.sum() + MIN_POSITIVE)
    )
    masses = memberships.sum(1)

    # From here on the axes are (component, coordinate, point).
    whitened, weights = whitened[:count], (memberships / (masses[:, None] + MIN_POSITIVE))[:, None]
    shift = (whitened * weights).sum(2, keepdims=True)
    sample_covariance = ((whitened - shift) * weights) @ (whitened - shift).mT
    # The old covariance counts for as many points as a covariance needs.
    has_points = weights.sum(2, keepdims=True) > 0.5
    sample_weight = has_points / (1 + (size + 2) * (weights @ weights.mT))
    old_covariance = xp.eye(size) * (1 + shift.mT @ shift / size)
    covariance = sample_weight * sample_covariance + (1 - sample_weight) * old_covariance
    factors = proposal.scale_factors[:count]
    centres = proposal.centres[:count] + (sample_weight * factors @ shift)[..., 0]
    return build_proposal(
        masses + MIN_COMPONENT_MASS, centres, factors @ xp.linalg.cholesky(covariance)
    )
