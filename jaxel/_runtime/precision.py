"""The check that JAX computes in 64 bits."""

import jax
import numpy as np


def require_float64() -> None:
    """Refuse to run in 32-bit floats."""
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise RuntimeError(
            "jaxel needs 64-bit floats. Importing it switched them on, and something has switched "
            'them off since. Call jax.config.update("jax_enable_x64", True).'
        )
