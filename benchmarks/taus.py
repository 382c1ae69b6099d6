"""Muon + hadronic tau events from CMS's 2012 open data, with their weighted simulation."""

from __future__ import annotations

from pathlib import Path

import uproot

from flowmorph.aliases import Array

TAU_FEATURES = (
    ["iso_1", "iso_2", "m_2", "pt_met", "mt_1"],
    ["dm_2", "m_2", "njets", "jpt_1", "jeta_1", "jbtag_1", "jpt_2", "mjj"],
)


def make_tau_config(sample_directory: Path, features: list[str]) -> dict[str, object]:
    samples = {
        name: {"files": sample_directory / "cms_tau" / f"{name}_train.root", "weight": "weight"}
        for name in ("mc", "data")
    }
    conditions = ["pt_1", "eta_1", "pt_2", "eta_2", "npv"]
    return {**samples, "cut": "q_1 * q_2 < 0", "features": features, "conditions": conditions}


def read_tau_events(sample_directory: Path, name: str) -> dict[str, Array]:
    with uproot.open(sample_directory / "cms_tau" / f"{name}.root") as file:
        events = file["Events"].arrays(library="np")
    return {key: values[events["q_1"] * events["q_2"] < 0] for key, values in events.items()}


def find_unphysical_taus(events: dict[str, Array]) -> Array:
    """Return the mask of the events that violate a constraint of the sample.

    Jets are sorted by pT and have at least 30 GeV, and their fields are -999 if and only if `njets` is too small.
    """
    is_unphysical = (events["jpt_2"] > events["jpt_1"]) | (events["njets"] < 0)
    for name, min_jet_count in (("jpt_1", 1), ("jeta_1", 1), ("jbtag_1", 1), ("jpt_2", 2), ("mjj", 2)):
        is_unphysical |= (events[name] == -999) != (events["njets"] < min_jet_count)
    return is_unphysical | (abs(events["jpt_1"]) < 30) | (abs(events["jpt_2"]) < 30)
