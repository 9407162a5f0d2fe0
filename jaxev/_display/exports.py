"""An evidence's samples in other libraries' containers."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxev._display import latex
from jaxev._display.posterior import Column, Posterior, check_sampled, columns, ladder_count
from jaxev._extras import optional
from jaxev.errors import JaxevWarning


def to_arviz(z: Posterior) -> Any:
    arviz = _library_for(z, "arviz")
    names = _legal(z.samples, forbidden="/", reserved=("chain", "draw"))
    posterior = {new: _by_ladder(z, z.samples[name]) for new, name in zip(names, z.samples, strict=True)}
    # ArviZ's own log_likelihood group means one value for each observation.
    statistics = {"lp": _by_ladder(z, _log_posterior(z)), "total_log_likelihood": _by_ladder(z, z.log_likelihood)}
    groups = {"posterior": posterior, "sample_stats": statistics}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(More|Found) chain")  # it suspects swapped axes if chains outnumber draws
        data = arviz.from_dict(groups)
    data["posterior"].attrs.update(
        inference_library="jaxev", log_z=z.log_z, log_z_error=z.error, reliable=int(z.reliable)
    )
    return data


def to_anesthetic(z: Posterior) -> Any:
    anesthetic, found = _library_for(z, "anesthetic"), columns(z)
    return anesthetic.MCMCSamples(
        data=np.transpose([column.values for column in found.values()]),
        columns=_legal(found, reserved=("logL",)),
        labels=[f"${latex.upright(label)}$" for label in found],
        logL=z.log_likelihood,
        label=" + ".join(z.datasets),
    )


def to_anesthetic_stats(z: Posterior) -> Any:
    anesthetic = _library_for(z, "anesthetic")
    # Each ladder's deviation, shrunk to that of the mean. Rows stay paired, so shared errors cancel as they do here.
    log_z, mean, variance = (each.mean() + (each - each.mean()) / len(each) ** 0.5 for each in z.replicates)
    return anesthetic.samples.Samples(
        data=np.transpose([log_z, mean - log_z, mean, 2 * variance]),
        columns=["logZ", "D_KL", "logL_P", "d_G"],
        labels=[
            r"$\ln\mathcal{Z}$",
            r"$\mathcal{D}_\mathrm{KL}$",
            r"$\langle\ln\mathcal{L}\rangle$",
            r"$d_\mathrm{G}$",
        ],
        label=" + ".join(z.datasets),
    )


def to_getdist(z: Posterior) -> Any:
    _library_for(z, "getdist")
    found = {label: column for label, column in columns(z).items() if column.varies}
    named = dict(zip(_legal(found, forbidden=r"[\s*?]", reserved=("logL",)), found.values(), strict=True))
    samples = getdist_samples(
        named | {"logL": Column("logL", z.log_likelihood)},
        ladders=ladder_count(z),
        labels=[*map(latex.upright, found), r"\ln L"],
        loglikes=list(_by_ladder(z, -_log_posterior(z))),  # GetDist's name for minus the log posterior
        label=latex.text(" + ".join(z.datasets)),
    )
    for parameter in samples.paramNames.names:
        parameter.isDerived = parameter.name not in named or named[parameter.name].site not in z.priors
    return samples


def getdist_samples(found: Mapping[str, Column], ladders: int = 1, **options: Any) -> Any:
    table = np.transpose([column.values for column in found.values()])
    # A circle goes as an interval: told that one axis is periodic, GetDist wraps a 2D density along both.
    ranges = {name: (column.low, column.high) for name, column in found.items()}
    with contextlib.redirect_stdout(io.StringIO()):  # it announces the burn-in that it did not remove
        return optional("getdist").MCSamples(
            samples=np.split(table, ladders), names=list(found), ranges=ranges, **options
        )


def _library_for(z: Posterior, library: str) -> Any:
    module = optional(library)
    check_sampled(z)
    if not z.reliable:  # the other library will not say so
        warnings.warn("These samples are not reliable. " + " ".join(z.warnings), JaxevWarning, stacklevel=4)
    return module


def _by_ladder(z: Posterior, values: np.ndarray) -> np.ndarray:
    return values.reshape(ladder_count(z), len(values) // ladder_count(z), *values.shape[1:])


def _log_posterior(z: Posterior) -> np.ndarray:
    return z.log_likelihood + sum(prior.log_density for prior in z.priors.values())


def _legal(names: Iterable[str], forbidden: str = "(?!)", reserved: Iterable[str] = ()) -> list[str]:
    """The names, with underscores where a library would refuse or confuse them. Legal ones never change."""
    names, taken, legal = list(names), set(reserved), []
    for name in names:
        new = re.sub(forbidden, "_", name)
        while not new or new in taken or (new != name and new in names):
            new += "_"
        taken.add(new)
        legal.append(new)
    return legal
