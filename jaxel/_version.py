"""The version of this package."""

import functools
import hashlib
from pathlib import Path

__version__ = "0.2.0"


@functools.cache
def compute_source_digest() -> str:
    """A hash of the package's source, which changes with any edit, released or not."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
