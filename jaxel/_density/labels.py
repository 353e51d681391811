"""A label for each scalar in a dict of parameters."""

from collections.abc import Mapping

import numpy as np


def list_labels(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """A label for each scalar in named arrays: "a", "mean[0]", "effect[1, 2]"."""
    return [
        f"{name}{list(index)}" if shape else name
        for name, shape in shapes.items()
        for index in np.ndindex(shape)
    ]


def require_distinct_labels(shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse names that are not text, and a name such as "a[0]" beside a vector "a"."""
    for name in shapes:
        if not isinstance(name, str):
            raise TypeError(f"Parameter names must be strings, not {name!r}.")
        base = name.rpartition("[")[0]
        if shapes.get(base) and name in list_labels({base: shapes[base]}):
            raise ValueError(
                f"The parameter {name!r} has the label of an entry of {base!r}. Rename it."
            )


def find_label_indices(shapes: Mapping[str, tuple[int, ...]], name: str) -> list[int]:
    """Where a whole parameter, or one of its scalars, is in `labels(shapes)`."""
    all_labels = list_labels(shapes)
    if name not in shapes and name not in all_labels:
        raise ValueError(f"There is no parameter {name!r}. There are {all_labels}.")
    requested_labels = list_labels({name: shapes[name]}) if name in shapes else [name]
    return [all_labels.index(label) for label in requested_labels]
