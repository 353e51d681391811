"""The model metadata that error messages use."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class ModelDescription(NamedTuple):
    """A model's names and data, for error messages.

    Attributes:
        term_names: such as "Factor 'el'".
        unit_names: each term's independent unit: "row", "cluster" or "block".
        compute_params: maps a flat position to the parameters by name.
        data: the result of `prepare_data`.
        data_name: labels `data`; "" for a dict of arguments by name.
    """

    term_names: list[str]
    unit_names: list[str]
    compute_params: Callable[[np.ndarray], dict[str, np.ndarray]]
    data: object
    data_name: str


def format_params(params: dict[str, np.ndarray]) -> str:
    """Format `params`, to six significant digits, as a dict that can be passed as `init`.

    >>> format_params({"a": np.array(1 / 3), "b": np.array([1e-9, 2])})
    "{'a': 0.333333, 'b': [1e-09, 2.0]}"
    """
    round_values = np.vectorize(lambda value: float(f"{value:.6g}"), [float])
    return str({name: round_values(value).tolist() for name, value in params.items()})
