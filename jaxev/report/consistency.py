"""The result of `consistency`, and its verdict in words."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from numpyro.distributions import Distribution

from jaxev.errors import InputError
from jaxev.model.terms import check_names
from jaxev.report.evidence import Evidence
from jaxev.report.laplace import Laplace
from jaxev.report.ratio import Group, Ratio, Split, joined, ratio, split_of
from jaxev.report.result import Result, plots
from jaxev.report.reweighting import ReweightedRatio, reweighted
from jaxev.report.table import NOT_RELIABLE, Report, number, odds, plain, with_error

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Request = Sequence[str | Sequence[str]]

TENSION, MILD_TENSION = 3.0, 2.0  # in sigma
DISAGREEMENT = -1.0  # in log R


class Roles(NamedTuple):
    """The free parameters, by how many datasets depend on them."""

    shared: tuple[str, ...]
    own: dict[str, tuple[str, ...]]
    unused: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Consistency(Result):
    """A table of comparisons.

    `r["bao", "sn"]` and `r[("bao", "cmb"), "sn"]` are `Ratio`s. The fields of the widest comparison, by default that of
    all the datasets, are also this object's own: `r.log_r`, `r.error`, `r.sigma` and so on.
    """

    datasets: tuple[str, ...]
    splits: tuple[Split, ...]
    evidences: dict[Group, Evidence]
    gaussians: dict[Group, Laplace]
    parameters: Roles
    prior_odds: float

    def __getitem__(self, request: Request) -> Ratio:
        split = split_of(self.datasets, request)
        whole = joined(self.datasets, split)
        for group in (*split, whole):
            self._computed(group)
        return ratio(split, whole, self.evidences, self.gaussians, self.prior_odds)

    def __iter__(self) -> Iterator[Ratio]:
        return iter(self.ratios)

    def __getattr__(self, name: str) -> Any:
        if name not in Ratio.__annotations__:
            raise AttributeError(f"Consistency has no attribute {name!r}")
        return getattr(self.overall, name)

    @functools.cached_property
    def ratios(self) -> tuple[Ratio, ...]:
        return tuple(self[split] for split in self.splits)

    @property
    def overall(self) -> Ratio:
        return max(self.ratios, key=lambda ratio: (sum(map(len, ratio.groups)), len(ratio.groups)))

    def evidence(self, *datasets: str) -> Evidence:
        """The run behind these datasets together."""
        return self.evidences[self._computed(datasets)]

    def laplace(self, *datasets: str) -> Laplace:
        """The Gaussian approximation for these datasets together."""
        return self.gaussians[self._computed(datasets)]

    @property
    def reliable(self) -> bool:
        """Whether every evidence behind the table is."""
        return not self.warnings

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(
            f"{'+'.join(group)}: {' '.join(z.warnings)}" for group, z in self.evidences.items() if group and z.warnings
        )

    @property
    def evaluations(self) -> int:
        return sum(z.evaluations for z in self.evidences.values())

    @property
    def verdict(self) -> str:
        if not self.reliable:
            return f"{NOT_RELIABLE}, so there is no verdict. " + " ".join(self.warnings)
        clashing = [r for r in self.ratios if r.least_sigma >= TENSION or r.log_r < DISAGREEMENT - 2 * r.error]
        strained = [r for r in self.ratios if r.least_sigma >= MILD_TENSION or r.log_r < -2 * r.error - 0.1]
        if not (clashing or strained):
            if all(math.isnan(r.sigma) and abs(r.log_r) < 1 for r in self.ratios):
                return "These datasets do not test each other: they constrain no direction in common."
            return "The datasets agree: no comparison favours separate parameters or shows a tension of 2σ."
        worst = max(clashing or strained, key=lambda r: r.least_sigma)
        opening = "The datasets do not agree." if clashing else "The datasets are in mild tension."
        size = "" if math.isnan(worst.sigma) else f", a tension of {worst.sigma:.1f}σ"
        sentences = [f"{opening} The worst is {worst.label}: log R = {worst.log_r:.2f}{size}."]
        pairs = [r for r in self.ratios if sum(map(len, r.groups)) == 2]
        if clashing and len(pairs) == math.comb(len(self.datasets), 2) and not any(r in clashing for r in pairs):
            sentences.append("No pair clashes: it takes more datasets together.")
        if hidden := [r.label for r in clashing or strained if r.log_r > 0]:
            sentences.append(
                f"log R is positive for {', '.join(hidden)} in spite of the tension, because it grows with the prior's "
                "width; log S and sigma do not."
            )
        return " ".join(sentences)

    def report(self) -> Report:
        rows = [
            [
                r.label + ("" if r.reliable else " (!)"),
                with_error(r.log_r, r.error),
                number(r.gaussian_log_r) + (" " if r.gaussian_reliable else "*"),
                number(r.delta_chi2, 1),
                number(r.volume_term, 1),
                with_error(r.log_s, r.log_s_error),
                number(r.sigma, 1),
                odds(r.log_odds),
            ]
            for r in self.ratios
        ]
        columns = ["datasets", "log R", "Gaussian", "Δχ²", "volume", "log S", "σ", "odds"]
        return Report("Do the datasets agree?", columns, rows, [self.verdict, "", *self._notes()])

    def to_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("datasets", "reliable", "warnings", "verdict", "evaluations")}
        more = {
            "parameters": self.parameters._asdict(),
            "comparisons": [dataclasses.asdict(r) for r in self.ratios],
            "evidences": [z.to_dict() for z in self.evidences.values()],
        }
        return plain(dataclasses.asdict(self.overall) | own | more)

    def reweight(self, prior: Mapping[str, Distribution], between: Request | None = None) -> ReweightedRatio:
        """log R had these parameters had these priors; see `Evidence.reweight`.

        `between` chooses a comparison, such as `("bao", "sn")`. The default is the widest.
        """
        split = (self.overall if between is None else self[between]).groups
        terms = [(1, self.evidences[joined(self.datasets, split)]), *((-1, self.evidences[group]) for group in split)]
        return ReweightedRatio(*reweighted(terms, prior))

    def plot(self, parameters: Sequence[str] | None = None, labels: Mapping[str, str] | None = None) -> "Figure":
        """The posteriors overlaid, with their Fisher ellipses, and exact beside Gaussian log R.

        Parameters
        ----------
        parameters
            The ones to show, such as `["h", "w[2]"]`. The default is the four on which the datasets differ most.
        labels
            Matplotlib text to show in place of the names of parameters and datasets, such as `{"h": "$h$"}`.
        """
        return plots("consistency").agreement(self, parameters, labels or {})

    def plot_prior_width(
        self,
        parameter: str,
        widths: Sequence[float] | None = None,
        prior: Callable[[float], Distribution] | None = None,
        between: Request | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> "Figure":
        """log R against the width of one parameter's prior, by `reweight`. Widths that it refuses are marked.

        `prior` maps a width to a distribution. The default is uniform, about the joint posterior's median.
        """
        return plots("width").log_r_by_width(self, parameter, widths, prior, between, labels or {})

    def _computed(self, datasets: Sequence[str]) -> Group:
        check_names(self.datasets, datasets)
        group = joined(self.datasets, [tuple(datasets)])
        if group not in self.gaussians:
            raise InputError(
                f"The evidence of {group} was not computed. Ask for a comparison that needs it in subsets=."
            )
        return group

    def _notes(self) -> Iterator[str]:
        if not all(r.gaussian_reliable for r in self.ratios):
            doubtful = ", ".join("+".join(group) for group, gaussian in self.gaussians.items() if not gaussian.reliable)
            reason = (
                f"the posterior of {doubtful} fails its checks, so any agreement may be luck"
                if doubtful
                else "it differs from the exact one"
            )
            yield f"* The Gaussian figure is not to be trusted: {reason}."
        if unshared := [r.label for r in self.ratios if r.reliable and math.isnan(r.sigma)]:
            yield f"σ is undefined for {', '.join(unshared)}: they share no clearly constrained direction."
        if shifted := [f"{r.support_shift:+.1f} for {r.label}" for r in self.ratios if abs(r.support_shift) > 0.15]:
            yield (
                f"Regions of zero likelihood move log R by {', '.join(shifted)}, whatever the data say. If those "
                "regions are unphysical, make them a constraint."
            )
        shared, own, unused = self.parameters
        roles = (
            {"Shared parameters": shared or ("none",)}
            | {f"Only {name}": own[name] for name in own}
            | {"Unused": unused}
        )
        yield " ".join(f"{role}: {', '.join(names)}." for role, names in roles.items() if names)
        yield (
            f"The odds are for shared parameters, from prior odds of {odds(math.log(self.prior_odds))}. The datasets "
            "are assumed to be independent."
        )
        yield from dict.fromkeys(note for z in self.evidences.values() for note in z.notes)
