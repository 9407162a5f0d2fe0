"""Count the likelihood calls that `expensive=True` and nautilus need for an error of 0.02; a gradient counts as 3."""

import statistics

import jax
from speed import PROBLEMS

from jaxev._benchmark.counting import counted
from jaxev._benchmark.samplers import SAMPLERS

SEEDS = {"jaxev-expensive": 10, "nautilus": 1}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print("| Problem | Sampler | Seeds | RMS error | Calls | Gradients among them | Cost |\n|---|---|" + "--:|" * 5)
    for name in ("gauss10", "pima", "demo"):
        problem = PROBLEMS[name]()
        for sampler, seeds in SEEDS.items():
            model, calls, gradients = counted(problem.model)
            run = SAMPLERS[sampler].prepare(model, effort=1.0, target_error=0.02)
            error = statistics.fmean((run(seed).log_z - problem.truth) ** 2 for seed in range(seeds)) ** 0.5
            counts = [total / seeds for total in (calls.total, gradients.total, calls.total + 2 * gradients.total)]
            cells = [f"`{name}`", sampler, seeds, f"{error:.3f}", *(f"{count:,.0f}" for count in counts)]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
