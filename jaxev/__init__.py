"""Bayesian evidence in JAX: do my datasets agree, and which model do they prefer?"""

import lazy_loader

# The names in __init__.pyi load on first use: `jaxev --help` must not wait for JAX, and importing BlackJAX starts JAX's
# backend.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
