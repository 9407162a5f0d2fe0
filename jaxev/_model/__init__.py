"""Priors, coordinates, datasets and the NumPyro adapter."""
