"""A uniform prior on a circle."""

import numpyro.distributions as dist
from jax.typing import ArrayLike


class Periodic(dist.Uniform):
    """Uniform on [low, high), with the two ends joined: a mode across the seam is one mode."""

    def __init__(self, low: ArrayLike, high: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__(low, high, validate_args=validate_args)
