"""What each choice that the paper leaves open does to log R, by reweighting the samples of a saved table.

python choices.py table.npz
"""

import sys
from dataclasses import replace

import jax
import numpy as np

import jaxev
from jaxev.cosmology import acbar, cbi, cmb_likelihood, concordance_2004, vsa, wmap1

jax.config.update("jax_enable_x64", True)

ROWS = [("cmb", "sdss"), ("sdss", "sn"), ("cmb", "sn"), ("cmb", "sdss", "sn")]
LADDERS = 64
FEWEST_EFFECTIVE_SAMPLES = 200

model = concordance_2004()


def log_mean(weights):
    """The log of the mean weight, and its error from the scatter between the run's independent ladders."""
    if weights.sum() ** 2 < FEWEST_EFFECTIVE_SAMPLES * np.sum(weights**2):
        raise jaxev.ReweightingError("Too few samples carry the weight. Run the changed model itself.")
    by_ladder = weights.reshape(LADDERS, -1).mean(axis=1) / weights.mean()
    return np.log(weights.mean()), by_ladder.std(ddof=1) / np.sqrt(LADDERS)


def shifts_of_log_r(table, weigh):
    """`weigh(evidence)` is the new prior times likelihood over the old, at each of its samples."""
    found = {group: log_mean(weigh(evidence)) for group, evidence in table.evidences.items() if group}
    shifts = [found[row][0] - sum(found[name,][0] for name in row) for row in ROWS]
    errors = [np.linalg.norm([found[row][1], *(found[name,][1] for name in row)]) for row in ROWS]
    return np.array(shifts), np.array(errors)


def with_cut(table, allowed, renormalised=True):
    rng = np.random.default_rng(0)
    draws = {name: rng.uniform(prior.low, prior.high, 400_000) for name, prior in model.prior.items()}
    share = allowed(jax.vmap(model.derived)(draws))[jax.vmap(model.constraint)(draws)].mean() if renormalised else 1
    return shifts_of_log_r(table, lambda evidence: allowed(evidence.samples) / float(share))


def with_likelihood(table, dataset, log_likelihood):
    log_ratio = jax.jit(jax.vmap(lambda p: log_likelihood(p) - model.likelihood[dataset](p)))
    constant = np.median(log_ratio(table.evidence(dataset).samples))  # cancels in R

    def weigh(evidence):
        if dataset not in evidence.datasets:
            return np.ones(LADDERS * FEWEST_EFFECTIVE_SAMPLES)
        return np.exp(np.asarray(log_ratio(evidence.samples)) - constant)

    return shifts_of_log_r(table, weigh)


def positive_lambda(p):
    return p["Omega_Lambda"] >= 0


def plausible_age(p):
    return (p["age"] > 10) & (p["age"] < 20)


def both_cuts(p):
    return positive_lambda(p) & plausible_age(p)


def choices(table):
    wmap, above_600 = wmap1(), vsa().select(slice(8, None))
    no_largest_scales = replace(wmap, tt_modes=np.r_[0, 0, wmap.tt_modes[2:]])
    cmb_variants = {
        "CBI of March 2004": (wmap, [above_600, cbi("2004"), acbar()]),
        "CBI above l = 600 only": (wmap, [above_600, cbi().select(slice(3, None)), acbar()]),
        "All 16 bands of VSA": (wmap, [vsa(), cbi(), acbar()]),
        "WMAP without TT at l = 2, 3": (no_largest_scales, [above_600, cbi(), acbar()]),
    }
    yield "Ω_Λ ≥ 0", with_cut(table, positive_lambda)
    yield "Age from 10 to 20 Gyr", with_cut(table, plausible_age)
    yield "Both cuts", with_cut(table, both_cuts)
    yield "Both, not renormalised", with_cut(table, both_cuts, renormalised=False)
    yield (
        "Bias prior flat in b²",
        with_likelihood(table, "sdss", concordance_2004(bias_prior="flat").likelihood["sdss"]),
    )
    for name, data in cmb_variants.items():
        yield name, with_likelihood(table, "cmb", cmb_likelihood(*data))


if __name__ == "__main__":
    print(f"{'Change in log R':28}", *(f"{'+'.join(row):>14}" for row in ROWS))
    for name, (shifts, errors) in choices(jaxev.load(sys.argv[1])):
        print(f"{name:28}", *(f"{shift:+7.2f} ± {error:.2f}" for shift, error in zip(shifts, errors, strict=True)))
