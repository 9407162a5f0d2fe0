"""The samplers that a benchmark knows by name, and the one shape that it gives them all."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxev._benchmark.rivals import packages
from jaxev._benchmark.rivals.nested_slice import nested_slice
from jaxev._benchmark.rivals.smc import tempered_smc
from jaxev._engine.kernels import KERNELS
from jaxev._extras import require
from jaxev._model.flat import Flat
from jaxev._model.model import Model
from jaxev._tempering.options import Options
from jaxev._verbs.evidence import evidence
from jaxev.errors import InputError

Function = Callable[[Flat, int, float], tuple[float, float]]


class Answer(NamedTuple):
    log_z: float
    error: float
    reliable: bool = True


@dataclass(frozen=True)
class Ladder:
    """jaxev, with these options of `evidence`."""

    options: Mapping[str, Any] = field(default_factory=dict)

    def prepare(self, model: Model, effort: float, target_error: float) -> Callable[[int], Answer]:
        def run(seed: int) -> Answer:
            z = evidence(model, seed, target_error / effort**0.5, **self.options)
            return Answer(z.log_z, z.error, z.reliable)

        return run


@dataclass(frozen=True)
class Rival:
    function: Function
    libraries: tuple[str, ...] = ()

    def prepare(self, model: Model, effort: float, target_error: float) -> Callable[[int], Answer]:
        for library in self.libraries:  # imports are in no sampler's time
            importlib.import_module(library)
        flat = functools.cache(model.flat)

        def run(seed: int) -> Answer:
            found = self.function(flat(), seed, effort)
            try:
                log_z, error = map(float, found)
            except TypeError, ValueError:
                raise InputError(f"It must return log Z and its error (NaN for none), not {found!r}.") from None
            return Answer(log_z, error)

        return run


Sampler = Ladder | Rival
Choice = str | Function | Mapping[str, Any]

SAMPLERS: dict[str, Sampler] = {
    "jaxev": Ladder(),
    **{f"jaxev-{name}": Ladder({"kernel": name}) for name in KERNELS},
    "jaxev-expensive": Ladder({"expensive": True}),
    "jaxev-textbook": Ladder({"reference": "prior"}),
    "smc": Rival(tempered_smc),
    "nested_slice": Rival(nested_slice),
    "dynesty": Rival(packages.dynesty, ("dynesty",)),
    "nautilus": Rival(packages.nautilus, ("nautilus",)),
    "jaxns": Rival(packages.jaxns, ("jaxns.core",)),
}


def chosen_samplers(choices: Sequence[Choice] | Mapping[str, Choice]) -> dict[str, Sampler]:
    if not isinstance(choices, Mapping):
        choices = [choices] if isinstance(choices, str) or callable(choices) else choices
        names = [choice if isinstance(choice, str) else getattr(choice, "__name__", "") for choice in choices]
        if "" in names or len(set(names)) < len(names):
            raise InputError("Each sampler needs a name of its own. Pass a dict, such as {'mine': function}.")
        choices = dict(zip(names, choices, strict=True))
    if not choices:
        raise InputError(f"Choose at least one sampler from {', '.join(SAMPLERS)}.")
    return {name: _sampler(choice) for name, choice in choices.items()}


def _sampler(choice: Choice) -> Sampler:
    if callable(choice):
        return Rival(choice)
    if isinstance(choice, Mapping):
        if reserved := choice.keys() & {"seed", "target_error", "checkpoint", "progress", "devices"}:
            raise InputError(f"A sampler cannot have its own {min(reserved)} in a benchmark. Leave that option out.")
        Options.of(**choice)
        return Ladder(choice)
    if choice not in SAMPLERS:
        raise InputError(f"There is no sampler {choice!r}. Choose from {', '.join(SAMPLERS)}, or write your own.")
    sampler = SAMPLERS[choice]
    try:
        require(*(library.partition(".")[0] for library in getattr(sampler, "libraries", ())))
    except ModuleNotFoundError:
        raise InputError(f'{choice} is not installed. Install the extra "rivals": pip install ".[rivals]".') from None
    return sampler
