"""Estimates from independent ladders, whose scatter is the error."""

from typing import NamedTuple

import numpy as np

from jaxev._statistics import standard_error
from jaxev._storage.records import storable


@storable
class Replicates(NamedTuple):
    """One estimate from each independent ladder. Any arithmetic on them carries its own error."""

    log_z: np.ndarray
    mean_log_likelihood: np.ndarray
    var_log_likelihood: np.ndarray

    def _shapes_fit(self) -> bool:
        return self.log_z.size > 1 and all(values.shape == (self.log_z.size,) for values in self)


def mean_and_error(replicates: np.ndarray) -> tuple[float, float]:
    if np.all(replicates == replicates[0]):  # exact, and perhaps infinite
        return float(replicates[0]), 0.0
    with np.errstate(invalid="ignore"):
        return float(replicates.mean()), float(standard_error(replicates))
