"""A posterior's parameters in a few numbers each."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxev._display.posterior import Posterior, columns
from jaxev._display.table import Report, to_scale, verdict
from jaxev._model.terms import listing
from jaxev._results.result import Tabular
from jaxev.errors import InputError


class Marginal(NamedTuple):
    mean: float
    sd: float
    median: float
    interval_68: tuple[float, float]  # with equal tails
    interval_95: tuple[float, float]


@dataclass(frozen=True, repr=False)
class Summary(Tabular):
    """`summary["h"]` and `summary["w[2]"]` are `Marginal`s."""

    datasets: tuple[str, ...]
    marginals: dict[str, Marginal]
    sentences: tuple[str, ...]

    def __getitem__(self, label: str) -> Marginal:
        if label not in self.marginals:
            raise InputError(f"There is no parameter {label!r}. The summary has {listing(self.marginals)}.")
        return self.marginals[label]

    def report(self) -> Report:
        def row(label: str, m: Marginal) -> list[str]:
            intervals = (", ".join(to_scale(end, m.sd) for end in ends) for ends in (m.interval_68, m.interval_95))
            return [
                label,
                *(to_scale(value, m.sd) for value in (m.mean, m.sd, m.median)),
                *map("[{}]".format, intervals),
            ]

        headings = ["parameter", "mean", "sd", "median", "68% interval", "95% interval"]
        rows = [row(*item) for item in self.marginals.items()]
        return Report(f"Posterior for {' + '.join(self.datasets)}", headings, rows, self.sentences)


def summarise(posterior: Posterior) -> Summary:
    marginals = {label: _marginal(column.unwrapped()) for label, column in columns(posterior).items()}
    sentences = verdict(posterior.warnings)
    if unread := [name for name, prior in posterior.priors.items() if not prior.needed]:
        sentences.append(f"These data say nothing of {', '.join(unread)}: the figures are the prior's.")
    if periodic := [name for name, prior in posterior.priors.items() if prior.periodic]:
        sentences.append(f"Periodic, so an interval may cross the seam: {', '.join(periodic)}.")
    return Summary(posterior.datasets, marginals, tuple(sentences))


@np.errstate(invalid="ignore")  # a derived quantity may be infinite
def _marginal(values: np.ndarray) -> Marginal:
    lowest, low, median, high, highest = np.quantile(values, [0.025, 0.16, 0.5, 0.84, 0.975]).tolist()
    sd = float((values - values[0]).std(ddof=1))  # exactly zero for a fixed parameter
    return Marginal(float(values.mean()), sd, median, (low, high), (lowest, highest))
