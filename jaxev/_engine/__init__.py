"""Thermodynamic integration on a ladder from a fitted reference, with every array on the device."""
