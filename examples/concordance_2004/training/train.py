"""Fit a network to the spectra from generate.py, and write its weights into the package.

python train.py FOLDER cmb|matter [STEPS]
"""

import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from generate import SLOW, TILTS

from jaxev.cosmology import emulator

WIDTH, BATCH, STEPS = 64, 128, 200_000
REGION_WEIGHT = 0.05  # of a spectrum far from the data, against one near them

Weights = dict[str, np.ndarray]


class Examples(NamedTuple):
    inputs: np.ndarray
    outputs: np.ndarray
    weights: np.ndarray  # by example
    tolerances: np.ndarray  # by output


def read(folder: Path, stage: str) -> list[dict[str, np.ndarray]]:
    return [dict(np.load(path)) for path in sorted(folder.glob(f"{stage}_*.npz"))]


def matter_examples(folder: Path) -> Examples:
    runs = read(folder, "matter")
    points, outputs = (np.array([run[key] for run in runs]) for key in ("point", "spectra"))
    inputs = jax.vmap(emulator.matter_inputs)(dict(zip(SLOW, points.T, strict=False)))
    return Examples(np.asarray(inputs), outputs, np.ones(len(runs)), np.full(outputs.shape[1], 0.05))


def cmb_examples(folder: Path) -> Examples:
    region, posterior = read(folder, "region"), read(folder, "posterior")
    points, spectra = (np.array([run[key] for run in region + posterior]) for key in ("point", "spectra"))
    p = dict(zip(SLOW, np.repeat(points, len(TILTS), axis=0).T, strict=True)) | {"n_s": np.tile(TILTS, len(points))}
    spectra = spectra.reshape(-1, *spectra.shape[2:])
    tt, te, ee = np.moveaxis(spectra[:, emulator.POLARISED_KNOTS - 2], -1, 0)
    outputs = np.hstack([np.log(spectra[:, emulator.TT_KNOTS - 2, 0]), te / np.sqrt(tt * ee), np.log(ee)])
    weights = np.repeat([REGION_WEIGHT] * len(region) + [1.0] * len(posterior), len(TILTS))
    polarised = rough_errors(emulator.POLARISED_KNOTS, resolution=100)
    tolerances = np.r_[rough_errors(emulator.TT_KNOTS, resolution=600), polarised, 3 * polarised]
    return Examples(np.asarray(jax.vmap(emulator.cmb_inputs)(p)), outputs, weights, tolerances)


def rough_errors(knots: np.ndarray, resolution: float) -> np.ndarray:
    """Cosmic variance and noise, as a fraction of the power at each knot."""
    return (1 + (knots / resolution) ** 2) / np.sqrt(knots * np.gradient(knots))


def fit(examples: Examples, steps: int) -> Weights:
    """The network learns what a linear fit leaves, in units of the tolerances."""
    centre, spread = examples.inputs.mean(axis=0), examples.inputs.std(axis=0)
    design = np.column_stack([(examples.inputs - centre) / spread, np.ones(len(examples.inputs))])
    root = np.sqrt(examples.weights)[:, None]
    linear = np.linalg.lstsq(root * design, root * examples.outputs)[0]
    left = (examples.outputs - design @ linear) / examples.tolerances
    sizes = np.sqrt(np.average(left**2, axis=0, weights=examples.weights))
    weights = descend(design[:, :-1], left, sizes, examples.weights, steps)
    weights["last"] *= sizes * examples.tolerances
    weights["last"][: len(centre)] += linear[:-1]
    weights["last_bias"] = weights["last_bias"] * sizes * examples.tolerances + linear[-1]
    return weights | {"centre": centre, "spread": spread}


def descend(inputs: np.ndarray, outputs: np.ndarray, sizes: np.ndarray, shares: np.ndarray, steps: int) -> Weights:
    rng = np.random.default_rng(0)
    start = {
        "first": rng.normal(0, inputs.shape[1] ** -0.5, (inputs.shape[1], WIDTH)),
        "first_bias": rng.normal(0, 0.5, WIDTH),
        "second": rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)),
        "second_bias": np.zeros(WIDTH),
        "last": np.zeros((inputs.shape[1] + WIDTH, outputs.shape[1])),
        "last_bias": np.zeros(outputs.shape[1]),
    }
    start, inputs, outputs, sizes = jax.tree.map(jnp.float32, (start, inputs, outputs, sizes))
    optimiser = optax.adam(optax.cosine_decay_schedule(5e-3, steps), b2=0.99)

    def loss(weights: Weights, batch: jax.Array) -> jax.Array:
        miss = sizes * emulator.network(weights | {"centre": 0, "spread": 1}, inputs[batch]) - outputs[batch]
        return jnp.linalg.norm(miss, axis=1).mean()  # not squared, so that one faulty spectrum cannot dominate

    def step(state: tuple, batch: jax.Array) -> tuple:
        weights, moments = state
        updates, moments = optimiser.update(jax.grad(loss)(weights, batch), moments)
        return (optax.apply_updates(weights, updates), moments), None

    batches = rng.choice(len(inputs), (steps, BATCH), p=shares / shares.sum()).astype(np.int32)
    (weights, _), _ = jax.lax.scan(step, (start, optimiser.init(start)), batches)
    return {name: np.array(value, float) for name, value in weights.items()}


if __name__ == "__main__":
    folder, name = Path(sys.argv[1]), sys.argv[2]
    examples = {"cmb": cmb_examples, "matter": matter_examples}[name](folder)
    weights = fit(examples, int(sys.argv[3]) if len(sys.argv) > 3 else STEPS)
    np.savez(emulator.weights_path(name), **weights)
    miss = np.linalg.norm((emulator.network(weights, examples.inputs) - examples.outputs) / examples.tolerances, axis=1)
    for weight in np.unique(examples.weights):
        quantiles = np.quantile(miss[examples.weights == weight], [0.5, 0.9, 0.99, 1]).round(3)
        print(f"Examples of weight {weight}: median, 90%, 99% and greatest miss, in tolerances: {quantiles}")
