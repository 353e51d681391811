"""Convert user data in any supported container to arrays."""

import copy
import itertools
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath
from numpy.typing import DTypeLike

from jaxel._inputs.frames import REAL_DTYPE_KINDS, Table, get_index, is_frame
from jaxel._runtime.memory import require_memory
from jaxel._runtime.types import UserData

INT64_LIMIT = 2**63
BYTES_PER_ENTRY = 8
MAX_LISTED_ROWS = 5

type ArrayMap = Callable[[str, Any], UserData]  # (label, array) -> replacement array


def convert_to_real(value: UserData, name: str) -> UserData:
    """Return a NumPy or JAX array of booleans, integers or floats, with NaN for missing values."""
    if isinstance(value, jax.Array) or type(value) is np.ndarray:
        array: UserData = value
    elif is_frame(value):
        array = _stack_columns(Table(value), name)
    elif isinstance(value, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(value), np.nan, convert_to_real(value.data, name))
    else:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        try:
            array = jnp.asarray(value) if is_traced else np.asarray(value)
        except ValueError as error:
            raise ValueError(
                f"{name} must be rectangular, but its rows differ in length."
            ) from error
    if array.dtype == object:
        array = _convert_object_array(array, name)
    if array.dtype.kind == "c":
        raise TypeError(
            f"{name} is complex. Give its real and imaginary parts as separate columns."
        )
    if array.dtype.kind not in REAL_DTYPE_KINDS and not jnp.issubdtype(array.dtype, jnp.floating):
        description = "text" if array.dtype.kind in "UST" else f"values of type {array.dtype}"
        raise TypeError(f"{name} holds {description}. Convert it to numbers, or to integer codes.")
    return array


def _convert_object_array(array: np.ndarray, name: str) -> np.ndarray:
    import pandas as pd

    filled = np.where(pd.isna(array), np.nan, array)
    for entry in filled.flat:
        if not isinstance(entry, numbers.Number | np.bool_):
            description = "text" if isinstance(entry, str) else f"a {type(entry).__name__}"
            raise TypeError(
                f"{name} holds {description}, such as {entry!r:.40}. Convert it to numbers, or to "
                "integer codes."
            )
    return filled.astype(complex if any(isinstance(e, complex) for e in filled.flat) else float)


def _stack_columns(table: Table, name: str) -> np.ndarray:
    """Return a frame as a matrix, in the common dtype of its columns."""
    if not table.labels:
        raise ValueError(f"{name} has no columns.")
    columns = table.iterate_native_columns()
    return np.stack([convert_to_real(column, f"Column {key!r}") for key, column in columns], axis=1)


def _promote_to_64_bits[T: (np.ndarray, Array)](array: T, label: str) -> T:
    """Promote to 64 bits, so that a model's arithmetic does not round. NumPy input is copied."""
    require_memory(
        BYTES_PER_ENTRY * array.size, f"{label}, in 64 bits,", "Use fewer rows or columns."
    )
    if array.dtype.kind == "b":
        return array.astype(bool)
    fits_int64 = array.dtype.kind in "iu"
    if array.dtype == np.uint64 and not isinstance(array, jax.core.Tracer):
        fits_int64 = int(np.asarray(array).max(initial=0)) < INT64_LIMIT
    return array.astype(np.int64 if fits_int64 else np.float64)


class Column(np.ndarray):
    """A frame's column as a NumPy array, with the `values` and `to_numpy` of a Series."""

    @property
    def values(self) -> np.ndarray:
        """The column as a base-class `ndarray`."""
        return np.asarray(self)

    def to_numpy(self, dtype: DTypeLike | None = None) -> np.ndarray:
        """The column as a base-class `ndarray`."""
        return np.asarray(self, dtype)

    def __array_wrap__(
        self, result: np.ndarray, context: tuple | None = None, return_scalar: bool = False
    ) -> UserData:
        """Return floats from an integer product or power that has overflowed."""
        if (
            context
            and result.dtype.kind == "i"
            and context[0] in (np.multiply, np.power, np.square)
        ):
            ufunc, operands, _ = context
            floats = ufunc(*(np.asarray(operand, float) for operand in operands[: ufunc.nin]))
            if np.abs(floats).max(initial=0) >= INT64_LIMIT:
                result = np.asarray(floats)
        return super().__array_wrap__(result, context, return_scalar)


