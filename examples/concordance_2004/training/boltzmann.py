"""The spectra of the 2004 model from CAMB: adiabatic, scalar, unlensed and linear, with massless neutrinos."""

import math
from collections.abc import Mapping, Sequence

import camb
import numpy as np

if not camb.__version__.startswith("1."):
    raise ImportError(
        f"CAMB {camb.__version__} will not do: in about a fifth of curved models, version 2.0.5 gives a TT spectrum "
        'with large spikes between l = 20 and 50. Run: pip install "camb>=1.6,<2"'
    )

L_MAX = 2500
K_MAX = 1.0  # in 1/Mpc; the data stop at 0.9, and beyond this the spectrum is extrapolated


def settings(p: Mapping[str, float]) -> camb.CAMBparams:
    result = camb.CAMBparams(NonLinear="NonLinear_none", DoLensing=False, Want_CMB_lensing=False)
    result.Reion.max_redshift = 150  # few baryons and τ = 0.7 need a very early reionisation
    result.set_cosmology(
        H0=100 * p["h"],
        ombh2=p["omega_b"],
        omch2=p["omega_dm"],
        omk=p["Omega_k"],
        tau=p["tau"],
        mnu=0,
        num_massive_neutrinos=0,
        YHe=0.24,
    )
    return result


def cmb_spectra(p: Mapping[str, float], tilts: Sequence[float], lensed: bool = False) -> np.ndarray:
    """D_l in μK² for A_s = 1e-10 exp(3), indexed by tilt, then l from 2, then TT, TE, EE."""
    options = settings(p)
    options.DoLensing = options.Want_CMB_lensing = lensed
    options.max_l = L_MAX + (250 if lensed else 50)
    options.max_eta_k = 2.2 * options.max_l
    results = camb.get_transfer_functions(options)
    spectra = []
    for n_s in tilts:
        results.power_spectra_from_transfer(camb.InitialPowerLaw(As=1e-10 * math.exp(3), ns=n_s))
        read = results.get_lensed_scalar_cls if lensed else results.get_unlensed_scalar_cls
        spectra.append(read(L_MAX, CMB_unit="muK")[2:, [0, 3, 1]])
    return np.array(spectra)


def matter_spectrum(p: Mapping[str, float], k: np.ndarray) -> np.ndarray:
    """P(k) today in (Mpc/h)³, for k in h/Mpc."""
    options = settings({**p, "tau": 0.05})
    options.WantCls = False
    options.InitPower.set_params(As=1e-10 * math.exp(p["log_A"]), ns=p["n_s"])
    options.set_matter_power([0], kmax=K_MAX, silent=True)
    spectrum = camb.get_results(options).get_matter_power_interpolator(nonlinear=False, extrap_kmax=10)
    return spectrum.P(0, np.maximum(k, 1.001 * spectrum.kmin))  # a curved universe has no modes at the lowest k
