"""Toy photons: 16 ID variables, nine of them with a point mass at 0, that depend on pt, eta, phi and rho."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from flowmorph.aliases import Array

CONDITIONS = ["pt", "eta", "phi", "rho"]
SMOOTH = ["r9", "sieie", "sieip", "s4", "etaWidth", "phiWidth", "energyErr"]
SPIKED = ["hoe", "ecalIso", "hcalIso", "trkHollow", "trkSolid", "chargedIso", "worstIso", "esSigma", "esFraction"]
FEATURES = SMOOTH + SPIKED


def conditions(rng: np.random.Generator, n: int, data: float) -> dict[str, Array]:
    """Generate the CONDITIONS of toy photons.

    Args:
        rng: The random number generator.
        n: The number of photons.
        data: 0 for simulation, and 1 for data, which have a harder pT spectrum and more pileup.

    Returns:
        A float64 array of shape (n,) for each condition.
    """
    return {
        "pt": 22 + rng.gamma(3.0, 7.0 + 0.4 * data, n),
        "eta": 2.5 * (2 * rng.beta(1.5 + 0.1 * data, 1.5 + 0.1 * data, n) - 1),
        "phi": rng.uniform(-np.pi, np.pi, n),
        "rho": rng.gamma(7.0, 3.2 + 0.3 * data, n),
    }


def photons(n: int, data: float, seed: int, *, given: Mapping[str, Array] | None = None) -> dict[str, Array]:
    """Generate toy photons.

    Args:
        n: The number of photons.
        data: The size of the mismodelling: 0 for simulation, 1 for data, and any other number to scale the difference.
        seed: The random seed.
        given: The CONDITIONS to use, each of shape (n,). By default they are generated.

    Returns:
        A float32 array of shape (n,) for each of CONDITIONS and FEATURES.
    """
    rng = np.random.default_rng(seed)
    shift = float(data)

    def draw_normal() -> Array:
        return rng.normal(size=n)

    kinematics = given or conditions(rng, n, shift)
    pt, eta, phi, rho = (kinematics[name] for name in CONDITIONS)
    abs_eta = np.abs(eta)
    is_endcap = abs_eta > 1.5
    has_preshower = abs_eta > 1.65
    pileup = rho / 24

    # Latent variables, through which the features are correlated.
    conversion_probability = 0.3 + (0.35 + 0.06 * shift) * np.exp(-((abs_eta - 1.4) ** 2) / 0.4)
    radiation = np.where(rng.random(n) < conversion_probability, rng.gamma(2.0, 0.5 + 0.04 * shift, n), 0.0)
    noise = (1 + 0.25 * shift * is_endcap + 0.08 * shift) * np.sqrt(40 / pt)
    shower_width = draw_normal()
    jet_activity = rng.exponential(1.0, n)

    columns = {"pt": pt, "eta": eta, "phi": phi, "rho": rho}

    # Shower shapes
    columns["r9"] = (0.955 - 0.006 * shift) * np.exp(-0.28 * radiation) + 0.012 * noise * draw_normal()
    log_sieie = 0.06 * shower_width + 0.04 * radiation + 0.03 * noise * draw_normal() + 0.02 * shift
    columns["sieie"] = sieie = np.where(is_endcap, 0.025, 0.009) * np.exp(log_sieie)
    columns["sieip"] = sieie**2 * 0.15 * (draw_normal() * (1 + 0.4 * radiation) + 0.15 * shift * np.sign(eta))
    s4_logit = 1.6 - 0.35 * shower_width - 0.45 * radiation - 0.07 * shift + 0.2 * noise * draw_normal()
    columns["s4"] = 1 / (1 + np.exp(-s4_logit))
    columns["etaWidth"] = sieie * np.exp(0.12 * draw_normal() + 0.15 * radiation + 0.03 * shift * pileup)
    log_phi_width = (0.7 - 0.04 * shift) * np.sqrt(radiation) + 0.2 * draw_normal() + 0.3 * is_endcap
    columns["phiWidth"] = 0.012 * np.exp(log_phi_width)
    log_resolution = 0.35 * radiation + 0.15 * draw_normal() + (0.07 + 0.03 * np.sin(phi)) * shift
    columns["energyErr"] = pt * np.cosh(eta) * 0.011 * np.exp(log_resolution)

    # H/E and isolations
    hadronic_energy = 0.3 * jet_activity + pileup * noise * rng.exponential(0.6, n)
    columns["hoe"] = _apply_threshold(hadronic_energy / pt, 0.9 / pt)
    ecal_sum = 0.5 * jet_activity + 0.3 * radiation + pileup * rng.gamma(1.5, 0.7 + 0.1 * shift, n)
    columns["ecalIso"] = _apply_threshold(ecal_sum, 1.2 - 0.15 * shift)
    columns["hcalIso"] = _apply_threshold(0.6 * jet_activity + pileup * rng.gamma(1.0, 0.9 - 0.12 * shift, n), 1.0)
    columns["trkHollow"] = track_sum = _apply_threshold(jet_activity * np.exp(0.5 * draw_normal() + 0.1 * shift), 0.9)
    solid_sum = track_sum * np.exp(0.15 * draw_normal()) + rng.exponential(0.45 + 0.06 * shift, n)
    columns["trkSolid"] = _apply_threshold(solid_sum, 0.7)
    charged_sum = track_sum * rng.beta(4, 2, n) + 0.25 * rng.exponential(1, n) * radiation
    columns["chargedIso"] = _apply_threshold(charged_sum, 0.4)
    columns["worstIso"] = _apply_threshold(columns["chargedIso"] + pileup * rng.gamma(2.0, 0.9 + 0.08 * shift, n), 0.8)

    # Preshower
    preshower_width = np.exp(1.3 + 0.2 * shower_width + 0.2 * draw_normal() + 0.05 * shift)
    columns["esSigma"] = np.where(has_preshower, preshower_width, 0.0)
    preshower_fraction = 0.04 * np.exp(0.3 * radiation + 0.4 * draw_normal() - 0.1 * shift)
    columns["esFraction"] = np.where(has_preshower, preshower_fraction, 0.0)
    return {name: values.astype(np.float32) for name, values in columns.items()}


def _apply_threshold(values: Array, threshold: Array | float) -> Array:
    """Apply zero suppression: set `values` at or below `threshold` to 0."""
    return np.where(values > threshold, values, 0.0)
