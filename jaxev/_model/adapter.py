"""NumPyro functions as priors and as likelihoods."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions.util import scale_and_mask

from jaxev._model import supports
from jaxev.errors import InputError

Choose = Callable[[str, dist.Distribution], Array]

SLACK = 64  # roundings, for an argument that lies on its bound


class _Latents(numpyro.primitives.Messenger):
    """Gives each latent site the value that `choose` picks, and refuses sites that have no proper prior."""

    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self.choose = choose
        self.lacks_key = False

    def process_message(self, msg: dict[str, Any]) -> None:
        name = msg.get("name")
        if msg["type"] == "control_flow":
            raise InputError(
                "NumPyro's scan and cond are not supported. Sample the latent values as one vector first, loop with "
                "jax.lax.scan, and observe the result in one site."
            )
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise InputError(f"Plate {name!r} is subsampled, but an evidence needs all the data. Drop subsample_size.")
        self.lacks_key |= msg["type"] == "prng_key" and msg["kwargs"]["rng_key"] is None
        if msg["type"] != "sample" or msg["is_observed"] or msg["value"] is not None:  # `substitute` fixes a site
            return
        if _is_bypassed(msg):
            msg["value"] = jnp.zeros(msg["fn"].shape(msg["kwargs"]["sample_shape"]))
            return
        if msg["scale"] is not None or isinstance(msg["fn"], dist.MaskedDistribution):
            raise InputError(
                f"Latent site {name!r} is scaled or masked (obs_mask does that too), so its prior is not normalised. "
                "Apply scale and mask to observed sites only."
            )
        msg["value"] = self.choose(msg["name"], msg["fn"].expand_by(msg["kwargs"].get("sample_shape", ())))


def run_sites(function: Callable[[], Any], choose: Choose) -> dict[str, dict[str, Any]]:
    """The sites of one run of a NumPyro function."""
    latents = _Latents(choose)
    try:
        with latents:
            sites = handlers.trace(function).get_trace()
    except (AssertionError, TypeError) as error:
        if not latents.lacks_key:
            raise
        raise InputError(
            "The NumPyro function draws random numbers of its own, as a latent site that `block` hides does. Expose "
            "that site, or fix it with handlers.substitute inside the block."
        ) from error
    return {name: site for name, site in sites.items() if not _is_bypassed(site)}


def _is_bypassed(site: Mapping[str, Any]) -> bool:
    """`handlers.do` leaves a copy of a latent site that nothing reads, and so integrates to 1."""
    return "_intervener_id" in site and site["type"] == "sample" and not site["is_observed"]


def parameters_of(sites: Mapping[str, dict[str, Any]]) -> dict[str, Array]:
    """The values of the latent sites, free or fixed, and of the deterministic ones."""
    return {
        name: site["value"]
        for name, site in sites.items()
        if site["type"] == "deterministic" or (site["type"] == "sample" and not site["is_observed"])
    }


def observed_sites(sites: Mapping[str, dict[str, Any]]) -> dict[str, bool]:
    """Each observed site's name, and whether it is a `numpyro.factor`."""
    return {
        name: bool(site["infer"].get("is_auxiliary"))
        for name, site in sites.items()
        if site["type"] == "sample" and site["is_observed"]
    }


def site_log_likelihood(name: str, function: Callable[[], Any], parameters: Mapping[str, Array]) -> Array:
    """The log probability of one observed site."""
    site = run_sites(function, lambda latent, _: parameters[latent])[name]
    _check_data(name, site["fn"], site["value"])
    # NumPyro tests NumPy data with NumPy, which fails where the support depends on a parameter.
    return jnp.sum(scale_and_mask(_strict(site["fn"]).log_prob(jnp.asarray(site["value"])), site["scale"]))


def _strict(distribution: Any) -> Any:
    """With NaN for each argument beyond its bounds. In a trace NumPyro checks none, and a negative rate gives L > 1."""
    if isinstance(distribution, list | tuple):
        return type(distribution)(map(_strict, distribution)) if _are_distributions(distribution) else distribution
    if not isinstance(distribution, dist.Distribution):
        return distribution
    strict = copy.copy(distribution)
    for name, value in vars(distribution).items():
        low, high = supports.fixed_bounds(distribution.arg_constraints.get(name))
        if isinstance(value, jax.core.Tracer) and value.dtype.kind == "f" and np.isfinite([low, high]).any():
            slack = SLACK * float(jnp.finfo(value.dtype).eps)
            value = jnp.where((value < low - slack) | (value > high + slack), jnp.nan, value)
        if isinstance(value, jax.core.Tracer) and isinstance(distribution, dist.Normal) and name == "loc":
            value = jnp.where(value == jnp.inf, jnp.nan, value)  # as `odeint` fails; a true overflow is excused later
        setattr(strict, name, _strict(value))
    return strict


def _are_distributions(items: list[Any] | tuple[Any, ...]) -> bool:
    return bool(items) and all(isinstance(item, dist.Distribution) for item in items)


def _check_data(name: str, distribution: dist.Distribution, data: Any) -> None:
    """Refuse data that make L zero at every point."""
    if isinstance(data, jax.core.Tracer) or isinstance(supports.family(distribution), dist.MaskedDistribution):
        return
    values, support = np.asarray(data), distribution.support
    impossible = np.isnan(values)
    if supports.family(distribution)._validate_args:  # without it, NumPyro takes counts that are not whole
        low, high = supports.fixed_bounds(support)
        impossible |= (values < low) | (values > high) | (support.is_discrete & (values != np.round(values)))
    if impossible.any():
        raise InputError(
            f"The data of site {name!r} hold {values[impossible][0]}, which its distribution cannot give. Correct that "
            "value, leave it out, or hide it with the distribution's .mask()."
        )


def without_observations(function: Callable[[], Any]) -> None:
    """Run the function with its observed sites hidden, which leaves its prior."""
    with handlers.block(hide_fn=lambda site: site["type"] == "sample" and site["is_observed"]):
        function()


def discover_observations(function: Callable[[], Any], placeholder: Choose) -> dict[str, bool]:
    """`observed_sites`, found without computing anything."""
    found: dict[str, bool] = {}

    def run() -> None:
        found.update(observed_sites(run_sites(function, placeholder)))

    jax.eval_shape(run)
    return found
