"""Exchangeable parts are counted once each way, and only where they are exchangeable."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import special, stats

import jaxev
from jaxev._storage import archive

CENTRES, COUNTS, WIDTH = np.array([-3.0, -1.0, 1.0, 3.0]), np.array([5.0, 1.0, 9.0, 3.0]), 0.1
LABELLINGS = np.array(list(itertools.permutations(range(4))))


def model(tilt):
    """Each part matches one centre and one count. A tilt makes the first part prefer the high centres."""

    def log_likelihood(p):
        each = norm.logpdf(p["centre"], CENTRES[LABELLINGS], WIDTH) + COUNTS[LABELLINGS] * jnp.log(p["weight"])
        return jax.nn.logsumexp(each.sum(1)) + tilt * p["centre"][0]

    prior = {"centre": dist.Uniform(-5.0, 5.0).expand([4]), "weight": dist.Dirichlet(np.ones(4))}
    tilted = special.logsumexp(tilt * CENTRES[LABELLINGS[:, 0]] + (tilt * WIDTH) ** 2 / 2)
    weights = stats.dirichlet.logpdf(np.full(4, 0.25), np.ones(4)) + special.gammaln(COUNTS + 1).sum()
    return jaxev.Model(prior, log_likelihood), tilted + weights - special.gammaln(COUNTS.sum() + 4) - 4 * np.log(10)


@pytest.mark.parametrize(("tilt", "ordered"), [(0.0, True), (0.2, False)])
def test_labellings_are_counted_once_and_the_samples_have_them_all(tilt, ordered, tmp_path):
    switching, truth = model(tilt)
    z = jaxev.evidence(switching, checkpoint=tmp_path / "run")
    assert z.log_z == pytest.approx(truth, abs=4 * z.error)
    assert (archive.read(tmp_path / "run")[1]["0.sort_key"] >= 0) == ordered

    centre, weight, noise = z.samples["centre"], z.samples["weight"], 4 / z.effective_samples**0.5
    assert centre[:, 0].mean() == pytest.approx(special.softmax(tilt * CENTRES) @ CENTRES, abs=CENTRES.std() * noise)
    by_centre = np.take_along_axis(weight, np.argsort(centre), axis=1)
    assert by_centre.mean(0) == pytest.approx((COUNTS + 1) / (COUNTS.sum() + 4), abs=0.11 * noise)
