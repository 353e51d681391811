"""The `Model` that the formula functions return."""

import functools
from typing import TYPE_CHECKING

from jaxel._density.log_density import LogDensity
from jaxel._density.padding import round_row_count
from jaxel._inputs.audit.audit import Audit
from jaxel._model import Model

if TYPE_CHECKING:
    from formulaic import ModelSpec

MAX_PADDED_ROW_COUNT = 2**16  # past it, a copy of the data costs more than a compile saves


class FormulaModel(Model):
    """A model whose moments are jaxel's own and row-wise, on data that are checked already."""

    model_spec: "ModelSpec | None" = None  # of the regressors, as in `NamedMatrix`

    @functools.cached_property
    def _audit(self) -> Audit:
        return Audit(self.data, has_hidden_nan=False)

    def _trace_density(self) -> tuple[LogDensity, int]:
        """The rows are padded, so that nearby row counts share the model's compiled code too."""
        row_count = len(self.data["row"])
        if self._definition.design.unit_name != "row" or row_count > MAX_PADDED_ROW_COUNT:
            density = self._definition.trace(self.data)
            return density, density.term_shapes[0][0]
        padded_count = round_row_count(row_count)
        return self._definition.trace_padded(self.data, row_count, padded_count), row_count
