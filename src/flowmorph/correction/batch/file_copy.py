"""Write the corrected copy or friend of one file, and verify it by reading it back."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import awkward as ak

from flowmorph.aliases import EVENT_IDENTIFIERS
from flowmorph.correction.apply.binding import Binding, bind_models
from flowmorph.correction.apply.corrector import FlowCorrector
from flowmorph.correction.apply.dispatch import run_binding
from flowmorph.correction.apply.summary import Counts
from flowmorph.correction.batch.entry_checksums import compute_entry_checksums, group_input_branches
from flowmorph.correction.model.suffixes import ORIGINAL
from flowmorph.errors import ConfigError, FlowmorphError, InputFileError, StorageError, prefix_errors
from flowmorph.io.columns import Columns
from flowmorph.io.ntuples import NewBranch, Ntuple, open_ntuples, read_output_metadata
from flowmorph.io.ntuples.base import BranchAddition, Chunk, convert_read_errors


@dataclass(frozen=True)
class WriteResult:
    """A summary of a written file.

    Attributes:
        entries: the total number of entries in the corrected trees.
        counts: the numbers of corrected and unchanged objects.
        uuid: the UUID of the file.
    """

    entries: int
    counts: Counts
    uuid: str


class _CorrectionStep(NamedTuple):
    corrector: FlowCorrector  # supplies the device and the thread count
    binding: Binding


class _BranchSource(NamedTuple):
    template: str  # the input branch whose shape and storage settings the new branch takes
    title: str


def write_corrected_file(
    source: str,
    trees: Sequence[str],
    target: Path,
    *,
    friend: bool,
    correctors: Sequence[FlowCorrector],
    recipe: Mapping[str, Any],
    check: Callable[[Mapping[str, list[str]]], None],
    is_data: bool | None = None,
    dataset: Mapping[str, Any] | None = None,
) -> WriteResult:
    """Write a corrected copy or friend of `source`, and verify it. If this raises, the caller must discard `target`.

    Args:
        source: the input's path or URL.
        trees: tree names or patterns. Empty selects the default tree.
        target: the local file to write.
        friend: whether to write a friend instead of a full copy.
        correctors: the correctors to apply.
        recipe: items for the output's metadata. They are copied after the call of `check`, which may add to them.
        check: called with `{tree: corrected branch names}` before anything is written, and may raise. The metadata
            stores the same mapping as "branches".
        is_data: the sample type, or None to infer it.
        dataset: the metadata of the input's dataset.

    Returns:
        The entry count, the object counts and the UUID of the output.

    Raises:
        FlowmorphError: if the input cannot be read or corrected, or the output fails verification.
    """
    default_tree = correctors[0].specs[0].model.header.tree
    with open_ntuples(source, trees, default_tree=default_tree) as ntuples:
        corrected_trees = []
        for ntuple in ntuples:
            with prefix_errors(ntuple.name) if len(ntuples) > 1 else nullcontext():
                steps = _bind_correctors(correctors, ntuple, is_data, dataset)
                corrected_trees.append(_CorrectedTree(ntuple, steps, friend=friend))
        branches_by_tree = {tree.ntuple.name: list(tree.corrected_branches) for tree in corrected_trees}
        check(branches_by_tree)

        metadata = {
            **recipe,
            "uuid": str(uuid4()),
            "entries": sum(ntuple.entries for ntuple in ntuples if ntuple.branches),
            "branches": branches_by_tree,
            "counts": vars(Counts()),
        }
        if friend:
            metadata["checksums"] = {tree.ntuple.friend_name: tree.checksum_groups for tree in corrected_trees}

        def iter_chunks_and_add_counts(tree: _CorrectedTree) -> Iterator[Chunk]:
            yield from tree.iter_chunks()
            # Every writer serialises the metadata after the last chunk, so it includes this update.
            metadata["counts"] = vars(Counts(**metadata["counts"]) + tree.counts)

        additions = [
            BranchAddition(tree.ntuple, tree.new_branches, iter_chunks_and_add_counts(tree)) for tree in corrected_trees
        ]
        write_file = ntuples[0].write_friend if friend else ntuples[0].write_copy
        # A writer parses records that no reader needs, so it can be the first to detect a damaged input.
        with convert_read_errors("cannot be copied, and may be damaged", OSError):
            write_file(target, additions, metadata)
        try:
            _verify_output(str(target), corrected_trees, metadata["uuid"], friend=friend)
        except FlowmorphError as error:
            raise StorageError(f"its corrected copy failed the check and was discarded: {error}") from error
    return WriteResult(metadata["entries"], Counts(**metadata["counts"]), metadata["uuid"])


def _bind_correctors(
    correctors: Sequence[FlowCorrector], ntuple: Ntuple, is_data: bool | None, dataset: Mapping[str, Any] | None
) -> list[_CorrectionStep]:
    """Bind the models of all `correctors` to the branches of `ntuple`. A tree without branches has no steps."""
    if not ntuple.branches:
        return []
    specs = [spec for corrector in correctors for spec in corrector.specs]
    corrector_by_spec = {spec: corrector for corrector in correctors for spec in corrector.specs}
    bindings = bind_models(specs, dict.fromkeys(ntuple.branches), is_data=is_data, dataset=dataset)
    return [_CorrectionStep(corrector_by_spec[binding.members[0].spec], binding) for binding in bindings]


def _name_corrected_branches(ntuple: Ntuple, bindings: Sequence[Binding]) -> dict[str, _BranchSource]:
    """Return the source of each corrected branch, by its name. Raise if a name is already in use."""
    existing_names = set(ntuple.branches)
    sources: dict[str, _BranchSource] = {}
    for binding in bindings:
        digests = " ".join(dict.fromkeys(member.spec.model.digest[:12] for member in binding.members))
        for suffix, (branch,) in product(binding.suffixes, binding.originals):
            name = ntuple.get_corrected_name(branch, suffix)
            conflicts = {name, branch + suffix, branch + ORIGINAL} & existing_names
            if conflicts:
                raise InputFileError(f"{branch} has been corrected already: {min(conflicts)} exists.")
            if name in sources:
                raise ConfigError(f"two models correct {branch}.")
            sources[name] = _BranchSource(branch, f"{branch}, corrected by flowmorph model {digests}")
    return sources


class _CorrectedTree:
    """Computes the new branches of one ntuple.

    Attributes:
        ntuple: the input.
        corrected_branches: the source of each corrected branch, by its name.
        checksum_groups: the input branches that each checksum branch of a friend covers.
        new_branches: all branches to write. Those of a friend include checksums and event identifiers.
        counts: the object counts of the chunks that `iter_chunks` has yielded.
        checksums: the CRCs of those chunks.
    """

    def __init__(self, ntuple: Ntuple, steps: Sequence[_CorrectionStep], *, friend: bool) -> None:
        bindings = [step.binding for step in steps]
        self.ntuple = ntuple
        self.counts = Counts()
        self.checksums = _BranchChecksums()
        self.corrected_branches = _name_corrected_branches(ntuple, bindings)
        self.checksum_groups = group_input_branches(bindings) if friend else {}
        self._steps = steps
        self._identifiers = [name for name in EVENT_IDENTIFIERS if name in ntuple.branches] if friend else []
        self._input_branches = [path[0] for binding in bindings for path in binding.paths] + self._identifiers

        sources = {name: _BranchSource(name, name) for name in self._identifiers}
        sources |= self.corrected_branches
        sources |= {name: _BranchSource(branches[0], name) for name, branches in self.checksum_groups.items()}
        empty_chunk = self._correct_chunk(ntuple.read(self._input_branches, 0, 0))  # determines the output types
        self.new_branches = [
            NewBranch(name, sources[name].template, sources[name].title, values) for name, values in empty_chunk.items()
        ]

    def iter_chunks(self) -> Iterator[Chunk]:
        """Yield the values of the new branches for each chunk of entries."""
        for chunk in map(self._correct_chunk, self.ntuple.chunks(self._input_branches)):
            self.checksums.add_chunk(chunk)
            yield chunk

    def _correct_chunk(self, inputs: Chunk) -> Chunk:
        outputs: Chunk = {}
        for corrector, binding in self._steps:
            results, counts = run_binding(binding, Columns(inputs).__getitem__, corrector.device, corrector.threads)
            self.counts += counts
            for ((branch,), suffix), values in results.items():
                outputs[self.ntuple.get_corrected_name(branch, suffix)] = values
        for name, branches in self.checksum_groups.items():
            outputs[name] = ak.Array(compute_entry_checksums([inputs[branch] for branch in branches]))
        return outputs | {name: inputs[name] for name in self._identifiers}


def _verify_output(location: str, trees: Sequence[_CorrectedTree], uuid: str, *, friend: bool) -> None:
    """Raise unless the file has the expected UUID, entry counts and branches, and the values that were computed."""
    metadata = read_output_metadata(location) or {}
    if metadata.get("uuid") != uuid:
        raise StorageError("its flowmorph metadata cannot be read.")
    if friend:
        trees = [tree for tree in trees if tree.new_branches]  # a friend omits trees without branches
    if not trees:
        return

    input_ntuples = [tree.ntuple for tree in trees]
    tree_names = [ntuple.friend_name if friend else ntuple.name for ntuple in input_ntuples]
    with open_ntuples(location, tree_names, friends=False) as output_ntuples:
        if not friend:
            input_ntuples[0].check_copy(output_ntuples, input_ntuples)
        for tree, output in zip(trees, output_ntuples, strict=True):
            names = [branch.name for branch in tree.new_branches]
            if names and output.entries != tree.ntuple.entries:
                raise StorageError(f"{output.name!r} has {output.entries:,} entries, not {tree.ntuple.entries:,}.")
            missing_names = sorted(set(names) - set(output.branches))
            if missing_names:
                raise StorageError(f"{output.name!r} lacks the branches {missing_names}.")
            checksums = _BranchChecksums()
            for chunk in output.chunks(names):
                checksums.add_chunk(chunk)
            if checksums != tree.checksums:
                raise StorageError(f"the values read from {output.name!r} differ from those that were written.")


@dataclass
class _BranchChecksums:
    """Running CRC-32s of each branch's values and list lengths, which do not depend on the chunk boundaries."""

    # The key is (branch name, axis). Axis 0 stands for the values, and axis >= 1 for the list lengths along it.
    crcs: dict[tuple[str, int], int] = field(default_factory=dict)

    def add_chunk(self, chunk: Chunk) -> None:
        for name, values in chunk.items():
            for axis in range(values.ndim):
                array = values if axis == 0 else ak.num(values, axis=axis)
                content = ak.to_numpy(ak.flatten(array, axis=None)).tobytes()
                self.crcs[name, axis] = zlib.crc32(content, self.crcs.get((name, axis), 0))
