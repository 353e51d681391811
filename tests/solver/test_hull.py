import jax
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxel
from jaxel import Hull
from tests.solver.hard_cases import PADDED_CASES


def find_face_rows(g):
    """Return a mask of the rows that can have positive weight, by linear programming."""
    n = len(g)
    result = linprog(
        np.r_[-np.ones(n), np.zeros(n)],
        A_eq=np.c_[g.T, g.T],
        b_eq=np.zeros(g.shape[1]),
        bounds=[(0, 1)] * n + [(0, None)] * n,
    )
    return result.x[:n] > 0.5


@pytest.mark.parametrize("case", PADDED_CASES, ids=lambda case: case["name"])
def test_hard_case(case):
    position = jaxel.hull_position(case["g"], case["counts"])
    direction = np.asarray(jaxel.separating_direction(case["g"], case["counts"]))[: case["q"]]
    products = case["rows"] @ direction
    if case["feasible"]:
        assert position is Hull.INSIDE
        assert not direction.any()
    elif "boundary" in case["name"]:
        assert position is Hull.BOUNDARY
        assert (products >= -1e-12 * np.abs(case["rows"]) @ np.abs(direction)).all()
        assert products.max() > 1e-3
    else:
        assert position is Hull.OUTSIDE
        assert (products > 0).all()
        assert np.linalg.norm(direction) == pytest.approx(1)


@pytest.mark.slow
def test_small_integer_problems_against_linear_programming():
    rng = np.random.default_rng(0)
    g = rng.choice([-2.0, -1, 0, 1, 2], (600, 8, 4), p=[0.05, 0.2, 0.4, 0.25, 0.1])
    counts = np.c_[np.ones(600), rng.random((600, 7)) < 0.9]
    g[::2] = g[::2] @ (rng.integers(-3, 4, (300, 4, 4)) * [1, 2.0**40, 1, 2.0**-40])
    positions = jax.jit(jax.vmap(jaxel.hull_position))(g, counts)
    directions = np.asarray(jax.vmap(jaxel.separating_direction)(g, counts))

    for rows, has_count, position, direction in zip(
        g, counts > 0, positions, directions, strict=True
    ):
        rows = rows[has_count]
        face = find_face_rows(rows / np.maximum(np.abs(rows).max(0), 1e-30))
        assert position == (
            Hull.INSIDE if face.all() else Hull.BOUNDARY if face.any() else Hull.OUTSIDE
        )
        products, tolerance = rows @ direction, 1e-12 * np.abs(rows).max(0) @ np.abs(direction)
        assert (np.abs(products[face]) <= tolerance).all()
        assert (products[~face] > tolerance).all()
    assert np.bincount(positions).min() >= 20


def test_non_finite_rows_give_undetermined_unless_their_count_is_zero():
    g = [-1.0, 2.0, np.nan]
    assert jaxel.hull_position(g, [1.0, 1.0, 1.0]) is Hull.UNDETERMINED
    assert np.isnan(jaxel.separating_direction(g, [1.0, 1.0, 1.0])).all()
    assert jaxel.hull_position(g, [1.0, 1.0, 0.0]) is Hull.INSIDE
