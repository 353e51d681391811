"""`Model`: estimating equations with their data."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions.constraints import Constraint
from scipy.special import softmax

from jaxel._bayes.evidence import Evidence, estimate_evidence, require_proper
from jaxel._bayes.sample import SamplingOptions, sample_traced_model
from jaxel._density.log_density import LogDensity
from jaxel._density.parameters import ParameterLayout
from jaxel._errors import ConvergenceError, EmptySetError, UnidentifiedError
from jaxel._estimation.estimate import MAX_PARAMETERS, find_estimate
from jaxel._estimation.fit import Fit, FitState
from jaxel._estimation.summary import REJECTION_LEVEL, TestResult
from jaxel._inputs.arrays import convert_to_real, prepare_data, require_aligned
from jaxel._inputs.audit.audit import Audit, require_no_hidden_nan
from jaxel._inputs.description import ModelDescription
from jaxel._inputs.moment_model import MomentModel, Moments, validate_init
from jaxel._inputs.numpyro_model import OutsideSupport, TracedModel, require_concrete
from jaxel._inputs.priors import (
    Prior,
    compute_constraint_penalty,
    define_numpyro_model,
    is_proper,
    require_names,
)
from jaxel._inputs.sampling_design import SamplingDesign
from jaxel._optimisation.gmm import run_gmm
from jaxel._runtime.arrays import AnyArray
from jaxel._runtime.precision import require_float64
from jaxel._runtime.types import UserData
from jaxel._solve import log_ratio
from jaxel._solver.criteria import Criterion, resolve_criterion

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class Model:
    """A model given by estimating equations: the rows of `moments(params, data)` have mean zero.

    Args:
        moments: a JAX function of a dict of parameters and the data, which returns `g`.
        data: any pytree of arrays, or a data frame.
        init: a value for each parameter. It sets the names and shapes, and need not be feasible.
        counts: frequency weights, as for `solve`.
        criterion: as for `solve`.
        constraints: a NumPyro constraint for each parameter that is bounded.
        sampling_weights: survey weights, the inverse of each row's chance of being sampled.
        clusters: a label for each row. Rows with one label may depend on each other.
        block_length: for a time series, the length of the overlapping blocks that stand for rows.
        notes: sentences for a fit's summary to show.

    The model keeps its own copy of the data and of every option.

    >>> model = Model(lambda p, x: x - p["mean"], [-1.0, 3.0], init={"mean": 1.0})
    >>> round(float(model.log_ratio({"mean": 0.0})), 6)
    -0.287682
    """

    def __init__(
        self,
        moments: Moments,
        data: UserData,
        init: Mapping[str, ArrayLike],
        counts: ArrayLike | None = None,
        criterion: Criterion = "el",
        *,
        constraints: Mapping[str, Constraint] | None = None,
        sampling_weights: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
        block_length: int | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        require_float64()
        self.moments, self.criterion, self.init = moments, criterion, validate_init(init)
        self.data = self._copy_data(
            data, counts=counts, sampling_weights=sampling_weights, clusters=clusters
        )
        self.notes = [notes] if isinstance(notes, str) else list(notes)
        self.constraints = copy.deepcopy(dict(constraints or {}))
        require_names(self.constraints, "constraints", list(self.init), is_complete=False)
        if not all(isinstance(value, Constraint) for value in self.constraints.values()):
            raise TypeError(
                "constraints must come from numpyro.distributions.constraints, like positive or "
                "interval(0, 1)."
            )
        layout = ParameterLayout({name: x.shape for name, x in self.init.items()}, self.constraints)
        design = SamplingDesign(counts, sampling_weights, clusters, block_length)
        self._definition = MomentModel(moments, layout, design, resolve_criterion(criterion))

    def log_ratio(self, params: Mapping[str, ArrayLike]) -> Array:
        """The log likelihood ratio at these parameters. JAX can differentiate and compile it."""
        require_float64()
        require_names(params, "params", list(self.init))
        values = {
            name: jnp.asarray(convert_to_real(params[name], f"params[{name!r}]"), float)
            for name in self.init
        }
        for name, value in values.items():
            if value.shape != (shape := self.init[name].shape):
                raise ValueError(f"params[{name!r}] must have shape {shape}, not {value.shape}.")
        data, has_hidden_nan = self._audit
        term = self._definition.design.build_term(
            self.moments(values, data), self._definition.criterion
        )
        g = term.g if has_hidden_nan is False else jnp.where(has_hidden_nan, jnp.nan, term.g)
        return term.scale * log_ratio(g, term.counts, self.criterion) + compute_constraint_penalty(
            self.constraints, values
        )

    def fit(self) -> Fit:
        """The maximum likelihood, or minimum contrast, estimate.

        Raises:
            EmptySetError: no feasible parameter was found.
            UnidentifiedError: the equations do not determine the parameters.
            ConvergenceError: the optimisation failed.
        """
        require_float64()
        layout, design = self._definition.layout, self._definition.design
        density, unit_count = self._trace_density()
        require_concrete((density, self.init))
        description = ModelDescription(
            ["g"], [design.unit_name], layout.unflatten, self.data, "data"
        )
        estimate = find_estimate(density, layout, self._initial_position, unit_count, description)
        return Fit(
            FitState(estimate, layout, design, self.criterion, unit_count, tuple(self.notes))
        )

    def sample(
        self, prior: Prior, *, init: Mapping[str, ArrayLike] | None = None, **options: Any
    ) -> "xr.DataTree":
        """Draw from the posterior, with the options of `jaxel.sample`.

        `prior` has a NumPyro distribution for each parameter, or is one distribution for them all.
        """
        validated, model = SamplingOptions(**options).validate(), self.trace_model(prior)
        messages, attrs = [], {}
        if (test := self._test_overidentification(model)) is not None:
            attrs = {f"overidentification_{name}": value for name, value in test._asdict().items()}
            attrs["overidentification_rejected"] = int(test.pvalue < REJECTION_LEVEL)
            if test.pvalue < REJECTION_LEVEL:
                messages.append(
                    f"The over-identification test rejects the model (p = {test.pvalue:.2g}): its "
                    "equations cannot all hold, and credible intervals then cover too rarely."
                )
        origin = self._find_origin(model) if init is None else model.find_position(init)
        return sample_traced_model(model, origin, validated, messages, attrs)

    def log_evidence(self, prior: Prior, seed: int = 0) -> Evidence:
        """The log of ∫ prior × exp(log ratio), over the values that the constraints allow."""
        require_proper(is_proper(prior))
        model = self.trace_model(prior)
        return estimate_evidence(model, self._find_origin(model), seed)

    def compare(
        self,
        prior: Prior,
        candidates: Mapping[str, Sequence[int]],
        slack_scale: float = 1.0,
        seed: int = 0,
    ) -> "pd.DataFrame":
        """Compare, by evidence, the models that each leave out some of the equations.

        A left-out equation stays, with a free slack parameter for its mean, because evidence is
        comparable only over the same equations.

        Args:
            prior: as for `sample`.
            candidates: for each model's name, the columns of `g` that it leaves out.
            slack_scale: a slack's prior is normal about zero. Its standard deviation is this many
                of its column's root mean squares at the estimate, so units do not matter.
            seed: for the importance sampling.

        Returns:
            Each candidate's `log_evidence`, `standard_error` and `probability`, best first.
        """
        import pandas as pd

        if not slack_scale > 0 or not candidates:
            raise ValueError("There must be at least one candidate, and a positive slack_scale.")
        require_proper(is_proper(prior))
        scales, evidences = slack_scale * self._measure_columns(self.trace_model(prior)), {}
        for name, omitted in candidates.items():
            if len(set(omitted)) < len(omitted) or not set(omitted) <= set(range(len(scales))):
                raise ValueError(
                    f"Candidate {name!r} must list different columns from 0 to {len(scales) - 1}, "
                    f"not {list(omitted)}."
                )
            model = self.trace_model(
                prior, np.diag(scales)[list(omitted)] if len(omitted) else None
            )
            evidences[name] = estimate_evidence(model, self._find_origin(model), seed)
        table = pd.DataFrame(evidences.values(), list(evidences)).rename(
            columns={"value": "log_evidence"}
        )
        table["probability"] = softmax(table["log_evidence"].to_numpy())
        return table.sort_values("log_evidence", ascending=False)

    def trace_model(self, prior: Prior | None, slacks: np.ndarray | None = None) -> TracedModel:
        """The model, traced as a NumPyro model with this prior, or with a flat one.

        Each row of `slacks` shifts `g` by a standard normal multiple of itself.
        """
        require_float64()
        require_no_hidden_nan(self._audit, "data")
        model = define_numpyro_model(self._definition, self.constraints, prior, slacks)
        return TracedModel(model, (self._audit.data,), {}, is_audited=True)

    @property
    def _initial_position(self) -> AnyArray:
        return self._definition.layout.flatten(self.init)

    @functools.cached_property
    def _audit(self) -> Audit:
        return self._definition.trace_audited(self.data, self._initial_position)[1]

    def _copy_data(self, data: object, **options: object) -> UserData:
        require_aligned({"data": data, **options})
        return prepare_data(data, "data", deep_copy=True)

    def _trace_density(self) -> tuple[LogDensity, int]:
        """The density with no prior, and its number of independent units."""
        density, audit = self._definition.trace_audited(self.data, self._initial_position)
        require_no_hidden_nan(audit, "data")
        return density, density.term_shapes[0][0]

    def _test_overidentification(self, model: TracedModel) -> TestResult | None:
        if not MAX_PARAMETERS >= model.layout.size < model.density.equation_count:
            return None
        try:
            test = self.fit().overidentification
        except (EmptySetError, UnidentifiedError, ConvergenceError):
            return None  # with a prior, a model that has no estimate can have a posterior
        return test if test.df else None

    def _find_origin(self, model: TracedModel) -> np.ndarray:
        try:
            return model.find_position(self.init)
        except OutsideSupport:  # `init` was chosen before the prior was
            return np.zeros(model.layout.size)

    def _measure_columns(self, model: TracedModel) -> np.ndarray:
        """The root mean square of each column of `g`, where GMM ends."""
        (position,) = run_gmm(model.density, self._find_origin(model)[None]).position
        values = model.compute_values(position)
        g = np.asarray(
            self.moments({name: jnp.asarray(values[name]) for name in self.init}, self._audit.data)
        )
        return np.sqrt(np.nanmean(g.reshape(len(g), -1) ** 2, axis=0))
