"""`sample`: from a NumPyro model to an ArviZ posterior."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jaxel._bayes import report
from jaxel._bayes.datatree import build_datatree
from jaxel._bayes.diagnostics import MIN_DRAWS, MIN_ESS, Diagnostics, compute_diagnostics
from jaxel._bayes.methods import MAX_INDEPENDENCE_SIZE, METHODS, prepare_sampler
from jaxel._bayes.runner import ChainRunner, Sampler, concatenate_infos
from jaxel._errors import ConvergenceError, EmptySetError, SamplingWarning
from jaxel._initialisation.modes import Explorer, find_modes
from jaxel._inputs.numpyro_model import TracedModel
from jaxel._inputs.validation import validate_integer
from jaxel._runtime.memory import get_free_bytes, require_memory
from jaxel._runtime.types import PyTree

if TYPE_CHECKING:
    import xarray as xr

MAX_STORED = 10**9  # numbers in the draws
STATISTIC_COUNT = 8  # numbers recorded at each step, beside the position
RUN_COPY_COUNT = 8  # of the steps, at the peak of joining and ranking them
VALUE_COPY_COUNT = 2  # of the sites' values: on the device, and in the result
MIN_DRAWS_FOR_EXTENSION = 1000  # over all chains; a shorter run is never extended
# Stricter than the warnings, so that another implementation of the diagnostics agrees.
TARGET_R_HAT, TARGET_ESS = 1.008, 1.25 * MIN_ESS


class SamplingOptions(NamedTuple):
    """The options of `sample`."""

    draws: int = 1000
    warmup: int | None = None
    chains: int = 4
    seed: int = 0
    method: str | None = None
    progress: bool = True

    def validate(self) -> "SamplingOptions":
        """The same options, with integers as `int`."""
        if self.method not in (None, *METHODS):
            raise ValueError(
                f"method must be None or one of {tuple(METHODS)}, not {self.method!r}."
            )
        return self._replace(
            draws=validate_integer("draws", self.draws, 1),
            warmup=None if self.warmup is None else validate_integer("warmup", self.warmup, 0),
            chains=validate_integer("chains", self.chains, 1),
            seed=validate_integer("seed", self.seed, 0),
        )


class _Run(NamedTuple):
    values: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    attrs: dict[str, Any]
    warning_messages: list[str]

    @property
    def sort_key(self) -> tuple[int, int, int]:
        """Lower is better: the warnings, the divergences and the thinning."""
        return len(self.warning_messages), self.stats["diverging"].sum(), self.attrs["thinning"]


def sample(
    model: Callable,
    *args: object,
    draws: int = 1000,
    warmup: int | None = None,
    chains: int = 4,
    seed: int = 0,
    method: str | None = None,
    init: Mapping[str, ArrayLike] | None = None,
    progress: bool = True,
    **kwargs: object,
) -> "xr.DataTree":
    """Draw from the posterior of a NumPyro model, which is called as `model(*args, **kwargs)`.

    Args:
        model: a NumPyro model, usually with a `jaxel.factor`.
        *args: its arguments. Lists, columns and data frames reach it as arrays.
        draws: how many to return from each chain. Chains that mix slowly run longer,
            and are thinned to this number.
        warmup: steps in each chain before the draws. By default, as many as adaptation needs.
        chains: how many chains, spread over the cores or devices.
        seed: the same seed gives the same draws.
        method: "nuts", "hmc" or "independence". By default, one that suits the model; the
            result's `attrs["method"]` says which.
        init: values for some or all parameters, from which the search for a start begins.
        progress: whether to show a progress bar.
        **kwargs: more arguments for the model.

    Returns:
        An `xarray.DataTree` for ArviZ, with the groups `posterior` and `sample_stats`.

    Raises:
        EmptySetError: no feasible start was found.
        ConvergenceError: a chain could not move.
    """
    options = SamplingOptions(draws, warmup, chains, seed, method, progress).validate()
    traced = TracedModel(model, args, kwargs)
    return sample_traced_model(traced, traced.find_position(init), options)


def sample_traced_model(
    model: TracedModel,
    origin: np.ndarray,
    options: SamplingOptions,
    extra_warnings: Sequence[str] = (),
    extra_attrs: Mapping[str, object] | None = None,
) -> "xr.DataTree":
    """`sample`, for a model that is traced already."""
    _require_storage(model, options)
    rng = np.random.default_rng(options.seed)
    try:
        best = _run_chains(model, origin, options, rng)
    except ConvergenceError:  # a chain can be stuck in a funnel's neck
        if (second := _run_non_centred(model, options, rng)) is None:
            raise
        best = second
    else:
        # Slow mixing or a divergence indicates a funnel, whose neck the chains may have missed.
        if best.sort_key > (0, 0, 1) and (second := _run_non_centred(model, options, rng)):
            best = min(second, best, key=lambda run: run.sort_key)

    messages = [*best.warning_messages, *extra_warnings]
    for message in messages:
        warnings.warn(message, SamplingWarning, stacklevel=3)
    attrs = {**best.attrs, "warnings": " ".join(messages), **(extra_attrs or {})}
    return build_datatree(best.values, best.stats, model.dims, attrs)


def _run_non_centred(
    model: TracedModel, options: SamplingOptions, rng: np.random.Generator
) -> _Run | None:
    """The run with standardised effects, or None if the model has none or that run fails."""
    if (non_centred := model.trace_non_centred()) is not None:
        with contextlib.suppress(EmptySetError, ConvergenceError):
            run = _run_chains(non_centred, np.zeros(model.layout.size), options, rng)
            run.attrs["non_centred"] = 1
            return run
    return None


def _run_chains(
    model: TracedModel, origin: np.ndarray, options: SamplingOptions, rng: np.random.Generator
) -> _Run:
    modes = find_modes(Explorer(model.density), origin, rng, model.description)
    with ChainRunner(model.density, options.chains, options.progress) as runner:
        sampler = prepare_sampler(runner, modes, options.method, options.warmup, rng)
        info, thinning, diagnostics = _draw_until_mixed(sampler, options, len(origin))

    stats = report.build_statistics(sampler, info, thinning)
    messages = report.list_warnings(model.layout.labels, stats, diagnostics, thinning)
    # Among many parameters, a barrier on the straight line between two points may be just a bend.
    mode_count = len(modes) if len(origin) <= MAX_INDEPENDENCE_SIZE else 1
    if (
        mode_count > 1
        and not METHODS[sampler.method].crosses_modes
        and (mode_count > options.chains or messages)
    ):
        messages.append(
            f"The search found {mode_count} separate modes, and {sampler.method} cannot weigh one "
            'against another. Use method="independence".'
        )
    values = model.compute_values(info.position[:, thinning - 1 :: thinning])
    attrs = {"method": sampler.method, "warmup": sampler.warmup, "thinning": thinning}
    return _Run(values, stats, attrs | {"modes": mode_count, "non_centred": 0}, messages)


def _draw_until_mixed(
    sampler: Sampler, options: SamplingOptions, size: int
) -> tuple[PyTree, int, Diagnostics | None]:
    """Run the chains, doubling their length and thinning while they have not mixed."""
    state, infos, thinning, kept_count = sampler.state, [], 1, options.chains * options.draws
    while True:
        state, info = sampler.run(state, options.draws * max(thinning // 2, 1), "sampling")
        infos.append(info)
        info = concatenate_infos(infos, axis=1)
        if options.draws < MIN_DRAWS:
            return info, thinning, None
        diagnostics = compute_diagnostics(info.position[:, thinning - 1 :: thinning])
        next_count = 2 * thinning * kept_count
        if (
            (diagnostics.r_hat.max() < TARGET_R_HAT and diagnostics.ess.min() > TARGET_ESS)
            or kept_count < MIN_DRAWS_FOR_EXTENSION
            or thinning == METHODS[sampler.method].max_thinning
            or next_count * size > MAX_STORED
            or _estimate_run_bytes(next_count, size) > get_free_bytes()
        ):
            report.require_movement(info.position, info.status)
            return info, thinning, diagnostics
        thinning *= 2


def _require_storage(model: TracedModel, options: SamplingOptions) -> None:
    step_count, size = options.chains * (options.draws + (options.warmup or 0)), model.layout.size
    if step_count * (size + STATISTIC_COUNT) > MAX_STORED:
        raise ValueError(
            f"{options.chains} chains of this length would store over {MAX_STORED:.0e} numbers. "
            "Ask for fewer draws."
        )
    types, draw_count = model.value_types, options.chains * options.draws
    largest = max(types, key=lambda name: types[name].size)
    value_bytes = sum(value.size * value.dtype.itemsize for value in types.values())
    require_memory(
        _estimate_run_bytes(step_count, size) + VALUE_COPY_COUNT * draw_count * value_bytes,
        f"Storing {draw_count:,} draws of {largest!r}, with shape {types[largest].shape},",
        "Ask for fewer draws, or compute a large deterministic site from the draws afterwards.",
    )


def _estimate_run_bytes(step_count: int, size: int) -> int:
    return 8 * step_count * (RUN_COPY_COUNT * size + 2 * STATISTIC_COUNT)
