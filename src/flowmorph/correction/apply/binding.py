"""Bind models to events: locate their columns, resolve the sample type, and group models that share fields."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Self

from flowmorph.correction.apply.model_spec import ColumnViews, ModelSpec, ResolvedInputs, make_column_views
from flowmorph.correction.apply.sample_type import (
    SELECT_ALL,
    Detector,
    SampleType,
    detect_from_branches,
    resolve_sample_type,
)
from flowmorph.correction.model.object_keys import EVENT_COLUMN, SeedColumns
from flowmorph.correction.model.suffixes import ORIGINAL, REPLICA, UP
from flowmorph.errors import ConfigError, FlowmorphError, MissingColumnError
from flowmorph.io import lazy, nanoevents
from flowmorph.io.columns import ColumnPath, Columns, add_suffix, list_fields
from flowmorph.io.names import Formula, NameResolver, Source, get_field_path, iter_leaf_paths, map_paths


@dataclass(frozen=True)
class BoundModel:
    """A `ModelSpec` whose columns have been located in specific events.

    Attributes:
        spec: the model and its settings.
        fields: the field of each feature, by the model's name for it. The output fields are named after these.
        fields_by_local_name: the same fields, by their names in the events.
        sources: the source of each feature, condition and seed column. Real data need only the features.
        seed_columns: the names of the columns that seed the random numbers.
        cut: selects the objects that this model corrects.
        missing_input_message: the error to raise if the events turn out to contain simulation, or None.
    """

    spec: ModelSpec
    fields: dict[str, ColumnPath]
    fields_by_local_name: dict[str, ColumnPath]
    sources: dict[str, Source]
    seed_columns: SeedColumns
    cut: Formula = SELECT_ALL
    missing_input_message: str | None = None

    def map_input_paths(self, function: Callable[[ColumnPath], ColumnPath]) -> Self:
        """Return a copy that reads `function(path)` instead of each `path` in its sources and its cut."""
        sources = {name: map_paths(source, function) for name, source in self.sources.items()}
        operands = tuple((name, map_paths(source, function)) for name, source in self.cut.operands)
        return replace(self, sources=sources, cut=Formula(self.cut.text, operands))


@dataclass(frozen=True)
class Binding:
    """Bound models that share fields. Each object may be selected by at most one model of each field.

    Attributes:
        members: the models.
        sample_type: the cuts that select real data and simulation.
        previous_results: {(field, suffix): the output field} for fields that a previous step has partly corrected.
        check_previous_results: whether to verify that the previous step left the selected objects unchanged.
    """

    members: tuple[BoundModel, ...]
    sample_type: SampleType
    previous_results: dict[tuple[ColumnPath, str], ColumnPath] = field(default_factory=dict)
    check_previous_results: bool = True

    @property
    def suffixes(self) -> list[str]:
        """The suffixes of the output fields, with the nominal one first."""
        return list(self.members[0].spec.variants)

    @property
    def originals(self) -> dict[ColumnPath, ColumnPath]:
        """For each corrected field, the path of its uncorrected values."""
        originals = {}
        for member in self.members:
            for name, path in member.fields.items():
                originals[path] = get_field_path(member.sources[name])
        return originals

    @property
    def sources(self) -> Iterator[tuple[str, Source]]:
        """The name and source of every input, starting with a feature. A cut has an empty name."""
        for member in self.members:
            yield from member.sources.items()
            yield "", member.cut
        for _, path in iter_leaf_paths(self.sample_type.data_cut.operands):
            yield "_".join(path), path
        for path in self.previous_results.values():
            yield "_".join(path), path

    @property
    def paths(self) -> list[ColumnPath]:
        """The distinct paths of all columns that are read."""
        paths = (path for _, path in iter_leaf_paths(self.sources))
        return list(dict.fromkeys([*paths, *self.sample_type.paths]))

    def redirect_to_originals(self, fields: Container[ColumnPath] | None = None) -> Self:
        """Return a copy that reads `<field>_orig` for each of `fields`, by default for all features."""
        replaced_fields = self.originals if fields is None else fields

        def redirect_path(path: ColumnPath) -> ColumnPath:
            return add_suffix(path, ORIGINAL) if path in replaced_fields else path

        return replace(self, members=tuple(member.map_input_paths(redirect_path) for member in self.members))


def bind_models(
    specs: Sequence[ModelSpec],
    events: Any,
    *,
    is_data: bool | None = None,
    dataset: Mapping[str, Any] | None = None,
    detect: Detector = detect_from_branches,
    sample_type: SampleType | None = None,
) -> list[Binding]:
    """Locate the inputs of `specs` in `events`.

    Args:
        specs: the models, one for each category and collection.
        events: the events, or a dict whose keys are the branch names of a file.
        is_data: overrides the `is_data` of the specs.
        dataset: metadata that takes precedence over that of the events.
        detect: reads the sample type from the branches.
        sample_type: the sample type, if it was resolved on a selection of these events.

    Returns:
        One binding for each group of models that share fields.

    Raises:
        ConfigError: if models of the same field are incompatible.
        MissingColumnError: if `events` lack a required column.
        SampleTypeError: if nothing determines the sample type.
    """
    typetracer = lazy.get_typetracer(events)
    if sample_type is not None:
        for path in sample_type.paths:
            Columns(typetracer).require("_".join(path))
    metadata = [dataset or {}, *nanoevents.list_metadata(events)]
    bindings = []
    for group in _group_by_shared_fields(specs, make_column_views(typetracer)):
        group_is_data = next(iter(group)).is_data if is_data is None else is_data
        group_type = sample_type or resolve_sample_type(events, group_is_data, metadata, detect)
        members = tuple(_bind_model(spec, resolver, group_type) for spec, resolver in group.items())
        bindings.append(Binding(members, group_type))
    return bindings


def attach_previous_results(binding: Binding, columns: Columns, *, replace_fields: bool) -> Binding:
    """Return `binding` with the outputs of a previous step, such as a barrel model before an endcap model.

    Args:
        binding: the models of this step.
        columns: the events, or their typetracer.
        replace_fields: the `replace` option of this step.

    Raises:
        FlowmorphError: if a field has been corrected with other options, or if a model without a cut would correct
            it again.
    """
    suffixes = set(binding.suffixes)
    if replace_fields:
        suffixes.add(ORIGINAL)
    previous_results = {}
    for path in binding.originals:
        existing_suffixes = _find_existing_suffixes(columns, path, suffixes)
        if not existing_suffixes:
            continue
        selects_all = any(path in member.fields.values() and not member.spec.cut for member in binding.members)
        if existing_suffixes != suffixes or selects_all:
            existing_name = "_".join(add_suffix(path, min(existing_suffixes)))
            raise FlowmorphError(f"{'_'.join(path)} has been corrected already: {existing_name} exists.")
        for suffix in binding.suffixes:
            previous_results[path, suffix] = add_suffix(path, suffix)
    if replace_fields:
        binding = binding.redirect_to_originals({path for path, _ in previous_results})
    return replace(binding, previous_results=previous_results)


def make_missing_event_error() -> MissingColumnError:
    """Return the error for a model that needs the event number as a seed, where the input has none."""
    return MissingColumnError(
        f"this model needs the column {EVENT_COLUMN!r} to seed its random numbers: its inputs identify no object."
    )


def _find_existing_suffixes(columns: Columns, path: ColumnPath, suffixes: set[str]) -> set[str]:
    """Return the suffixes, of this step or of one with other options, that the field at `path` already has."""
    sibling_fields = list_fields(columns[path[:-1]])
    candidates = {*suffixes, UP, f"{REPLICA}0", ORIGINAL}
    existing_suffixes = {suffix for suffix in candidates if path[-1] + suffix in sibling_fields}
    if len(path) > 1:  # a nested field may also have an output with a flat name
        existing_suffixes |= {suffix for suffix in suffixes if "_".join(path) + suffix in columns.fields}
    return existing_suffixes


def _group_by_shared_fields(specs: Iterable[ModelSpec], views: ColumnViews) -> list[dict[ModelSpec, NameResolver]]:
    """Return the connected components of `specs`, in which two are connected if they correct the same field."""
    resolvers: dict[ModelSpec, NameResolver] = {}
    fields: dict[ModelSpec, set[ColumnPath]] = {}
    for spec in specs:
        resolver = spec.list_resolvers(views)[0]
        spec_fields = {get_field_path(source) for source in spec.resolve_features(resolver).values()}
        if len(spec_fields) < len(spec.model.header.features):
            raise ConfigError(f"name_map maps two features to one field: {dict(resolver.name_map)}.")
        if spec in fields:
            raise ConfigError(f"two models correct {'_'.join(min(spec_fields))}: {spec.label} is given twice.")
        # If the input is a bare collection, all collections of one model resolve to it. It is corrected once.
        is_duplicate = any(spec_fields == fields[other] and other.variants is spec.variants for other in fields)
        if not is_duplicate:
            resolvers[spec] = resolver
            fields[spec] = spec_fields

    groups = {spec: [spec] for spec in resolvers}
    for first, second in combinations(resolvers, 2):
        if shared_fields := fields[first] & fields[second]:
            _raise_if_incompatible(first, second, "_".join(min(shared_fields)))
            merged_group = [spec for spec in resolvers if spec in groups[first] + groups[second]]
            groups |= dict.fromkeys(merged_group, merged_group)
    distinct_groups = [group for spec, group in groups.items() if spec is group[0]]
    return [{spec: resolvers[spec] for spec in group} for group in distinct_groups]


def _raise_if_incompatible(first: ModelSpec, second: ModelSpec, field_name: str) -> None:
    prefix = f"two models correct {field_name}: {first.label} and {second.label}."
    if not (first.cut and second.cut):
        raise ConfigError(f"{prefix} Give each an `apply_to`, so that they select disjoint objects.")
    if first.variants.keys() != second.variants.keys() or first.is_data != second.is_data:
        raise ConfigError(f"{prefix} They need the same variations, number of replicas and `is_data`.")


def _bind_model(spec: ModelSpec, resolver: NameResolver, sample_type: SampleType) -> BoundModel:
    features = spec.resolve_features(resolver)
    fields = {name: get_field_path(source) for name, source in features.items()}
    local_sources = ((resolver.name_map.get(name, name), source) for name, source in features.items())
    fields_by_local_name = dict(iter_leaf_paths(local_sources))
    inputs = ResolvedInputs(features, SeedColumns((), tuple(features)))
    cut = SELECT_ALL
    missing_input_message = None
    if not sample_type.is_all_data:
        try:
            inputs = spec.resolve_inputs(resolver)
            if spec.model.header.needs_event_number and not inputs.seed_columns.labels:
                raise make_missing_event_error()
            if spec.cut:
                cut = resolver.resolve_expression(spec.cut)
        except FlowmorphError as error:
            if sample_type.is_all_simulation:
                raise
            missing_input_message = str(error)  # the events may all be real data, which only their values show
    return BoundModel(
        spec, fields, fields_by_local_name, inputs.sources, inputs.seed_columns, cut, missing_input_message
    )
