"""Type aliases and constants that all layers share."""

from os import PathLike
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
StrPath: TypeAlias = str | PathLike[str]

# Sample types: the value of the flow's simulation/data input, and the index of each sample in paired arrays.
MC = 0
DATA = 1
UNKNOWN_SAMPLE = -1

# The NanoAOD branches that together identify an event.
EVENT_IDENTIFIERS = ("run", "luminosityBlock", "event")
