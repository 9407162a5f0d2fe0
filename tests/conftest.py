import os

import jax
from hypothesis import settings

jax.config.update("jax_enable_x64", True)
# The command line would otherwise fill the cache of whoever runs the tests.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"
jax.config.update("jax_enable_compilation_cache", False)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
