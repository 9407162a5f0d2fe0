"""Published measurements, as plain numbers."""

# DESI Collaboration 2025, Phys. Rev. D 112, 083515 (arXiv:2503.14738; Lyman-α forest: arXiv:2503.14739).
# Different redshifts are independent. The lowest gives only z, D_V / r_d and its error.
DESI_DR2_ISOTROPIC = (0.295, 7.94167639, 0.076091963)
DESI_DR2_ANISOTROPIC = (
    # z, D_M / r_d, its error, D_H / r_d, its error, their correlation
    (0.510, 13.58758434, 0.168366785, 21.86294686, 0.428868325, -0.451564516),
    (0.706, 17.35069094, 0.179931221, 19.45534918, 0.333870032, -0.395257615),
    (0.934, 21.57563956, 0.161781586, 17.64149464, 0.201043249, -0.347233433),
    (1.321, 27.60085612, 0.324555875, 14.17602155, 0.224551351, -0.398340516),
    (1.484, 30.51190063, 0.763557645, 12.81699964, 0.518011769, -0.493552071),
    (2.330, 38.98897396, 0.531682028, 8.63154567, 0.101062453, -0.430638209),
)

# Planck 2018 under flat ΛCDM, compressed to (R, l_A, ω_b) by Chen, Huang & Wang 2019 (arXiv:1808.05724).
PLANCK2018_MEAN = (1.750235, 301.4707, 0.02235976)
PLANCK2018_INVERSE_COVARIANCE = (
    (94392.3971, -1360.4913, 1664517.2916),
    (-1360.4913, 161.4349, 3671.6180),
    (1664517.2916, 3671.6180, 79719182.5162),
)
# The same for ΛCDM with curvature and for wCDM, from their Table I: the means, the errors, and the correlations of
# (R, l_A), (R, ω_b) and (l_A, ω_b).
PLANCK2018_EXTENDED = {
    "curved": ((1.7429, 301.409, 0.02260), (0.0051, 0.091, 0.00017), (0.54, -0.75, -0.42)),
    "wcdm": ((1.7493, 301.462, 0.02239), (0.0047, 0.090, 0.00015), (0.47, -0.66, -0.34)),
}

# H0 and its error in km/s/Mpc: Riess et al. 2022 (arXiv:2112.04510).
SH0ES_H0 = (73.04, 1.04)
