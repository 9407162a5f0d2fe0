"""The result of `compare`, and its verdict in words."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import softmax

from jaxev._display.table import NOT_RELIABLE, Report, number, odds, plain, with_error
from jaxev._model.terms import listing
from jaxev._results.evidence import Evidence
from jaxev._results.laplace import Laplace
from jaxev._results.ratio import GAUSSIAN_TOLERANCE
from jaxev._results.replicates import mean_and_error
from jaxev._results.result import Result
from jaxev._storage.records import storable
from jaxev.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The log odds at which each word begins (Jeffreys' scale, as in Trotta 2008).
STRENGTHS = {5.0: "strongly", 2.5: "moderately", 1.0: "weakly"}


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Models of the same data, side by side. Dicts are keyed by the models' names."""

    evidences: dict[str, Evidence]
    gaussians: dict[str, Laplace]  # absent for a model that was given as a finished evidence
    prior_probabilities: dict[str, float]

    def log_bayes_factor(self, model: str, other: str) -> float:
        """log Z(model) - log Z(other)."""
        return self._evidence(model).log_z - self._evidence(other).log_z

    def log_odds(self, model: str, other: str) -> float:
        """The log Bayes factor plus the log of the prior odds."""
        bayes_factor = self.log_bayes_factor(model, other)
        return bayes_factor + math.log(self.prior_probabilities[model]) - math.log(self.prior_probabilities[other])

    def error(self, model: str, other: str) -> float:
        """The standard error of both."""
        first, second = self._evidence(model), self._evidence(other)
        # Runs with one seed share their random numbers, and so perhaps their errors: ladder pairs with ladder.
        if first.settings["seed"] == second.settings["seed"] and first.reliable and second.reliable:
            return mean_and_error(first.replicates.log_z - second.replicates.log_z)[1]
        return math.hypot(first.error, second.error)

    log_bayes_factor_error = log_odds_error = error

    def gaussian_log_bayes_factor(self, model: str, other: str) -> float:
        return self._gaussian_log_z(model) - self._gaussian_log_z(other)

    @property
    def probabilities(self) -> dict[str, float]:
        return self._posterior({name: z.log_z for name, z in self.evidences.items()})

    @property
    def probability_errors(self) -> dict[str, float]:
        p = np.array(list(self.probabilities.values()))
        with np.errstate(invalid="ignore"):
            slopes = (np.diag(p) - np.outer(p, p)) * [z.error for z in self.evidences.values()]
        return dict(zip(self.evidences, np.linalg.norm(slopes, axis=1).tolist(), strict=True))

    @property
    def gaussian_probabilities(self) -> dict[str, float]:
        return self._posterior({name: self._gaussian_log_z(name) for name in self.evidences})

    @property
    def ranking(self) -> list[str]:
        """The names, most probable first."""
        log_odds = {name: z.log_z + math.log(self.prior_probabilities[name]) for name, z in self.evidences.items()}
        return sorted(log_odds, key=lambda name: math.inf if math.isnan(log_odds[name]) else -log_odds[name])

    @property
    def best(self) -> str:
        return self.ranking[0]

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(f"{name}: {' '.join(z.warnings)}" for name, z in self.evidences.items() if z.warnings)

    @property
    def reliable(self) -> bool:
        return not self.warnings

    @property
    def verdict(self) -> str:
        if not self.reliable:
            return f"{NOT_RELIABLE}, so there is no verdict. " + " ".join(self.warnings)
        best, second, *_ = self.ranking
        log_odds, error = self.log_odds(best, second), self.error(best, second)
        strength = next((word for least, word in STRENGTHS.items() if log_odds >= max(least, 2 * error)), None)
        if strength is None:
            return f"There is no clear preference between {best} and {second}: the odds are {odds(log_odds)}."
        return f"{best} is {strength} preferred, with odds of {odds(log_odds)} over {second}."

    def report(self) -> Report:
        probabilities, errors, gaussians, best = (
            self.probabilities,
            self.probability_errors,
            self.gaussian_probabilities,
            self.best,
        )
        doubtful = [name for name in self.gaussians if not self._gaussian_holds(name)]
        rows = [
            [
                name + ("" if z.reliable else " (!)"),
                with_error(z.log_z, z.error),
                "0" if name == best else with_error(self.log_bayes_factor(name, best), self.error(name, best)),
                number(self.gaussian_log_bayes_factor(name, best)) + ("*" if {name, best} & set(doubtful) else " "),
                odds(self.log_odds(name, best)),
                "< 0.001" if probabilities[name] < 5e-4 else with_error(probabilities[name], errors[name]),
                number(gaussians[name], 3) + ("*" if doubtful else " "),
            ]
            for name, z in self.evidences.items()
        ]
        priors = ", ".join(f"{name}: {probability:.3g}" for name, probability in self.prior_probabilities.items())
        notes = [f"log B and the odds are relative to {best}. Prior probabilities: {priors}."]
        notes += [f"* The Gaussian figure is not to be trusted for {', '.join(doubtful)}."] * bool(doubtful)
        notes += ["Every model must describe the same data, with its likelihood's constants included."]
        if len({frozenset(z.datasets) for z in self.evidences.values()}) > 1:
            named = "; ".join(f"{name} has {' + '.join(z.datasets)}" for name, z in self.evidences.items())
            notes += [f"The datasets' names differ: {named}."]
        notes += dict.fromkeys(note for z in self.evidences.values() for note in z.remarks)
        columns = ["model", "log Z", "log B", "Gaussian", "odds", "probability", "Gaussian"]
        return Report("Which model do the data prefer?", columns, rows, [self.verdict, "", *notes])

    def to_dict(self) -> dict[str, Any]:
        names = (
            "best verdict reliable warnings prior_probabilities probabilities probability_errors gaussian_probabilities"
        )
        against_best = ("log_bayes_factor", "log_odds", "log_bayes_factor_error", "gaussian_log_bayes_factor")
        models = {
            name: z.to_dict() | {figure: getattr(self, figure)(name, self.best) for figure in against_best}
            for name, z in self.evidences.items()
        }
        return plain({name: getattr(self, name) for name in names.split()} | {"models": models})

    def plot(self, labels: Mapping[str, str] | None = None) -> Figure:
        """The models' probabilities and Bayes factors. `labels` replaces names with Matplotlib text."""
        from jaxev._display.plots.comparison import Row, probabilities

        shares, errors, priors, best = self.probabilities, self.probability_errors, self.prior_probabilities, self.best
        rows = {
            name: Row(shares[name], errors[name], priors[name], self.log_odds(name, best), self.error(name, best))
            for name in self.ranking
        }
        return probabilities(rows, STRENGTHS, self.reliable, labels or {})

    def _log_zs(self) -> list[float]:
        return [z.log_z for z in self.evidences.values()]

    def _evidence(self, name: str) -> Evidence:
        if name not in self.evidences:
            raise InputError(f"There is no model {name!r}. The comparison has {listing(self.evidences)}.")
        return self.evidences[name]

    def _gaussian_log_z(self, name: str) -> float:
        self._evidence(name)
        return self.gaussians[name].log_z if name in self.gaussians else math.nan

    def _gaussian_holds(self, name: str) -> bool:
        gaussian, exact = self.gaussians[name], self.evidences[name]
        return gaussian.reliable and not abs(gaussian.log_z - exact.log_z) > GAUSSIAN_TOLERANCE + 4 * exact.error

    def _posterior(self, log_zs: Mapping[str, float]) -> dict[str, float]:
        with np.errstate(invalid="ignore"):
            shares = softmax([log_z + math.log(self.prior_probabilities[name]) for name, log_z in log_zs.items()])
        return dict(zip(log_zs, shares.tolist(), strict=True))
