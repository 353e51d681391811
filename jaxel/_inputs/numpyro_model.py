"""Read a NumPyro model into a `LogDensity`."""

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import AffineTransform, Transform

from jaxel._density.evaluation import compute_values
from jaxel._density.log_density import DensityComponents, LogDensity
from jaxel._density.parameters import ParameterLayout
from jaxel._inputs.arrays import convert_to_real, prepare_data, require_aligned
from jaxel._inputs.audit.audit import audit_model, require_no_hidden_nan
from jaxel._inputs.description import ModelDescription
from jaxel._inputs.factor import MomentFactor
from jaxel._inputs.sampling_design import SamplingDesign
from jaxel._runtime.arrays import AnyArray
from jaxel._runtime.precision import require_float64
from jaxel._runtime.tracing import get_output_types, trace_to_pytree

MAX_PARAMETERS = 5000  # whitening is dense
LOCATION_SCALE_FAMILIES = (dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy, dist.Logistic)

type Site = dict[str, Any]
type Arguments = dict[str, object]
type Substitution = Callable[[Site], tuple[Array, ArrayLike]]  # a value, and its log Jacobian

# NumPyro keeps one stack of handlers for all threads.
_handler_lock = threading.RLock()


class OutsideSupport(ValueError):
    """A value that the prior excludes."""


class _StopTrace(Exception):
    """Ends a run of the model early."""


class _LatentSite(NamedTuple):
    shape: tuple[int, ...]  # of its unconstrained value
    is_constrained: bool
    is_improper: bool
    has_latent_scale: bool


