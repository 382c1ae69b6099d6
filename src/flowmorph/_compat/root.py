"""The private API of ROOT's RDataFrame.

RDataFrame has no public way to tell a TTree source from an RNTuple source, or to define a column that
`GetColumnNames` and `Snapshot` omit.
"""

from __future__ import annotations

from importlib import import_module
from itertools import count
from typing import Any

_hidden_column_indices = count()


def make_hidden_column_name() -> str:
    """Return a new name of the form `rdf*_`, which RDataFrame treats as internal and neither lists nor writes."""
    return f"rdfflowmorph{next(_hidden_column_indices)}_"


def has_ttree_source(frame: Any) -> bool:
    """Return whether the RDataFrame node `frame` reads a TTree or a TChain."""
    root = import_module("ROOT")
    return bool(root.Internal.RDF.GetDataSourceLabel(root.RDF.AsRNode(frame)) == "TTreeDS")
