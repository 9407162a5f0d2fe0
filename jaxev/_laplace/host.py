"""A model's programs, run from NumPy in blocks of a fixed size, so that each is compiled once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxev import _budget as budget
from jaxev._arrays import HASTY, in_batches, new_key, on_host
from jaxev._laplace.frame import Frame
from jaxev._laplace.surface import ZERO, Region, Surface, each, each_live
from jaxev._model.faults import explain_fault
from jaxev._model.program import Program, equations, evaluated
from jaxev._model.reach import MARGIN
from jaxev._model.traced import TracedModel

BLOCK, DRAW_BLOCK, LIVE_BLOCK = 128, 1024, 32
POOL = 256  # prior draws with L > 0 that the starts are chosen from
MAX_POOL_BLOCKS, MAX_MASS_BLOCKS = 16, 256

# Many operations on small arrays, as in the Hessian of a formula, take far longer to optimise than that ever saves.
_SMALL_BYTES = 2000


@on_host(False)
def run(function: Callable[..., Any], program: Program, *args: Any) -> Any:
    """`function(program, *args)`, compiled."""
    return budget.run(_compiled(function, program.code), program, *args)


@functools.lru_cache(maxsize=256)
def _compiled(function: Callable[..., Any], code: Any) -> Callable[..., Any]:
    names = [equation.primitive.name for equation in equations(code.jaxpr)]
    small = code.bytes_per_call < _SMALL_BYTES * len(names) and not {"scan", "while"} & set(names)
    return jax.jit(function, compiler_options=HASTY if small else None)


def _draw_keys(key: jax.Array, block: int) -> jax.Array:
    return jax.random.split(jax.random.fold_in(key, block), DRAW_BLOCK)


def _draw_block(draw: Program, key: jax.Array, block: int) -> Any:
    return each(draw, _draw_keys(key, block))


def _in_blocks(program: Program, rows: np.ndarray, *rest: Any) -> Any:
    return _as_floats(in_batches(lambda block: run(each, program, block, *rest), BLOCK, rows))


def _live_in_blocks(program: Program, rows: np.ndarray, live: np.ndarray, *rest: Any) -> Any:
    size = start_count(rows.shape[1])
    return _as_floats(in_batches(lambda *block: run(each_live, program, *block, *rest), size, rows, live))


def _as_floats(results: Any) -> Any:
    return jax.tree.map(lambda a: a.astype(float), results)


def start_count(dimension: int) -> int:
    """How many ascents run side by side. Each step costs a Hessian, so many parameters get fewer."""
    return int(np.clip(32 * LIVE_BLOCK // dimension, 4, LIVE_BLOCK))


class Host:
    """What all the subsets of one model's datasets share."""

    @on_host(False)
    def __init__(self, traced: TracedModel, seed: int) -> None:
        self.traced, self.frame, self.key = traced, Frame(traced), new_key(seed)
        self.programs = jax.device_put(self.frame.trace(self.key))
        self.first_block = self.draw(0)

    def draw(self, block: int) -> tuple[np.ndarray, ...]:
        """Prior draws, whether the constraint allows each, and the prior's bounds."""
        draws, allowed, low, high = jax.device_get(run(_draw_block, self.programs.draw, self.key, block))
        return draws.astype(float), allowed, low[0].astype(float), high[0].astype(float)

    def surface(self, datasets: tuple[str, ...]) -> Surface:
        switches, (draws, _, low, high) = self.traced.switches(datasets), self.first_block
        region = Region.of(draws, low, high, self.frame.periodic, self.frame.scalar, switches.coordinates)
        return Surface(self.programs, switches._replace(depth=np.array(MARGIN)), region, _in_blocks, _live_in_blocks)

    def pool(self, surface: Surface, datasets: tuple[str, ...], turn: int) -> tuple[np.ndarray, np.ndarray]:
        """Prior draws at which L is not zero, and their log posteriors. Each turn has its own."""
        region, found, found_log_posteriors = surface.region, [], []
        for block in range(turn * MAX_POOL_BLOCKS, (turn + 1) * MAX_POOL_BLOCKS):
            draws = np.where(region.needed, region.clip(self.draw(block)[0]), region.centre)
            for start in range(0, DRAW_BLOCK, POOL):
                log_posteriors, faulty = surface.screened(draws[start : start + POOL])
                if faulty.any():
                    raise self._fault(block, start + int(np.argmax(faulty)), datasets)
                found.extend(draws[start : start + POOL][log_posteriors > ZERO])
                found_log_posteriors.extend(log_posteriors[log_posteriors > ZERO])
                if len(found) >= POOL:
                    return np.array(found), np.array(found_log_posteriors)
        return np.array(found), np.array(found_log_posteriors)

    @functools.cached_property
    def log_prior_mass(self) -> tuple[float, float]:
        """The log of the prior mass that the constraint leaves, and its error."""
        allowed = total = 0
        for block in range(MAX_MASS_BLOCKS):
            allowed, total = allowed + self.draw(block)[1].sum(), total + DRAW_BLOCK
            error = np.sqrt((total - allowed + 1) / total / max(allowed, 1))
            if error < 0.003:
                break
        return float(np.log(max(allowed, 1) / total)), float(error)

    @on_host(False)
    def _fault(self, block: int, index: int, datasets: tuple[str, ...]) -> Exception:
        key = _draw_keys(self.key, block)[index]
        chart = self.traced.chart
        return explain_fault(self.traced, evaluated(lambda: self.traced.space.draw(key, chart)), chart, datasets)
