"""The rule that distinguishes real data from simulation, for every entry point.

The first of these that is present decides: the `is_data` argument, the dataset's metadata, per-event flags, and
NanoAOD's generator branches or run number. Nothing is inferred from the absence of a branch, or from the model.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flowmorph.errors import ConfigError, SampleTypeError
from flowmorph.io import lazy, nanoevents
from flowmorph.io.columns import ColumnPath, Columns, list_fields
from flowmorph.io.filesets import get_metadata_is_data
from flowmorph.io.names import Formula, ValueTable, iter_leaf_paths
from flowmorph.runtime.arrays import AnyArray

SELECT_ALL = Formula("1")
SELECT_NONE = Formula("0")
_REMEDY = (
    "Pass --simulation or --data, or is_data=False or is_data=True in Python, or set isData in a fileset's metadata."
)


class _FlagCuts(NamedTuple):
    """The cuts on a flag branch, which `{}` stands for, that select real data and simulation."""

    data: str
    simulation: str


_EVENT_INFO = r"(EventInfo\w*[._:]+)?"  # ATLAS's prefix in TTrees, RNTuples and coffea
_FLAG_CUTS_BY_PATTERN = {
    r"(?i)is_?(real_?)?data": _FlagCuts("{} == 1", "{} == 0"),
    r"(?i)is_?mc": _FlagCuts("{} == 0", "{} == 1"),
    _EVENT_INFO + "mcChannelNumber": _FlagCuts("{} <= 0", "{} > 0"),
    _EVENT_INFO + "eventTypeBitmask": _FlagCuts("{} % 2 == 0", "{} % 2 == 1"),  # bit 0 is IS_SIMULATION
}
GENERATOR_BRANCH = re.compile(
    r"(genWeight|genTtbarId|PSWeight)$|Generator[._]|Pileup[._](nTrueInt|nPU)$|LHE"
    r"|Gen(Part|Jet|MET|Vtx|VisTau|DressedLepton|IsolatedPhoton|Proton)|\w+[._]gen(PartFlav|PartIdx|JetIdx)$"
)
_NANOAOD_BRANCH = re.compile(r"luminosityBlock$|(Electron|FatJet|Jet|Muon|Photon|Tau)_")


@dataclass(frozen=True)
class SampleType:
    """The cuts that separate real data from simulation. Each event must pass exactly one.

    Attributes:
        reason: the source of the cuts. It completes "decided by" in the summary.
        data_cut: selects real data.
        simulation_cut: selects simulation. It has the same operands as `data_cut`.
        required_paths: columns that are read only to verify that they exist.
    """

    reason: str
    data_cut: Formula
    simulation_cut: Formula
    required_paths: tuple[ColumnPath, ...] = ()

    @classmethod
    def from_constant(cls, reason: str, *, is_data: bool) -> SampleType:
        """Return the sample type of events that are all real data, or all simulation."""
        return cls(reason, SELECT_ALL, SELECT_NONE) if is_data else cls(reason, SELECT_NONE, SELECT_ALL)

    @property
    def is_all_data(self) -> bool:
        """Whether all events are real data, whatever their values."""
        return self.data_cut == SELECT_ALL

    @property
    def is_all_simulation(self) -> bool:
        """Whether all events are simulation, whatever their values."""
        return self.simulation_cut == SELECT_ALL

    @property
    def paths(self) -> list[ColumnPath]:
        """The paths of all columns that must be read."""
        return [*(path for _, path in iter_leaf_paths(self.data_cut.operands)), *self.required_paths]

    @property
    def conflict_message(self) -> str:
        """The error message for an event that passes both cuts, or neither."""
        return f"some events are both real data and simulation, or neither, according to {self.reason}. {_REMEDY}"

    def compute_data_mask(self, evaluate_cut: Callable[[Formula], AnyArray]) -> AnyArray:
        """Return the boolean mask of real data.

        Args:
            evaluate_cut: returns the mask of the objects that pass a cut, of shape `(n_objects,)`.

        Raises:
            SampleTypeError: if the mask of simulation is not its complement.
        """
        data_mask = evaluate_cut(self.data_cut)
        if self.data_cut.operands and (data_mask == evaluate_cut(self.simulation_cut)).any():
            raise SampleTypeError(self.conflict_message)
        return data_mask


Detector: TypeAlias = Callable[[Any], SampleType | None]  # takes the events
CMS_SIMULATION = SampleType.from_constant("CMS's generator branches", is_data=False)
_BARE_ARRAYS = SampleType.from_constant("the default for bare arrays", is_data=False)


def validate_is_data(is_data: Any) -> bool | None:
    """Return `is_data` as a bool or None.

    Raises:
        ConfigError: for any value but None, a bool, 0 or 1. The string "false", for example, would be truthy.
    """
    if is_data is not None and not (isinstance(is_data, int | np.integer | np.bool_) and is_data in (0, 1)):
        raise ConfigError(f"is_data must be True, False or None; got {is_data!r}.")
    return None if is_data is None else bool(is_data)


def resolve_sample_type(
    events: Any, is_data: bool | None, metadata: Iterable[Mapping[str, Any]], detect: Detector
) -> SampleType:
    """Return the sample type of `events`, from the first source that gives one.

    Args:
        events: NanoEvents, awkward records, a data frame, or a dict whose keys are branch names.
        is_data: the user's setting.
        metadata: the dataset's metadata, in order of precedence.
        detect: reads the sample type from the branches, if the other arguments do not give it.

    Raises:
        SampleTypeError: if nothing gives the sample type.
    """
    if is_data is not None:
        return SampleType.from_constant("the user", is_data=is_data)
    for metadata_is_data in map(get_metadata_is_data, metadata):
        if metadata_is_data is not None:
            return SampleType.from_constant("the dataset's metadata", is_data=metadata_is_data)
    sample_type = detect(events)
    if sample_type is None:
        raise SampleTypeError(
            "cannot tell real data from simulation: there is no flag such as isData or mcChannelNumber, "
            f"and no NanoAOD generator branch or run number. {_REMEDY}"
        )
    return sample_type


def detect_from_branches(events: Any) -> SampleType | None:
    """Return the sample type that the flags, the generator branches or the run number give, or None."""
    branches = _list_branches(events)
    if flags := _find_flags(branches):
        return _bind_flags(events, flags)
    if generator_branches := list(filter(GENERATOR_BRANCH.match, branches)):
        if not lazy.is_lazy(events):
            return CMS_SIMULATION
        # dask-awkward lists the branches of the first file only. Reading one makes a later file of real data fail.
        generator_branches.sort(key=lambda name: name != "genWeight")
        columns = Columns(lazy.get_typetracer(events))
        paths = filter(None, map(columns.find_branch, generator_branches))
        return replace(CMS_SIMULATION, required_paths=tuple(islice(paths, 1)))
    if "run" in branches and any(map(_NANOAOD_BRANCH.match, branches)):
        reason = "the run number, in a NanoAOD without generator branches"
        return _bind_cuts(events, reason, {"run": "run"}, "run > 1", "run == 1")
    return None


def detect_in_arrays(arrays: Any) -> SampleType | None:
    """Return the sample type for `FlowCorrector.correct`: bare arrays are simulation unless they have a flag."""
    if nanoevents.get_unfiltered_events(arrays) is not None:
        return detect_from_branches(arrays)
    if hasattr(lazy.get_typetracer(arrays), "layout"):  # awkward records, as uproot reads a file
        return detect_from_branches(arrays) or _BARE_ARRAYS
    flags = _find_flags(_list_branches(arrays))
    return _bind_flags(arrays, flags) if flags else _BARE_ARRAYS


def _list_branches(events: Any) -> list[str]:
    """Return the branch names of `events`, and of the NanoEvents from which they were selected."""
    typetracer = lazy.get_typetracer(events)
    unfiltered_events = lazy.get_typetracer(nanoevents.get_unfiltered_events(events))
    branches = nanoevents.list_branch_names(typetracer, list_fields(typetracer))
    if unfiltered_events is not None and unfiltered_events is not typetracer:
        branches |= nanoevents.list_branch_names(unfiltered_events, unfiltered_events.fields)
    return sorted(branches)


def _find_flags(branches: Sequence[str]) -> dict[str, _FlagCuts]:
    flags = {}
    for pattern, cuts in _FLAG_CUTS_BY_PATTERN.items():
        for name in filter(re.compile(pattern).fullmatch, branches):
            flags[name] = cuts
    return flags


def _bind_flags(events: Any, flags: Mapping[str, _FlagCuts]) -> SampleType:
    """Join the flags' cuts with `or`, so that an event on which two flags disagree passes both."""
    variables = {f"flag{index}": name for index, name in enumerate(flags)}
    data_cut = " or ".join(flags[name].data.format(variable) for variable, name in variables.items())
    simulation_cut = " or ".join(flags[name].simulation.format(variable) for variable, name in variables.items())
    reason = f"the {'branch' if len(flags) == 1 else 'branches'} {' and '.join(flags)}"
    return _bind_cuts(events, reason, variables, data_cut, simulation_cut)


