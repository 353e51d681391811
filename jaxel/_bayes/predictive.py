"""The row weights at each posterior draw, and the means and predictions that they define."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np
from jax.typing import ArrayLike

from jaxel._bayes.datatree import get_variable_names
from jaxel._density.evaluation import compute_solutions
from jaxel._inputs.arrays import BYTES_PER_ENTRY, convert_to_real
from jaxel._inputs.numpyro_model import TracedModel
from jaxel._inputs.validation import validate_integer
from jaxel._runtime.memory import require_memory
from jaxel._solver.dual import Status

if TYPE_CHECKING:
    import xarray as xr

MAX_WEIGHT_COUNT = 5 * 10**8
MAX_BATCH_WEIGHT_COUNT = 10**6  # in memory at once while they are being reduced


@runtime_checkable
class Traceable(Protocol):
    """A `jaxel.Model`, which is in a higher layer."""

    def trace_model(self, prior: None) -> TracedModel:
        """Trace the model with a flat prior."""


def posterior_weights(
    model: Callable | Traceable,
    posterior: "xr.DataTree",
    *args: object,
    site: str | None = None,
    **kwargs: object,
) -> "xr.DataArray":
    """The probability on each row at each draw, with dimensions (chain, draw, row).

    `model` is a `Model`, or a NumPyro model followed by its arguments. `site` names the factor if
    there are several.
    """
    draws = _WeightedDraws(model, posterior, site, args, kwargs)
    if draws.draw_count * draws.row_count > MAX_WEIGHT_COUNT:
        raise ValueError(
            f"{draws.draw_count} draws of {draws.row_count} weights are over the limit of "
            f"{MAX_WEIGHT_COUNT:.0e} numbers. Thin the posterior, or use posterior_means, which "
            "does not store them."
        )
    draws.require_storage(draws.row_count)
    return draws.label_batches(list(draws.iterate_weights()), "weights", ["row"])


def posterior_means(
    model: Callable | Traceable,
    posterior: "xr.DataTree",
    *args: object,
    values: ArrayLike,
    site: str | None = None,
    **kwargs: object,
) -> "xr.DataArray":
    """Σ wᵢ·valuesᵢ at each draw. `values` is any function of the data, row by row."""
    draws = _WeightedDraws(model, posterior, site, args, kwargs)
    rows = draws.validate_values(values)
    draws.require_storage(rows[0].size)
    is_missing, means = ~np.isfinite(rows), []
    for weights in draws.iterate_weights():
        mean = np.tensordot(weights, np.where(is_missing, 0, rows), 1)
        means.append(np.where(np.tensordot(weights != 0, is_missing, 1), np.nan, mean))
    return draws.label_batches(means, "mean", _list_value_dims(rows))


def posterior_predictive(
    model: Callable | Traceable,
    posterior: "xr.DataTree",
    *args: object,
    values: ArrayLike,
    size: int = 1,
    seed: int = 0,
    site: str | None = None,
    **kwargs: object,
) -> "xr.DataArray":
    """At each draw, `size` new observations: rows of `values`, sampled by that draw's weights."""
    draws = _WeightedDraws(model, posterior, site, args, kwargs)
    rows, rng = draws.validate_values(values), np.random.default_rng(seed)
    size = validate_integer("size", size, 1, MAX_WEIGHT_COUNT // draws.draw_count)
    draws.require_storage(size * rows[0].size)
    samples = []
    for weights in draws.iterate_weights():
        if (weights < 0).any():
            raise ValueError("Some weights are negative, so rows cannot be drawn by them. Use EL.")
        samples.append(rows[np.array([rng.choice(len(rows), size, p=p) for p in weights])])
    return draws.label_batches(samples, "prediction", ["observation", *_list_value_dims(rows)])


def _list_value_dims(values: np.ndarray) -> list[str]:
    return [f"value_dim_{axis}" for axis in range(values.ndim - 1)]


class _WeightedDraws:
    """A posterior's draws, and one factor's weights at each."""

    def __init__(
        self,
        model: Callable | Traceable,
        result: "xr.DataTree",
        site: str | None,
        args: tuple,
        kwargs: dict,
    ) -> None:
        traced = (
            model.trace_model(None)
            if isinstance(model, Traceable)
            else TracedModel(model, args, kwargs)
        )
        sites = list(traced.designs)
        if (site is None and len(sites) != 1) or site not in (None, *sites):
            raise ValueError(f"site must name one of the model's jaxel.factor sites, {sites}.")
        self._term_index = sites.index(site or sites[0])
        self._design = traced.designs[sites[self._term_index]]
        posterior = getattr(result, "posterior", result)
        variable_names = get_variable_names(traced.dims)
        names = list(traced.layout.shapes)
        if missing := [name for name in names if variable_names[name] not in posterior]:
            raise ValueError(f"The posterior has no draws of {missing}. Is it from this model?")
        self._coords = {dim: np.asarray(posterior[dim]) for dim in ("chain", "draw")}
        self._density, layout = traced.trace_constrained(names)
        arrays = {
            name: posterior[variable_names[name]].transpose("chain", "draw", ...).values
            for name in names
        }
        self._positions = layout.flatten(arrays).reshape(-1, layout.size).astype(float)
        self._unit_count = self._density.term_shapes[self._term_index][0]
        self.draw_count = len(self._positions)
        self.row_count = len(self._design.expand_weights(np.ones(self._unit_count)))

    def iterate_weights(self) -> Iterator[np.ndarray]:
        """Yield the row weights, for one batch of draws at a time."""
        batch_size = max(MAX_BATCH_WEIGHT_COUNT // self.row_count, 1)
        for start in range(0, self.draw_count, batch_size):
            positions = self._positions[start : start + batch_size]
            solution = compute_solutions(self._density, positions)[self._term_index]
            if status := int(solution.status.max()):
                raise ValueError(
                    "Some draws have no weights, so they are not from this model and these data. "
                    + Status(status).message
                )
            yield self._design.expand_weights(solution.weights[:, : self._unit_count])

    def require_storage(self, size: int) -> None:
        """Raise unless a result with `size` numbers for each draw fits in memory."""
        request = f"A result of {size:,} numbers for each of {self.draw_count:,} draws"
        byte_count = 2 * BYTES_PER_ENTRY * self.draw_count * size  # batches and concatenation
        require_memory(byte_count, request, "Thin the posterior, or ask for less.")

    def validate_values(self, values: ArrayLike) -> np.ndarray:
        """Return `values` as an array whose first axis has length `row_count`."""
        array = np.asarray(convert_to_real(values, "values"))
        if array.shape[:1] != (self.row_count,):
            raise ValueError(
                f"values must have {self.row_count} rows, but has shape {array.shape}."
            )
        return array

    def label_batches(
        self, batches: list[np.ndarray], name: str, dims: list[str]
    ) -> "xr.DataArray":
        """Concatenate `batches` into an array with dimensions (chain, draw, *dims)."""
        import xarray as xr

        array = np.concatenate(batches)
        array = array.reshape(*map(len, self._coords.values()), *array.shape[1:])
        return xr.DataArray(array, self._coords, ["chain", "draw", *dims], name)