class TracedModel:
    """A model with its arguments, traced now, so that it reflects every value that it reads.

    Attributes:
        density: over the latent sites' unconstrained values.
        layout: of those values in a position.
        dims: for each latent or deterministic site, its plates' names by axis.
        designs: for each `jaxel.factor` site.
        value_types: the shape and dtype of each site in `dims`.
    """

    def __init__(
        self,
        model: Callable,
        args: tuple,
        kwargs: Mapping[str, object],
        is_centred: bool = True,
        is_audited: bool = False,
    ) -> None:
        require_float64()
        self._model, self._is_centred = model, is_centred
        self._signature, self._arguments = _bind_arguments(model, args, kwargs)
        self.dims: dict[str, dict[int, str]] = {}
        self.designs: dict[str, SamplingDesign] = {}
        self._sites = self._find_latent_sites()
        sizes = [math.prod(site.shape) for site in self._sites.values()]
        if not 0 < sum(sizes) <= MAX_PARAMETERS:
            raise ValueError(
                f"The model has {sum(sizes)} parameters, and needs between 1 and {MAX_PARAMETERS}. "
                "Each one is a numpyro.sample site that is not observed."
            )
        self.layout = ParameterLayout({name: site.shape for name, site in self._sites.items()})
        origin = np.zeros(self.layout.size)
        if is_audited:
            traced = trace_to_pytree(
                lambda x: self._evaluate(self._arguments, x)[0], origin, is_differentiated=True
            )
        else:
            audit, traced = audit_model(self._evaluate, self._arguments, "", origin)
            require_no_hidden_nan(audit, "")
            self._arguments = audit.data
        require_concrete(traced)
        is_constrained = np.repeat([site.is_constrained for site in self._sites.values()], sizes)
        self.density = LogDensity.from_trace(traced, is_constrained)
        self.value_types = get_output_types(traced).values

    @property
    def has_improper_prior(self) -> bool:
        """Whether some latent site's density does not integrate to 1."""
        return any(site.is_improper for site in self._sites.values())

    @property
    def description(self) -> ModelDescription:
        """The names for error messages."""

        def compute_params(position: np.ndarray) -> dict[str, np.ndarray]:
            values = self.compute_values(position)
            return {name: values[name] for name in self._sites}

        term_names = [f"Factor {name!r}" for name in self.designs]
        unit_names = [design.unit_name for design in self.designs.values()]
        return ModelDescription(term_names, unit_names, compute_params, self._arguments, "")

    def compute_values(self, positions: AnyArray) -> dict[str, AnyArray]:
        """The latent and deterministic sites at positions along any leading axes."""
        is_identity = self._is_centred and not self.density.is_constrained.any()
        if is_identity and self.dims.keys() == self._sites.keys():  # this needs no compile
            return {name: value.copy() for name, value in self.layout.unflatten(positions).items()}
        values = compute_values(
            self.density, positions, sum(x.size for x in self.value_types.values())
        )
        return {name: values[name] for name in self.dims}

    def trace_non_centred(self) -> "TracedModel | None":
        """The same posterior with its effects standardised, if any has a latent scale."""
        if not self._is_centred or not any(x.has_latent_scale for x in self._sites.values()):
            return None
        call = inspect.BoundArguments(self._signature, self._arguments)
        return TracedModel(self._model, call.args, call.kwargs, is_centred=False, is_audited=True)

    def trace_constrained(self, names: list[str]) -> tuple[LogDensity, ParameterLayout]:
        """The density over the latent sites as the user writes them, flattened in this order."""
        layout = ParameterLayout({name: self.value_types[name].shape for name in names})

        def compute_components(position: Array) -> DensityComponents:
            values, is_supported = layout.unflatten(position), []

            def substitute(site: Site) -> tuple[Array, ArrayLike]:
                is_supported.append(jnp.all(site["fn"].support(values[site["name"]])))
                return values[site["name"]], 0.0

            components = self._run_model(substitute, self._arguments)[0]
            base = jnp.where(jnp.array(is_supported).all(), components.base_log_density, -jnp.inf)
            return components._replace(base_log_density=base)

        traced = trace_to_pytree(compute_components, np.zeros(layout.size))
        return LogDensity.from_trace(traced, np.zeros(layout.size, bool)), layout

    def find_position(self, init: Mapping[str, ArrayLike] | None) -> np.ndarray:
        """The position of constrained values, with zeros for the sites that are left out."""
        if init is None:
            return np.zeros(self.layout.size)
        if not isinstance(init, Mapping):
            raise TypeError("init must be a dict from parameter names to values.")
        if unknown := [name for name in init if name not in self._sites]:
            raise ValueError(f"init names {unknown}, but the parameters are {list(self._sites)}.")
        unconstrained = {name: np.zeros(site.shape) for name, site in self._sites.items()}

        def substitute(site: Site) -> tuple[Array, ArrayLike]:
            name, transform = site["name"], self._get_transform(site)
            if name in init:
                unconstrained[name] = _unconstrain_value(
                    site, transform, init[name], self._sites[name].shape
                )
            if name == list(self._sites)[-1]:
                raise _StopTrace  # run eagerly, the rest of the model would compile op by op
            return transform(unconstrained[name]), 0.0

        with contextlib.suppress(_StopTrace):
            self._trace_sites(substitute, self._arguments)
        return self.layout.flatten(unconstrained)

    def _find_latent_sites(self) -> dict[str, _LatentSite]:
        sites = {}

        def substitute(site: Site) -> tuple[Array, ArrayLike]:
            prior, transform = site["fn"], self._get_transform(site)
            shape = transform.inverse_shape(site["kwargs"]["sample_shape"] + prior.shape())
            is_improper = isinstance(_unwrap_distribution(prior), dist.ImproperUniform)
            sites[site["name"]] = _LatentSite(
                shape, not is_real(prior.support), is_improper, _has_latent_scale(site)
            )
            return transform(jnp.zeros(shape)), 0.0

        jax.eval_shape(lambda: self._trace_sites(substitute, self._arguments)[1])
        return sites

    def _get_transform(self, site: Site) -> Transform:
        if self._is_centred or not _has_latent_scale(site):
            return biject_to(site["fn"].support)
        prior = _unwrap_distribution(site["fn"])
        return AffineTransform(prior.loc, prior.scale)

    def _evaluate(
        self, arguments: Arguments, position: Array
    ) -> tuple[DensityComponents, list[Array]]:
        unconstrained = self.layout.unflatten(position)

        def substitute(site: Site) -> tuple[Array, ArrayLike]:
            transform, free = self._get_transform(site), unconstrained[site["name"]]
            value = transform(free)
            return value, jnp.sum(transform.log_abs_det_jacobian(free, value))

        return self._run_model(substitute, arguments)

    def _trace_sites(
        self, substitute: Substitution, arguments: Arguments
    ) -> tuple[dict[str, Site], list[ArrayLike]]:
        log_jacobians = []

        def substitute_latent(site: Site) -> Array | None:
            if not _is_latent(site):
                return None
            value, log_jacobian = substitute(site)
            log_jacobians.append(log_jacobian)
            return value

        model = handlers.substitute(self._model, substitute_fn=substitute_latent)
        call = inspect.BoundArguments(self._signature, arguments)
        with _handler_lock:
            return handlers.trace(model).get_trace(*call.args, **call.kwargs), log_jacobians

    def _run_model(
        self, substitute: Substitution, arguments: Arguments
    ) -> tuple[DensityComponents, list[Array]]:
        """The model's components, and each factor's `g` as the model computed it."""
        sites, log_densities = self._trace_sites(substitute, arguments)
        terms, sources, values = [], [], {}
        for name, site in sites.items():
            scale = 1.0 if site.get("scale") is None else site["scale"]
            if site["type"] == "sample" and isinstance(factor := site["fn"], MomentFactor):
                self.designs[name] = factor.design
                terms.append(factor.term.rescale(jnp.reshape(scale, ())))
                sources.append(factor.g)
            elif site["type"] == "sample":
                log_densities.append(jnp.sum(scale * site["fn"].log_prob(site["value"])))
            if name in self._sites or site["type"] == "deterministic":
                values[name] = jnp.asarray(site["value"])
                self.dims[name] = _get_plate_names(site, values[name].shape)
        base_log_density = functools.reduce(jnp.add, log_densities, jnp.zeros(()))
        return DensityComponents(base_log_density, tuple(terms), values), sources


