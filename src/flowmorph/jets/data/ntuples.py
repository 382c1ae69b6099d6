"""Read jets from ROOT and parquet files: from lists of constituents, or through NanoAOD's association tables."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import awkward as ak
import numpy as np

from flowmorph.aliases import Array
from flowmorph.errors import ConfigError, InputFileError, MissingColumnError, format_suggestions
from flowmorph.io.ntuples import Ntuple
from flowmorph.jets.data.momenta import CARTESIAN_FIELDS, JET_FIELDS, POLAR_FIELDS, RELATIVE_FIELDS, from_constituents
from flowmorph.jets.data.sample import Jets

# The candidate collections of PFNano and of NanoAOD, and the field of an association table that indexes each.
_CANDIDATE_INDEX_FIELDS = {"PFCands": "pFCandsIdx", "PFCand": "pfCandIdx"}


class _AssociationTable(NamedTuple):
    """A collection, such as `FatJetPFCands`, whose rows link a jet to a particle-flow candidate."""

    jet_collection: str
    candidate_collection: str

    @property
    def name(self) -> str:
        return self.jet_collection + self.candidate_collection

    @property
    def index_fields(self) -> tuple[str, str]:
        return "jetIdx", _CANDIDATE_INDEX_FIELDS[self.candidate_collection]


def read_ntuple(ntuple: Ntuple, chunks: Sequence[slice], slot_count: int, collection: str | None) -> Iterator[Jets]:
    """Yield the jets in each chunk of entries.

    Args:
        ntuple: the open file.
        chunks: the ranges of entries to read.
        slot_count: the maximum number of leading particles to keep in each jet.
        collection: the branch prefix of the constituents, or an association table or its jet collection. It may be
            None if the file has only one.

    Raises:
        ConfigError: if `collection` holds the candidates of whole events.
        MissingColumnError: if `collection` does not identify constituents in the file.
    """
    coordinate_fields = _find_momentum_collections(ntuple.branches)
    dimensions = _read_dimensions(ntuple, coordinate_fields)
    jagged_collections = [name for name, ndim in dimensions.items() if ndim > 1]
    tables = _find_association_tables(jagged_collections, set(ntuple.branches))
    choices = list(tables or jagged_collections)
    if collection is None and len(choices) == 1:
        collection = choices[0]

    for table in tables.values():
        if collection in (table.name, table.jet_collection):
            yield from _read_associated_jets(ntuple, table, chunks, slot_count)
            return
        if collection == table.candidate_collection:
            raise ConfigError(
                f"collection={collection!r} holds whole events. Pass an association table: {' or '.join(tables)}."
            )
    if collection is None or collection not in jagged_collections:
        hint = format_suggestions(collection or "", choices) or " The file has none."
        raise MissingColumnError(
            "collection must name the constituents: an association table, or the prefix of jagged branches that end "
            f"in _pt, _eta and _phi, or in _px, _py and _pz; got {collection!r}.{hint}"
        )

    jet_collections = [
        name
        for name in ("Jet", "jet")
        if dimensions.get(name) == dimensions[collection] - 1 and coordinate_fields[name] == POLAR_FIELDS
    ]
    for chunk in chunks:
        constituents = ak.zip(_read_fields(ntuple, collection, (*coordinate_fields[collection], "pdgId"), chunk))
        jet_columns = []
        if jet_collections:
            jet_columns = list(_read_fields(ntuple, jet_collections[0], JET_FIELDS, chunk).values())
        yield from_constituents(constituents, jet_columns, slot_count=slot_count, first_index=chunk.start)


def _find_momentum_collections(branches: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Map each branch prefix with a complete coordinate system to its fields. Later systems take precedence."""
    branch_set = set(branches)
    coordinate_fields: dict[str, tuple[str, ...]] = {}
    for fields in (CARTESIAN_FIELDS, POLAR_FIELDS, *RELATIVE_FIELDS):
        for branch in branches:
            prefix = branch.removesuffix(f"_{fields[0]}")
            if branch_set.issuperset(f"{prefix}_{field}" for field in fields):
                coordinate_fields[prefix] = fields
    return coordinate_fields


def _find_association_tables(collections: Collection[str], branches: set[str]) -> dict[str, _AssociationTable]:
    tables = {}
    for jet_collection in collections:
        for candidate_collection in _CANDIDATE_INDEX_FIELDS:
            table = _AssociationTable(jet_collection, candidate_collection)
            index_branches = [f"{table.name}_{field}" for field in table.index_fields]
            if candidate_collection in collections and branches.issuperset(index_branches):
                tables[table.name] = table
    return tables


def _read_dimensions(ntuple: Ntuple, coordinate_fields: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Return the number of array dimensions of each collection, from the first entry of one of its branches."""
    if not coordinate_fields:
        return {}
    branches = {collection: f"{collection}_{fields[0]}" for collection, fields in coordinate_fields.items()}
    first_entry = ntuple.read(list(branches.values()), 0, 1)
    return {collection: first_entry[branch].ndim for collection, branch in branches.items()}


def _read_fields(ntuple: Ntuple, collection: str, fields: Sequence[str], chunk: slice) -> dict[str, ak.Array]:
    """Read those of `fields` that `collection` has."""
    branches = {field: f"{collection}_{field}" for field in fields if f"{collection}_{field}" in ntuple.branches}
    arrays = ntuple.read(branches.values(), chunk.start, chunk.stop) if branches else {}
    return {field: arrays[branch] for field, branch in branches.items()}


def _read_associated_jets(
    ntuple: Ntuple, table: _AssociationTable, chunks: Sequence[slice], slot_count: int
) -> Iterator[Jets]:
    """Yield the jets that have constituents. The pT of each candidate is multiplied by any PUPPI weight."""
    jet_count = 0
    for chunk in chunks:
        # These arrays have the type `n_events * var`.
        jet_fields = _read_fields(ntuple, table.jet_collection, JET_FIELDS, chunk)
        jet_index, candidate_index = _read_fields(ntuple, table.name, table.index_fields, chunk).values()
        candidates = _read_fields(ntuple, table.candidate_collection, (*POLAR_FIELDS, "pdgId", "puppiWeight"), chunk)

        is_linked = (jet_index >= 0) & (candidate_index >= 0)
        flat_jet_index = _flatten_index(jet_index[is_linked], jet_fields["pt"])
        flat_candidate_index = _flatten_index(candidate_index[is_linked], candidates["pt"])
        order = np.argsort(flat_jet_index, kind="stable")
        fields = {
            name: ak.to_numpy(ak.flatten(values))[flat_candidate_index[order]] for name, values in candidates.items()
        }
        fields["pt"] = fields["pt"] * fields.pop("puppiWeight", 1)
        has_pt = fields["pt"] != 0
        nonempty_jets, counts = np.unique(flat_jet_index[order][has_pt], return_counts=True)
        constituents = ak.unflatten(ak.zip({name: values[has_pt] for name, values in fields.items()}), counts)
        jet_columns = [ak.flatten(values)[nonempty_jets] for values in jet_fields.values()]
        jets = from_constituents(constituents, jet_columns, slot_count=slot_count, first_index=jet_count)
        jet_count += len(jets)
        yield jets


def _flatten_index(local_index: ak.Array, objects: ak.Array) -> Array:
    """Convert indices into each event's `objects` to indices into the flattened `objects`."""
    counts = ak.to_numpy(ak.num(objects))
    if ak.any(local_index >= counts):
        raise InputFileError("the association table points past the end of an event's jets or candidates.")
    flat_index: Array = ak.to_numpy(ak.flatten(local_index + (np.cumsum(counts) - counts)))
    return flat_index
