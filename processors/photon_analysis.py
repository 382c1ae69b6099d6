"""Photon ID histograms with barrel and endcap models for each era, and variations of the pT scale and the correction.

    python processors/photon_analysis.py fileset.json 'photons_{era}.safetensors' -o histograms.root

Each dataset's metadata needs an `era`. docs/recipes.md has the config of the models.
"""

from __future__ import annotations

import argparse
import json
from importlib import import_module
from pathlib import Path
from typing import Any

import awkward as ak
import hist
import uproot
from coffea.nanoevents import NanoAODSchema
from coffea.processor import IterativeExecutor, ProcessorABC, Runner

from flowmorph import FlowCorrector, Summary


def vary_pt_scale(pt: ak.Array) -> ak.Array:
    return ak.concatenate([pt[:, None] * 1.02, pt[:, None] * 0.98], axis=1)


class PhotonAnalysis(ProcessorABC):
    """Accepts virtual, eager and dask-awkward events."""

    def __init__(self, models: str | Path) -> None:
        self.flow = FlowCorrector.from_file(models, replace=True, systematic="showers")

    def process(self, events: ak.Array) -> dict[str, Any]:
        photons = events.Photon
        photons.add_systematic("scale", "UpDownSystematic", "pt", vary_pt_scale)
        summary = Summary()
        events = self.flow(ak.with_field(events, photons, "Photon"), summary=summary)

        variations = {"nominal": events.Photon}
        for name in ("scale", "showers"):
            variations |= {f"{name}_{side}": events.Photon.systematics[name][side] for side in ("up", "down")}
        histogram_class = hist.Hist if isinstance(events, ak.Array) else import_module("hist.dask").Hist
        histograms = {}
        for name, varied in variations.items():
            r9 = varied.r9[(varied.pt > 30) & (varied.hoe < 0.03)]
            weight = ak.ones_like(r9) * (events.genWeight if "genWeight" in events.fields else 1)
            histogram = histogram_class(hist.axis.Regular(40, 0.3, 1.1, name="r9"), storage=hist.storage.Weight())
            histogram.fill(ak.flatten(r9), weight=ak.flatten(weight))
            histograms[f"{events.metadata['dataset']}/r9_{name}"] = histogram
        return {"histograms": histograms, "summary": summary}

    def postprocess(self, accumulator: Any) -> Any:
        return accumulator


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fileset", type=Path)
    parser.add_argument("models")
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists")

    runner = Runner(IterativeExecutor(), schema=NanoAODSchema)
    result = runner(json.loads(options.fileset.read_bytes()), processor_instance=PhotonAnalysis(options.models))
    print(result["summary"])
    with uproot.create(options.output) as file:
        file.update(result["histograms"])