def require_concrete(pytree: object) -> None:
    """Refuse a model that holds traced values."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(pytree)):
        raise TypeError(
            "The data are traced, as under jit, vmap or jaxel.sweep, and this call runs on the "
            "host. Use jaxel.kernels there."
        )


def is_real(support: constraints.Constraint) -> bool:
    """Whether a constraint allows every value."""
    return isinstance(getattr(support, "base_constraint", support), type(constraints.real))


def _bind_arguments(
    model: Callable, args: tuple, kwargs: Mapping[str, object]
) -> tuple[inspect.Signature, Arguments]:
    if not callable(model):
        raise TypeError(f"model must be a NumPyro model function, not {type(model).__name__}.")
    try:
        call = inspect.signature(model).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"The model cannot be called with these arguments: {error}. Whatever is not an "
            "option of jaxel's, such as draws, warmup or chains, goes to the model."
        ) from error
    require_aligned(call.arguments)
    return call.signature, {
        name: prepare_data(value, name) for name, value in call.arguments.items()
    }


def _is_latent(site: Site) -> bool:
    """Whether the site is a parameter. Raises for what MCMC cannot sample."""
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ValueError(f"Plate {site['name']!r} subsamples, which MCMC cannot do.")
    if site["type"] != "sample" or site["is_observed"]:
        return False
    if site["fn"].support.is_discrete:
        raise ValueError(
            f"Site {site['name']!r} is discrete and not observed. Sum it out, or sample with "
            "NumPyro's own MCMC, where jaxel.factor works too."
        )
    return True


def _unconstrain_value(
    site: Site, transform: Transform, given: ArrayLike, free_shape: tuple[int, ...]
) -> np.ndarray:
    label, support = f"init[{site['name']!r}]", site["fn"].support
    value, shape = convert_to_real(given, label).astype(float), transform.forward_shape(free_shape)
    if value.shape not in (shape, ()):
        raise ValueError(f"{label} must have shape {shape}, not {value.shape}.")
    value = np.broadcast_to(value, shape)
    free = np.asarray(transform.inv(value))
    if not (np.isfinite(free).all() and (is_real(support) or np.all(support(value)))):
        raise OutsideSupport(f"{label} must be strictly inside the prior's support, {support}.")
    return free


def _get_plate_names(site: Site, shape: tuple[int, ...]) -> dict[int, str]:
    event_dim = site["fn"].event_dim if "fn" in site else 0
    axes = {plate.dim - event_dim: plate for plate in site.get("cond_indep_stack", ())}
    return {
        axis: plate.name
        for axis, plate in axes.items()
        if len(shape) >= -axis and shape[axis] == plate.size
    }


def _unwrap_distribution(prior: dist.Distribution) -> Any:
    while isinstance(prior, dist.ExpandedDistribution | dist.Independent):
        prior = prior.base_dist
    return prior


def _has_latent_scale(site: Site) -> bool:
    prior = _unwrap_distribution(site["fn"])
    return isinstance(prior, LOCATION_SCALE_FAMILIES) and isinstance(prior.scale, jax.core.Tracer)
