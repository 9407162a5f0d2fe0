"""Giving a component a flow, and training it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxev._arrays import varied
from jaxev._reference.flow import HYPERPARAMETERS, Flow, Weights
from jaxev._reference.gaussian import Sample
from jaxev._reference.mixture import Component, Mixture

STAGES, STEPS, BATCH = 20, 16, 64  # each stage has new probes, which are half of each step's batch
LEARNING_RATE = 0.008  # the weights are in units of the fit's own widths
# Few weights that each matter much learn faster, and the many that all add noise learn slower.
RATES = {"slopes": 3, "ridges": 2, "own_shift": 2, "own_log_scale": 2, "own_shear": 0.5, "log_scale": 0.3}
USUAL_RATE = 0.7
OUTSTANDING = 1.4  # times the median misfit, for a hyperparameter
CURVED = 0.4  # the share of another's variance that one's square explains
PROBING_TAILS = 1.3
# Probes count by this power of their importance weights. Those far from any mass would pull the tails in.
PROBING_POWER = 0.2

_OPTIMISER = optax.chain(
    optax.zero_nans(),
    optax.adam(optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, STAGES * STEPS // 10, STAGES * STEPS), b2=0.99),
)


class Training(NamedTuple):
    change: Weights
    moments: optax.OptState
    cumulative: Array  # the weights of the samples that it learns from
    stage: Array
    going: Array


def whitened(component: Component, sample: Sample) -> Sample:
    """The sample in the component's base space."""

    def one(x: Array, score: Array) -> tuple[Array, Array]:
        branches = component.branch_log_odds(x) > 0
        z = component.to_z(x, branches)[0]
        return z, jax.vjp(lambda z: component.to_x(z, branches), z)[1]((score, -1.0))[0] - z

    z, score = jax.vmap(one)(sample.x, sample.score)
    usable, unknown = jnp.isfinite(z).all(1, keepdims=True), jnp.isnan(sample.score)
    return sample._replace(x=jnp.where(usable, z, 0), score=jnp.where(usable & jnp.isfinite(score) | unknown, score, 0))


