"""Compare traced functions, with their data, within a process and between processes."""

import hashlib
import re
from typing import Any

import jax
from jax.extend.linear_util import WrappedFun

from jaxel._runtime.structure import get_bytes
from jaxel._runtime.tracing import TracedFunction, get_program


def compute_digest(traced: TracedFunction) -> str:
    """A digest of what a function computes, with its data, that is the same in every process."""
    digests: dict[int, bytes] = {}

    def digest(node: Any) -> bytes:
        if id(node) not in digests:
            content = b"".join(map(digest, node)) if isinstance(node, tuple) else _serialise(node)
            digests[id(node)] = hashlib.sha256(content).digest()
        return digests[id(node)]

    return digest((get_program(traced).key, tuple(jax.tree.leaves(traced)))).hex()


def is_same_computation(first: TracedFunction, second: TracedFunction) -> bool:
    """Whether the digests match, leaving traced arrays out. Equal traces need no digest."""
    first, second = jax.tree.map(
        lambda leaf: 0 if isinstance(leaf, jax.core.Tracer) else leaf, (first, second)
    )
    if get_program(first) != get_program(second):
        return compute_digest(first) == compute_digest(second)
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(a is b or _serialise(a) == _serialise(b) for a, b in pairs)


def _serialise(leaf: Any) -> bytes:
    if hasattr(leaf, "__array__") and not isinstance(leaf, type):
        return get_bytes(leaf)
    if isinstance(leaf, bytes):
        return leaf
    if isinstance(leaf, WrappedFun) or (callable(leaf) and not isinstance(leaf, type)):
        return b"rule"  # of a transformation; its text would name files
    return re.sub(r"0x[0-9a-f]+", "", repr(leaf)).encode()
