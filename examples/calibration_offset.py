"""Which offset in the distance ladder's magnitudes would reconcile SH0ES with Planck? optax maximises log R.

python calibration_offset.py [figure.png]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import optax

import jaxev
from jaxev.cosmology import Cosmology, planck2018_distance_priors, sh0es

jax.config.update("jax_enable_x64", True)

PRIOR = {"omega_b": dist.Uniform(0.005, 0.05), "omega_dm": dist.Uniform(0.01, 0.4), "h": dist.Uniform(0.4, 0.9)}
OPTIMISER = optax.sgd(4e-4)  # a fraction of the offset's variance, (0.04 mag)²


def planck(p):
    return planck2018_distance_priors(Cosmology((p["omega_b"] + p["omega_dm"]) / p["h"] ** 2, p["h"]), p["omega_b"])


def model(offset):
    """A ladder whose distance moduli are too small by `offset` magnitudes overestimates H0."""
    return jaxev.Model(PRIOR, {"planck": planck, "sh0es": lambda p: sh0es(p["h"] * 10 ** (offset / 5))})


@jax.jit
def step(offset, optimiser_state, state, key):
    def log_r(offset):
        return jaxev.log_r(model(offset), key, state=state, has_aux=True)

    (value, aux), slope = jax.value_and_grad(log_r, has_aux=True)(offset)
    change, optimiser_state = OPTIMISER.update(-slope, optimiser_state)
    return optax.apply_updates(offset, change), optimiser_state, value, aux


def fit(steps=20):
    """The offset, log R and its error at each step."""
    offset, history = jnp.zeros(()), []
    optimiser_state = OPTIMISER.init(offset)
    state = jaxev.fresh_state(jaxev.log_r, model(offset))  # so that the first step compiles like all the others
    for key in jax.random.split(jax.random.key(0), steps):
        moved, optimiser_state, value, aux = step(offset, optimiser_state, state, key)
        history.append((offset, value, aux.error))
        offset, state = moved, aux.state
    return np.transpose(history)


def plot(offsets, log_rs):
    figure, axes = plt.subplots(figsize=(6, 3.4), layout="constrained")
    axes.axhline(0, color="grey", linewidth=0.8)
    axes.plot(offsets, log_rs, "o-", markersize=4, label="steps of the optimiser")
    axes.plot(offsets[-1], log_rs[-1], "*", markersize=13, label=f"{offsets[-1]:.3f} mag")
    axes.set(xlabel="offset of the distance ladder (mag)", ylabel="log R, Planck against SH0ES")
    axes.legend(loc="lower right")
    return figure


if __name__ == "__main__":
    offsets, log_rs, errors = fit()
    for name, index in {"published": 0, "fitted": -1}.items():
        print(f"{name:9}  offset {offsets[index]:.3f} mag  log R {log_rs[index]:+.3f} ± {errors[index]:.3f}")
    plot(offsets, log_rs).savefig(sys.argv[1] if len(sys.argv) > 1 else "calibration_offset.png")
