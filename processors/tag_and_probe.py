"""Select Z -> ee probe electrons, and write them as flat ntuples with a config to train on.

    python processors/tag_and_probe.py fileset.json -o probes
    flowmorph train probes/config.yaml -o probes.safetensors

The fileset needs one dataset named `mc` and one named `data`.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import awkward as ak
from coffea.nanoevents import NanoAODSchema
from coffea.processor import FuturesExecutor, Runner

from flowmorph.processors import TrainingNtuples

FEATURES = ["r9", "sieie", "hoe"]
Z_MASS, MASS_WINDOW = 91.19, 10.0  # GeV
TIGHT_ID = 4

CONFIG = f"""mc: {{files: mc/*.root, weight: weight}}
data: {{files: data/*.root}}
features: [{", ".join(FEATURES)}]
conditions: [pt, eta, rho]
"""


def select_probes(events: ak.Array) -> dict[str, ak.Array]:
    electrons = events.Electron[(events.Electron.pt > 20) & (abs(events.Electron.eta) < 2.5)]
    pairs = ak.combinations(electrons, 2)
    # Either electron may be the tag. The probe has no ID cut, which would bias the features.
    tag, probe = (ak.concatenate([pairs[a], pairs[b]], axis=1) for a, b in (("0", "1"), ("1", "0")))
    is_tag_selected = (tag.pt > 30) & (tag.cutBased >= TIGHT_ID) & (tag.charge != probe.charge)
    probes = probe[is_tag_selected & (abs((tag + probe).mass - Z_MASS) < MASS_WINDOW)]
    columns = {name: probes[name] for name in (*FEATURES, "pt", "eta", "phi")}
    rho = events.Rho.fixedGridRhoFastjetAll if "Rho" in events.fields else events.fixedGridRhoFastjetAll
    columns |= {"rho": rho, "event": events.event}
    return columns | ({"weight": events.genWeight} if "genWeight" in events.fields else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fileset", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    if options.output.exists() and any(options.output.iterdir()):
        parser.error(f"{options.output} is not empty, and its rows would be trained on too")

    runner = Runner(FuturesExecutor(workers=options.workers), schema=NanoAODSchema)
    fileset = json.loads(options.fileset.read_bytes())
    print("probes:", runner(fileset, processor_instance=TrainingNtuples(select_probes, options.output)))
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "config.yaml").write_text(CONFIG)
