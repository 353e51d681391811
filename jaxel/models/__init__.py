"""Predefined models. Each function returns a `jaxel.Model`, to `fit()` or to `sample(prior)`.

Each takes the options of `Model`. `counts`, `sampling_weights` and `clusters` may be arrays or
column names. Rows with a missing value in any column that is used are dropped, and
`model.data["row"]` contains the indices of the remaining rows.
"""

from jaxel.models._glm import glm
from jaxel.models._linear import iv, linear
from jaxel.models._mean import mean
from jaxel.models._quantile import quantile

__all__ = ["glm", "iv", "linear", "mean", "quantile"]
