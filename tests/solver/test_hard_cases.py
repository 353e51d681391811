"""The certified hard inputs, and new draws from their families, through the default call."""

import jax
import mpmath
import numpy as np
import pytest

import jaxel
from jaxel import Status
from tests.solver.hard_cases import CASES, pad_problem

pytestmark = pytest.mark.optimised


def assert_matches_case(case, solution):
    if case["feasible"]:
        assert solution.status == Status.CONVERGED
        assert abs(solution.log_ratio - case["log_ratio"]) <= case["tol"]
        assert abs(np.sum(np.asarray(solution.weights)) - 1) < 1e-12
    else:
        assert solution.status == Status.INFEASIBLE
        assert solution.log_ratio == -np.inf
        assert not np.any(np.asarray(solution.weights))


@pytest.mark.optimised
def test_every_case_padded():
    assert len(CASES) == 233
    for case in CASES:
        assert_matches_case(case, jaxel.solve(*pad_problem(case["g"], case["counts"])))


@pytest.mark.parametrize("q", [2, 3, 5])
@pytest.mark.slow
def test_cases_tiled_to_a_large_size(q):
    for case in (case for case in CASES if case["q"] == q):
        g, counts = pad_problem(case["g"], case["counts"])
        solution = jaxel.solve(np.tile(g, (8, 1)), np.tile(counts, 8))
        assert_matches_case(case, solution._replace(log_ratio=solution.log_ratio / 8))


# BFGS takes other branches without counts or zero columns, so one case of each family, and all
# other cases of the same shape, are also solved without padding.
SHAPES = sorted({(c["n"], c["q"]) for c in {c["family"]: c for c in CASES[::2]}.values()})


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.slow
def test_cases_unpadded(shape):
    for case in CASES:
        if (case["n"], case["q"]) == shape and case["family"] != "counts":
            assert_matches_case(case, jaxel.solve(case["g"]))


def compute_exact_log_ratio(g, counts):
    """Damped Newton in 60 digits, for feasible input of full rank."""
    with mpmath.workdps(60):
        g, counts = (np.vectorize(mpmath.mpf)(a.astype(float)) for a in (g, counts))
        g = g / np.abs(g).max(0)
        slack = np.ones_like(counts)
        for _ in range(300):
            rows = g / slack[:, None]
            hessian, gradient = (rows.T * counts) @ rows, counts @ rows
            step = mpmath.lu_solve(hessian.tolist(), gradient.tolist())
            change = rows @ np.array(list(step))
            slack = slack * (1 + change / (1 + max(0, -change.min())))
            if np.abs(change).max() < 1e-12:
                return float(-sum(c * mpmath.log(s) for c, s in zip(counts, slack, strict=True)))
    raise AssertionError("the reference did not converge")


def draw_near_face(rng, n, q, gap):
    """Rows on one side of a facet, with zero `gap` inside it, or outside if that is negative."""
    g = rng.normal(size=(n, q))
    g[:, 0] = np.abs(g[:, 0]) + 0.05
    g[:q, 0] = 0
    g[:q] -= rng.dirichlet(np.full(q, 5.0)) @ g[:q]
    g[:, 0] -= gap
    return g @ np.linalg.qr(rng.normal(size=(q, q)))[0]


def generate_feasible_problems(rng, n, q):
    """Yield (rows, counts, relative tolerance)."""
    ones = np.ones(n)
    normal = rng.normal(size=(n, q))
    centred = normal - rng.dirichlet(ones) @ normal
    yield centred, ones, 1e-11
    yield centred * 10.0 ** rng.uniform(-150, 150, q), ones, 1e-11
    yield centred, 10.0 ** rng.uniform(-6, 6, n), 1e-10
    mixing = np.linalg.qr(rng.normal(size=(q, q)))[0] * np.geomspace(1, 1e-6, q)
    yield centred @ mixing.T, ones, 1e-7
    for heavy_tailed in (rng.standard_cauchy((n, q)), rng.lognormal(0, 3, (n, q))):
        yield heavy_tailed - rng.dirichlet(ones) @ heavy_tailed, ones, 1e-9
    for gap in (1e-2, 1e-6, 1e-10):
        yield draw_near_face(rng, n, q, gap), ones, 1e-10 + 1e-14 / gap
        yield (
            normal - ((1 - gap) * normal[normal[:, 0].argmax()] + gap * normal.mean(0)),
            ones,
            1e-9,
        )
    for columns in (slice(0, 1), slice(None)):
        outlier = centred.copy()
        outlier[0, columns] = 1e20 * normal[0, columns]
        yield np.vstack([outlier[:1], centred[1:] - centred[1:].mean(0)]), ones, 1e-9


def generate_infeasible_problems(rng, n, q):
    for gap in (1.0, 1e-6, 1e-10):
        yield draw_near_face(rng, n, q, -gap) * 10.0 ** rng.uniform(-100, 100, q)
    # Integers keep zero exactly on the boundary, under an exact change of basis.
    g = rng.integers(-9, 10, (n, q)).astype(float)
    face = rng.integers(1, n // 2 - 1)
    g[:, 0] = np.abs(g[:, 0]) + 1
    g[:face, 0] = 0
    g[face : 2 * face] = -g[:face]
    yield g
    yield g @ (np.triu(rng.integers(-3, 4, (q, q)), 1) + np.eye(q)).T @ np.triu(np.ones((q, q)))
    yield np.column_stack([rng.normal(size=(n, q - 1)), np.full(n, 1e-20)])


@pytest.mark.parametrize("q", [1, 2, 4])
@pytest.mark.slow
def test_new_draws(q):
    n = 24
    solve = jax.jit(jaxel.solve)
    for seed in range(2):
        rng = np.random.default_rng([seed, q])
        for g, counts, tolerance in generate_feasible_problems(rng, n, q):
            actual = solve(g) if (counts == 1).all() else solve(*pad_problem(g, counts))
            expected = compute_exact_log_ratio(g, counts)
            assert float(actual.log_ratio) == pytest.approx(expected, rel=tolerance, abs=tolerance)
    for seed in range(50):
        for g in generate_infeasible_problems(np.random.default_rng([seed, q]), n, q):
            assert solve(g).status == Status.INFEASIBLE


@pytest.mark.parametrize("criterion", ["el", "et"])
@pytest.mark.slow
def test_nearly_dependent_columns_are_accurate_to_rounding_error(criterion):
    normal = np.random.default_rng(0).normal(size=(50_000, 2)) + 1
    for relative_distance in (1e-8, 1e-10, 1e-11):
        g = np.column_stack([normal[:, 0], normal[:, 0] + relative_distance * normal[:, 1]])
        expected = float(jaxel.log_ratio(g @ [[1, -1], [0, 1]], criterion=criterion))
        for rows in (g, g[::-1]):
            actual = float(jaxel.log_ratio(rows, criterion=criterion))
            assert actual == pytest.approx(expected, rel=2e-16 / relative_distance)


def test_dependent_columns_do_not_change_the_log_ratio():
    for seed in range(50):
        rng = np.random.default_rng(seed)
        g = rng.normal(size=(60, 3)) + 0.2
        redundant = np.column_stack([g @ rng.normal(size=(3, 8)), np.zeros(60), g[:, 0] * 1e40])
        expected = float(jaxel.solve(*pad_problem(g)).log_ratio)
        actual = float(jaxel.solve(*pad_problem(redundant)).log_ratio)
        assert actual == pytest.approx(expected, rel=1e-9)
