"""Train on files in the layout of ATLAS's PHYSLITE, and correct them both in coffea and with `apply`."""

import tempfile
from pathlib import Path

import awkward as ak
import numpy as np
import uproot
from coffea.nanoevents import NanoEventsFactory, PHYSLITESchema

import flowmorph

rng = np.random.default_rng(1)


def write_toy_file(path, *, is_data, event_count=8000):
    """Write toy electrons. Energies are in MeV, and the isolation is higher in data."""
    electron_counts = rng.integers(0, 3, event_count)
    total_count = electron_counts.sum()
    pt = 20e3 + rng.exponential(25e3, total_count)
    eta = rng.uniform(-2.47, 2.47, total_count)
    isolation_shift = 300 * abs(eta) if is_data else 0
    electrons = {
        "pt": pt,
        "eta": eta,
        "phi": rng.uniform(-np.pi, np.pi, total_count),
        "m": np.full(total_count, 0.511),
        "topoetcone20": rng.normal(0.01 * pt + isolation_shift, 800),
    }
    branches = {
        f"AnalysisElectronsAuxDyn.{name}": ak.unflatten(values.astype("f4"), electron_counts)
        for name, values in electrons.items()
    }
    branches["EventInfoAuxDyn.eventNumber"] = np.arange(event_count)
    branches["EventInfoAuxDyn.mcChannelNumber"] = np.full(event_count, 0 if is_data else 700320)
    if not is_data:
        branches["EventInfoAuxDyn.mcEventWeights"] = ak.from_regular(rng.normal(1, 0.1, (event_count, 3)).astype("f4"))
    with uproot.recreate(path) as file:
        file.mktree("CollectionTree", {name: ak.type(values).content for name, values in branches.items()})
        file["CollectionTree"].extend(branches)
    return path


def read_events(path):
    # uproot adds counter branches to the toy file, which a real file does not have.
    options = {"filter_name": "/[^n].*/"}
    factory = NanoEventsFactory.from_root(
        {path: "CollectionTree"}, schemaclass=PHYSLITESchema, iteritems_options=options
    )
    return factory.events()


with tempfile.TemporaryDirectory() as directory:
    mc_path = write_toy_file(Path(directory, "mc.root"), is_data=False)
    data_path = write_toy_file(Path(directory, "data.root"), is_data=True)
    name_map = {"event": "eventNumber"}  # the event number seeds the random numbers
    config = {
        "mc": {"files": mc_path, "weight": "mcEventWeights[0]", "name_map": name_map},
        "data": {"files": data_path, "name_map": name_map},
        "tree": "CollectionTree",
        "collection": "Electrons",
        "features": ["topoetcone20"],
        "conditions": ["log(pt)", "abs(eta)"],
        "fits": 1,  # this and `steps` shorten the example's training
        "steps": 300,
    }
    flow = flowmorph.FlowCorrector(flowmorph.train(config))

    simulated = flow(read_events(mc_path)).Electrons
    data = flow(read_events(data_path)).Electrons
    (output,) = flowmorph.apply(flow, mc_path, Path(directory, "corrected")).outputs
    with uproot.open(output) as file:
        written = file["CollectionTree"]["AnalysisElectronsAuxDyn.topoetcone20_corr"].array()

    print("coffea and the corrected file agree:", ak.all(written == simulated.topoetcone20_corr))
    for name, values in (
        ("simulation", simulated.topoetcone20),
        ("corrected", written),
        ("data", data.topoetcone20_corr),
    ):
        print(f"{name:>10}: mean isolation in MeV {ak.mean(values):.0f}")
