"""How often does the verdict of `consistency` raise a false alarm, and how often does it find a real tension?

    python benchmarks/verdict.py          # the manual's table
    python benchmarks/verdict.py --real   # a few real runs beside their simulations

Each dataset measures the same parameters with unit errors, under a normal prior. The evidences come from the closed
form, with the engine's typical noise added; the ratios and the verdict are jaxev's own.
"""

from types import SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
import typer

import jaxev
from jaxev._results.consistency import Consistency, Roles
from jaxev._results.ratio import MILD_TENSION, TENSION, joined
from jaxev._results.replicates import Replicates
from jaxev._results.shifts import REACH
from jaxev._tempering.state import LEAST_LADDERS
from jaxev._verbs.consistency import EFFECTIVE_SAMPLES, checked_splits

TABLES = {2: 4000, 3: 2000, 5: 1000, 10: 600, 30: 240}  # for each number of datasets; half as many for the power
LOG_Z_ERROR = 0.005


class Scenario(NamedTuple):
    parameters: int = 1
    prior_width: float = 30.0
    shift: float = 0.0  # of one dataset, in one parameter
    scatter: float = 1.0

    def data(self, rng, count):
        data = rng.normal(rng.normal(0, self.prior_width, self.parameters), self.scatter, (count, self.parameters))
        data[0, 0] += self.shift
        return data


AGREEING = {
    "One parameter": Scenario(),
    "Three parameters": Scenario(parameters=3),
    "One parameter, prior as narrow as the errors": Scenario(prior_width=1.0),
}
CLASHING = {
    "One dataset off by 5 errors": Scenario(shift=5.0),
    "The same, in one of three parameters": Scenario(parameters=3, shift=5.0),
    "All scatter by twice their errors": Scenario(scatter=2.0),
}


def model_of(data, prior_width):
    datasets = {f"d{i}": lambda p, y=y: -((p["x"] - y) ** 2).sum() / 2 for i, y in enumerate(data)}
    return jaxev.Model({"x": dist.Normal(0, prior_width).expand([data.shape[1]])}, datasets)


def closed_form(data, members, prior_width):
    """log Z, and the posterior mean and variance of log L, for each row of `members`."""
    count, total, squares = members.sum(1, keepdims=True), members @ data, members @ data**2
    precision = count + prior_width**-2
    centre = total / precision
    log_z = (total * centre - squares - np.log(prior_width**2 * precision)) / 2
    mean = total * centre - (squares + count * (centre**2 + 1 / precision)) / 2
    variance = (count / precision) ** 2 / 2 + (total - count * centre) ** 2 / precision
    return np.stack([log_z, mean, variance]).sum(2)


class ExactDraws:
    """What endless samples of a round posterior would give."""

    def __init__(self, mean, width, prior_width):
        self.mean, self.width = mean, width
        self.tails = np.multiply.outer([width, prior_width], [-REACH, 0, REACH])[..., None]
        self.quantiles = {"x": np.array([[mean], [0 * mean]]) + self.tails}

    def along(self, _, direction):
        return np.array([[[self.mean @ direction]], [[0]]]) + self.tails * np.linalg.norm(direction)

    def moments(self, _):
        return self.mean, self.width**2 * np.eye(len(self.mean))


def simulator(count, prior_width, samples=EFFECTIVE_SAMPLES, subsets=None):
    """A function from a generator and data to the `Consistency` that a run with so many samples might give."""
    model = model_of(np.zeros((count, 1)), prior_width)
    names, splits = model.datasets, checked_splits(model, subsets)
    groups = list(dict.fromkeys(group for split in splits for group in (*split, joined(names, split))))
    members = np.array([np.isin(names, group) for group in groups], float)
    gaussians = dict.fromkeys(groups, SimpleNamespace(log_z=0.0, chi2=np.nan, reliable=False))

    def simulate(rng, data):
        exact = closed_form(data, members, prior_width)
        # The errors of the mean and the variance of draws of log L, which is a χ² over -2.
        spread = np.stack([exact[2], 2 * exact[2] ** 2 + 6 * exact[2]])
        errors = np.vstack([np.full(len(groups), LOG_Z_ERROR), np.sqrt(spread / samples)])
        replicates = rng.normal(exact.T, errors.T * LEAST_LADDERS**0.5, (LEAST_LADDERS, len(groups), 3))
        precision = members.sum(1, keepdims=True) + prior_width**-2
        means = members @ data / precision
        evidences = {
            group: SimpleNamespace(
                log_likelihood=(),
                replicates=Replicates(*values),
                priors={},
                draws_for_shifts=ExactDraws(mean, width, prior_width),
                diagnostics=None,
                reliable=True,
                warnings=(),
                remarks=(),
            )
            for group, values, mean, width in zip(
                groups, np.moveaxis(replicates, 0, -1), means, precision.ravel() ** -0.5, strict=True
            )
        }
        return Consistency(names, splits, evidences, gaussians, Roles(("x",), {}, ()), 1.0)

    return simulate


def corrected_sigmas(rng, scenario, count, tables):
    simulate = simulator(count, scenario.prior_width)
    return np.array([simulate(rng, scenario.data(rng, count)).corrected_sigma for _ in range(tables)])


def print_rates(rng, title, scenarios, share):
    print(f"\n| {title} |", *(f"{count} |" for count in TABLES), "\n|---|" + "--:|" * len(TABLES))
    undecided = 0
    for name, scenario in scenarios.items():
        cells = [corrected_sigmas(rng, scenario, count, int(share * tables)) for count, tables in TABLES.items()]
        undecided += np.array([np.isnan(sigmas).sum() for sigmas in cells])
        rates = (f"{np.mean(sigmas >= MILD_TENSION):.1%} / {np.mean(sigmas >= TENSION):.1%} |" for sigmas in cells)
        print(f"| {name} |", *rates, flush=True)
    print("| Tables in each cell |", *(f"{int(share * tables):,} |" for tables in TABLES.values()))
    print("| Tables with no `corrected_sigma`, in all rows |", *(f"{tables:,} |" for tables in undecided))


def print_real_runs(rng):
    jax.config.update("jax_enable_x64", True)
    print("| Data | Datasets | Corrected σ, real | Simulated | Errors of log S and d, real | Simulated |")
    print("|---|" + "--:|" * 5)
    for (name, scenario), count in zip((AGREEING | CLASHING).items(), [2, 3, 3, 3, 3, 3], strict=True):
        data, simulate = scenario.data(rng, count), simulator(count, scenario.prior_width)
        real = jaxev.consistency(model_of(data, scenario.prior_width))
        simulated = [simulate(rng, data) for _ in range(50)]
        sigmas = [r.corrected_sigma for r in simulated]
        print(
            f"| {name} | {count} | {real.corrected_sigma:.2f} | {np.mean(sigmas):.2f} ± {np.std(sigmas):.2f} |",
            *(f"{r.log_s_error:.3f}, {r.d_error:.2f} |" for r in (real, simulated[0])),
            flush=True,
        )


def main(real: bool = False, seed: int = 0):
    rng = np.random.default_rng(seed)
    if real:
        print_real_runs(rng)
    else:
        print_rates(rng, "False alarms, by number of datasets", AGREEING, 1)
        print_rates(rng, "Power, by number of datasets", CLASHING, 0.5)


if __name__ == "__main__":
    typer.run(main)
