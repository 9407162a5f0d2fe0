"""Result records, and the statistics derived from them."""

# A file may hold any kind of result, and saving over one reads it first. So every kind is `storable` from the start.
from jaxev._results import benchmark, comparison, consistency, evidence, laplace

__all__ = ["benchmark", "comparison", "consistency", "evidence", "laplace"]
