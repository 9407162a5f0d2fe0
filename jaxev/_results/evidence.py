"""The result of `evidence`."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpyro.distributions import Distribution

from jaxev._display import exports
from jaxev._display.posterior import check_sampled
from jaxev._display.table import Report, plain, verdict, with_error
from jaxev._model.readout import SitePrior
from jaxev._results.replicates import Replicates, mean_and_error
from jaxev._results.result import Result
from jaxev._results.reweighting import ReweightedEvidence, reweighted
from jaxev._results.shifts import Draws
from jaxev._results.summary import Summary, summarise
from jaxev._storage.records import storable
from jaxev.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


storable(SitePrior)


@storable
@dataclass(frozen=True, eq=False)
class Diagnostics:
    """How the run went; the manual's page on diagnostics explains each figure."""

    failed: tuple[str, ...]  # the names of the checks that did not pass
    betas: np.ndarray
    integrand: np.ndarray  # the mean of log(πL / reference) at each β, where L > 0
    swap_rates: np.ndarray
    trapezoid: float  # log Z by other estimators, from the same samples
    stepping_stone: float
    prior_leg: float  # log Z by annealing from the prior: rough, and usually low
    log_support: float  # the log of the share of the prior where L > 0
    components: int  # of the fitted reference
    history: np.ndarray  # rows of evaluations, log Z and error
    log_support_error: float = 0.0
    least_basin: float = math.nan  # the search finds a mode whose basin is this share of the prior 19 times in 20

    def shifted(self, log_z: float, mass: Diagnostics) -> Diagnostics:
        """With this added to every estimate of log Z, and the support that a constraint leaves divided out."""
        moved = {
            name: getattr(self, name) + log_z for name in ("integrand", "trapezoid", "stepping_stone", "prior_leg")
        }
        history = self.history + np.array([0, log_z, 0])
        support, error = self.log_support - mass.log_support, math.hypot(self.log_support_error, mass.log_support_error)
        return dataclasses.replace(self, **moved, history=history, log_support=support, log_support_error=error)

    def _shapes_fit(self) -> bool:
        rungs = self.integrand.shape == self.betas.shape == (self.swap_rates.size + 1,)
        return rungs and self.history.shape[1:] == (3,)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Evidence(Result):
    """An evidence, and the posterior found on the way.

    Attributes
    ----------
    log_z, error
        The natural log of the evidence, and its standard error.
    reliable, warnings
        Whether every check passed, and if not, why and what to try.
    samples, log_likelihood
        Equally weighted posterior draws by name, ladder after ladder, and log L at each.
    d_kl, d_g
        ⟨log L⟩ - log Z, the information gained; and 2 var(log L), the number of constrained parameters.
    evaluations
        Calls of the likelihood, each with its gradient if it has one.
    """

    datasets: tuple[str, ...]
    replicates: Replicates
    samples: dict[str, np.ndarray]
    log_likelihood: np.ndarray
    effective_samples: float
    evaluations: int
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    diagnostics: Diagnostics | None  # None for a constant likelihood, which needs no run
    settings: dict[str, Any]
    priors: dict[str, SitePrior]  # of the free parameters
    prior_mass: Evidence | None = None  # the mass that a constraint leaves, already divided out

    @property
    def reliable(self) -> bool:
        return not self.warnings

    @property
    def log_z(self) -> float:
        return mean_and_error(self.replicates.log_z)[0]

    @property
    def error(self) -> float:
        error = mean_and_error(self.replicates.log_z)[1]
        return math.inf if math.isnan(error) else error

    @property
    def mean_log_likelihood(self) -> float:
        return mean_and_error(self.replicates.mean_log_likelihood)[0]

    @property
    def d_kl(self) -> float:
        return self.mean_log_likelihood - self.log_z

    @property
    def d_g(self) -> float:
        return 2 * float(self.replicates.var_log_likelihood.mean())

    @property
    def remarks(self) -> tuple[str, ...]:
        """For any report that rests on this evidence."""
        return self.notes + ((f"Device: {self.settings['device']}.",) if "device" in self.settings else ())

    @functools.cached_property
    def draws_for_shifts(self) -> Draws:
        return Draws.of(self, self.prior_mass) if self.reliable else Draws({}, {})

    def report(self) -> Report:
        log_z, mean, variance = self.replicates
        with np.errstate(invalid="ignore"):
            figures = [with_error(*mean_and_error(values)) for values in (log_z, mean - log_z, 2 * variance)]
        effective = f"{self.effective_samples:,.0f}" if math.isfinite(self.effective_samples) else "-"
        basin = math.nan if self.diagnostics is None else self.diagnostics.least_basin
        searched = [f"A mode whose basin is {basin:.1%} of the prior would probably have been found."] * (basin < 1)
        return Report(
            "Evidence",
            ["datasets", "log Z", "D_KL", "d_G", "effective samples", "evaluations"],
            [[" + ".join(self.datasets), *figures, effective, f"{self.evaluations:,}"]],
            [*verdict(self.warnings), *searched, *self.remarks],
        )

    def to_dict(self) -> dict[str, Any]:
        names = "datasets log_z error reliable warnings notes d_kl d_g effective_samples evaluations settings"
        return plain({name: getattr(self, name) for name in names.split()})

    def summary(self) -> Summary:
        """Each parameter's mean, standard deviation, median and central intervals."""
        return summarise(self)

    def reweight(self, prior: Mapping[str, Distribution]) -> ReweightedEvidence:
        """log Z had these parameters had these narrower or shifted priors, from the samples alone.

        A scalar distribution applies to each element of an array. Raises `ReweightingError` where the samples cannot
        support the answer.
        """
        return ReweightedEvidence(*reweighted([(1, self)], prior))

    def plot(self) -> Figure:
        """The thermodynamic integrand, the swap rates, and the estimate each time that the run was checked."""
        from jaxev._display.plots.evidence import Ladder, convergence

        if (run := self.diagnostics) is None:
            raise InputError("The likelihood is a constant, so there was no run to plot.")
        check_sampled(self)
        ladder = Ladder(run.betas, run.integrand, run.swap_rates)
        return convergence(ladder, run.history, self.log_z, self.error, self.reliable)

    def to_arviz(self) -> Any:
        """The samples as a `DataTree`, with one chain for each ladder."""
        return exports.to_arviz(self)

    def to_anesthetic(self) -> Any:
        """The samples as `anesthetic.MCMCSamples`."""
        return exports.to_anesthetic(self)

    def to_anesthetic_stats(self) -> Any:
        """Draws of logZ, D_KL, logL_P and d_G that scatter by their errors, for `anesthetic.tension.tension_stats`."""
        return exports.to_anesthetic_stats(self)

    def to_getdist(self) -> Any:
        """The samples as `getdist.MCSamples`, with the priors' bounds and one chain for each ladder."""
        return exports.to_getdist(self)

    def _log_zs(self) -> list[float]:
        return [self.log_z]

    def _shapes_fit(self) -> bool:
        return all(values.shape[:1] == self.log_likelihood.shape for values in self.samples.values())
