"""Time the differentiable log R against its targets, on a nonlinear model of 10 parameters and two datasets.

python benchmarks/gradients.py --datasets 256
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from jax.scipy.stats import norm

import jaxev
from jaxev._benchmark.race import machine

PARAMETERS, POINTS, NOISE, OFFSET = 10, 40, 0.2, 0.2
STEPS, TIMED_STEPS, TIMED_CALLS = 100, 10, 3
RANDOM = np.random.default_rng(0)
DESIGNS = RANDOM.normal(size=(2, POINTS, PARAMETERS)) / PARAMETERS**0.5
TRUTH = RANDOM.normal(size=PARAMETERS)
OPTIMISER = optax.adam(0.005)


def predict(design, theta):
    linear = design @ theta
    return linear + jnp.sin(2 * linear) / 4


def simulate(count):
    """Pairs of datasets, the second of which reads too high."""
    noise = np.random.default_rng(1).normal(0, NOISE, (count, 2, POINTS))
    return np.asarray(predict(DESIGNS, TRUTH)) + np.array([[0], [OFFSET]]) + noise


def model(observed, offset):
    return jaxev.Model(
        {"theta": dist.Normal(0, 1).expand([PARAMETERS])},
        {
            "first": lambda p: norm.logpdf(observed[0], predict(DESIGNS[0], p["theta"]), NOISE).sum(),
            "second": lambda p: norm.logpdf(observed[1], predict(DESIGNS[1], p["theta"]) + offset, NOISE).sum(),
        },
    )


def timed(function, *args):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return result, time.perf_counter() - start


def median_seconds(function, calls):
    """Of compiled calls: the first is made twice."""
    timed(function, *calls[0])
    return statistics.median(timed(function, *args)[1] for args in calls)


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def ratio_row(name, target, numerator, denominator):
    return name, target, f"{numerator / denominator:.3g}", f"{numerator:.3g} s / {denominator:.3g} s"


def optimiser_rows():
    (observed,) = simulate(1)

    def log_r(offset, key, state=None, method="exact"):
        return jaxev.log_r(model(observed, offset), key, method, state=state, has_aux=True)

    @jax.jit
    def step(offset, key, state, optimiser_state):
        (_, aux), slope = jax.value_and_grad(log_r, has_aux=True)(offset, key, state)
        change, optimiser_state = OPTIMISER.update(-slope, optimiser_state)
        return optax.apply_updates(offset, change), optimiser_state, aux

    offset, keys = jnp.zeros(()), list(jax.random.split(jax.random.key(0), STEPS))
    optimiser_state, fresh = OPTIMISER.init(offset), jaxev.fresh_state(jaxev.log_r, model(observed, offset))
    events, warm_calls, state, unreliable = [], [], fresh, 0
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    for index, key in enumerate(keys):
        if index % (STEPS // TIMED_STEPS) == 1:  # spread along the path, to be timed below
            warm_calls.append((offset, key, state, optimiser_state))
        offset, optimiser_state, aux = step(offset, key, state, optimiser_state)
        state, unreliable = aux.state, unreliable + (not aux.reliable)
    compilations = events.count("/jax/core/compile/backend_compile_duration")

    fresh_calls = [(offset, key, fresh, rest) for offset, key, _, rest in warm_calls]
    value = jax.jit(lambda offset, key, state, _: log_r(offset, key, state))
    gaussian = jax.jit(jax.value_and_grad(lambda offset, key, *_: log_r(offset, key, None, "gaussian"), has_aux=True))
    fresh_step, warm_step, fresh_value, warm_value = (
        median_seconds(function, calls) for function in (step, value) for calls in (fresh_calls, warm_calls)
    )
    gaussian_step = median_seconds(gaussian, warm_calls)
    if not np.isfinite(gaussian(*warm_calls[0])[1]):
        raise SystemExit("The Gaussian gradient failed, so its time means nothing.")
    return [
        ratio_row("Value and gradient / value, fresh", "≤ 1.5", fresh_step, fresh_value),
        ratio_row("Value and gradient / value, warm", "≤ 1.5", warm_step, warm_value),
        ratio_row("Warm step / fresh step", "≤ 0.2", warm_step, fresh_step),
        ratio_row("Fresh exact / Gaussian, with gradients", "≥ 20", fresh_step, gaussian_step),
        ratio_row("Warm exact / Gaussian, with gradients", "≥ 20", warm_step, gaussian_step),
        (f"Compilations in {STEPS} steps", "1", str(compilations), f"{unreliable} steps unreliable"),
    ]


def batch_rows(count):
    batch = simulate(max(count, 1 + TIMED_CALLS))
    calls = [timed(jaxev.consistency, model(batch[seed], 0.0), seed) for seed in range(1 + TIMED_CALLS)]
    first_call, each_call = calls[0][1], statistics.mean(seconds for _, seconds in calls[1:])
    # `consistency` overshoots its target to get samples for log S, so the batch must meet the error that it reached.
    error = rms([result.error for result, _ in calls])

    def log_r(observed, key):
        value, aux = jaxev.log_r(model(observed, 0.0), key, target_error=error, has_aux=True)
        return value, aux.error

    arguments = batch[:count], jax.random.split(jax.random.key(1), count)
    compiled, compiling = timed(lambda: jax.jit(jax.vmap(log_r)).lower(*arguments).compile())
    (values, errors), running = timed(compiled, *arguments)
    name, cold_loop = f"Loop (extrapolated) / vmap, {count} datasets", first_call + (count - 1) * each_call
    return [
        ratio_row(name, "> 1", count * each_call, running),
        ratio_row("The same, with compilation", "> 1", cold_loop, compiling + running),
        ("Their RMS errors, loop / vmap", "≥ 1", f"{error / rms(errors):.3g}", f"{error:.2g} / {rms(errors):.2g}"),
        ("Unreliable runs in the vmap", "0", str(np.isnan(values).sum()), f"of {count}"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--datasets", type=int, default=256, help="simulations under vmap (default: 256)")
    options = parser.parse_args()
    if options.datasets < 1:
        parser.error("--datasets must be at least 1")
    jax.config.update("jax_enable_x64", True)
    print(", ".join(f"{key} {value}" for key, value in machine().items()))
    print("\n| Measure | Target | Figure | From |\n|---|--:|--:|---|")
    for rows in (optimiser_rows, lambda: batch_rows(options.datasets)):
        print("\n".join(f"| {' | '.join(row)} |" for row in rows()), flush=True)
    print(f"\nSteps are medians of {TIMED_STEPS} compiled calls; a warm one starts from the state of the step before.")
    print(f"The loop's time is extrapolated from a first call of `consistency` and {TIMED_CALLS} more.")


if __name__ == "__main__":
    main()
