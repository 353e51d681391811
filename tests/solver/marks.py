"""Select the parameter values of a test that run without the slow tests."""

import pytest


def mark_slow_except(values, quick_values):
    """Return `values` as pytest parameters, marked slow unless they are in `quick_values`."""
    return [
        pytest.param(value, marks=() if value in quick_values else pytest.mark.slow)
        for value in values
    ]