class Frame(Mapping):
    """A model's view of a `Table`: `frame["x"]`, `frame.x` and `frame[["x", "z"]]` are arrays.

    Columns are converted when read, so unread columns may have any dtype.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._cache: dict[Hashable, Column] = {}
        self._transform: Callable[[Hashable, Column], Column] | None = None
        self.columns = list(table.labels)
        self.shape = table.native.shape

    def __getitem__(self, key: Hashable | list[Hashable]) -> Column:
        if isinstance(key, list):
            return np.stack([self[name] for name in key], axis=1).view(Column)
        if not isinstance(key, Hashable) or key not in self._cache:
            native_column = self._table.get_native_column(key)
            self._cache[key] = _convert_column(native_column, f"Column {key!r}")
        column = self._cache[key]
        return column if self._transform is None else self._transform(key, column)

    def __getattr__(self, name: str) -> Column:
        if name not in self.__dict__.get("columns", ()):
            raise AttributeError(
                f"The data have no column {name!r}. Inside a model a frame exposes only its "
                "columns, so reshape it before the call."
            )
        return self[name]

    def head(self, n: int) -> "Frame":
        """Return the first `n` rows."""
        return Frame(self._table.take_first_rows(n))

    def get_used_columns(self) -> dict[Hashable, Column]:
        """Return the columns that have been read, from this frame or from one mapped from it."""
        return {key: self[key] for key in self._cache}

    def map_columns(self, function: Callable[[Hashable, Column], Column]) -> "Frame":
        """Return a frame whose columns are `function(key, column)`, evaluated when read."""
        mapped = copy.copy(self)
        mapped._transform = lambda key, _: function(key, self[key])
        return mapped

    def __iter__(self) -> Iterator:
        return iter(self.columns)

    def __len__(self) -> int:
        return self.shape[0]


def _convert_column(series: object, label: str) -> Column:
    return _promote_to_64_bits(convert_to_real(series, label), label).view(Column)


def _is_numeric_sequence(value: UserData) -> bool:
    """Return whether a list or tuple represents one array. A tuple of integers may be a shape."""
    if isinstance(value, list) and value and all(isinstance(row, list | tuple) for row in value):
        return len(set(map(len, value))) == 1 and all(
            _is_numeric_sequence(list(row)) for row in value
        )
    if type(value) not in (list, tuple):
        return False
    types = set(map(type, value))
    numeric_types = {cls for cls in types if issubclass(cls, numbers.Number | np.bool_)}
    return (
        bool(numeric_types)
        and types - numeric_types <= {type(None)}
        and (type(value), types) != (tuple, {int})
    )


def prepare_data(data: object, name: str, deep_copy: bool = False) -> UserData:
    """Convert every array, list of numbers, column and frame in a pytree, and no other leaf.

    With `deep_copy`, the result shares no mutable state with `data`.
    """

    def convert_leaf(path: KeyPath, leaf: UserData) -> UserData:
        label = name + jax.tree_util.keystr(path)
        if isinstance(leaf, Frame) or (isinstance(leaf, Column) and not deep_copy):
            return leaf
        if is_frame(leaf):
            return Frame(Table(leaf).copy_frame() if deep_copy else Table(leaf))
        if hasattr(leaf, "to_numpy"):
            return _convert_column(leaf, label)
        if _is_numeric_sequence(leaf) or isinstance(leaf, jax.Array | np.ndarray | range):
            with jax.ensure_compile_time_eval():
                array = _promote_to_64_bits(convert_to_real(leaf, label), label)
                # On a CPU, a JAX array can be a view of the caller's NumPy array.
                is_shared = deep_copy and isinstance(leaf, jax.Array)
                return jax.device_put(array, may_alias=False if is_shared else None)
        return copy.deepcopy(leaf) if deep_copy and not callable(leaf) else leaf

    return jax.tree_util.tree_map_with_path(convert_leaf, data, is_leaf=_is_numeric_sequence)


def map_arrays(function: ArrayMap, data: object, name: str) -> UserData:
    """Replace each array in prepared data by `function(label, array)`, in the same container."""

    def replace_array(label: str, array: UserData) -> UserData:
        if (result := function(label, array)) is array:
            return array
        if isinstance(array, Column):
            return result.view(Column)
        with jax.ensure_compile_time_eval():
            return jax.device_put(result)

    def replace_leaf(path: KeyPath, leaf: object) -> object:
        label = _format_leaf_label(name, path)
        if isinstance(leaf, Frame):
            return leaf.map_columns(lambda key, column: replace_array(f"{label}[{key!r}]", column))
        return replace_array(label, leaf) if isinstance(leaf, jax.Array | Column) else leaf

    return jax.tree_util.tree_map_with_path(replace_leaf, data)


def list_arrays(data: object, name: str) -> dict[str, Array | Column]:
    """Return the arrays in prepared data by label, including each frame column that was read."""
    arrays: dict[str, Array | Column] = {}
    for path, leaf in jax.tree_util.tree_leaves_with_path(data):
        label = _format_leaf_label(name, path)
        if isinstance(leaf, Frame):
            arrays |= {f"{label}[{key!r}]": x for key, x in leaf.get_used_columns().items()}
        elif isinstance(leaf, jax.Array | Column):
            arrays[label] = leaf
    return arrays


def _format_leaf_label(name: str, path: KeyPath) -> str:
    """If `name` is empty, the data are a dict of arguments, and the first key is the name."""
    return (name or path[0].key) + jax.tree_util.keystr(path if name else path[1:])


def describe_non_finite(data: object, name: str) -> list[str]:
    """Describe each array in prepared data that contains NaN or infinity."""
    return [
        f"{label} holds NaN or infinity in {describe_rows(is_invalid)}"
        for label, array in list_arrays(data, name).items()
        if (is_invalid := ~np.isfinite(np.atleast_1d(array))).any()
    ]


def require_aligned(arguments: Mapping[str, object]) -> None:
    """Reject pandas objects whose indexes have the same labels in different orders."""
    indexes = [
        (_format_leaf_label("", path), index)
        for path, leaf in jax.tree.leaves_with_path(
            dict(arguments), is_leaf=_is_sequence_of_scalars
        )
        if (index := get_index(leaf)) is not None
    ]
    indexes.sort(key=lambda item: len(item[1]))
    for (label, index), (other_label, other) in itertools.pairwise(indexes):
        if len(index) == len(other) and not index.equals(other) and index.isin(other).all():
            raise ValueError(
                f"{label} and {other_label} have the same index in different orders, and jaxel "
                "matches rows by position. Reindex one, or pass its .to_numpy()."
            )


def _is_sequence_of_scalars(value: UserData) -> bool:
    return (
        type(value) in (list, tuple)
        and bool(value)
        and np.isscalar(value[0])
        and np.isscalar(value[-1])
    )


def count_rows(data: object) -> int:
    """Return the number of rows that the arrays in prepared data share."""
    lengths = {len(leaf) for leaf in jax.tree.leaves(data) if getattr(leaf, "shape", ())}
    if len(lengths) != 1:
        raise ValueError(f"The arrays in data must have equally many rows, not {sorted(lengths)}.")
    return lengths.pop()


def take_first_rows(data: object, n: int) -> UserData:
    """Truncate prepared data to the first `n` rows."""

    def truncate_leaf(leaf: UserData) -> UserData:
        if isinstance(leaf, Frame):
            return leaf.head(n)
        return leaf[:n] if getattr(leaf, "shape", ()) else leaf

    return jax.tree.map(truncate_leaf, data)


def describe_rows(flags: np.ndarray) -> str:
    """Format the zero-based indices of the first rows in which `flags` has a true entry."""
    rows = np.flatnonzero(flags.reshape(len(flags), -1).any(1))
    listed = ", ".join(map(str, rows[:MAX_LISTED_ROWS]))
    suffix = f" and {len(rows) - MAX_LISTED_ROWS} more" if len(rows) > MAX_LISTED_ROWS else ""
    return f"row {listed}" if len(rows) == 1 else f"rows {listed}{suffix}"