def _bind_cuts(
    events: Any, reason: str, variables: Mapping[str, str], data_cut: str, simulation_cut: str
) -> SampleType:
    """Return the sample type with these cuts, whose `variables` are {name in the cuts: branch}.

    A bare collection lacks the branches. It gets a constant sample type, which all its unfiltered events must share.
    """
    columns = Columns(lazy.get_typetracer(events))
    is_collection = not all(map(columns.find_branch, variables.values()))
    if is_collection:
        columns = Columns(nanoevents.get_unfiltered_events(events))
    operands = tuple((variable, columns.require(name)) for variable, name in variables.items())
    sample_type = SampleType(reason, Formula(data_cut, operands), Formula(simulation_cut, operands))
    if not is_collection:
        return sample_type
    flag_columns = {path: lazy.compute_if_lazy(columns[path]) for _, path in iter_leaf_paths(operands)}
    _, first_source = operands[0]
    table = ValueTable(flag_columns.__getitem__, operands, [first_source])
    data_mask = sample_type.compute_data_mask(table.evaluate_cut)
    if data_mask.any() and not data_mask.all():
        raise SampleTypeError(
            f"the events mix real data and simulation according to {reason}, which this collection does not have. "
            "Pass the events instead of the collection."
        )
    return SampleType.from_constant(reason, is_data=bool(data_mask.any()))
