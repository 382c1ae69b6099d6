"""Read and extend TTrees, RNTuples and parquet files through one interface."""

from flowmorph.io.ntuples.base import NewBranch, Ntuple
from flowmorph.io.ntuples.factory import open_ntuple, open_ntuples, read_output_metadata

__all__ = ["NewBranch", "Ntuple", "open_ntuple", "open_ntuples", "read_output_metadata"]
