"""Correct the fields of one binding: dispatch each object to the model that selects it, and merge the results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import combinations
from operator import or_
from typing import Any, TypeAlias

import awkward as ak
import numpy as np

from flowmorph.correction.apply.binding import Binding
from flowmorph.correction.apply.block_executor import BlockExecutor
from flowmorph.correction.apply.summary import COUNT_NAMES, Counts, warn_if_unsupported
from flowmorph.correction.apply.tensors import TensorTable, are_tensors_on_device
from flowmorph.correction.model.suffixes import CORRECTED
from flowmorph.errors import ConfigError, FlowmorphError, MissingColumnError
from flowmorph.io import lazy
from flowmorph.io.columns import ColumnPath
from flowmorph.io.names import ColumnReader, ValueTable, get_unit_factor
from flowmorph.runtime.arrays import AnyArray, get_array_namespace, is_tensor
from flowmorph.runtime.devices import resolve_device, run_on_device
from flowmorph.runtime.host import Device

Results: TypeAlias = dict[tuple[ColumnPath, str], Any]  # {(a feature's field, suffix): corrected values}
_Table: TypeAlias = ValueTable | TensorTable

_COUNTS_PATH: ColumnPath = ()  # the path of the counts among a partition's results; no field has it


def run_binding(
    binding: Binding, read_column: ColumnReader, device: str, threads: int | None
) -> tuple[Results, Counts]:
    """Compute the corrected values of all fields and variants of `binding`.

    Args:
        binding: the models and their columns.
        read_column: returns the column at a path.
        device: "auto", "cpu" or "cuda".
        threads: the maximum number of threads, or None for the default.

    Returns:
        The results, each with the list structure of its field, and the object counts of the nominal variant. Both
        are lazy if the columns are.

    Raises:
        ConfigError: if two models select the same object.
        MissingColumnError: if the events contain simulation and lack an input.
        SampleTypeError: if the flags of an event are contradictory or invalid.
        FlowmorphError: if a previous step has already corrected a selected object.
    """
    columns = {path: read_column(path) for path in binding.paths}
    if not any(map(lazy.is_lazy, columns.values())):
        return _correct_columns(binding, columns, device, threads)
    results = lazy.map_columns(partial(_correct_partition, binding, device, threads), columns)
    counts = {name: ak.sum(results.pop((_COUNTS_PATH, name))) for name in COUNT_NAMES}
    by_feature = {
        name: ak.sum(results.pop((_COUNTS_PATH, f"unchanged {name}"))) for name in _get_feature_names(binding)
    }
    return results, Counts(**counts, unchanged_by_feature=by_feature, evidence=(binding.sample_type.reason,))


def _correct_partition(
    binding: Binding, device: str, threads: int | None, columns: Mapping[ColumnPath, Any]
) -> Results:
    """Correct one dask partition. Each count becomes a column, with its value in the first entry and 0 in the rest."""
    entry_count = len(next(iter(columns.values())))
    # The client calls this without entries to get the output types, and may have no GPU.
    results, counts = _correct_columns(binding, columns, device if entry_count else "cpu", threads)
    values = {name: getattr(counts, name) for name in COUNT_NAMES}
    for name in _get_feature_names(binding):
        values[f"unchanged {name}"] = counts.unchanged_by_feature.get(name, 0)
    is_first_entry = np.arange(entry_count) == 0
    return results | {(_COUNTS_PATH, name): np.where(is_first_entry, value, 0) for name, value in values.items()}


def _get_feature_names(binding: Binding) -> list[str]:
    return sorted({name for member in binding.members for name in member.fields})


def _correct_columns(
    binding: Binding, columns: Mapping[ColumnPath, Any], device_name: str, threads: int | None
) -> tuple[Results, Counts]:
    """Flatten in-memory `columns`, correct them, and restore their list structure."""
    # The CPU cannot read tensors that are on a GPU, so it is no fallback for them.
    if device_name == "auto" and any(is_tensor(column) and column.is_cuda for column in columns.values()):
        device_name = "cuda"
    device = resolve_device(device_name)
    originals = binding.originals
    table: _Table
    if are_tensors_on_device(device, columns.values()):
        table = TensorTable(columns, device)
    else:
        table = ValueTable(columns.__getitem__, binding.sources, originals.values())

    data_mask = binding.sample_type.compute_data_mask(table.evaluate_cut)
    selection_masks = _compute_selection_masks(binding, table, data_mask)
    results, counts = run_on_device(device_name, partial(_run_models, binding, table, selection_masks, threads))
    is_data_or_selected = reduce(or_, selection_masks, data_mask)
    counts += Counts(
        real_data=int(data_mask.sum()),
        not_selected=int((~is_data_or_selected).sum()),
        non_finite=table.incomplete,
        evidence=(binding.sample_type.reason,),
    )
    restored = {(path, suffix): table.restore(originals[path], values) for (path, suffix), values in results.items()}
    return restored, counts


def _compute_selection_masks(binding: Binding, table: _Table, data_mask: AnyArray) -> list[AnyArray]:
    """Return, for each model, the mask of the simulated objects that pass its cut."""
    if data_mask.all():  # real data may lack the columns of the cuts
        return [~data_mask] * len(binding.members)
    for member in binding.members:
        if member.missing_input_message:
            raise MissingColumnError(member.missing_input_message)
    selection_masks = [table.evaluate_cut(member.cut) & ~data_mask for member in binding.members]
    _raise_if_overlapping(binding, selection_masks)
    if binding.previous_results and binding.check_previous_results:
        _raise_if_already_corrected(binding, table, selection_masks)
    return selection_masks


def _raise_if_overlapping(binding: Binding, selection_masks: Sequence[AnyArray]) -> None:
    selections = zip(binding.members, selection_masks, strict=True)
    for (first, first_mask), (second, second_mask) in combinations(selections, 2):
        overlap = first_mask & second_mask
        if overlap.any() and set(first.fields.values()) & set(second.fields.values()):
            raise ConfigError(
                f"{int(overlap.sum()):,} objects belong to two models, which overlap: "
                f"{first.spec.label} selects {first.cut.text!r}, and {second.spec.label} selects {second.cut.text!r}."
            )


def _raise_if_already_corrected(binding: Binding, table: _Table, selection_masks: Sequence[AnyArray]) -> None:
    for member, mask in zip(binding.members, selection_masks, strict=True):
        for path in member.fields.values():
            previous_path = binding.previous_results.get((path, CORRECTED))
            if previous_path is None:
                continue
            original = table[binding.originals[path]][mask]
            previous = table[previous_path][mask]
            changed_count = int(((original != previous) & ~get_array_namespace(original).isnan(original)).sum())
            if changed_count:
                raise FlowmorphError(
                    f"{'_'.join(path)} has been corrected already in {changed_count:,} objects of {member.spec.label}."
                )


def _run_models(
    binding: Binding, table: _Table, selection_masks: Sequence[AnyArray], threads: int | None, device: Device
) -> tuple[Results, Counts]:
    """Return the flat results of all models and variants, each of shape `(n_objects,)`."""
    # If several models or steps write to one field, each gets only its selected rows, so that no row is copied twice.
    has_shared_fields = len(selection_masks) > 1 or bool(binding.previous_results)
    originals = binding.originals
    results: Results = {}
    counts = Counts()
    for member, mask in zip(binding.members, selection_masks, strict=True):
        rows = get_array_namespace(mask).where(mask)[0] if has_shared_fields else slice(None)
        columns = {name: table[source][rows] for name, source in member.sources.items()}
        for suffix, model in member.spec.variants.items():
            executor = BlockExecutor(model, device, count_by_feature=suffix == CORRECTED)
            corrected, model_counts = executor(columns, member.seed_columns, mask[rows], threads)
            if suffix == CORRECTED:
                counts += model_counts
                warn_if_unsupported(member.spec.label, model_counts)
            for name, path in member.fields.items():
                values = corrected[name]
                if member.sources[name] != originals[path]:
                    factor = get_unit_factor(member.sources[name])
                    values = _convert_to_stored_unit(values, columns[name], table[originals[path]][rows], factor)
                key = (path, suffix)
                if has_shared_fields:
                    if key in results:
                        merged = _promote_dtype(results[key], values, copy=False)
                    else:
                        initial_values = table[binding.previous_results.get(key, originals[path])]
                        merged = _promote_dtype(initial_values, values, copy=True)
                    merged[rows] = values
                    values = merged
                results[key] = values
    return {(path, suffix): results[path, suffix] for suffix in binding.suffixes for path in originals}, counts


def _convert_to_stored_unit(corrected: AnyArray, original: AnyArray, stored: AnyArray, factor: Any) -> AnyArray:
    """Return `corrected / factor`, where `original = stored * factor`. An unchanged value keeps its stored bits."""
    return get_array_namespace(corrected).where(corrected == original, stored, corrected / factor)


def _promote_dtype(values: AnyArray, other: AnyArray, *, copy: bool) -> AnyArray:
    """Return `values` in a dtype that can also represent `other`."""
    dtype = get_array_namespace(values).promote_types(values.dtype, other.dtype)
    return values.to(dtype, copy=copy) if is_tensor(values) else values.astype(dtype, copy=copy)
