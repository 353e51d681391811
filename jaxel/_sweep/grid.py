"""A sweep's grid: its labels, its points, and the random stream of each point."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

import jax
import numpy as np

MAX_POINTS = 10**6
KEY_BYTES = 8  # of a Threefry key

Label = bool | int | float | str


class Group(NamedTuple):
    """The points that differ only in floats, and so share one trace."""

    static_values: dict[str, object]
    traced_names: tuple[str, ...]
    points: np.ndarray  # indices into the flattened grid
    floats: np.ndarray  # (points, traced_names)
    streams: np.ndarray  # (points, 2): the data of each point's key


class Grid:
    """Named axes. Every value has a label, which identifies it in results and in random keys."""

    def __init__(self, axes: Mapping[str, object] | None) -> None:
        axes = {} if axes is None else axes
        if not isinstance(axes, Mapping) or not all(isinstance(name, str) for name in axes):
            raise TypeError('grid must be a dict of lists by argument name, like {"n": [20, 50]}.')
        self.axes = {name: _build_axis(name, values) for name, values in axes.items()}
        self.labels = {name: list(axis) for name, axis in self.axes.items()}
        self.shape = tuple(map(len, self.axes.values()))
        self.size = math.prod(self.shape)
        if self.size > MAX_POINTS:
            raise ValueError(
                f"The grid has {self.size:,} points, and the limit is {MAX_POINTS:,}. "
                "Split it: a point's results do not depend on the other points."
            )

    def build_coordinates(self) -> dict[str, np.ndarray]:
        """Return an array of labels for each axis. Labels of mixed types become strings."""
        return {
            name: np.array(labels if len(set(map(type, labels))) == 1 else list(map(str, labels)))
            for name, labels in self.labels.items()
        }

    def build_groups(self, seed: int) -> list[Group]:
        """Return all points, grouped by their static values."""
        points_by_group: dict[tuple, list] = {}
        for index, labels in enumerate(itertools.product(*self.axes.values())):
            point = dict(zip(self.axes, labels, strict=True))
            floats = {
                name: value
                for name, label in point.items()
                if isinstance(value := self.axes[name][label], float)
            }
            static = tuple(item for item in point.items() if item[0] not in floats)
            points_by_group.setdefault((static, tuple(floats)), []).append(
                (index, list(floats.values()), _derive_stream(seed, point))
            )
        return [
            Group(
                {name: self.axes[name][label] for name, label in static},
                traced,
                *map(np.array, zip(*rows, strict=True)),
            )
            for (static, traced), rows in points_by_group.items()
        ]


def _build_axis(name: str, axis_values: object) -> dict[Label, object]:
    if (
        not isinstance(axis_values, Iterable)
        or isinstance(axis_values, str | Set)
        or _is_scalar(axis_values)
    ):
        raise TypeError(f"grid[{name!r}] must be a list of values. For one value, write [value].")
    if isinstance(axis_values, jax.Array):
        axis_values = np.asarray(axis_values)
    labels = list(itertools.islice(axis_values, MAX_POINTS + 1))
    if len(labels) > MAX_POINTS:
        raise ValueError(
            f"grid[{name!r}] has too many values: the limit is {MAX_POINTS:,} points. "
            "Split it: a point's results do not depend on the other points."
        )
    labels = _convert_scalars(labels)
    values = _convert_scalars(axis_values.values()) if isinstance(axis_values, Mapping) else labels
    if not values:
        raise ValueError(f"grid[{name!r}] is empty. Give it at least one value.")
    axis: dict[Label, object] = {}
    for label, value in zip((_build_label(name, label) for label in labels), values, strict=True):
        if label in axis:
            raise ValueError(
                f"grid[{name!r}] has {label!r} twice. Remove one, or label them separately with a "
                "dict of values by label."
            )
        axis[label] = value
    return axis


def _is_scalar(value: object) -> bool:
    return isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0


def _convert_scalars(values: Iterable) -> list:
    """Convert to Python scalars. A mixture of ints and floats, like [0, 0.5], becomes floats."""
    converted = [value.item() if _is_scalar(value) else value for value in values]
    return list(map(float, converted)) if set(map(type, converted)) == {int, float} else converted


def _build_label(name: str, value: object) -> Label:
    if isinstance(value, float) and math.isnan(value):
        raise ValueError(f"grid[{name!r}] contains NaN, which cannot label a result. Remove it.")
    if isinstance(value, Label):
        return value
    if hasattr(value, "__name__"):
        return value.__name__
    has_repr = value is None or isinstance(value, tuple) or dataclasses.is_dataclass(value)
    if has_repr and " at 0x" not in repr(value):  # an address would change the keys in each run
        return repr(value)
    raise TypeError(
        f"grid[{name!r}] contains a {type(value).__name__}, which cannot label a result. "
        'Pass a dict of values by label instead of the list, like {"first": value}.'
    )


def _derive_stream(seed: int, point: dict[str, Label]) -> np.ndarray:
    # 0, 0.0 and −0.0 are one value: which of them is passed can depend on the rest of the axis.
    items = [
        (k, int(v) if isinstance(v, float) and v.is_integer() else v) for k, v in point.items()
    ]
    digest = hashlib.sha256(ascii((seed, sorted(items))).encode()).digest()
    return np.frombuffer(digest[:KEY_BYTES], "<u4")
