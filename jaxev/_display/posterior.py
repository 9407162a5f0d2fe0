"""A posterior's samples, whole and one scalar at a time."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
from scipy.stats import circmean

from jaxev._model.readout import SitePrior
from jaxev.errors import InputError


class Posterior(Protocol):
    """Equally weighted samples, ladder after ladder, and their evidence. `jaxev.Evidence` describes each figure."""

    @property
    def datasets(self) -> tuple[str, ...]: ...
    @property
    def samples(self) -> Mapping[str, np.ndarray]: ...
    @property
    def log_likelihood(self) -> np.ndarray: ...
    @property
    def priors(self) -> Mapping[str, SitePrior]: ...
    @property
    def replicates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...
    @property
    def log_z(self) -> float: ...
    @property
    def error(self) -> float: ...
    @property
    def reliable(self) -> bool: ...
    @property
    def warnings(self) -> tuple[str, ...]: ...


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


def columns(posterior: Posterior) -> dict[str, Column]:
    """The real-valued columns by label, such as "w[2]"."""
    check_sampled(posterior)
    found = {}
    for name, samples in posterior.samples.items():
        prior = posterior.priors.get(name)
        for index in np.ndindex(samples.shape[1:]) if np.isrealobj(samples) else ():
            label = f"{name}[{', '.join(map(str, index))}]" if index else name
            while label in found:
                label += "'"
            limits = (float(prior.low[index]), float(prior.high[index]), prior.periodic) if prior else ()
            found[label] = Column(name, samples[:, *index].astype(float), *limits)
    return found


def check_sampled(posterior: Posterior) -> None:
    if not len(posterior.log_likelihood):
        raise InputError("The run stopped before it had any samples. Run it again with a larger budget.")


def ladder_count(posterior: Posterior) -> int:
    return len(posterior.replicates[0])
