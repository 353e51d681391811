import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro
import pytest
from scipy.optimize import minimize
from scipy.special import xlogy

import jaxel
from jaxel import Adjusted, CressieRead, Status
from tests.solver.hard_cases import PADDED_CASES
from tests.solver.marks import mark_slow_except


def build_cressie_read(power):
    """Return the textbook contrast and its derivative."""
    if power == 0:
        return lambda u: u - 1 - np.log(u), lambda u: 1 - 1 / u
    if power == -1:
        return lambda u: xlogy(u, u) - u + 1, np.log
    return (
        lambda u: (u**-power - 1 + power * (u - 1)) / (power * (power + 1)),
        lambda u: (1 - u ** (-power - 1)) / (power + 1),
    )


JEFFREYS = jaxel.contrast(lambda u: 7 * (u - 1) * jnp.log(u) + 3 * u)
PEARSON = jaxel.contrast(lambda u: u**2)

# name: the criterion, and its normalised contrast and derivative
CRITERIA = {
    "el": ("el", *build_cressie_read(0)),
    "et": ("et", *build_cressie_read(-1)),
    "etel": ("etel", *build_cressie_read(-1)),
    "hellinger": ("hellinger", lambda u: 2 * (np.sqrt(u) - 1) ** 2, lambda u: 2 - 2 / np.sqrt(u)),
    "euclidean": ("euclidean", *build_cressie_read(-2)),
    **{f"power {p}": (CressieRead(p), *build_cressie_read(p)) for p in (1, -0.9, -5 / 3, -2, -4)},
    "jeffreys": (
        JEFFREYS,
        lambda u: (u - 1) * np.log(u) / 2,
        lambda u: (np.log(u) + 1 - 1 / u) / 2,
    ),
    "pearson": (PEARSON, *build_cressie_read(-2)),
}
QUICK_CRITERIA = ["el", "et", "etel", "euclidean", "power -2", "jeffreys"]
ALLOWS_ZERO_WEIGHTS = {f"power {p}" for p in (-5 / 3, -2, -4)} | {"pearson"}

ROWS = np.random.default_rng(0).normal(size=(14, 2))
ROWS -= ROWS.mean(0)
NEAR_ROWS, FAR_ROWS = np.add(ROWS, [0.15, -0.1]), np.add(ROWS, [0.9, 0.45])
ONES = np.ones(14)
COUNTS = np.array([2, 0.5, 1, 3, 0, 1, 1.5, 1, 4, 1, 0.25, 1, 2, 1])


def solve_primal(name, g, counts):
    """Return the log ratio and the weights from SLSQP on the primal problem."""
    _, phi, slope = CRITERIA[name]
    has_count = counts > 0
    c = counts[has_count]
    constraints = np.c_[g[has_count], np.ones(len(c))].T * c
    min_weight = None if name == "euclidean" else 0 if name in ALLOWS_ZERO_WEIGHTS else 1e-9
    u = minimize(
        lambda u: c @ phi(u),
        np.ones(len(c)),
        jac=lambda u: c * slope(u),
        bounds=[(min_weight, None)] * len(c),
        constraints={
            "type": "eq",
            "fun": lambda u: constraints @ u - np.r_[np.zeros(g.shape[1]), c.sum()],
            "jac": lambda u: constraints,
        },
        method="SLSQP",
        options={"ftol": 1e-15, "maxiter": 1000},
    ).x
    weights = np.zeros(len(g))
    weights[has_count] = c * u / c.sum()
    return c @ np.log(u) if name == "etel" else -c @ phi(u), weights


def assert_matches_primal(solution, name, g, counts):
    value, weights = solve_primal(name, g, counts)
    assert solution.status == Status.CONVERGED
    # SLSQP's weights have half the digits of its objective, and ETEL's log ratio uses them.
    assert solution.log_ratio == pytest.approx(value, rel=1e-5 if name == "etel" else 1e-9)
    np.testing.assert_allclose(solution.weights, weights, atol=1e-6)


@pytest.mark.parametrize("name", mark_slow_except(CRITERIA, QUICK_CRITERIA))
def test_against_the_primal_problem(name):
    for g in (NEAR_ROWS, FAR_ROWS):
        for counts in (ONES, COUNTS):
            g_with_nan = np.where(counts[:, None] > 0, g, np.nan)
            assert_matches_primal(
                jaxel.solve(g_with_nan, counts, CRITERIA[name][0]), name, g, counts
            )
    min_weight = jaxel.solve(FAR_ROWS, ONES, CRITERIA[name][0]).weights.min()
    assert np.sign(min_weight) == (
        -1 if name == "euclidean" else 0 if name in ALLOWS_ZERO_WEIGHTS else 1
    )


