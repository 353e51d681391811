"""Figures. Each function draws on the given axes, or on new ones, and returns the figure."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from scipy.special import chdtri

from jaxel._theory.degeneracy import Degeneracy, degeneracy

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from numpy.typing import ArrayLike

    from jaxel._estimation.fit import Fit
    from jaxel._solver.solution import Solution

# Text properties that keep Matplotlib from parsing a user's label as mathtext.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
PANEL_WIDTH, PANEL_HEIGHT = 4.2, 3.6  # inches
PARAMETER_OFFSET_FACTOR = 1.08  # separates parameters' intervals on the logarithmic n axis
PROFILE_POINT_COUNT = 61
PROFILE_RANGE_FACTOR = 1.4  # the plotted range, relative to the confidence interval
PROFILE_HEIGHT_FACTOR = 2.5  # the upper limit of the y axis, relative to the critical value
UNBOUNDED_STANDARD_ERRORS = 10  # the distance from the estimate that replaces an infinite endpoint
MIN_LOG_AXIS_RATIO = 10  # of the largest grid value to the smallest


def concentration(result: "xr.Dataset", axes: "Sequence[Axes] | None" = None) -> "Figure":
    """Plot a result of `jaxel.concentration`: the intervals, their widths and the outside mass.

    It takes two axes, or three if the result has `log_outside_mass`.
    """
    axes = _resolve_axes(axes, 3 if "log_outside_mass" in result else 2)
    n = result["n"].values
    has_many_parameters = result.sizes["parameter"] > 1
    for index, name in enumerate(result["parameter"].values):
        _plot_parameter(result.sel(parameter=name), index, has_many_parameters, axes)
    axes[1].plot(n, (n / n[0]) ** -0.5, ":", color="grey", label="slope -1/2")
    axes[0].set_title(f"{result.attrs['level']:.0%} credible intervals")
    axes[0].set_ylabel("error / first width" if has_many_parameters else str(name), **LITERAL_TEXT)
    axes[1].set(title="Interval width", ylabel="width / first width", yscale="log")
    _add_legend(axes[1], axes[1].lines[-result.sizes["parameter"] - 1 :])
    if "log_outside_mass" in result:
        axes[2].plot(n, -result["log_outside_mass"], "o-", color="black")
        title = f"Mass beyond radius {result.attrs['radius']:g}"
        axes[2].set(title=title, ylabel="-log mass", yscale="log")
    for panel in axes:
        panel.set(xscale="log", xlabel="n")
    return _get_root_figure(axes[0])


def _plot_parameter(
    result: "xr.Dataset", index: int, is_standardised: bool, axes: "Sequence[Axes]"
) -> None:
    """Plot one parameter's intervals on `axes[0]`, and their widths on `axes[1]`.

    `is_standardised` centres the intervals and divides them by the first width, so that parameters
    of different scales can share an axis.
    """
    n, colour = result["n"].values, f"C{index}"
    centre = result.get("truth", result["mean"][-1]).item()
    shift, scale = (centre, result["width"][0].item()) if is_standardised else (0.0, 1.0)
    lower, mean, upper = ((result[key] - shift) / scale for key in ("lower", "mean", "upper"))
    x = n * PARAMETER_OFFSET_FACTOR**index
    axes[0].vlines(x, lower, upper, colour)
    axes[0].plot(x, mean, "o", color=colour)
    if "truth" in result:
        axes[0].axhline((centre - shift) / scale, color="grey", linestyle=":")
    label = f"{result['parameter'].item()}: slope {result['rate'].item():.2f}"
    axes[1].plot(n, result["width"] / result["width"][0], "o-", color=colour, label=label)


def profile(fit: "Fit", name: str, alpha: float = 0.05, axes: "Axes | None" = None) -> "Figure":
    """Plot one parameter's profile statistic, with the critical value and the interval."""
    (panel,) = _resolve_axes(axes, 1)
    estimate, endpoints = fit.params[name], fit.conf_int(alpha, of=name).to_numpy()[0]
    standard_error = np.sqrt(fit.cov_params().loc[name, name])
    fallback_endpoints = estimate + np.array([-1, 1]) * UNBOUNDED_STANDARD_ERRORS * standard_error
    start, stop = np.where(np.isfinite(endpoints), endpoints, fallback_endpoints)
    values = estimate + PROFILE_RANGE_FACTOR * (
        np.linspace(start, stop, PROFILE_POINT_COUNT) - estimate
    )
    critical_value = chdtri(1, alpha)
    panel.plot(values, fit.profile(name, values))
    panel.axhline(critical_value, color="grey", linestyle=":")
    left, right = np.clip(endpoints, values[0], values[-1])
    label = f"{1 - alpha:.0%} interval: {endpoints[0]:.4g} to {endpoints[1]:.4g}"
    panel.axvspan(left, right, alpha=0.12, label=label)
    panel.set_xlabel(name, **LITERAL_TEXT)
    panel.set(ylabel="profile statistic", ylim=(0, PROFILE_HEIGHT_FACTOR * critical_value))
    panel.legend(loc="upper center")
    return _get_root_figure(panel)


