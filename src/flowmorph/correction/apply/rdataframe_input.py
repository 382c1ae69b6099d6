"""Determine the column names and the sample type of an RDataFrame, which lists the columns of its first file only."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

from flowmorph._compat.root import has_ttree_source, make_hidden_column_name
from flowmorph.correction.apply.sample_type import (
    CMS_SIMULATION,
    GENERATOR_BRANCH,
    SELECT_NONE,
    SampleType,
    detect_from_branches,
)
from flowmorph.io.columns import make_ambiguity_error
from flowmorph.io.names import Formula

# Floating-point generator branches, in order of preference. The one that analyses read themselves comes last.
_PRESENCE_BRANCHES = ("Generator_weight", "Pileup_nTrueInt", "genWeight")


class FrameInput:
    """The input frame of `FlowCorrector.define`.

    Attributes:
        frame: the RDataFrame node. `detect_sample_type` may replace it with a node that has further hidden columns.
        names: an ordered set of the column names. As in `apply`, it includes the short names of friends' branches
            and of split objects' members.
    """

    def __init__(self, frame: Any) -> None:
        self.frame = frame
        self._defined_names = set(map(str, frame.GetDefinedColumnNames()))
        self._sample_type: SampleType | None = None
        self._full_names: dict[str, list[str]] = {}
        self.names: dict[str, None] = dict.fromkeys(map(str, frame.GetColumnNames()))
        top_level_fields = set(map(str, frame.GetDatasetTopLevelFieldNames()))
        top_level_names = self._defined_names | (top_level_fields & self.names.keys())
        for name in list(self.names):
            prefix, _, short_name = name.partition(".")
            is_top_level = not top_level_names.isdisjoint({name, f"{prefix}.", short_name})
            if short_name and not is_top_level and frame.HasColumn(short_name):
                self._full_names.setdefault(short_name, []).append(name)
                self.names[short_name] = None

    def raise_if_ambiguous(self, names: Iterable[str]) -> None:
        """Raise if one of `names` is the short name of several columns, of which ROOT would read the first."""
        for name in names:
            if len(self._full_names.get(name, ())) > 1:
                raise make_ambiguity_error(name, self._full_names[name])

    def detect_sample_type(self, names: Iterable[str]) -> SampleType | None:
        """Return the sample type that the columns `names` give. A user-defined generator column is ignored."""
        if self._sample_type is None:
            placeholders = set(filter(GENERATOR_BRANCH.match, self._defined_names))
            branches = dict.fromkeys(name for name in names if name not in placeholders)
            self._sample_type = detect_from_branches(branches)
            if self._sample_type is CMS_SIMULATION and self.frame.GetNFiles() > 1:
                self._sample_type = self._detect_in_chain(list(filter(GENERATOR_BRANCH.match, branches)))
        return self._sample_type

    def _detect_in_chain(self, generator_branches: list[str]) -> SampleType | None:
        """Decide for each event, since a later file may lack the generator branches of the first."""
        has_run = "run" in self.names
        run_operands = (("run", ("run",)),) if has_run else ()
        presence_column = self._define_presence(generator_branches)
        if presence_column is None:
            if not has_run:
                return None
            # No event passes the data cut, so any run number but 1 raises an error.
            reason = "the run number, which must be 1 in a frame of several files that begins with simulation"
            return SampleType(reason, Formula("run < 0", run_operands), Formula("run == 1", run_operands))
        operands = (("generated", (presence_column,)), *run_operands)
        data_cut = "not generated and run > 1" if has_run else SELECT_NONE.text
        simulation_cut = "generated or run == 1" if has_run else "generated"
        reason = "each file's generator branches and run number"
        return SampleType(reason, Formula(data_cut, operands), Formula(simulation_cut, operands))

    def _define_presence(self, generator_branches: list[str]) -> str | None:
        """Define a column that is true where the event's file has a generator branch, and return its name.

        The result is None without a TTree and a floating-point branch: ROOT 6.40 aborts if an RNTuple lacks a field
        that is read.
        """
        if not has_ttree_source(self.frame):
            return None
        for branch in _PRESENCE_BRANCHES:
            if branch not in generator_branches:
                continue
            type_name = "float"  # as in NanoAOD. After an event loop, ROOT has the types of the last file only.
            with suppress(import_module("ROOT").std.runtime_error):
                type_name = str(self.frame.GetColumnType(branch))
            presence_column = make_hidden_column_name()
            frame = self.frame.DefaultValueFor[type_name](branch, float("nan"))
            frame = frame.Define(presence_column, f"!std::isnan({branch})")
            # The default must not reach the analysis, so the branch raises where it is missing, as it did before.
            # RDataFrame substitutes column names inside string literals too, so the name is split over two.
            message = f'"flowmorph: a file lacks {branch[0]}" "{branch[1:]}. Call DefaultValueFor before define."'
            expression = f"if (!{presence_column}) throw std::runtime_error({message}); return {branch};"
            self.frame = frame.Redefine(branch, expression)
            return presence_column
        return None