@pytest.mark.parametrize("base", mark_slow_except(["el", "etel"], ["el"]))
def test_adjusted_adds_a_row(base):
    for g in (NEAR_ROWS, ROWS + 5):
        for counts in (ONES, COUNTS):
            row = -max(1, np.log(counts.sum()) / 2) * np.average(g, 0, counts)
            solution = jaxel.solve(g, counts, Adjusted(base))
            assert_matches_primal(solution, base, np.vstack([g, row]), np.r_[counts, 1])


def test_the_adjusted_statistic_is_bounded():
    statistic = -2 * jaxel.log_ratio(1e9 + np.arange(10.0), criterion=Adjusted())
    assert statistic == pytest.approx(7.334, abs=5e-4)


def test_closed_forms():
    g = ROWS + 5
    mean = g.mean(0)
    euclidean = -7 * mean @ np.linalg.solve(np.cov(g.T, ddof=0), mean)
    assert jaxel.solve(g, ONES, "euclidean").log_ratio == pytest.approx(euclidean, rel=1e-11)
    et_solution = jaxel.solve(FAR_ROWS, ONES, "et")
    np.testing.assert_allclose(
        et_solution.weights, jax.nn.softmax(FAR_ROWS @ et_solution.multiplier), rtol=1e-7
    )


@pytest.mark.parametrize(("power", "name"), [(1e-12, "el"), (-1 + 1e-12, "et"), (-1 - 1e-12, "et")])
@pytest.mark.slow
def test_powers_near_the_limits_have_no_cancellation(power, name):
    limit = float(jaxel.solve(FAR_ROWS, ONES, name).log_ratio)
    assert jaxel.solve(FAR_ROWS, ONES, CressieRead(power)).log_ratio == pytest.approx(
        limit, rel=1e-10
    )


@pytest.mark.parametrize(
    "criterion",
    mark_slow_except(
        ["etel", "euclidean", Adjusted("hellinger"), CressieRead(-5 / 3), JEFFREYS], ["etel"]
    ),
    ids=["etel", "euclidean", "adjusted", "zero weights", "user-defined"],
)
def test_derivatives_to_third_order(criterion):
    rng = np.random.default_rng(1)
    dg, dcounts = rng.normal(size=(14, 2)), COUNTS * rng.normal(size=14)
    projection = rng.normal(size=15)

    def compute_outputs(t):
        solution = jaxel.solve(FAR_ROWS + t * dg, COUNTS + t * dcounts, criterion)
        weights = solution.weights @ projection[: len(solution.weights)]
        return jnp.array([[solution.log_ratio, solution.multiplier @ projection[:2], weights]])

    def append_next_order(compute_lower_orders):
        def compute_orders(t):
            values, slopes = jax.jvp(compute_lower_orders, (t,), (1.0,))
            return jnp.vstack([values[:1], slopes])

        return compute_orders

    compute_orders = jax.jit(
        append_next_order(append_next_order(append_next_order(compute_outputs)))
    )
    h = 2e-4
    differences = (
        8 * (compute_orders(h) - compute_orders(-h))
        - compute_orders(2 * h)
        + compute_orders(-2 * h)
    ) / (12 * h)
    np.testing.assert_allclose(compute_orders(0.0)[1:], differences[:-1], rtol=2e-4)


@pytest.mark.parametrize("name", mark_slow_except(["etel", "power -2"], ["power -2"]))
def test_reverse_mode_without_counts(name):
    criterion = CRITERIA[name][0]
    gradient = jax.jit(jax.grad(lambda g: jaxel.log_ratio(g, criterion=criterion)))
    dg = 1e-5 * np.random.default_rng(2).normal(size=(14, 2))
    above, below = (
        jaxel.solve(g, ONES, criterion).log_ratio for g in (FAR_ROWS + dg, FAR_ROWS - dg)
    )
    assert (gradient(FAR_ROWS) * dg).sum() == pytest.approx(float(above - below) / 2, rel=1e-5)
    assert not gradient(ROWS + 5).any()


# Zero is outside even the affine hull: a column is constant, or there are too few rows.
AFFINELY_INFEASIBLE_PREFIXES = ("constant.", "small_n.n")


