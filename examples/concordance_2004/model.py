"""The CMB, galaxies and supernovae of 2004, as in Marshall, Rajguru & Slosar (2006).

jaxev consistency model.py --output table.npz
"""

from jaxev.cosmology import concordance_2004

model = concordance_2004()
