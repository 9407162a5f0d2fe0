"""An evidence's samples, one scalar at a time."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.stats import circmean

from jaxev.errors import InputError

if TYPE_CHECKING:
    from jaxev._results.evidence import Evidence


class Column(NamedTuple):
    """One element of a parameter or a derived quantity."""

    site: str
    values: np.ndarray
    low: float = -np.inf
    high: float = np.inf
    periodic: bool = False

    @property
    def varies(self) -> bool:
        return bool(np.isfinite(self.values).all() and np.ptp(self.values) > 0)

    def unwrapped(self) -> np.ndarray:
        """The values, with a circle cut open opposite their mean, so that a peak across the seam stays whole."""
        if not self.periodic:
            return self.values
        period = self.high - self.low
        cut = circmean(self.values, self.high, self.low) - period / 2
        return cut + (self.values - cut) % period


def columns(evidence: "Evidence") -> dict[str, Column]:
    """The real-valued columns by label, such as "w[2]"."""
    check_sampled(evidence)
    found = {}
    for name, samples in evidence.samples.items():
        prior = evidence.priors.get(name)
        for index in np.ndindex(samples.shape[1:]) if np.isrealobj(samples) else ():
            label = f"{name}[{', '.join(map(str, index))}]" if index else name
            while label in found:
                label += "'"
            limits = (float(prior.low[index]), float(prior.high[index]), prior.periodic) if prior else ()
            found[label] = Column(name, samples[:, *index].astype(float), *limits)
    return found


def check_sampled(evidence: "Evidence") -> None:
    if not len(evidence.log_likelihood):
        raise InputError("The run stopped before it had any samples. Run it again with a larger budget.")
