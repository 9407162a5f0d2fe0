"""How deep should a new supernova survey go to expose a shift in Ω_m? optax minimises the mean log R of simulations.

python survey_design.py [figure.png]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import optax
from jax.scipy.stats import norm

import jaxev
from jaxev.cosmology import Cosmology, distance_modulus

jax.config.update("jax_enable_x64", True)

PRIOR = {"Omega_m": dist.Uniform(0.05, 0.95), "h": dist.Uniform(0.4, 0.9)}
TRUTH, SHIFTED = Cosmology(Omega_m=0.3, h=0.7), Cosmology(Omega_m=0.35, h=0.7)
OLD_DEPTH, SIMULATIONS, BINS = 1.0, 32, 10
# Drawn once and rescaled by each design, so that the simulated data are differentiable in the design.
NOISE = np.random.default_rng(0).normal(size=(SIMULATIONS, 2, BINS))


def survey(depth, cosmology, noise):
    """The likelihood of simulated distance moduli out to the redshift `depth`. Distant bins are noisier."""
    z = jnp.linspace(0.05, depth, BINS)
    error = 0.01 * (1 + 2 * z**2)
    observed = distance_modulus(cosmology, z) + error * noise
    return lambda p: norm.logpdf(observed, distance_modulus(Cosmology(p["Omega_m"], p["h"]), z), error).sum()


def model(depth, noise):
    return jaxev.Model(PRIOR, {"old": survey(OLD_DEPTH, TRUTH, noise[0]), "new": survey(depth, SHIFTED, noise[1])})


def mean_log_r(depth):
    # The Gaussian method samples nothing, so the objective is smooth and a batch of simulations is cheap.
    log_rs = jax.vmap(lambda noise: jaxev.log_r(model(depth, noise), jax.random.key(0), method="gaussian"))(NOISE)
    return log_rs.mean(), log_rs


def design(depth=0.25, steps=20):
    """The depth at each step, and the log R of every simulation there."""
    optimiser, depth, depths, log_rs = optax.sgd(0.02), jnp.array(depth, float), [], []
    optimiser_state, gradient = optimiser.init(depth), jax.jit(jax.grad(mean_log_r, has_aux=True))
    for _ in range(steps):
        slope, values = gradient(depth)
        depths.append(depth)
        log_rs.append(values)
        change, optimiser_state = optimiser.update(slope, optimiser_state)
        depth = optax.apply_updates(depth, change)
    return np.array(depths), np.array(log_rs)


def plot(depths, log_rs):
    figure, (left, right) = plt.subplots(1, 2, figsize=(7.5, 3.2), layout="constrained")
    left.plot(depths, log_rs.mean(axis=1), "o:", color="grey", markersize=4, label="steps of the optimiser")
    for name, index in {"first": 0, "best": -1}.items():
        left.plot(depths[index], log_rs[index].mean(), "*", markersize=13)
        right.hist(log_rs[index], np.histogram_bin_edges(log_rs, 16), alpha=0.7, label=f"{name} design")
    left.set(xlabel="greatest redshift of the new survey", ylabel="mean log R")
    right.set(xlabel="log R, old survey against new", ylabel="simulations")
    left.legend()
    right.legend()
    return figure


if __name__ == "__main__":
    depths, log_rs = design()
    for name, index in {"first": 0, "best": -1}.items():
        mean, exposed = log_rs[index].mean(), np.sum(log_rs[index] < 0)
        print(f"{name:5}  depth {depths[index]:.2f}  mean log R {mean:+.2f}  log R < 0 in {exposed} of {SIMULATIONS}")
    plot(depths, log_rs).savefig(sys.argv[1] if len(sys.argv) > 1 else "survey_design.png")
