"""From a run's state to the `Evidence` that the user gets."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxev._arrays import Array, compiled, jax_key, on_host, split
from jaxev._budget import Budget, BudgetSpent
from jaxev._model import fidelity, terms
from jaxev._model.chart import Chart
from jaxev._model.faults import constant_log_likelihood
from jaxev._model.model import Subset
from jaxev._model.program import Program
from jaxev._model.readout import Reading, piled_up, site_priors, trace_readout
from jaxev._model.target import Switches
from jaxev._model.traced import TracedModel
from jaxev._results.evidence import Evidence
from jaxev._results.replicates import Replicates
from jaxev._storage.archive import versions
from jaxev._tempering import integration, moments, symmetry
from jaxev._tempering.options import Options
from jaxev._tempering.probing import batched, draw_prior, evaluate
from jaxev._tempering.review import review
from jaxev._tempering.state import LEAST_LADDERS
from jaxev._verbs.runners.base import Outcome, Runner, Status

PRIOR_SAMPLES = 4096  # kept where the likelihood is constant, so that the posterior is the prior
PRIOR_DRAWS = 2048  # kept beside a posterior, to show how far a new prior strays from the old

_MORE_BUDGET = (
    "The budget ran out before the checks passed. Raise max_seconds or max_evaluations (with a checkpoint the run "
    "carries on), loosen target_error, or reparameterise."
)
_RUNAWAY = (
    "The posterior of {} runs away: beyond the last sample it does not thin out, and the likelihood keeps rising, so "
    "the evidence may be infinite. This happens when a model fits its data exactly as a noise level falls to zero. "
    "Bound the prior away from there, or add a known least noise."
)
_MISSED_MODES = (
    "Points that take some parameters from one mode and the rest from another hold mass that the run has missed. This "
    "happens when several parameters each have separate modes, as under spike-and-slab priors. Give each combination "
    "of their modes a model of its own, and add those evidences with their prior masses."
)
_SINGULAR = (
    "The posterior crowds against a place where the likelihood is singular, more closely than the chains can follow, "
    "so log Z may read low. Make the distance from that place a parameter, with a prior that ends at zero."
)
_FAILED = {
    "unfinished": "The run stopped before it had a full estimate.",
    "no_support": (
        "Hardly any prior draws have a likelihood above zero, so parts of the posterior may have been missed. Narrow "
        "the prior, or reparameterise so that the allowed region is larger."
    ),
    "error": "The error is above its target.",
    "samples": "There are too few effective posterior samples.",
    "gap": "The ladder has a gap: neighbouring rungs hardly overlap. If you gave betas, add more.",
    "round_trips": "Some chains have made too few round trips between the reference and the posterior.",
    "drift": "The estimate drifts, within a round or from one round to the next.",
    "disagreement": "The independent ladders disagree: one lies far from the rest.",
    "tail": "A few ladders have found posterior mass where the reference's weights have a heavy tail.",
    "prior_leg": "The leg to the prior gives a higher evidence than the ladder, which may have missed some mass.",
    "late_modes": "The search was still finding new modes when it ended.",
    "neck": (
        "More mass than the target error allows may lie far down a narrow neck, where the chains cannot follow. Loosen "
        "target_error, or bound the prior of the scale that closes the neck away from zero."
    ),
    "no_room": (
        "The posterior has more modes than the reference has room for, so log Z reads low. Divide the prior into "
        "parts, run each, and add their evidences with their prior masses."
    ),
}


class EvidenceBuilder:
    """Creating one checks the derived quantities, before anything is sampled."""

    def __init__(self, traced: TracedModel, options: Options, budget: Budget, for_tension: bool) -> None:
        self.traced, self.options, self.budget, self.for_tension = traced, options, budget, for_tension
        self.readout, self.names = trace_readout(traced)
        chosen = ("seed", "target_error", "max_seconds", "max_evaluations", "reference", "precision", "expensive")
        self.settings: dict[str, Any] = {name: np.asarray(getattr(options, name)).item() for name in chosen}
        (device,) = options.devices[:1] or jax.device_put(0).devices()
        self.settings |= {"kernel": options.kernel_name, "device": device.device_kind, "versions": versions()}

    def build(self, subset: Subset, runner: Runner | None) -> Evidence:
        """Without a run, the likelihood is a constant. A constraint's mass is not yet divided out."""
        ran = None if runner is None else (runner.outcome(), runner.status)
        with on_host():
            return self._constant(subset) if ran is None else self._sampled(subset, *ran)

    def _constant(self, subset: Subset) -> Evidence:
        traced = self.traced
        log_like = constant_log_likelihood(traced, subset)
        reading = self._read(subset, np.zeros((PRIOR_SAMPLES, traced.dimension)), traced.chart)
        replicates = Replicates(*np.repeat([[log_like], [log_like], [0.0]], LEAST_LADDERS, axis=1))
        log_likes = np.full(PRIOR_SAMPLES, log_like)
        priors = site_priors(traced, subset, reading, reading)
        return Evidence(
            subset, replicates, reading.values, log_likes, PRIOR_SAMPLES, 1, (), (), None, self.settings, priors
        )

    def _sampled(self, subset: Subset, outcome: Outcome, status: Status) -> Evidence:
        x, (target, chart, key, *_) = outcome.x, outcome.fit
        posterior = self._read(subset, symmetry.shuffled(target, chart, key, x), chart)
        prior = self._read(subset, draw_prior(target.ordered_by(-1), chart, key, PRIOR_DRAWS if len(x) else 1), chart)
        with on_host(False):
            self.traced.check_at(posterior.values)

        incurable, evaluations = self._reviewed(outcome)
        warnings = [*self._singularities(posterior, prior), *incurable]
        warnings += [] if warnings or status.done else [_MORE_BUDGET]
        warnings = [_FAILED[check] for check in outcome.diagnostics.failed] + warnings
        estimate = integration.Estimate(*(integration.folded(values, LEAST_LADDERS) for values in outcome.estimate))
        if self.for_tension and not warnings:
            estimate, spent = moments.sharpened(target, chart, x, estimate)
            evaluations += spent
        return Evidence(
            datasets=subset,
            replicates=Replicates(*estimate),
            samples=posterior.values,
            log_likelihood=outcome.log_like,
            effective_samples=outcome.effective_samples,
            evaluations=int(status.evaluations) + evaluations,
            warnings=tuple(warnings),
            notes=outcome.notes,
            diagnostics=outcome.diagnostics,
            settings=self.settings,
            priors=site_priors(self.traced, subset, posterior, prior),
        )

    def _reviewed(self, outcome: Outcome) -> tuple[list[str], int]:
        """What `review` finds, in words, and the evaluations that it took."""
        fit, x = outcome.fit, outcome.x if len(outcome.x) else outcome.particles
        if x is None:
            return [], 0
        try:
            with self.budget if self.traced.calls_python else contextlib.nullcontext():
                log_like = outcome.log_like if len(outcome.x) else evaluate(fit.target, fit.chart, x).log_like
                found = review(fit, x, log_like)
        except BudgetSpent:
            return [_MORE_BUDGET], 0
        runaway = [
            name for name, site in self.traced.space.sites.items() if found.runaway[site.start :][: site.size].any()
        ]
        warnings = [_RUNAWAY.format(terms.listing(runaway))] * bool(runaway)
        warnings += [_MISSED_MODES] * bool(found.missed) + [_SINGULAR] * bool(found.singular and not runaway)
        return warnings + [str(fidelity.is_random("likelihood"))] * bool(found.random), int(found.evaluations)

    def _read(self, subset: Subset, x: np.ndarray, chart: Chart) -> Reading:
        keys = split(self.options.key("readout", *subset), max(len(x), 1))
        read = functools.partial(_read_batch, self.readout, chart, self.traced.switches(subset))
        rows = np.column_stack([x if len(x) else np.zeros((1, x.shape[1])), keys])
        reading = batched(lambda rows: read(rows[:, :-2], rows[:, -2:].astype(np.uint32)), rows)
        return reading._replace(
            values={name: reading.values[name][: len(x)] for name in self.names},
            log_prior={name: values[: len(x)] for name, values in reading.log_prior.items()},
        )

    def _singularities(self, posterior: Reading, prior: Reading) -> list[str]:
        """A warning if the likelihood has pulled mass to where floating point ends, and the prior has none."""
        pulled = [name for name, flag in piled_up(posterior, prior).items() if flag]
        message = (
            f"The posterior of {terms.listing(pulled)} piles up against a bound, or runs off to infinity, further than "
            "floating point can follow: the likelihood is singular there, and the evidence may be infinite. Bound the "
            "prior away from there, or sample the logarithm of the distance to it."
        )
        return [message] if pulled else []


@compiled
def _read_batch(readout: Program, chart: Chart, switches: Switches, x: Array, keys: Array) -> Reading:
    return jax.vmap(readout, (0, 0, None, None))(x, jax_key(keys), chart, switches)


def renormalised(evidence: Evidence, mass: Evidence | None) -> Evidence:
    """The evidence under the constrained prior, where `mass` is the prior mass that the constraint leaves."""
    if mass is None:
        return evidence
    replicates = evidence.replicates._replace(log_z=evidence.replicates.log_z - mass.replicates.log_z)
    warnings = evidence.warnings + tuple(f"For the prior mass that the constraint leaves: {w}" for w in mass.warnings)
    details = evidence.diagnostics
    if details is not None and mass.diagnostics is not None:
        details = details.shifted(-mass.log_z, mass.diagnostics)
    return dataclasses.replace(evidence, replicates=replicates, warnings=warnings, diagnostics=details, prior_mass=mass)
