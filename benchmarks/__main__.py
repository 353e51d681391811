"""Time jaxel beside the installed R peers: `python -m benchmarks [section ...]`."""

import argparse
import importlib

from benchmarks.common import describe_machine

SECTIONS = [
    "solver",
    "hard_inputs",
    "sampler",
    "startup",
    "compilation",
    "memory",
    "fit",
    "sweep",
    "api_calls",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
sections = parser.parse_args().sections or SECTIONS
if unknown := set(sections) - set(SECTIONS):
    parser.error(f"no section {unknown.pop()!r}")
describe_machine()
for section in sections:
    importlib.import_module(f"benchmarks.{section}").main()
