"""Each generator's answer is that of its model, found again on a grid."""

import jax
import numpy as np
import pytest
from scipy import special

from jaxev._benchmark import large
from jaxev._benchmark.generators import GENERATORS, generated


def on_a_grid(model, axes):
    flat = model.flat()
    x = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))
    log_densities = jax.jit(jax.vmap(lambda x: flat.log_prior(x) + flat.log_likelihood(x)))(x)
    return special.logsumexp(log_densities) + sum(np.log(axis[1] - axis[0]) for axis in axes)


@pytest.mark.parametrize("kind", sorted(GENERATORS.keys() - {"hierarchy"}))
def test_in_a_plane(kind):
    problem = generated(kind, 2, 0)
    axes = np.linspace(-4, 4, 1200) * problem.model.prior["x"].scale[:, None]
    # The grid's cells straddle a wall, and are wider than the neck of a funnel.
    assert on_a_grid(problem.model, axes) == pytest.approx(
        problem.truth, abs=5e-3 if kind in ("walled", "funnel") else 1e-4
    )


def test_random_effects():
    problem = large.effects(1, centred=False)
    axes = np.linspace(-25, 25, 200), np.linspace(-12, 3, 80), np.linspace(-6, 6, 120)
    assert on_a_grid(problem.model, axes) == pytest.approx(problem.truth, abs=1e-3)


def test_the_many_well_has_its_published_value():
    assert large.many_well(32).truth == pytest.approx(164.6957, abs=1e-4)
    assert on_a_grid(large.many_well(2).model, [np.linspace(-7, 7, 200)] * 2) == pytest.approx(164.6957 / 16, abs=1e-4)


@pytest.mark.parametrize("kind", GENERATORS)
def test_each_instance_is_new_and_can_be_drawn_again(kind):
    first, again, other = (generated(kind, 12, instance) for instance in (0, 0, 1))
    assert first.model.flat().dimension == 12
    assert first.truth == again.truth
    assert first.truth != other.truth or kind == "modes"  # whose masses sum to 1
