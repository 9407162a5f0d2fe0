"""Two experiments measure one straight line. Copy this file, then run `jaxev consistency two_experiments.py`."""

import jax
import numpy as np
import numpyro.distributions as dist
from jax.scipy.stats import norm

import jaxev

jax.config.update("jax_enable_x64", True)

x_near, y_near = np.array([0.0, 1.0, 2.0, 3.0]), np.array([1.1, 2.9, 5.2, 6.9])
x_far, y_far = np.array([4.0, 6.0, 8.0]), np.array([9.4, 13.1, 17.4])


def near(p):
    return norm.logpdf(y_near, p["intercept"] + p["slope"] * x_near, 0.2).sum()


def far(p):  # only this experiment has a calibration offset
    return norm.logpdf(y_far, p["intercept"] + p["slope"] * x_far + p["offset"], 0.3).sum()


model = jaxev.Model(
    prior={"slope": dist.Uniform(0, 5), "intercept": dist.Normal(0, 3), "offset": dist.Normal(0, 0.2)},
    likelihood={"near": near, "far": far},
)
