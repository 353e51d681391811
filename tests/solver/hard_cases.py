"""The certified hard cases, and zero padding that limits the number of compilations."""

import json

import numpy as np

from tests.support import REFERENCE

# A zero column forces the Newton fallback, so tests of BFGS need a shape for each small q.
FINE_SHAPES = [(1500, q) for q in (1, 2, 3, 4, 5, 10, 30)]
COARSE_SHAPES = [(1500, 7), (300, 30)]


def load_cases():
    """Return each case's index entry, with its `g` and its `counts` (None if it has none)."""
    with np.load(REFERENCE / "hard_cases.npz") as archive:
        return [
            case
            | {"g": archive[case["name"] + "/g"], "counts": archive.get(case["name"] + "/counts")}
            for case in json.loads(archive["index"].tobytes())
        ]


def pad_problem(g, counts=None, shapes=FINE_SHAPES):
    """Pad with zero counts and zero columns to the first of `shapes` that has enough columns."""
    n, q = g.shape
    row_count, column_count = next(shape for shape in shapes if q <= shape[1])
    counts = np.ones(n) if counts is None else counts.astype(float)
    return np.pad(g, ((0, row_count - n), (0, column_count - q))), np.pad(
        counts, (0, row_count - n)
    )


def pad_case(case):
    """Pad to `COARSE_SHAPES`, and store the unpadded rows with a positive count as `rows`."""
    g, counts = pad_problem(case["g"], case["counts"], COARSE_SHAPES)
    return case | {"rows": g[counts > 0, : case["q"]], "g": g, "counts": counts}


CASES = load_cases()
PADDED_CASES = list(map(pad_case, CASES))
