"""The demo: a BayesEL posterior for Engel's data, then a posterior that concentrates."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import arviz
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

import jaxel

if TYPE_CHECKING:
    import xarray as xr

PRIOR_SCALE = 1000
SAMPLE_SIZES = [30, 300, 3000, 10_000]
LINE_THINNING = 40  # one posterior line is plotted for this many draws


def sample_engel_model(income: Array, foodexp: Array) -> None:
    """Linear regression of `foodexp` on `income`, with no distribution for the residuals."""
    intercept = numpyro.sample("intercept", dist.Normal(0, PRIOR_SCALE))
    slope = numpyro.sample("slope", dist.Normal(0, PRIOR_SCALE))
    residual = foodexp - intercept - slope * income
    jaxel.factor("el", jnp.stack([residual, residual * income], axis=1))


def sample_mean_model(x: Array) -> None:
    """The mean of `x`, with a uniform prior."""
    jaxel.factor("el", x - numpyro.sample("mean", dist.Uniform(-2, 2)))


def main() -> None:
    """Print the tables, and save the figure."""
    parser = argparse.ArgumentParser(prog="python -m jaxel", description=__doc__)
    parser.add_argument("figure", nargs="?", type=Path, default=Path("jaxel_demo.png"))
    path = parser.parse_args().figure
    if not path.parent.is_dir():
        parser.error(f"the directory {path.parent} does not exist")

    print("Food expenditure against income, in 235 Belgian households (Engel, 1857)")
    data = jaxel.datasets.engel()
    posterior = jaxel.sample(sample_engel_model, data["income"], data["foodexp"])
    print(arviz.summary(posterior).to_string())

    print("\nThe posterior of a mean, as standard normal data accumulate")
    x = np.random.default_rng(0).normal(size=SAMPLE_SIZES[-1])
    result = jaxel.concentration(
        sample_mean_model, x, sizes=SAMPLE_SIZES, truth={"mean": 0.0}, radius=1.0, progress=False
    )
    table = result[["lower", "upper", "width", "log_outside_mass"]].squeeze(drop=True)
    print(table.to_dataframe().round(3).to_string())
    print(f"The width shrinks as n^{result['rate'].item():.2f}; theory predicts n^-0.5.")
    save_figure(path, data, posterior, result)
    print(f"\nSaved {path}")


def save_figure(
    path: Path, data: dict[str, np.ndarray], posterior: "xr.DataTree", result: "xr.Dataset"
) -> None:
    """Plot the `posterior` for Engel's `data`, and the `result` of `jaxel.concentration`."""
    plt.switch_backend("agg")
    figure, panels = plt.subplot_mosaic("aaabbb;ccddee", figsize=(11, 7), layout="constrained")
    intercept, slope = (posterior.posterior[name].values.ravel() for name in ("intercept", "slope"))
    income_range = np.array([data["income"].min(), data["income"].max()])
    panels["a"].plot(
        income_range,
        intercept[::LINE_THINNING] + slope[::LINE_THINNING] * income_range[:, None],
        color="C0",
        alpha=0.08,
    )
    panels["a"].plot(data["income"], data["foodexp"], ".", color="black", markersize=4)
    panels["a"].set(title="Engel's data and posterior lines", xlabel="income", ylabel="food")
    panels["b"].plot(intercept, slope, ".", alpha=0.15, markersize=4)
    panels["b"].set(title="Posterior draws", xlabel="intercept", ylabel="slope")
    jaxel.plots.concentration(result, [panels[key] for key in "cde"])
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
