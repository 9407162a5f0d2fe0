"""The result of `benchmark`: every run, and the figures that follow from them."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxev._display.table import Report, number, plain
from jaxev._results.result import Result
from jaxev._storage.records import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DISAGREEMENT_SIGMAS = 4


@storable
class Trial(NamedTuple):
    """One seed's run. A figure that it did not measure is NaN."""

    seed: int
    log_z: float = math.nan
    error: float = math.nan
    reliable: bool = True
    seconds: float = math.nan
    cold: bool = False  # the first in its process, so it compiled
    calls: float = math.nan
    gradients: float = math.nan
    memory: float = math.nan  # the process's peak, in bytes
    failure: str = ""


@storable
@dataclass(frozen=True)
class Entry:
    """One sampler's runs at one effort on one problem."""

    problem: str
    sampler: str
    effort: float
    trials: tuple[Trial, ...]

    @property
    def failure(self) -> str:
        return self.trials[-1].failure if self.trials else ""

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.trials if not trial.failure]


class Row(NamedTuple):
    """An entry's figures. Those that need the truth are NaN without it."""

    problem: str
    sampler: str
    effort: float
    runs: int
    log_z: float  # the mean
    scatter: float
    bias: float
    rms_error: float
    reported_error: float  # the RMS of the sampler's own error bars
    honesty: float  # the RMS error, or else the scatter, over that
    first_seconds: float
    warm_seconds: float
    work: float  # the multiple of this effort that would reach the target
    calls: float
    gradients: float
    memory: float
    unreliable: int
    failure: str

    @property
    def seconds_to_target(self) -> float:
        return self.work * self.warm_seconds

    @property
    def first_seconds_to_target(self) -> float:
        return self.first_seconds + (self.work - 1) * self.warm_seconds


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Benchmark(Result):
    """Samplers side by side. `rows` has the figures, and `entries` every run."""

    entries: tuple[Entry, ...]
    truths: dict[str, float]  # NaN where unknown
    digests: dict[str, str]
    target_error: float
    machine: dict[str, Any]

    @property
    def reliable(self) -> bool:
        """One sampler's failure is a finding. This is false only if no run at all gave an answer."""
        return any(entry.finished for entry in self.entries)

    def find(self, problem: str, sampler: str, effort: float) -> Entry | None:
        return next((e for e in self.entries if (e.problem, e.sampler, e.effort) == (problem, sampler, effort)), None)

    def with_entry(self, entry: Entry) -> Benchmark:
        entries = {(e.problem, e.sampler, e.effort): e for e in (*self.entries, entry)}
        return dataclasses.replace(self, entries=tuple(entries.values()))

    @property
    def rows(self) -> list[Row]:
        order = list(self.truths)
        return [self._row(entry) for entry in sorted(self.entries, key=lambda entry: order.index(entry.problem))]

    @property
    def disagreements(self) -> list[tuple[Row, Row]]:
        """The pairs whose mean log Z differ by more than their scatters allow."""

        def variance(row: Row) -> float:
            # A few seeds can agree by chance, so a sampler's own error is the least that it is given.
            return np.fmax(row.scatter, row.reported_error) ** 2 / row.runs

        rows = [row for row in self.rows if row.runs > 1]
        return [
            (a, b)
            for index, a in enumerate(rows)
            for b in rows[index + 1 :]
            if a.problem == b.problem
            and (a.log_z - b.log_z) ** 2 > DISAGREEMENT_SIGMAS**2 * (variance(a) + variance(b))
        ]

    def report(self) -> Report:
        rows, target = self.rows, f"{self.target_error:g}"
        known = [math.isfinite(self.truths[row.problem]) for row in rows]
        columns = {
            "problem": lambda row: row.problem,
            "sampler": _label,
            "runs": lambda row: str(row.runs),
            "log Z": lambda row: number(row.log_z, 3),
            "bias": lambda row: number(row.bias, 3),
            "scatter": lambda row: number(row.scatter, 3),
            "RMS": lambda row: number(row.rms_error, 3),
            "honesty": lambda row: number(row.honesty, 1),
            "first s": lambda row: _short(row.first_seconds),
            "warm s": lambda row: _short(row.warm_seconds),
            f"s to {target}": lambda row: (
                ("~" if row.seconds_to_target > row.warm_seconds else "") + _short(row.seconds_to_target)
            ),
            "calls": lambda row: _short(row.calls),
            "gradients": lambda row: _short(row.gradients),
            "MB": lambda row: number(row.memory / 1e6, 0),
        }
        for hidden in ["log Z"] * all(known) + ["bias", "RMS"] * (not any(known)):
            del columns[hidden]
        notes = [f"{_label(r)} on {r.problem}, seed {r.runs}: {r.failure}" for r in rows if r.failure]
        notes += [f"{_label(r)} on {r.problem}: {r.unreliable} of {r.runs} unreliable." for r in rows if r.unreliable]
        notes += [
            f"On {a.problem}, {_label(a)} and {_label(b)} disagree by {abs(a.log_z - b.log_z):.2f}."
            for a, b in self.disagreements
            if math.isnan(a.bias)
        ]
        notes += ["Honesty is the real error over the reported one: 1 is honest, and more is overconfident."]
        if any(row.seconds_to_target > row.warm_seconds for row in rows):
            notes += ["~ Extrapolated: k times the work is taken to divide the variance and the bias by k."]
        notes += ["Without a truth the scatter stands in for the error, and a bias goes unseen."] * (not all(known))
        notes += [", ".join(f"{name} {value}" for name, value in self.machine.items())]
        cells = [[cell(row) for cell in columns.values()] for row in rows]
        return Report(f"Which sampler reaches an error of {target} first?", list(columns), cells, notes, names=2)

    def to_dict(self) -> dict[str, Any]:
        def figures(entry: Entry) -> dict[str, Any]:
            row = self._row(entry)
            times = {name: getattr(row, name) for name in ("seconds_to_target", "first_seconds_to_target")}
            return row._asdict() | times | {"trials": [trial._asdict() for trial in entry.trials]}

        pairs = [[a.problem, _label(a), _label(b)] for a, b in self.disagreements]
        settings = {"target_error": self.target_error, "machine": self.machine, "truths": self.truths}
        return plain(settings | {"rows": list(map(figures, self.entries)), "disagreements": pairs})

    def plot(self, labels: Mapping[str, str] | None = None) -> Figure:
        """Error against warm time, for each problem. `labels` replaces names with Matplotlib text."""
        from jaxev._display.plots import benchmark as plot

        rows = [plot.Row(*(getattr(row, name) for name in plot.Row._fields)) for row in self.rows]
        samplers = list(dict.fromkeys(entry.sampler for entry in self.entries))
        return plot.error_against_time(rows, samplers, self.truths, self.target_error, labels or {})

    def _row(self, entry: Entry) -> Row:
        trials = entry.finished
        log_z = _average(trial.log_z for trial in trials)
        bias, scatter = log_z - self.truths[entry.problem], math.nan
        if len(trials) > 1:
            scatter = statistics.stdev(trial.log_z for trial in trials)
        variance = _average((trial.log_z - log_z) ** 2 for trial in trials)
        rms_error, reported = math.sqrt(bias**2 + variance), math.sqrt(_average(trial.error**2 for trial in trials))
        work = _work(0, scatter**2, self.target_error) if math.isnan(bias) else _work(bias, variance, self.target_error)
        timed = [trial for trial in trials if math.isfinite(trial.seconds)]
        return Row(
            entry.problem,
            entry.sampler,
            entry.effort,
            runs=len(trials),
            log_z=log_z,
            scatter=scatter,
            bias=bias,
            rms_error=rms_error,
            reported_error=reported,
            honesty=(scatter if math.isnan(bias) else rms_error) / (reported or math.nan),
            first_seconds=_average(trial.seconds for trial in timed if trial.cold),
            warm_seconds=_average(trial.seconds for trial in timed if not trial.cold),
            work=work,
            calls=_average(trial.calls for trial in trials),
            gradients=_average(trial.gradients for trial in trials),
            # Counting compiles everything a second time, which the process does not give back.
            memory=max((trial.memory for trial in timed[:2]), default=math.nan),
            unreliable=sum(not trial.reliable for trial in trials),
            failure=entry.failure,
        )


def _work(bias: float, variance: float, target: float) -> float:
    """The k ≥ 1 at which (bias / k)² + variance / k = target²."""
    return float(np.maximum(1, (variance + math.hypot(variance, 2 * target * bias)) / (2 * target**2)))


def _average(values: Iterable[float]) -> float:
    """Of those that were measured."""
    return statistics.fmean([value for value in values if not math.isnan(value)] or [math.nan])


def _label(row: Row) -> str:
    return row.sampler if row.effort == 1 else f"{row.sampler} ×{row.effort:g}"


def _short(value: float) -> str:
    """To about three digits, as 0.25, 31.4, 289k or 3.1M."""
    size, suffix = (1e6, "M") if value >= 1e6 else (1e3, "k") if value >= 1e4 else (1, "")
    value = float(f"{value / size:.3g}")
    return number(value, 0 if value >= 100 or value == 0 else 1 if value >= 10 or suffix else 2) + suffix
