"""Correct photons with a model trained on probe electrons, recompute an xgboost ID, and fill histograms.

    python processors/photon_id.py fileset.json probes.safetensors photon_id.json -o histograms.root

`photon_id.json` is an xgboost model whose feature names are fields of Photon.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import awkward as ak
import hist
import numpy as np
import uproot
import xgboost
from coffea.nanoevents import NanoAODSchema
from coffea.processor import IterativeExecutor, ProcessorABC, Runner

from flowmorph import FlowCorrector, Summary


class PhotonID(ProcessorABC):
    def __init__(self, model: Path, classifier: Path, rho: str) -> None:
        # With replace=True, code that reads Photon.r9 gets the corrected value, and Photon.r9_orig the old one.
        self.flow = FlowCorrector.from_file(model, collection="Photon", name_map={"rho": rho}, replace=True)
        self.classifier = xgboost.Booster(model_file=classifier)

    def process(self, events: ak.Array) -> dict[str, Any]:
        summary = Summary()
        events = self.flow(events, summary=summary)
        photons = events.Photon[events.Photon.pt > 25]
        weight = events.genWeight if "genWeight" in events.fields else np.ones(len(events))
        weight = np.repeat(np.asarray(weight), ak.num(photons))

        histograms = {}
        for stage, suffix in (("before", "_orig"), ("after", "")):
            names = [name + suffix if name in self.flow.features else name for name in self.classifier.feature_names]
            inputs = np.stack([ak.to_numpy(ak.flatten(photons[name])) for name in names], axis=1)
            score = hist.Hist.new.Regular(50, 0, 1, name="score", label="Photon ID").Weight()
            if len(inputs):
                score.fill(self.classifier.inplace_predict(inputs), weight=weight)
            histograms[f"{events.metadata['dataset']}/id_{stage}"] = score
        return {"histograms": histograms, "summary": summary}

    def postprocess(self, accumulator: Any) -> Any:
        return accumulator


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("fileset", "model", "classifier"):
        parser.add_argument(name, type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--rho", default="Rho_fixedGridRhoFastjetAll", help="the branch with the pile-up density")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists")

    analysis = PhotonID(options.model, options.classifier, options.rho)
    runner = Runner(IterativeExecutor(), schema=NanoAODSchema)
    result = runner(json.loads(options.fileset.read_bytes()), processor_instance=analysis)
    print(result["summary"])
    with uproot.create(options.output) as file:
        file.update(result["histograms"])
