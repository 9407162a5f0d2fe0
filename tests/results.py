"""Finished runs that several test files share, each made once, and their closed forms."""

import dataclasses
import errno
import functools
import json
import os
import zipfile

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.stats import norm
from scipy import integrate, stats

import jaxev
from jaxev._storage import archive

# Names that would be a path, mathematics or HTML if anything took them for more than text.
X, OWN, A, B = "x/y", "$n_1$ <b>", "_a $5", "b & 50% $\\frac"
WIDTH = 0.5
DATA = {A: {X: 0.2, "w": np.array([0.5, -0.5])}, B: {X: 0.9, OWN: 0.3}}
PRIORS = {X: stats.uniform(-5, 10), "w": stats.norm(0, 2), OWN: stats.norm(0, 1)}


def measuring(data):
    return lambda p: sum(norm.logpdf(value, p[name], WIDTH).sum() for name, value in data.items())


@functools.cache
def measurements():
    """Two datasets that share one parameter and have others of their own."""
    prior = {X: dist.Uniform(-5, 5), "w": dist.Normal(0, 2).expand([2]), OWN: dist.Normal(0, 1)}
    model = jaxev.Model(
        prior | {"unused": jaxev.Periodic(0, 1), "fixed": 3.0},
        {name: measuring(data) for name, data in DATA.items()},
        derived={"chain": lambda p: 2 * p[X]},
    )
    return jaxev.consistency(model, seed=3)


def measurements_log_z(datasets, priors=None):
    log_z = 0
    for name, prior in (PRIORS | (priors or {})).items():
        for values in np.transpose([np.atleast_1d(DATA[d][name]) for d in datasets if name in DATA[d]]):
            log_z += log_mean(lambda x, values=values: stats.norm.pdf(values, x, WIDTH).prod(), prior)
    return log_z


def log_mean(function, prior, low=-20, high=20):
    low, high = np.clip(prior.support(), low, high)
    return np.log(integrate.quad(lambda x: function(x) * prior.pdf(x), low, high)[0])


@functools.cache
def hierarchy():
    """A parent that a constraint cuts, and a child that two datasets measure."""

    def prior():
        numpyro.sample("child", dist.Normal(numpyro.sample("parent", dist.Normal(0, 2)), 1))

    datasets = {"a": measuring({"child": 1.0}), "b": measuring({"child": 1.4})}
    return jaxev.consistency(jaxev.Model(prior, datasets, constraint=lambda p: p["parent"] > 0))


def hierarchy_log_z(data, parent):
    marginal = stats.multivariate_normal(cov=1 + WIDTH**2 * np.eye(len(data)))
    return log_mean(lambda mean: marginal.pdf(np.array(data) - mean), parent, low=0) - parent.logsf(0)


def joint():
    return measurements().evidence(A, B)


def comparison():
    """Two models of the same data, of which the second has a lower evidence."""
    z = joint()
    poorer = dataclasses.replace(z, replicates=z.replicates._replace(log_z=z.replicates.log_z[::-1] - 0.5))
    return jaxev.compare({A: z, B: poorer}, {A: 1, B: 3})


def unreliable():
    return dataclasses.replace(joint(), warnings=("The budget ran out.",))


def without_estimate():
    z = unreliable()
    return dataclasses.replace(z, replicates=z.replicates._replace(log_z=np.full_like(z.replicates.log_z, np.nan)))


def rewrite(path, change):
    """Let `change(header, arrays)` alter a jaxev file, which keeps sound checksums."""
    header, arrays = archive.read(path)
    change(header, arrays)
    with open(path, "wb") as file:
        np.savez(file, **arrays)
    with zipfile.ZipFile(path, "a") as container:
        container.writestr(archive.HEADER, json.dumps(header))


def fill_the_disk(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)


EVERY_KIND = {
    "evidence": joint,
    "consistency": measurements,
    "comparison": comparison,
    "laplace": lambda: measurements().laplace(A, B),
}
