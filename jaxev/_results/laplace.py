"""The result of `laplace`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxev._display.table import Report, number, plain, to_scale, verdict
from jaxev._laplace.laplace import GaussianFit
from jaxev._model.readout import SitePrior
from jaxev._results.result import Result
from jaxev._storage.records import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Laplace(Result, GaussianFit):
    """The Gaussian approximation to a posterior and its evidence.

    Attributes
    ----------
    log_z
        The log evidence, summed over separate peaks.
    peak
        The free parameters at the posterior's peak; with several peaks, at the one that holds most mass.
    fisher
        -∇² log L there, in the user's own parameters. It leaves out the prior, and may be singular.
    names
        The labels of the rows of `fisher` and `covariance`, such as "w[2]".
    covariance
        That of the Gaussian which stands for the posterior, prior and bounds included.
    chi2
        The least value of -2 log L - 2 log prior, counting only the priors of parameters that one dataset alone reads.
        NaN if that has no smooth minimum.
    reliable, warnings
        Whether `log_z` passed its checks, and why not.
    """

    datasets: tuple[str, ...]
    settings: dict[str, Any]

    @property
    def centre(self) -> np.ndarray:
        """`peak` as one vector, in the order of `names`."""
        return np.concatenate([np.zeros(0), *map(np.ravel, self.peak.values())])

    @property
    def widths(self) -> np.ndarray:
        """The standard deviations, in the order of `names`."""
        return np.sqrt(np.abs(np.diag(self.covariance)))

    def pressed(self, name: str, prior: SitePrior, samples: np.ndarray) -> bool:
        """Whether this parameter peaks on its prior's bound, and the likelihood would take it 3σ or more beyond.

        Its posterior is then an exponential, narrower than the likelihood by that number of σ.
        """
        sizes = {each: np.size(value) for each, value in self.peak.items()}
        curvature = np.diag(self.fisher)[np.repeat(np.array(list(sizes)) == name, list(sizes.values()))]
        width, peak = samples.std(0).ravel(), np.ravel(self.peak[name])
        on_bound = np.minimum(peak - prior.low.ravel(), prior.high.ravel() - peak) < width / 100
        return bool(np.any(on_bound & (curvature * width**2 < 1 / 9) & (3 * width < prior.draws.std(0).ravel())))

    def report(self) -> Report:
        rows = [
            [name, to_scale(peak, width), to_scale(width, width)]
            for name, peak, width in zip(self.names, self.centre, self.widths, strict=True)
        ]
        title = f"Gaussian approximation for {' + '.join(self.datasets)}: log Z = {number(self.log_z)}"
        return Report(title, ["parameter", "peak", "sd"], rows, verdict(self.warnings))

    def to_dict(self) -> dict[str, Any]:
        names = "datasets log_z chi2 reliable warnings peak names fisher covariance settings"
        return plain({name: getattr(self, name) for name in names.split()})

    def plot(self, parameters: Sequence[str] | None = None, labels: Mapping[str, str] | None = None) -> Figure:
        """The Gaussian's marginals and its 68% and 95% ellipses. The arguments are those of `Consistency.plot`."""
        from jaxev._display.plots import corner

        return corner.gaussian(self, parameters, labels or {})

    def _log_zs(self) -> list[float]:
        return [self.log_z]

    def _shapes_fit(self) -> bool:
        return self.fisher.shape == self.covariance.shape == (len(self.names), len(self.names))