def region(
    fit: "Fit", names: Sequence[str], alpha: float = 0.05, axes: "Axes | None" = None
) -> "Figure":
    """Plot the joint confidence region of two parameters, and their estimate."""
    boundary = fit.conf_region(names, alpha)
    if not np.isfinite(boundary.to_numpy()).all():
        raise ValueError(
            "The region is unbounded, so it has no boundary to plot. See fit.conf_region."
        )
    (panel,) = _resolve_axes(axes, 1)
    panel.fill(*boundary.to_numpy().T, facecolor=("C0", 0.2), edgecolor="C0")
    panel.plot(*fit.params[boundary.columns], "o", color="black")
    panel.set_xlabel(boundary.columns[0], **LITERAL_TEXT)
    panel.set_ylabel(boundary.columns[1], **LITERAL_TEXT)
    panel.set_title(f"{1 - alpha:.0%} confidence region")
    return _get_root_figure(panel)


def weights(
    result: "Fit | Solution | Degeneracy", x: "ArrayLike | None" = None, axes: "Axes | None" = None
) -> "Figure":
    """Plot the weights of a fit, a solution or a `degeneracy` report against `x`, or by row.

    The dotted line is the threshold of degeneracy, and rows above it are circled.
    """
    report = result if isinstance(result, Degeneracy) else degeneracy(result)
    relative_weights = report.relative_weights
    x_values = np.arange(len(relative_weights)) if x is None else np.asarray(x)
    if x_values.shape != relative_weights.shape:
        raise ValueError(
            f"x must have a value for each row, {relative_weights.shape}, not {x_values.shape}."
        )
    axes = _resolve_axes(axes, 1)[0]
    axes.plot(x_values, relative_weights, ".", markersize=3)
    axes.plot(
        x_values[report.rows], relative_weights[report.rows], "o", color="C3", fillstyle="none"
    )
    _make_ticks_literal(axes, x_values)
    axes.axhline(report.threshold, color="grey", linestyle=":")
    axes.set(xlabel="row" if x is None else "x", ylabel="weight / uniform weight")
    if relative_weights.min() >= 0:
        axes.set_yscale("log", nonpositive="mask")
    return _get_root_figure(axes)


def quartiles(values: "xr.DataArray", x: str = "n", axes: "Axes | None" = None) -> "Figure":
    """Plot the median of a sweep's output against the grid axis `x`, with its quartiles.

    Each combination of the other axes is a line. A point with a NaN replicate is omitted.
    """
    lower, median, upper = values.quantile(
        [0.25, 0.5, 0.75], "replicate", method="nearest", skipna=False
    )
    return _plot_bands(median, lower, upper, x, axes)


def rates(result: "xr.Dataset", x: str = "n", axes: "Axes | None" = None) -> "Figure":
    """Plot a result of `jaxel.rate` against the grid axis `x`, with its Monte Carlo intervals."""
    return _plot_bands(result["rate"], result["lower"], result["upper"], x, axes)


def _plot_bands(
    centre: "xr.DataArray",
    lower: "xr.DataArray",
    upper: "xr.DataArray",
    x: str,
    axes: "Axes | None",
) -> "Figure":
    if x not in centre.dims:
        raise ValueError(f"x must be one of the grid's axes, {list(centre.dims)}, not {x!r}.")
    axes, x_values = _resolve_axes(axes, 1)[0], centre[x].values
    other_dims, lines = [dim for dim in centre.dims if dim != x], []
    for index in np.ndindex(*(centre.sizes[dim] for dim in other_dims)):
        indexers = dict(zip(other_dims, index, strict=True))
        label = ", ".join(str(centre[dim].values[k]) for dim, k in indexers.items())
        (line,) = axes.plot(x_values, centre[indexers], "o-", markersize=4, label=label)
        lines.append(line)
        axes.fill_between(
            x_values, lower[indexers], upper[indexers], color=line.get_color(), alpha=0.2, lw=0
        )
    if x_values.dtype.kind in "if" and 0 < MIN_LOG_AXIS_RATIO * x_values.min() <= x_values.max():
        axes.set_xscale("log")
    _make_ticks_literal(axes, x_values)
    axes.set_xlabel(x, **LITERAL_TEXT)
    axes.set_ylabel("" if centre.name is None else str(centre.name), **LITERAL_TEXT)
    if other_dims:
        _add_legend(axes, lines, title=", ".join(map(str, other_dims)), fontsize="small")
    return _get_root_figure(axes)


def _resolve_axes(axes: "Axes | Sequence[Axes] | None", panel_count: int) -> "Sequence[Axes]":
    import matplotlib.pyplot as plt

    if axes is None:
        size = PANEL_WIDTH * panel_count, PANEL_HEIGHT
        axes = plt.subplots(1, panel_count, figsize=size, layout="constrained")[1]
    if len(panels := list(np.ravel(np.asarray(axes, object)))) != panel_count:
        raise ValueError(f"This plot needs {panel_count} axes, not {len(panels)}.")
    return panels


def _get_root_figure(axes: "Axes") -> "Figure":
    return cast("Figure", axes.get_figure(root=True))


def _add_legend(axes: "Axes", lines: "Sequence[Line2D]", **options: Any) -> None:
    """Labels are passed explicitly, or Matplotlib would omit those that begin with "_"."""
    legend = axes.legend(lines, [str(line.get_label()) for line in lines], **options)
    for text in (*legend.get_texts(), legend.get_title()):
        text.set(**LITERAL_TEXT)


def _make_ticks_literal(axes: "Axes", values: np.ndarray) -> None:
    if values.dtype.kind in "UOT":
        for text in axes.get_xticklabels():
            text.set(**LITERAL_TEXT)
