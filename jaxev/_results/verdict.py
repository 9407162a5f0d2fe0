"""What a table of ratios says as a whole: one test over all its rows, and the words for it."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy import special

from jaxev._results.ratio import MILD_TENSION, TENSION, Group, Ratio
from jaxev._results.suspiciousness import MARGIN, sigma_of

NOTABLE_LOG_R = 1.0  # where a preference begins on Jeffreys' scale
UNDERSTATED = 0.5  # in sigma
NAMED = 3  # in a list, so that no sentence grows with the table


def _corrected_log_ps(ratios: Sequence[Ratio]) -> np.ndarray:
    """Each row's log p after Bonferroni's correction, which holds however the rows are correlated.

    Each shape of comparison gets an equal share of the false alarms, so that the many pairs do not drown the few rows
    that are best at finding an outlier.
    """
    rows = Counter(r.shape for r in ratios)
    trials = np.array([len(rows) * rows[r.shape] for r in ratios])
    return np.log(2 * trials) + special.log_ndtr([-r.least_sigma for r in ratios])


def corrected_sigma(ratios: Sequence[Ratio]) -> float:
    """The tension of the whole table. NaN where a low figure would pass for agreement that was not measured."""
    if not all(r.reliable for r in ratios):
        return math.nan
    sigma = float(sigma_of(_corrected_log_ps(ratios).min()))
    measured = any(r.has_sigma for r in ratios) and not any(map(_unsettled, ratios))
    return sigma if measured or sigma >= MILD_TENSION else math.nan


def verdict(ratios: Sequence[Ratio], datasets: Sequence[str]) -> str:
    """For ratios that are all reliable."""
    sigma, log_ps = corrected_sigma(ratios), _corrected_log_ps(ratios)
    # A row that tests nothing comes last, however few share its shape.
    order = sorted(range(len(ratios)), key=lambda index: (not _has_tension(ratios[index]), log_ps[index]))
    worst, pairs = ratios[order[0]], [index for index in order if ratios[index].shape == (1, 1)]

    def describe(index: int) -> str:
        r = ratios[index]
        allowed = f", or {sigma_of(log_ps[index]):.1f}σ allowing for the {len(ratios)} comparisons"
        shown = len(ratios) > 1 and _has_tension(r)
        return f"{name(r, datasets)}: log R = {r.log_r:.2f}, {_tension(r)}{allowed if shown else ''}."

    sentences = [_opening(ratios, sigma), f"The worst is {describe(order[0])}"]
    if pairs and pairs[0] != order[0]:
        sentences.append(f"The worst pair is {describe(pairs[0])}")
        every_pair = len(pairs) == math.comb(len(datasets), 2) and not any(ratios[index].too_noisy for index in pairs)
        if sigma >= TENSION and every_pair and ratios[pairs[0]].least_sigma < TENSION:
            sentences.append("No pair clashes: it takes more datasets together.")
    lowest = min(ratios, key=lambda r: r.log_r)
    if sigma >= MILD_TENSION and worst.log_r > 0:
        sentences.append(
            f"log R is positive for {name(worst, datasets)} in spite of the tension, because it grows with the prior's "
            "width; log S and σ do not."
        )
    elif sigma < MILD_TENSION and lowest.log_r < -NOTABLE_LOG_R:
        sentences.append(
            f"log R favours separate parameters for {name(lowest, datasets)}, at {lowest.log_r:.2f}, but chance can "
            "give that."
        )
    if not sigma >= MILD_TENSION and (apart := _best_fits_apart(ratios)):
        sentences.append(
            f"The best fits lie {apart[0].fit_sigma:.1f}σ apart for {name(apart[0], datasets)}. A dataset that is in "
            "conflict with the prior can hide that from log R and σ: widen the prior, and run again."
        )
    if doubtful := [r for r in ratios if r.d_is_doubtful]:
        sentences.append(
            f"log S shows more for {names(doubtful, datasets)}, but do not quote its σ: with many shared parameters d "
            f"scatters with the data, and their widths allow a d of {doubtful[0].most_d:.0f}."
        )
    if noisy := [r for r in ratios if r.too_noisy and not r.d_is_doubtful]:
        sentences.append(_cure(noisy, datasets))
    return " ".join(sentences)


def _opening(ratios: Sequence[Ratio], sigma: float) -> str:
    if sigma >= TENSION:
        return "The datasets do not agree."
    if sigma >= MILD_TENSION:
        return f"The datasets are in mild tension{', or worse' if any(map(_unsettled, ratios)) else ''}."
    if not math.isnan(sigma) and _best_fits_apart(ratios):
        return "Under this prior the posteriors agree, but the best fits do not."
    if not math.isnan(sigma):
        return f"The datasets agree{'' if all(r.has_sigma for r in ratios) else ', as far as they test each other'}."
    if all(_unrelated(r) for r in ratios):
        return "These datasets do not test each other: they share no clearly constrained direction."
    return "There is no verdict: without σ, a tension may hide behind the prior's width."


def _best_fits_apart(ratios: Sequence[Ratio]) -> list[Ratio]:
    """The worst first. Each is still a tension after allowing for the number of rows."""
    apart = (r for r in ratios if sigma_of(math.log(2 * len(ratios)) + special.log_ndtr(-r.fit_sigma)) >= TENSION)
    return sorted(apart, key=lambda r: -r.fit_sigma)


def _unsettled(r: Ratio) -> bool:
    return r.too_noisy or r.d_is_doubtful


def _unrelated(r: Ratio) -> bool:
    """Flat-topped likelihoods have d = 0 too, but they move log R."""
    return r.d_is_zero and abs(r.log_r) < NOTABLE_LOG_R


def _has_tension(r: Ratio) -> bool:
    """Whether there is a figure for it, if only a lower bound."""
    return r.has_sigma or r.least_sigma > 0


def _tension(r: Ratio) -> str:
    if r.least_sigma == r.widest_shift.sigma > 0 and not round(r.least_sigma, 1) <= round(r.sigma, 1):
        otherwise = f", where log S shows {r.sigma:.1f}σ" if r.has_sigma else ""
        sites = few([repr(site) for site in r.widest_shift.parameters])
        return f"a tension of at least {r.least_sigma:.1f}σ in {sites}{otherwise}"
    if not r.has_sigma or r.d_is_doubtful:
        return f"a tension of at least {r.least_sigma:.1f}σ" if r.least_sigma else "with no σ"
    if round(r.least_sigma, 1) > round(r.sigma, 1):
        return f"which itself shows a tension of at least {r.least_sigma:.1f}σ, where log S shows {r.sigma:.1f}σ"
    error = f" ± {r.sigma_error:.1f}" if r.sigma_error >= 0.1 else ""
    return f"a tension of {r.sigma:.1f}{error}σ"


def _cure(noisy: Sequence[Ratio], datasets: Sequence[str]) -> str:
    if sites := dict.fromkeys(repr(site) for r in noisy for site in r.tested.nuisances):
        return (  # their priors are known only at the samples that are kept, so a longer run would not help
            f"The pull on the prior of {few(list(sites))} leaves the number of shared directions too noisy to give a σ "
            f"for {names(noisy, datasets)}. For a σ, integrate those parameters out of the likelihood."
        )
    # Once d's error is 1 / (2 MARGIN), d is clearly above 0 or clearly below 1. The error of log R falls in step.
    # A third less leaves room for the noise of both.
    target = min(r.error / (3 * MARGIN * r.tested.d_error) for r in noisy)
    return (
        f"The number of shared directions, d, is too noisy to give a σ for {names(noisy, datasets)}: run again with a "
        f"smaller target_error, such as {target:.1g}."
    )


def missing_sigmas(ratios: Sequence[Ratio], datasets: Sequence[str]) -> Iterator[str]:
    """A sentence for each reason that reliable rows have no σ."""
    rows: dict[str, list[Ratio]] = {}
    for r in ratios:
        if r.reliable and not r.has_sigma:
            rows.setdefault(_why_no_sigma(r), []).append(r)
    return (f"σ is undefined for {names(rows[reason], datasets)}: {reason}." for reason in rows)


def understated_sigmas(ratios: Sequence[Ratio], datasets: Sequence[str]) -> Iterator[str]:
    if rows := [r for r in ratios if r.widest_shift.sigma > max(r.sigma + UNDERSTATED, MILD_TENSION) and r.has_sigma]:
        sites = few(list(dict.fromkeys(repr(site) for r in rows for site in r.widest_shift.parameters)))
        yield f"Do not quote σ for {names(rows, datasets)}: the posteriors of {sites} lie further apart than it says."


def _why_no_sigma(r: Ratio) -> str:
    if r.too_noisy:
        return f"the error of {'tested.d' if r.tested.nuisances else 'd'} is too large"
    if _unrelated(r):
        return "they share no clearly constrained direction"
    return "d is not above zero, as can happen where posteriors are far from Gaussian"


def grouped_warnings(warnings: Mapping[Group, Sequence[str]], datasets: Sequence[str]) -> tuple[str, ...]:
    """The commonest reasons, each once, after a few of the evidences that have it."""
    sufferers: dict[str, list[Group]] = {}
    for group, reasons in warnings.items():
        for reason in reasons:
            sufferers.setdefault(reason, []).append(group)
    together: dict[tuple[Group, ...], list[str]] = {}
    for reason in sorted(sufferers, key=lambda reason: -len(sufferers[reason])):
        together.setdefault(tuple(sufferers[reason]), []).append(reason)
    lines = [f"{group_names(groups, datasets)}: {' '.join(reasons)}" for groups, reasons in together.items()]
    if len(lines) > NAMED + 1:
        lines[NAMED:] = ["There are rarer reasons too, in the warnings of each of the result's evidences."]
    return tuple(lines)


def few(items: Sequence[str], most: int = NAMED, separator: str = ", ") -> str:
    if len(items) <= most + 1:  # "and 1 more" would save nothing
        return separator.join(items)
    return f"{separator.join(items[:most])} and {len(items) - most} more"


def group_names(groups: Sequence[Group], datasets: Sequence[str]) -> str:
    return few([_group_name(group, datasets) for group in groups])


def names(ratios: Sequence[Ratio], datasets: Sequence[str]) -> str:
    return few([name(r, datasets) for r in ratios])


def name(r: Ratio, datasets: Sequence[str]) -> str:
    """The row's label, shortened if it is long."""
    if sum(r.shape) == len(datasets) > NAMED + 1:
        if max(r.shape) == 1:
            return "the whole set"
        if r.shape[1:] == (1,):
            return f"{r.groups[1][0]} vs the rest"
    return few([_group_name(group, datasets) for group in r.groups], separator=" vs ")


def _group_name(group: Group, datasets: Sequence[str]) -> str:
    others = [dataset for dataset in datasets if dataset not in group]
    if len(group) > NAMED + 1 and len(others) <= 1:
        return " but ".join(["all", *others])
    return few(group, separator="+")
