"""Run an algorithm from the host, and compile it with its model once that is cheaper.

From the host an algorithm needs no compile of its own, and each evaluation costs a few calls of
compiled code. Compiled whole it has no such overhead, but the compile takes seconds. The two give
the same result to rounding.
"""

import collections
import time
from collections.abc import Callable, Hashable

import jax
import numpy as np

from jaxel._optimisation.problem import OptimisationProblem
from jaxel._runtime.executables import call_compiled, get_compile_seconds

COMPILE_SECONDS = 3.0  # about what a fused algorithm takes to compile
MAX_FUSED_ENTRIES = 50_000  # of g; past it, the calls' overhead is too small to be worth a compile
MAX_RECORDS = 64

_host_seconds: collections.OrderedDict[Hashable, float] = collections.OrderedDict()


def run_algorithm[T](
    algorithm: Callable[..., T], problem: OptimisationProblem, *args: object, call_count: int = 1
) -> T:
    """`algorithm(problem, *args)` on NumPy arrays, as one of about `call_count` such calls.

    It is fused when the time that such calls have taken, or will take, exceeds that of a compile.
    """
    # Annealing compares values that can tie, so rounding could change its result.
    if not problem.is_smooth or problem.density.entry_count > MAX_FUSED_ENTRIES:
        return algorithm(problem, *args)
    leaves, tree = jax.tree.flatten((problem, args))
    key = (algorithm, tree, tuple(map(np.shape, leaves)))
    seconds = _host_seconds.pop(key, 0.0)
    if seconds > COMPILE_SECONDS:
        arrays = jax.tree.map(lambda x: x if hasattr(x, "dtype") else np.asarray(x), args)
        result = jax.tree.map(np.array, call_compiled(algorithm, (), problem, *arrays))
    else:
        compile_seconds, start_time = get_compile_seconds(), time.perf_counter()
        result = algorithm(problem, *args)
        elapsed = time.perf_counter() - start_time - (get_compile_seconds() - compile_seconds)
        seconds = max(seconds + elapsed, elapsed * call_count)
    _host_seconds[key] = seconds
    if len(_host_seconds) > MAX_RECORDS:
        _host_seconds.popitem(last=False)
    return result
