"""Race jaxev against every rival to an RMS error of 0.02 in log Z, and print the table of docs/performance.md.

    python benchmarks/speed.py --checkpoint speed.npz --plot docs/img/speed.png

Pima and sonar need JAXEV_DATA, as in published.py. `jaxev show speed.npz` prints every sampler's figures.
"""

import itertools
import math
import runpy
import statistics
from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import typer
from published import PUBLISHED
from scipy import integrate, special, stats

import jaxev
from jaxev._benchmark.problems import SPEED_PROBLEMS, Problem
from jaxev._storage import figures

SEEDS = 20
RIVAL_SECONDS = 10  # of warm runs on one problem, after which SMC gets no more seeds; the others get a third of it
EFFORTS = {"gauss200": 0.5}  # SMC's; its covariance needs more particles than parameters


def pima():
    """The truth is by Gauss-Hermite quadrature about the peak."""
    model = PUBLISHED["pima1-broad"].build()
    gaussian = jaxev.laplace(model)
    nodes, weights = np.polynomial.hermite_e.hermegauss(7)
    z, weights = (np.array(list(itertools.product(a, repeat=5))) for a in (nodes, weights))
    factor = np.linalg.cholesky(gaussian.covariance)
    points = gaussian.peak["weights"] + z @ factor.T
    heights = jax.vmap(model.log_likelihood)({"weights": points}) + stats.norm.logpdf(points, 0, 10).sum(1)
    truth = special.logsumexp(np.asarray(heights) + (z**2).sum(1) / 2, b=weights.prod(1)) + np.linalg.slogdet(factor)[1]
    return Problem(model, truth)


def demo():
    reference = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "hubble_reference.py"))
    return Problem(jaxev.cosmology.hubble_tension(), reference["posterior"](*reference["DATASETS"]).log_z)


# These three were first run after the engine was tuned.


def student16():
    """A correlated Student-t with five degrees of freedom, of which 1e-7 lies outside the box."""
    rng = np.random.default_rng(1)
    factor = np.linalg.cholesky(stats.wishart(24, np.eye(16) / 24).rvs(random_state=rng))
    density = dist.MultivariateStudentT(5.0, rng.uniform(-3, 3, 16), factor)
    model = jaxev.Model({"x": dist.Uniform(-100.0, 100.0).expand([16])}, lambda p: density.log_prob(p["x"]))
    return Problem(model, -16 * math.log(200))


def schools10():
    """The eight schools of Rubin (1981), written in the centred form. Given the spread, the rest is Gaussian."""
    effects, errors = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15.0, 10, 16, 11, 9, 11, 10, 18]])

    def schools():
        mean, spread = numpyro.sample("mean", dist.Normal(0.0, 5.0)), numpyro.sample("spread", dist.HalfCauchy(5.0))
        truths = numpyro.sample("truths", dist.Normal(mean, spread).expand([8]))
        numpyro.sample("effects", dist.Normal(truths, errors), obs=effects)

    def integrand(spread):
        marginal = stats.multivariate_normal.pdf(effects, cov=25 + np.diag(errors**2 + spread**2))
        return stats.halfcauchy.pdf(spread, scale=5) * marginal

    return Problem(jaxev.Model.from_numpyro(schools), math.log(integrate.quad(integrand, 0, np.inf, epsabs=0)[0]))


def sinusoid3():
    """A sine wave of unknown frequency in 60 uneven samples. Its two amplitudes are integrated in closed form."""
    rng = np.random.default_rng(2)
    times = rng.uniform(0, 30, 60)
    observed = 0.9 * np.sin(2.2 * times + 1) + rng.normal(size=60)

    def log_likelihood(p):
        wave = p["a"] * jnp.sin(p["frequency"] * times) + p["b"] * jnp.cos(p["frequency"] * times)
        return dist.Normal(wave, 1.0).log_prob(observed).sum()

    phases = np.outer((np.arange(20_000) + 0.5) / 2000, times)
    design = np.stack([np.sin(phases), np.cos(phases)], axis=1)
    precision, pull = np.eye(2) + design @ design.mT, design @ observed
    gains = np.sum(pull * np.linalg.solve(precision, pull[..., None])[..., 0], axis=1) - np.linalg.slogdet(precision)[1]
    truth = special.logsumexp(gains / 2) - math.log(len(gains)) + stats.norm.logpdf(observed).sum()
    prior = {"frequency": dist.Uniform(0.0, 10.0), "a": dist.Normal(0.0, 1.0), "b": dist.Normal(0.0, 1.0)}
    return Problem(jaxev.Model(prior, log_likelihood), truth)


def sonar():
    return Problem(PUBLISHED["sonar"].build(), math.nan)


PROBLEMS = SPEED_PROBLEMS | {build.__name__: build for build in (pima, sonar, demo, student16, schools10, sinusoid3)}


def race(name, checkpoint, patience):
    """All samplers on one problem. A rival that runs once for longer than the best needs in all cannot win."""
    problem = PROBLEMS[name]()

    def run(sampler, **options):
        truth = {name: problem.truth} if math.isfinite(problem.truth) else None
        options |= {"truth": truth, "seeds": SEEDS, "count": False, "checkpoint": checkpoint}
        result = jaxev.benchmark({name: problem.model}, [sampler], **options)
        return next(row for row in result.rows if (row.problem, row.sampler) == (name, sampler))

    ours = run("jaxev", enough_seconds=4 * RIVAL_SECONDS)
    rivals = [run("smc", enough_seconds=RIVAL_SECONDS, efforts=[EFFORTS.get(name, 1.0)])]
    for sampler in ("nested_slice", "jaxns", "nautilus", "dynesty"):
        timeout = min(patience, *(row.first_seconds_to_target for row in rivals if not row.failure), math.inf)
        rivals.append(run(sampler, enough_seconds=RIVAL_SECONDS / 3, timeout=round(timeout, 1)))
    return ours, rivals


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Problems; by default all.")] = None,
    checkpoint: Path = Path("speed.npz"),
    patience: Annotated[float, typer.Option(help="The most seconds that a run of a rival but SMC may take.")] = 60,
    plot: Path | None = None,
):
    jax.config.update("jax_enable_x64", True)
    print("| Problem | RMS error | Warm, s | First, s | Best rival (seeds) | Its warm, s | Warm ratio | First ratio |")
    print("|---|--:|--:|--:|---|--:|--:|--:|")
    ratios = []
    for name in names or PROBLEMS:
        ours, rivals = race(name, checkpoint, patience)
        rivals = [row for row in rivals if math.isfinite(row.seconds_to_target)]
        best = min(rivals, key=lambda row: row.seconds_to_target)
        warm = best.seconds_to_target / ours.seconds_to_target
        first = min(row.first_seconds_to_target for row in rivals) / ours.first_seconds_to_target
        ratios.append((warm, first))
        error = ours.scatter if math.isnan(ours.bias) else ours.rms_error
        print(
            f"| `{name}` | {error:.3f} | {ours.seconds_to_target:.2f} | {ours.first_seconds_to_target:.1f} "
            f"| {best.sampler} ({best.runs}) | {best.seconds_to_target:,.1f} | {warm:,.1f} | {first:,.1f} |",
            flush=True,
        )
    warm, first = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"| Geometric mean | | | | | | {warm:.0f} | {first:.1f} |")
    if plot:
        figures.save(jaxev.load(checkpoint).plot(), plot)


if __name__ == "__main__":
    typer.run(main)
