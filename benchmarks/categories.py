"""Measure the overhead of four categories in `FlowCorrector`: `./dev bench categories.py step`."""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Sequence

import awkward as ak
import numpy as np
from coffea.nanoevents import NanoEventsFactory
from common import WORK_DIRECTORY, run_cases

import flowmorph
from flowmorph import toy
from flowmorph.demo import write_toy_nanoaod

CATEGORIES = {
    "central soft": "abs(eta) < 1.2 and pt < 40",
    "central hard": "abs(eta) < 1.2 and pt >= 40",
    "forward soft": "abs(eta) >= 1.2 and pt < 40",
    "forward hard": "abs(eta) >= 1.2 and pt >= 40",
}
FEATURE_SETS = ["r9", "sieie", "hoe"], [name for name in toy.FEATURES if not name.startswith("es")]
REPEATS = 8


def measure_cpu_seconds(correctors: Sequence[flowmorph.FlowCorrector], events: ak.Array) -> list[float]:
    """Return each corrector's shortest CPU time. They alternate, so that a change of load affects all of them."""
    seconds = np.empty((REPEATS, len(correctors)))
    for repeat in range(REPEATS):
        for index, corrector in enumerate(correctors):
            start = time.process_time()
            corrector(events, summary=flowmorph.Summary())
            seconds[repeat, index] = time.process_time() - start
    return seconds.min(axis=0).tolist()


def run_step(_: argparse.Namespace) -> None:
    """Use one network size, and a mismodelling so large that every feature is corrected in every category."""
    warnings.filterwarnings("ignore", "Missing cross-reference")
    path = WORK_DIRECTORY / "categories.root"
    write_toy_nanoaod(path, 100_000, data=False, seed=3)
    chunks = [
        NanoEventsFactory.from_root({str(path): "Events"}, mode="eager", entry_stop=event_count).events()
        for event_count in (100_000, 10_000)
    ]
    mc, data = toy.photons(20_000, 0, seed=1), toy.photons(20_000, 4, seed=2)
    for features in FEATURE_SETS:
        config = {"collection": "Photon", "features": features, "conditions": ["pt", "eta"], "fits": 1, "steps": 100}
        correctors = []
        for overrides in ({}, {"categories": CATEGORIES}):
            model = flowmorph.train(config | overrides, mc=mc, data=data, progress=False)
            correctors.append(flowmorph.FlowCorrector(model, threads=1))
        for events in chunks:
            inclusive, categorised = measure_cpu_seconds(correctors, events)
            print(
                f"{len(features)} features, {len(events):,} events: {1e3 * inclusive:.1f} ms with one model, "
                f"{1e3 * categorised:.1f} ms with four categories, a ratio of {categorised / inclusive:.2f}"
            )


if __name__ == "__main__":
    run_cases(__doc__, {"step": run_step})
