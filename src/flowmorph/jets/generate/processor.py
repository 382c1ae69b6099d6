"""`GeneratedJets`: the coffea processor that generates constituents for the jets of a collection."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import awkward as ak
import vector
from coffea.processor import ProcessorABC

from flowmorph.aliases import EVENT_IDENTIFIERS, StrPath
from flowmorph.io.chunk_files import write_chunk
from flowmorph.io.flat import FlatColumns
from flowmorph.io.nanoevents import get_dataset_name
from flowmorph.jets.data.momenta import JET_FIELDS
from flowmorph.jets.generate.generator import JetGenerator
from flowmorph.jets.generate.nested import get_constituent_arguments
from flowmorph.runtime.devices import resolve_device


class GeneratedJets(ProcessorABC):  # type: ignore[misc]
    """Generate constituents for each jet of a collection, at that jet's pT, eta and phi.

    The processor holds only plain data, so every executor can pickle it. Its output maps each dataset to a dict:

    - "generated": the number of generated jets.
    - "outside_pt_range": the number of jets that got None, because they are outside the model's ranges or classes.
    - "on_gpu": the number of jets that were generated on a GPU.
    - "constituents": a dict from (file name, first entry) to the result of `JetGenerator.for_events` for that chunk.

    Args:
        generator: the jet generator.
        collection: the name of the jet collection.
        label, label_map, mass, seed: as in `JetGenerator.for_events`.
        folder: an output directory. If it is set, "constituents" stays empty, and each generated jet is written as
            one entry of `folder/<dataset>/<chunk>.root`.
    """

    def __init__(
        self,
        generator: JetGenerator,
        collection: str = "FatJet",
        *,
        label: str | None = None,
        label_map: Mapping[int, str] | None = None,
        mass: str | float | None = None,
        seed: int = 0,
        folder: StrPath | None = None,
    ) -> None:
        self.generator = generator
        self.collection = collection
        self.label = label
        self.label_map = label_map
        self.mass = mass
        self.seed = seed
        self.folder = None if folder is None else Path(folder).absolute()

    def process(self, events: ak.Array) -> dict[str, Any]:
        """Generate the constituents for one chunk of events, and return the output that the class describes."""
        metadata = events.metadata
        arguments = get_constituent_arguments(
            events, self.collection, self.generator.labels, self.label, self.label_map, self.mass
        )
        constituents = self.generator.constituents(**arguments, seed=self.seed)
        is_generated = ~ak.is_none(constituents, axis=1)
        generated_count = int(ak.sum(is_generated))
        chunks = {}
        if self.folder is None:
            chunks[metadata["filename"], metadata["entrystart"]] = constituents
        elif generated_count:
            branches = _make_jet_branches(events, arguments, is_generated)
            branches["Constituent"] = ak.without_parameters(ak.flatten(ak.drop_none(constituents)))
            write_chunk(self.folder, metadata, branches)
        output = {
            "generated": generated_count,
            "outside_pt_range": int(ak.sum(~is_generated)),
            "on_gpu": generated_count if resolve_device(self.generator.device).is_gpu else 0,
            "constituents": chunks,
        }
        return {get_dataset_name(events): output}

    def postprocess(self, accumulator: Any) -> Any:
        """Register vector's behaviours in the client process, as on the workers, and return `accumulator`."""
        vector.register_awkward()
        return accumulator


def _make_jet_branches(events: ak.Array, arguments: Mapping[str, Any], is_generated: ak.Array) -> dict[str, Any]:
    """Return flat branches with the kinematics, the index and the event identifiers of each generated jet."""
    columns = {}
    for name in JET_FIELDS:
        if arguments[name] is not None:
            values, _ = ak.broadcast_arrays(arguments[name], is_generated)
            columns[f"Jet_{name}"] = values[is_generated]
    columns["Jet_index"] = ak.local_index(is_generated)[is_generated]
    columns |= {name: events[name] for name in EVENT_IDENTIFIERS if name in events.fields}
    return dict(FlatColumns(columns, ["Jet_pt"]).columns)