def assert_optimal(solution, name, case):
    """Feasible weights at which φ' is affine in the rows are optimal, by convex duality."""
    _, phi, slope = (CRITERIA | LARGE_POWERS)[name]
    has_count = case["counts"] > 0
    g, c = case["g"][has_count], case["counts"][has_count]
    p = np.asarray(solution.weights)[has_count]
    u = p * c.sum() / c
    assert (np.abs(p @ g) <= 1e-6 * np.abs(p) @ np.abs(g)).all(), case["name"]
    expected = pytest.approx(-c @ phi(u), rel=1e-6, abs=1e-13 * c.sum())
    assert float(solution.log_ratio) == expected, case["name"]
    multiplier = np.asarray(solution.multiplier) * (-1 if name == "et" else 1)
    has_weight = np.abs(u) > 1e-100
    # Normalising the weights rescales their multiplier, by a relative amount of at most 1e-6.
    slopes, inner_products = slope(u[has_weight]), g[has_weight] @ multiplier
    scale = np.clip(np.ptp(slopes) / max(np.ptp(inner_products), 1e-100), 1 - 1e-6, 1 + 1e-6)
    intercepts = slopes + scale * inner_products
    tolerance = 1e-9 * (1 + np.abs(g[has_weight]) @ np.abs(multiplier)).max()
    assert np.ptp(intercepts) <= tolerance, case["name"]


@pytest.mark.parametrize("name", ["et", "hellinger", "euclidean", "power -2"])
@pytest.mark.optimised
@pytest.mark.slow
def test_hard_cases(name):
    for case in PADDED_CASES:
        solution = jaxel.solve(case["g"], case["counts"], CRITERIA[name][0])
        if case["feasible"] or (
            name == "euclidean" and not case["name"].startswith(AFFINELY_INFEASIBLE_PREFIXES)
        ):
            assert solution.status == Status.CONVERGED, case["name"]
            assert_optimal(solution, name, case)
        else:
            assert solution.status == Status.INFEASIBLE, case["name"]
            assert solution.log_ratio == -np.inf


LARGE_POWERS = {f"power {p}": (CressieRead(p), *build_cressie_read(p)) for p in (4, -4)}


@pytest.mark.parametrize("name", LARGE_POWERS)
@pytest.mark.optimised
@pytest.mark.slow
def test_a_large_power_is_optimal_or_reports_failure(name):
    for case in PADDED_CASES:
        if case["feasible"] and case["q"] <= 7:
            solution = jaxel.solve(case["g"], case["counts"], LARGE_POWERS[name][0])
            if solution.status == Status.CONVERGED:
                assert_optimal(solution, name, case)
            else:
                assert solution.status == Status.NOT_CONVERGED
                assert np.isnan(solution.log_ratio)
                assert not case["name"].startswith(("ordinary", "dependent", "at_mean"))


@pytest.mark.slow
def test_etel_near_the_hull_against_fifty_digits():
    """The ETEL log ratio depends on weights that are too small to affect the constraints."""
    for case in PADDED_CASES:
        if case["family"] != "near_inside" or case["q"] > 3:
            continue
        solution = jaxel.solve(case["g"], case["counts"], "etel")
        with mpmath.workdps(50):
            convert_to_mpf = np.vectorize(mpmath.mpf)
            g = convert_to_mpf(case["rows"])
            multiplier = convert_to_mpf(np.array(solution.multiplier)[: case["q"]])
            for _ in range(5):
                u = np.vectorize(mpmath.exp)(g @ multiplier)
                multiplier -= list(mpmath.lu_solve((g.T * u @ g).tolist(), list(u @ g)))
            expected = float(sum(map(mpmath.log, u / u.mean())))
        assert solution.log_ratio == pytest.approx(expected, rel=1e-6), case["name"]


def test_factor_and_model_accept_a_criterion():
    expected = solve_primal("hellinger", FAR_ROWS, ONES)[0]
    model = jaxel.Model(lambda p, x: x - p["m"], FAR_ROWS, {"m": [0.0, 0.0]}, ONES, "hellinger")
    assert model.log_ratio(model.init) == pytest.approx(expected)
    site = functools.partial(jaxel.factor, "el", FAR_ROWS, ONES, "hellinger")
    assert numpyro.infer.util.log_density(site, (), {}, {})[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("call", "message_pattern"),
    [
        (lambda: jaxel.solve(NEAR_ROWS, criterion="cue"), "Unknown criterion 'cue'. Use 'el'"),
        (lambda: jaxel.solve(NEAR_ROWS, criterion=jnp.log), r"jaxel.contrast\(phi\)"),
        (lambda: CressieRead(11), "between -10 and 10"),
        (lambda: CressieRead(float("nan")), "between -10 and 10"),
        (lambda: Adjusted(Adjusted()), "adjusted already"),
        (lambda: jaxel.contrast(jnp.log), "strictly convex"),
        (lambda: jaxel.contrast(lambda u: -np.log(u)), "jax.numpy"),
    ],
)
def test_invalid_criteria_are_rejected(call, message_pattern):
    with pytest.raises((ValueError, TypeError), match=message_pattern):
        call()
