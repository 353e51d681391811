"""Convert draws to the `xarray.DataTree` that ArviZ reads."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

# ArviZ's dimensions, and the names that a DataTree reads as paths.
RESERVED_NAMES = ("chain", "draw", "sample", "", ".", "..")
DIVISION_SLASH = "\N{DIVISION SLASH}"


def get_variable_names(sites: Iterable[str]) -> dict[str, str]:
    """Map each site to its variable name, which differs only if a DataTree rejects the original.

    >>> get_variable_names(["a", "x/y", "draw"])
    {'a': 'a', 'x/y': 'x∕y', 'draw': 'draw_'}
    """
    names = {site: site for site in sites}
    used_names = {*RESERVED_NAMES, *names}
    for site in sorted(names):
        if "/" in site or site in RESERVED_NAMES:
            names[site] = _reserve_unique_name(site, used_names)
    return names


def _reserve_unique_name(name: str, used_names: set[str]) -> str:
    name = name.replace("/", DIVISION_SLASH)
    while name in used_names:
        name += "_"
    used_names.add(name)
    return name


def build_datatree(
    draws: Mapping[str, np.ndarray],
    stats: Mapping[str, np.ndarray],
    plates: Mapping[str, Mapping[int, str]],
    attrs: Mapping[str, object],
) -> "xr.DataTree":
    """Arrays have axes (chain, draw, ...). `plates` names later axes, by negative index."""
    import xarray as xr

    names = get_variable_names(draws)
    used_names = {*RESERVED_NAMES, *names.values()}
    dimension_names = {}
    variables = {}
    for site, array in draws.items():
        dims, rank = ["chain", "draw"], array.ndim - 2
        for axis in range(rank):
            plate = plates[site].get(axis - rank)
            key = (site, axis) if plate is None else plate
            if key not in dimension_names:
                dimension_names[key] = _reserve_unique_name(
                    plate or f"{names[site]}_dim_{axis}", used_names
                )
            dims.append(dimension_names[key])
        variables[names[site]] = (dims, array)

    def build_dataset(variables: Mapping[str, tuple]) -> xr.Dataset:
        coords = {
            dim: np.arange(size)
            for dims, array in variables.values()
            for dim, size in zip(dims, array.shape, strict=True)
        }
        return xr.Dataset(variables, coords, {"inference_library": "jaxel", **attrs})

    return xr.DataTree.from_dict(
        {
            "/": xr.Dataset(attrs=dict(attrs)),
            "posterior": build_dataset(variables),
            "sample_stats": build_dataset({k: (["chain", "draw"], x) for k, x in stats.items()}),
        }
    )
