"""Giving a component a flow, and training it."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxev._reference.flow import Flow, Weights
from jaxev._reference.gaussian import Gaussian, Sample
from jaxev._reference.mixture import Component

STEPS, BATCH, LEARNING_RATE = 150, 64, 0.02  # the weights are in units of the fit's own widths
PROBES = 16  # in each batch


def whitened(component: Component, sample: Sample) -> Sample:
    """The sample in the component's base space."""

    def one(x: Array, score: Array) -> tuple[Array, Array]:
        branches = component.branch_log_odds(x) > 0
        z = component.to_z(x, branches)[0]
        return z, jax.vjp(lambda z: component.to_x(z, branches), z)[1]((score, -1.0))[0] - z

    z, score = jax.vmap(one)(sample.x, sample.score)
    usable = jnp.isfinite(z + score).all(1, keepdims=True)
    return sample._replace(x=jnp.where(usable, z, 0), score=jnp.where(usable, score, 0))


def with_hyperparameters(component: Component, white: Sample) -> Component:
    """The same Gaussian, as a flow that is conditioned on the coordinates in which it fits worst."""
    gaussian, free = component.gaussian, component.second_shares == 0
    rank, d = gaussian.basis.shape
    flow = Flow.identity(d, rank)
    misfit = white.weight @ abs(white.x + white.score)
    selector = jax.nn.one_hot(jnp.argsort(-jnp.where(free, misfit, -1))[: len(flow.selector)], d) * free
    # The rows of the covariance's Cholesky factor, with the hyperparameters first.
    rows = gaussian.mix(selector, 2)
    lower = jnp.linalg.cholesky(rows @ selector.T + jnp.diag(1 - selector.sum(1)))
    flow = flow._replace(selector=selector, loading=jax.scipy.linalg.solve_triangular(lower, rows, lower=True))
    # Given those, the others' precision is their block of the whole one. A negative one marks a direction outside it.
    span, triangle = jnp.linalg.qr((gaussian.basis * flow.others).T)
    excess = triangle * jnp.expm1(-2 * gaussian.log_stretch) @ triangle.T
    values, vectors = jnp.linalg.eigh(excess - 2 * (span.T * ~(free & (flow.others > 0))) @ span)
    used = values > -1
    basis = (span @ vectors).T * used[:, None] * flow.others * free
    return component._replace(
        gaussian=Gaussian(*gaussian[:2], basis, jnp.where(used, -jnp.log1p(values) / 2, 0)), flow=flow
    )


def trained(component: Component, sample: Sample, probes: Sample, key: Array) -> Component:
    """Raise the sample's likelihood, with Adam.

    The scores give a second estimate of that gradient, which has no noise where the fit is exact (Vaitl et al. 2024).
    The two are weighted by their variances. The second also holds at points that are no fair sample: the `probes`,
    which lie further out than the samples reach.
    """
    assert component.flow is not None
    flow, gaussian, free = component.flow, component.gaussian, component.second_shares == 0
    points = sample._replace(
        x=jnp.concatenate([sample.x, probes.x]), score=jnp.concatenate([sample.score, probes.score])
    )
    white = whitened(component, points)
    misfit = jnp.mean((white.x + white.score) ** 2, axis=1)
    typical = jnp.exp(sample.weight @ jnp.log(misfit[: len(sample.x)] + 1e-12))
    trust = 1 / (1 + typical)
    # A few wild scores must not drown the rest.
    pulls = trust / jnp.sqrt(1 + misfit / (10 * typical))

    def moved(change: Weights) -> Component:
        change = change._replace(
            slopes=change.slopes * jnp.stack([free, free, flow.others == 0]),
            shift=gaussian.mix(change.shift * flow.others * free),
            log_scale=change.log_scale * free,
        )
        return component._replace(flow=flow._replace(weights=jax.tree.map(jnp.add, flow.weights, change)))

    def loss(change: Weights, rows: Array) -> Array:
        x, score, now = points.x[rows], points.score[rows], moved(change)
        branches = jax.vmap(component.branch_log_odds)(x) > 0
        (z, log_q), pull_back = jax.vjp(lambda x: jax.vmap(jax.lax.stop_gradient(now).to_z)(x, branches), x)
        (own,) = pull_back((jnp.zeros_like(z), jnp.ones_like(log_q)))
        usable = jnp.isfinite(own + z + score).all(1, keepdims=True)
        z, own, score = (jnp.where(usable, a, 0) for a in (z, own, score))
        drawn, log_q = jax.vmap(now.to_x)(z, branches)
        # At a fixed x, log q changes as it does at a fixed z, less its score times the change in x.
        likelihood = (rows < len(sample.x)) * (log_q - jnp.sum(own * drawn, axis=1))
        return -jnp.mean(pulls[rows] * jnp.sum((score - own) * drawn, axis=1) + (1 - trust) * likelihood)

    schedule = optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, STEPS // 10, STEPS)
    optimiser = optax.chain(optax.zero_nans(), optax.adam(schedule, b2=0.99))

    def step(carry: tuple[Weights, optax.OptState], rows: Array) -> tuple[tuple[Weights, optax.OptState], None]:
        change, state = carry
        updates, state = optimiser.update(jax.grad(loss)(change, rows), state)
        return (optax.apply_updates(change, updates), state), None

    sample_key, probe_key = jax.random.split(key)
    sampled = jax.random.choice(sample_key, len(sample.x), (STEPS, BATCH - PROBES), p=sample.weight)
    probed = len(sample.x) + jax.random.choice(probe_key, len(probes.x), (STEPS, PROBES), p=probes.weight)
    none = jax.tree.map(jnp.zeros_like, flow.weights)
    return moved(jax.lax.scan(step, (none, optimiser.init(none)), jnp.concatenate([sampled, probed], axis=1))[0][0])
