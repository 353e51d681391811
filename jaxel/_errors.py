"""The errors and the warning that callers may want to catch."""


class EmptySetError(ValueError):
    """No parameter value was found at which zero is inside the convex hull of the rows."""


class UnidentifiedError(ValueError):
    """The equations do not determine every parameter."""


class ConvergenceError(RuntimeError):
    """A chain, a search or an integral failed, so there is no result to return."""


class SamplingWarning(UserWarning):
    """The draws may not represent the posterior."""
