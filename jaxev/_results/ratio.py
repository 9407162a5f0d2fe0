"""One comparison between groups of datasets."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxev._model.model import Subset
from jaxev._model.terms import check_names
from jaxev._results.evidence import Evidence
from jaxev._results.laplace import Laplace
from jaxev._results.replicates import mean_and_error
from jaxev._results.shifts import Shift, shared_directions, widest_shift
from jaxev._results.suspiciousness import (
    LEAST_DIMENSION,
    MARGIN,
    Suspiciousness,
    pulled_nuisances,
    shared_elements,
    sigma_of,
    suspiciousness,
    tension,
    with_plainest_priors,
)
from jaxev.errors import InputError

Group = Subset
Split = tuple[Group, ...]

TENSION, MILD_TENSION = 3.0, 2.0  # in sigma, after the correction: false alarms of 0.27% and 4.6% at most
DOUBTFUL_SHORTFALL = 8  # directions, beyond twice d
GAUSSIAN_TOLERANCE = 0.3  # in log R, beyond the exact figure's own error


def split_of(datasets: Sequence[str], request: object) -> Split:
    """A comparison in its one form: groups in the model's order, and larger ones first."""
    if not isinstance(request, tuple | list) or len(request) < 2 or not all(request):
        raise InputError(
            f"A comparison needs two or more datasets or groups, such as {tuple(datasets[:2])}; not {request!r}."
        )
    groups = [tuple(part) if isinstance(part, tuple | list) else (part,) for part in request]
    check_names(datasets, [name for group in groups for name in group])
    ordered = (joined(datasets, [group]) for group in groups)
    return tuple(sorted(ordered, key=lambda group: (-len(group), datasets.index(group[0]))))


def joined(datasets: Sequence[str], groups: Sequence[Group]) -> Group:
    return tuple(name for name in datasets if any(name in group for group in groups))


@dataclass(frozen=True)
class Ratio:
    """Whether some groups of datasets agree. Each figure's standard error stands beside it.

    Attributes
    ----------
    log_r
        log Z(all together) - Σ log Z(each). Above zero, the data favour one set of parameters for all.
    odds
        R times the prior odds: the odds that the groups share their parameters.
    gaussian_log_r, gaussian_reliable
        The same from Fisher matrices, and whether those passed their checks and agree with the exact figure.
    delta_chi2, volume_term
        log R = volume_term - Δχ² / 2, with Δχ² = χ²_min(all) - Σ χ²_min(each).
    fit_sigma
        How far apart the best fits lie: Δχ² as a χ² with one degree of freedom for each shared element.
        NaN unless the posteriors are about Gaussian.
    log_s, information
        The suspiciousness ⟨log L⟩_all - Σ ⟨log L⟩_each, which hardly depends on the prior's width; and log R - log S.
    d, p, sigma
        The number of directions that the groups both constrain, p = chi2.sf(d - 2 log S, d), and its two-sided
        Gaussian equivalent. p and sigma are NaN unless d is clearly above zero.
    tested
        The log S and d behind p and sigma. They are those above, unless the prior of a parameter takes up some of
        the tension. Those priors, its `nuisances`, then count as part of the likelihood.
    most_d
        Where many shared parameters are partly measured, d scatters with the data. This is what their widths allow.
    widest_shift
        The shared `parameters` in which the posteriors lie furthest apart, and a cautious `sigma` from those alone.
    support_shift
        The part of log R that comes from regions of zero likelihood, without any data agreeing.
    """

    groups: Split
    log_r: float
    error: float
    log_odds: float
    odds: float
    gaussian_log_r: float
    gaussian_reliable: bool
    delta_chi2: float
    fit_sigma: float
    volume_term: float
    log_s: float
    log_s_error: float
    information: float
    information_error: float
    d: float
    d_error: float
    p: float
    p_error: float
    sigma: float
    sigma_error: float
    tested: Suspiciousness
    most_d: float
    widest_shift: Shift
    support_shift: float
    reliable: bool

    @property
    def label(self) -> str:
        return " vs ".join("+".join(group) for group in self.groups)

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the groups: (1, 1) for a pair."""
        return tuple(map(len, self.groups))

    @property
    def has_sigma(self) -> bool:
        return not math.isnan(self.sigma)

    @property
    def too_noisy(self) -> bool:
        """Whether `sigma` is missing only because d's error cannot tell one shared direction from none."""
        return not self.has_sigma and self.tested.d + MARGIN * self.tested.d_error >= 1

    @property
    def d_is_zero(self) -> bool:
        """Whether d is measured to be about zero."""
        return not self.too_noisy and abs(self.tested.d) <= max(MARGIN * self.tested.d_error, LEAST_DIMENSION)

    @functools.cached_property
    def least_sigma(self) -> float:
        """The tension that the verdict counts: the most that log S, R or the widest shift shows, given their errors.

        Where `sigma` is undefined, log S shows the tension that remains however large d may be. R bounds a p-value
        whatever the posteriors' shapes: if the datasets agree, the mean of 1/R is at most 1, so P(R ≤ r) ≤ r.
        """
        by_s = self._sigma_by_log_s()
        if self.d_is_doubtful:
            by_s = min(by_s, float(tension(np.array(self.tested.log_s), self.most_d)[1]))
        # The noise raises the mean of 1/R by exp(error² / 2).
        return float(np.fmax(max(by_s, self.widest_shift.sigma), sigma_of(self.log_r + self.error**2 / 2)))

    @functools.cached_property
    def d_is_doubtful(self) -> bool:
        """Whether log S shows a tension, with a d far below `most_d`."""
        return self.most_d > DOUBTFUL_SHORTFALL + 2 * max(self.tested.d, 0) and self._sigma_by_log_s() >= MILD_TENSION

    def _sigma_by_log_s(self) -> float:
        tested = self.tested
        if self.has_sigma:
            return self.sigma / math.hypot(1, self.sigma_error)  # the noise widens its scatter under agreement
        if (log_s := tested.log_s + MARGIN * tested.log_s_error) < 0:
            return float(tension(np.array(log_s), max(tested.d + MARGIN * tested.d_error, 1))[1])
        return 0.0