def _hyperparameters(component: Component, x: Array, white: Sample) -> tuple[Array, Array]:
    """The coordinates in which the Gaussian fits worst, those that steer others first; and which may be squared."""
    misfit = jnp.where(
        component.second_shares == 0, jnp.nan_to_num(jnp.log(white.weight @ abs(white.x + white.score))), -jnp.inf
    )
    worst = jnp.argsort(-misfit)[: 2 * HYPERPARAMETERS]

    def standardised(values: Array) -> Array:
        values = jnp.sqrt(white.weight)[:, None] * (values - white.weight @ values)
        return values / (jnp.linalg.norm(values, axis=0) + 1e-30)

    u = x[:, worst] - white.weight @ x[:, worst]
    # What each one's square explains of another's mean, and its value of another's width. Causes explain more.
    means, widths = (standardised(u**2).T @ standardised(u)) ** 2, (standardised(u).T @ standardised(abs(u))) ** 2
    gains = widths - jnp.log(1.001 - means)
    scores, d = misfit[worst] + (gains - gains.T).sum(1), len(misfit)
    best = jnp.argsort(-scores)[:HYPERPARAMETERS]
    # One that steers nothing only adds noise. Among few coordinates, though, any may be turned into one that does.
    kept = jnp.arange(len(best)) < (max(d // 2, 1) if d <= len(worst) else HYPERPARAMETERS // 2)
    kept |= scores[best] > jnp.sort(misfit)[d // 2] + np.log(OUTSTANDING)
    curved = (means * (1 - np.eye(len(worst)))).max(1) > CURVED
    return jnp.where(kept, worst[best], -1), curved[best] | (d <= len(worst))


def with_hyperparameters(component: Component, sample: Sample) -> Component:
    """The same Gaussian as a flow with heavier tails, conditioned on the coordinates in which it fits worst."""
    gaussian, free = component.gaussian, component.second_shares == 0
    rank, d = gaussian.basis.shape
    flow = Flow.identity(d, rank)
    chosen, curved = _hyperparameters(component, sample.x, whitened(component, sample))
    selector = jax.nn.one_hot(chosen, d) * free
    # The rows of the covariance's Cholesky factor, with the hyperparameters first.
    rows = gaussian.mix(selector, 2)
    lower = jnp.linalg.cholesky(rows @ selector.T + jnp.diag(1 - selector.sum(1)))
    flow = flow._replace(
        selector=selector,
        curved=curved.astype(float),
        loading=jax.scipy.linalg.solve_triangular(lower, rows, lower=True),
    )
    return component._replace(gaussian=gaussian.given(~free | (flow.others == 0)), flow=flow.with_tails(1))


def begun(start: Component, weight: Array) -> Training:
    assert start.flow is not None
    none = jax.tree.map(jnp.zeros_like, start.flow.weights)
    return Training(none, _OPTIMISER.init(none), jnp.cumsum(weight) / weight.sum(), jnp.zeros((), int), jnp.array(True))


def _changed(start: Component, change: Weights) -> Component:
    """Without its heavier tails."""
    assert start.flow is not None
    flow, gaussian, free = start.flow.with_tails(-1), start.gaussian, start.second_shares == 0
    change = Weights(*(RATES.get(name, USUAL_RATE) * part for name, part in change._asdict().items()))
    rest = flow.others * free
    change = change._replace(
        slopes=change.slopes * jnp.stack([free, free, flow.others == 0]),
        shear=gaussian.mix(change.shear * rest, -1),
        shift=gaussian.mix(change.shift * rest),
        inner_shift=gaussian.mix(change.inner_shift * rest),
        log_scale=change.log_scale * free,
    )
    return start._replace(flow=flow._replace(weights=jax.tree.map(jnp.add, flow.weights, change)))


def probes(start: Component, state: Training, key: Array, count: int) -> tuple[Array, Array]:
    """Draws that reach further out in the hyperparameters than the samples do, and their log density."""
    probing = Mixture.of(_changed(start, state.change).with_tails(PROBING_TAILS), 1)
    return probing.draws(key, count)[:2]


def advanced(
    start: Component, state: Training, sample: Sample, probes: Sample, log_weight: Array, key: Array
) -> Training:
    """One stage of raising the sample's likelihood, with Adam.

    The scores give a second estimate of that gradient, which has no noise where the fit is exact (Vaitl et al. 2024).
    The two are weighted by their variances. The second also holds at the probes, which are no fair sample.
    """
    fair = np.arange(BATCH) < BATCH // 2

    def step(
        carry: tuple[Weights, optax.OptState], batch: tuple[Array, ...]
    ) -> tuple[tuple[Weights, optax.OptState], None]:
        (change, moments), (x, score) = carry, batch
        branches = jax.vmap(start.branch_log_odds)(x) > 0
        (z, _), pull_back = jax.vjp(lambda change: jax.vmap(_changed(start, change).to_z)(x, branches), change)
        to_x = jax.vmap(_changed(start, change).to_x)
        (residual,) = jax.vjp(lambda z: to_x(z, branches), z)[1]((score, jnp.full(BATCH, -1.0, float)))
        scored = jnp.isfinite(residual).all(1)
        residual = jnp.where(scored[:, None], residual, 0)
        misfit = jnp.mean(residual**2, axis=1)
        typical = jnp.exp(jnp.log(misfit[fair] + 1e-12).mean())
        trust = scored.any() / (1 + typical)
        pull = trust / jnp.sqrt(1 + misfit / typical)  # a few wild scores must not drown the rest
        (gradient,) = pull_back((pull[:, None] * residual, (trust - 1) * fair))
        updates, moments = _OPTIMISER.update(gradient, moments)
        return (optax.apply_updates(change, updates), moments), None

    log_weight = jnp.where(log_weight < jnp.inf, log_weight, -jnp.inf)
    usual = jnp.sort(log_weight)[-len(log_weight) // 4]
    weight = probes.weight * jnp.nan_to_num(jnp.exp(jnp.minimum(PROBING_POWER * (log_weight - usual), 2)))
    chances = jax.random.uniform(varied(key, state.stage), (2, STEPS, BATCH // 2))
    sampled = jnp.searchsorted(state.cumulative, chances[0], method="scan_unrolled")
    probed = jnp.searchsorted(jnp.cumsum(weight) / weight.sum(), chances[1], method="compare_all")
    batches = tuple(
        jnp.concatenate([a[sampled], b[probed]], axis=1) for a, b in zip(sample[:2], probes[:2], strict=True)
    )
    (change, moments), _ = jax.lax.scan(step, (state.change, state.moments), batches)
    return state._replace(change=change, moments=moments, stage=state.stage + 1, going=state.stage + 1 < STAGES)


def better(start: Component, state: Training, sample: Sample, held_out: Array) -> Component:
    """The trained component, unless the samples that it did not learn from are clearly less likely."""
    new, judging = _changed(start, state.change).with_tails(1), sample.weight * held_out
    both = jax.lax.map(lambda c: jax.vmap(c.log_density)(sample.x), jax.tree.map(lambda *a: jnp.stack(a), new, start))
    rise = jnp.where(judging > 0, both[0] - both[1], 0)
    gain = judging @ rise / judging.sum()
    # Probes teach what the samples cannot reward, so only a clear loss counts against them.
    noise = jnp.sqrt(judging @ (rise - gain) ** 2 / judging.sum() ** 2 / sample.size)
    return jax.tree.map(lambda a, b: jnp.where(gain > -jnp.minimum(2 * noise + 0.02, 0.2), a, b), new, start)
