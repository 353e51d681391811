"""A sweep's results while it runs, and their form as a labelled dataset."""

from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from jaxel._runtime.memory import get_free_bytes
from jaxel._sweep import sizing
from jaxel._sweep.experiment import STATUS_SUFFIX, OutputTypes, is_status_name
from jaxel._sweep.grid import Grid

if TYPE_CHECKING:
    import xarray as xr

MAX_MEMORY_FRACTION = 0.5
RESERVED_NAMES = ("replicate", "n_infeasible", "n_failed", "n_completed")
# xarray propagates the union of the operands' attributes through arithmetic and comparisons. Each
# output has a unique attribute, from which `rate` finds the outputs that an event depends on.
SOURCE_PREFIX = "output:"
STATUS_OF = "status_of"


class ResultBuffer(NamedTuple):
    """Each output as (point, replicate, ...), and the completed replicate count at each point."""

    values: dict[str, np.ndarray]
    completed: np.ndarray

    @classmethod
    def allocate(cls, grid: Grid, replicates: int, outputs: OutputTypes) -> Self:
        """Validate the output names and the memory requirement, and allocate the arrays."""
        output_dims = [
            dim
            for name, x in outputs.items()
            if not is_status_name(name)
            for dim in _name_output_dims(name, x.shape)
        ]
        names = [*RESERVED_NAMES, *grid.axes, *outputs, *output_dims]
        for name in names:
            if names.count(name) > 1 or not name or "/" in name:
                raise ValueError(
                    f"The name {name!r} cannot be used: grid axes and outputs must differ from "
                    f"each other and from {', '.join(RESERVED_NAMES)}, and contain no '/'. "
                    "Rename it."
                )
        required_bytes = grid.size * replicates * sizing.compute_replicate_bytes(outputs)
        free_bytes = get_free_bytes()
        if required_bytes > free_bytes * MAX_MEMORY_FRACTION:
            raise ValueError(
                f"The results would take {required_bytes / 2**30:.3g} GiB, and the limit is "
                f"{MAX_MEMORY_FRACTION:.0%} of the {free_bytes / 2**30:.3g} GiB that is free. "
                "Return smaller outputs from each replicate, or split the grid."
            )
        values = {
            name: np.full(
                (grid.size, replicates, *x.shape), np.nan if x.dtype.kind == "f" else 0, x.dtype
            )
            for name, x in outputs.items()
        }
        return cls(values, np.zeros(grid.size, int))

    @classmethod
    def from_dataset(cls, grid: Grid, dataset: "xr.Dataset") -> Self:
        """The inverse of `to_dataset`."""
        values = {
            str(name): x.values.reshape(grid.size, *x.shape[len(grid.shape) :])
            for name, x in dataset.data_vars.items()
        }
        return cls(values, values.pop("n_completed"))

    @property
    def capacity(self) -> int:
        """The number of replicates allocated at each point."""
        return next(iter(self.values.values())).shape[1]

    def merge_stored(self, stored: Self) -> Self:
        """Return a buffer with the results of `stored`, and the larger of the two capacities.

        A status that is missing from `stored` is CONVERGED.
        """
        if stored.capacity >= self.capacity:
            values = {
                name: stored.values[name]
                if name in stored.values
                else np.zeros((len(x), stored.capacity, *x.shape[2:]), x.dtype)
                for name, x in self.values.items()
            }
            return stored._replace(values=values)
        for name in self.values.keys() & stored.values.keys():
            self.values[name][:, : stored.capacity] = stored.values[name]
        return self._replace(completed=stored.completed)

    def get_output_types(self) -> dict[str, str]:
        """Return the dtype and shape of each output of one replicate, without the statuses."""
        outputs = {k: x for k, x in self.values.items() if not is_status_name(k)}
        return {name: f"{x.dtype}{list(x.shape[2:])}" for name, x in outputs.items()}

    def to_dataset(self, grid: Grid) -> "xr.Dataset":
        """Label the arrays, without copying them."""
        import xarray as xr

        variables: dict[str, tuple] = {
            name: (
                (*grid.axes, "replicate", *_name_output_dims(name, x.shape[2:])),
                x.reshape(grid.shape + x.shape[1:]),
                _build_attrs(name),
            )
            for name, x in self.values.items()
        }
        variables["n_completed"] = tuple(grid.axes), self.completed.reshape(grid.shape)
        dataset = xr.Dataset(variables, grid.build_coordinates())
        # With a coordinate on each output dimension, a selection records the selected entry.
        sizes = {dim: size for dim, size in dataset.sizes.items() if dim not in grid.axes}
        return dataset.assign_coords({dim: np.arange(size) for dim, size in sizes.items()})


def _build_attrs(name: str) -> dict[str, str | int]:
    if is_status_name(name):
        return {STATUS_OF: name.removesuffix(STATUS_SUFFIX)}
    return {SOURCE_PREFIX + name: 1}


def _name_output_dims(name: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{name.removesuffix(STATUS_SUFFIX)}_dim_{axis}" for axis in range(len(shape))]