@np.errstate(all="ignore")
def ratio(
    split: Split,
    whole: Group,
    evidences: Mapping[Group, Evidence],
    gaussians: Mapping[Group, Laplace],
    prior_odds: float,
) -> Ratio:
    def contrast(value: Any) -> Any:
        return value(whole) - sum(value(group) for group in split)

    # The supports are counted from a few hundred draws, so a shift within their noise is not reported.
    details = {group: found for group in (*split, whole) if (found := evidences[group].diagnostics)}
    support_shift = contrast(lambda group: details[group].log_support if group in details else 0.0)
    support_noise = math.sqrt((len(split) - 1) * sum(found.log_support_error**2 for found in details.values()))

    # A constraint's mass is in every evidence, ladder by ladder, so its error enters the right number of times.
    log_rs, log_ss, _ = contrast(lambda group: np.array(evidences[group].replicates))
    log_r, error = mean_and_error(log_rs)
    joint, *parts = with_plainest_priors([evidences[group] for group in (whole, *split)])
    plain, nuisances = suspiciousness(joint, parts), pulled_nuisances(joint, parts)
    tested = suspiciousness(joint, parts, nuisances) if nuisances else plain

    gaussian_log_r = contrast(lambda group: gaussians[group].log_z)
    close = not abs(gaussian_log_r - log_r) > GAUSSIAN_TOLERANCE + 4 * error
    delta_chi2 = float(np.maximum(contrast(lambda group: gaussians[group].chi2), 0))
    peaked = all(gaussians[group].reliable for group in (*split, whole))
    log_odds = log_r + math.log(prior_odds)
    draws = [evidences[group].draws_for_shifts for group in split]
    freedom = max(shared_elements(parts), 1)
    return Ratio(
        split,
        log_r,
        math.inf if math.isnan(error) else error,
        log_odds,
        float(np.exp(log_odds)),
        gaussian_log_r,
        close and peaked,
        delta_chi2,
        float(tension(np.array((freedom - delta_chi2) / 2), freedom)[1]) if peaked else math.nan,
        log_r + delta_chi2 / 2,
        plain.log_s,
        plain.log_s_error,
        *mean_and_error(log_rs - log_ss),
        plain.d,
        plain.d_error,
        tested.p,
        tested.p_error,
        tested.sigma,
        tested.sigma_error,
        tested,
        shared_directions(evidences[whole].draws_for_shifts, draws),
        widest_shift(draws),
        0.0 if abs(support_shift) < 3 * support_noise else support_shift,
        all(evidences[group].reliable for group in (*split, whole)),
    )
