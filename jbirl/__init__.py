"""Bayesian inverse reinforcement learning in JAX. The public names are listed in `__init__.pyi`."""

import lazy_loader

# Loaded on first use: a fit should not wait for optax, nor `jbirl --help` for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
