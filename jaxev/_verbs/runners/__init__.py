"""The run of one evidence, behind one interface for both samplers."""

from jaxev._model.model import Subset
from jaxev._model.traced import TracedModel
from jaxev._storage.checkpoint import Stored
from jaxev._tempering.options import Options
from jaxev._verbs.runners.base import Runner
from jaxev._verbs.runners.device import DeviceRunner
from jaxev._verbs.runners.host import HostRunner

LARGE = 64  # parameters, beyond which the device-resident sampler is the quicker once it is compiled


def runner_for(traced: TracedModel, subset: Subset, options: Options, stored: Stored | None = None) -> Runner:
    """A stored run goes on with the sampler that began it."""
    if stored is not None:
        runner = (DeviceRunner if "keys" in stored.arrays else HostRunner)(traced, subset, options)
        runner.restore(stored)
        return runner
    chosen = options.kernel or options.expensive or options.devices or options.betas is not None
    usual = traced.target(subset).differentiable and options.reference == "fitted" and not chosen
    return (DeviceRunner if usual and traced.dimension > LARGE else HostRunner)(traced, subset, options)
