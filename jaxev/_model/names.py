"""What the names of two models' datasets show about their data."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from jaxev._model import adapter, terms
from jaxev._model.model import Model

# A lone likelihood's name, and those that NumPyro models give their data by custom.
ANONYMOUS = frozenset({"likelihood", "y", "obs"})


class Names(NamedTuple):
    """A model's datasets. A finished run keeps only their names."""

    datasets: Mapping[str, Any]  # each one's likelihood, if it is known
    vague: frozenset[str] = ANONYMOUS  # names that may stand for any data
    factors: frozenset[str] = frozenset()  # and those that may also stand for none
    may_be_groups: bool = False

    @staticmethod
    def of(model: Model) -> Names:
        factors = frozenset(model.factors)
        observed = model.likelihood.keys() - factors
        lone_site = getattr(model.prior, "func", None) is adapter.without_observations and len(observed) == 1
        return Names(model.likelihood, ANONYMOUS | factors | (observed if lone_site else set()), factors)

    def beside(self, other: Names) -> set[str]:
        """The names with each group opened, unless the other knows those data only by the group's name."""
        return set(_opened(self.datasets, [name for name, f in other.datasets.items() if not _members(f)]))


def unmatched(first: Names, second: Names) -> list[str]:
    """The datasets that only one of the two has, unless they may be the same data under other names."""
    ours, theirs = first.beside(second), second.beside(first)
    left, right = ours - theirs, theirs - ours
    renamed = any(
        own and others and (own & side.vague or (side.may_be_groups and len(own) < len(others)))
        for side, own, others in [(first, left, right), (second, right, left)]
    )
    return [] if renamed else sorted((left - first.factors) | (right - second.factors))


def _members(likelihood: Any) -> Mapping[str, Any]:
    """The datasets that `Model.group` merged into this one."""
    return likelihood.args[0] if getattr(likelihood, "func", None) is terms.total_log_likelihood else {}


def _opened(datasets: Mapping[str, Any], kept: Collection[str]) -> Iterator[str]:
    for name, likelihood in datasets.items():
        members = _members(likelihood)
        closed = not members or (name in kept and not (members.keys() - {name}) & set(kept))
        yield from [name] if closed else _opened(members, kept)
