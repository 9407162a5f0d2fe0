"""The result of `consistency`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from numpyro.distributions import Distribution

from jaxev._display.table import NOT_RELIABLE, Report, number, odds, plain, with_error
from jaxev._model.terms import check_names
from jaxev._results import verdict as words
from jaxev._results.evidence import Evidence
from jaxev._results.laplace import Laplace
from jaxev._results.prior_width import scan_widths
from jaxev._results.ratio import Group, Ratio, Split, joined, ratio, split_of
from jaxev._results.result import Result
from jaxev._results.reweighting import ReweightedRatio, reweighted
from jaxev._storage.records import storable
from jaxev.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Request = Sequence[str | Sequence[str]]

LISTED_PARAMETERS = 12  # about a line


@storable
class Roles(NamedTuple):
    """The free parameters, by how many datasets depend on them."""

    shared: tuple[str, ...]
    own: dict[str, tuple[str, ...]]
    unused: tuple[str, ...]

    def describe(self) -> str:
        own = {f"Only {dataset}": names for dataset, names in self.own.items()}
        if len(own) > words.NAMED + 1:
            own = {"Only one dataset each": tuple(name for names in own.values() for name in names)}
        roles = {"Shared parameters": self.shared or ("none",)} | own | {"Unused": self.unused}
        return " ".join(f"{role}: {words.few(names, LISTED_PARAMETERS)}." for role, names in roles.items() if names)


@storable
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
        return max(self.ratios, key=lambda ratio: (sum(ratio.shape), len(ratio.groups)))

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
        """The commonest reasons that evidences are not reliable. Each of `evidences` has its own in full."""
        return words.grouped_warnings(
            {group: z.warnings for group, z in self.evidences.items() if group}, self.datasets
        )

    @property
    def evaluations(self) -> int:
        return sum(z.evaluations for z in self.evidences.values())

    @property
    def corrected_sigma(self) -> float:
        """The worst tension in the table, allowing for the number of comparisons: the figure that the verdict rests on.

        NaN where there is no verdict, or the datasets do not test each other.
        """
        return words.corrected_sigma(self.ratios)

    @property
    def verdict(self) -> str:
        """What the table says as a whole, in a few sentences."""
        if not self.reliable:
            return f"{NOT_RELIABLE}, so there is no verdict. " + " ".join(self.warnings)
        return words.verdict(self.ratios, self.datasets)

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
        names = "datasets reliable warnings verdict corrected_sigma evaluations"
        own = {name: getattr(self, name) for name in names.split()}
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

    def plot(self, parameters: Sequence[str] | None = None, labels: Mapping[str, str] | None = None) -> Figure:
        """The posteriors overlaid, with their Fisher ellipses, and exact beside Gaussian log R.

        Parameters
        ----------
        parameters
            The ones to show, such as `["h", "w[2]"]`. The default is the four on which the datasets differ most.
        labels
            Matplotlib text to show in place of the names of parameters and datasets, such as `{"h": "$h$"}`.
        """
        from jaxev._display.plots.consistency import Row, Table, agreement

        rows = [Row(r.groups, r.log_r, r.error, r.gaussian_log_r, r.gaussian_reliable) for r in self.ratios]
        widest = self.overall.groups
        table = Table(rows, widest, joined(self.datasets, widest), self.evidences, self.gaussians, self.reliable)
        return agreement(table, parameters, labels or {})

    def plot_prior_width(
        self,
        parameter: str,
        widths: Sequence[float] | None = None,
        prior: Callable[[float], Distribution] | None = None,
        between: Request | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Figure:
        """log R against the width of one parameter's prior, by `reweight`. Widths that it refuses are marked.

        `prior` maps a width to a distribution. The default is uniform, about the joint posterior's median.
        """
        from jaxev._display.plots.width import log_r_by_width

        r = self.overall if between is None else self[between]
        joint = self.evidences[joined(self.datasets, r.groups)]
        scan = scan_widths(joint, lambda new: self.reweight(new, between), parameter, widths, prior)
        return log_r_by_width(
            scan,
            r.log_r,
            title=r.label,
            parameter=parameter,
            uniform=not prior,
            reliable=r.reliable,
            labels=labels or {},
        )

    def _log_zs(self) -> list[float]:
        return [z.log_z for z in self.evidences.values()]

    def _computed(self, datasets: Sequence[str]) -> Group:
        check_names(self.datasets, datasets)
        group = joined(self.datasets, [tuple(datasets)])
        if group not in self.gaussians:
            raise InputError(
                f"The evidence of {group} was not computed. Ask for a comparison that needs it in subsets=."
            )
        return group

    def _pressed(self) -> Iterator[str]:
        for group, gaussian in self.gaussians.items():
            z = self.evidences[group]
            for name, prior in z.priors.items() if len(group) == 1 and z.reliable else ():
                shared = name in self.parameters.shared and prior.needed
                if shared and not prior.periodic and gaussian.pressed(name, prior, z.samples[name]):
                    yield f"{name!r} in {group[0]}"

    def _notes(self) -> Iterator[str]:
        if not all(r.gaussian_reliable for r in self.ratios):
            doubtful = [group for group, gaussian in self.gaussians.items() if not gaussian.reliable]
            names = words.group_names(doubtful, self.datasets)
            if not doubtful:
                reason = "it differs from the exact one"
            elif all(math.isnan(self.gaussians[group].log_z) for group in doubtful):
                reason = f"there is none for {names}. {self.gaussians[doubtful[0]].warnings[0].removesuffix('.')}"
            else:
                reason = f"the posterior of {names} fails its checks, so any agreement may be luck"
            yield f"* The Gaussian figure is not to be trusted: {reason}."
        yield from words.missing_sigmas(self.ratios, self.datasets)
        yield from words.understated_sigmas(self.ratios, self.datasets)
        if pressed := list(self._pressed()):
            yield (
                f"A prior's bound holds {words.few(pressed)} at least 3σ from where those data would put it, which can "
                "hide a tension. Unless the bound is physical, move it."
            )
        if pulled := [r for r in self.ratios if r.tested.nuisances]:
            sites = words.few(list(dict.fromkeys(repr(name) for r in pulled for name in r.tested.nuisances)))
            rows = words.names(pulled, self.datasets)
            yield f"σ counts the pull on the prior of {sites}, which log S leaves out, for {rows}."
        if shifted := [r for r in self.ratios if abs(r.support_shift) > 0.15]:
            shifted.sort(key=lambda r: -abs(r.support_shift))
            shifts = words.few([f"{r.support_shift:+.1f} for {words.name(r, self.datasets)}" for r in shifted])
            yield (
                f"Regions of zero likelihood move log R by {shifts}, whatever the data say. If those regions are "
                "unphysical, make them a constraint."
            )
        yield self.parameters.describe()
        yield (
            f"The odds are for shared parameters, from prior odds of {odds(math.log(self.prior_odds))}. The datasets "
            "are assumed to be independent."
        )
        yield from dict.fromkeys(note for z in self.evidences.values() for note in z.remarks)
