"""Data for examples."""

from importlib import resources

import numpy as np


def engel() -> dict[str, np.ndarray]:
    """The annual `income` and food expenditure, `foodexp`, of 235 Belgian working-class households.

    The values are in Belgian francs, and in the public domain. Ernst Engel published them in 1857.
    This copy is the one that Koenker and Bassett used (Econometrica 50, 1982), from statsmodels.
    """
    text = resources.files("jaxel").joinpath("engel.csv").read_text(encoding="utf-8")
    header, *rows = (line.split(",") for line in text.splitlines() if not line.startswith("#"))
    return dict(zip(header, np.array(rows, float).T.copy(), strict=True))
