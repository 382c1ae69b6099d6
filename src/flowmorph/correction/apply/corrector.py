"""`FlowCorrector`, which applies corrections as one step of an analysis."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, Self, TypeAlias

from flowmorph.aliases import StrPath
from flowmorph.correction.apply import model_paths, systematics
from flowmorph.correction.apply.binding import Binding, attach_previous_results, bind_models
from flowmorph.correction.apply.dispatch import Results, run_binding
from flowmorph.correction.apply.model_spec import ModelSpec
from flowmorph.correction.apply.sample_type import Detector, detect_from_branches, detect_in_arrays, validate_is_data
from flowmorph.correction.apply.summary import Summary, report_counts
from flowmorph.correction.model.correction import Categories, Correction
from flowmorph.correction.model.object_keys import DIRECTION_COLUMNS, EVENT_COLUMN
from flowmorph.correction.model.suffixes import CORRECTED, ORIGINAL, make_variants
from flowmorph.errors import ConfigError, FlowmorphError, format_suggestions
from flowmorph.io import lazy, nanoevents
from flowmorph.io.columns import ColumnPath, Columns, add_suffix, make_table_like
from flowmorph.io.expression import Expression, join_cuts
from flowmorph.io.flat import get_leaf_dtype, make_virtual_array
from flowmorph.io.names import ColumnReader, list_column_names
from flowmorph.io.records import allow_unread_collections
from flowmorph.runtime.devices import check_device
from flowmorph.runtime.threads import check_threads

Model: TypeAlias = Correction | Categories | StrPath


class _LoadedModel(NamedTuple):
    model: Correction | Categories
    specs: list[ModelSpec]  # one for each category and collection


class _ModelChoice(NamedTuple):
    """One item of the `model` argument. A path template has one candidate for each matching file."""

    path_template: str | None
    candidates: dict[str, _LoadedModel]  # by `ModelSpec.origin`


class FlowCorrector:
    """Corrects simulated features so that they are distributed as in data.

    It holds only plain data, so it can be pickled with a coffea processor.

    Args:
        model: a model or its file, or a list of those. Models of the same fields need disjoint `apply_to` cuts. `{key}`
            in a path stands for that key of the events' metadata, and all matching files are read immediately.
        device: "cpu", "cuda", or "auto", which uses a GPU if the process that applies the correction has one.
        collection: the collection to correct, or a list of them. By default it is the one of the training.
        name_map: {the model's name: a name or expression in the events}. The expression of a feature may only apply
            a constant factor, as in "PT / 1000".
        replace: also store the corrected value in the field itself, and the uncorrected one as `<field>_orig`.
        apply_to: a cut that replaces the model's. Objects that fail it are unchanged. Category cuts still apply.
        variations: also add `<field>_corrDown` and `<field>_corrUp`, with 0.5 and 1.5 times the correction, or with
            this pair of strengths.
        systematic: also provide those variations as a coffea systematic of this name.
        replicas: also add `<field>_corrReplica<i>` for each of the model's bootstrap replicas.
        threads: the number of threads. By default it is OMP_NUM_THREADS, or all cores that the process may use.
        is_data: true for real data, which stay unchanged, and false for simulation. By default the metadata or
            the branches must give the sample type.

    Raises:
        ConfigError: if an argument is invalid.
        ModelFileError: if a model file is missing or damaged.
    """

    def __init__(
        self,
        model: Model | Sequence[Model],
        *,
        device: str = "auto",
        collection: str | Sequence[str] | None = None,
        name_map: Mapping[str, str] | None = None,
        replace: bool = False,
        apply_to: str | None = None,
        variations: bool | tuple[float, float] = False,
        systematic: str | None = None,
        replicas: bool = False,
        threads: int | None = None,
        is_data: bool | None = None,
    ) -> None:
        check_device(device)
        check_threads(threads)
        if systematic is not None and not (str(systematic) == systematic and systematic[:1].isalpha()):
            raise ConfigError(f"systematic must be a name that starts with a letter; got {systematic!r}.")
        self.device = device
        self.threads = threads
        self.replace = replace
        self.systematic = systematic
        self.name_map = {name: str(value) for name, value in (name_map or {}).items()}
        self.is_data = validate_is_data(is_data)
        build_variants = partial(make_variants, variations=variations or systematic is not None, replicas=replicas)

        self._choices: list[_ModelChoice] = []
        items = model if isinstance(model, list | tuple) else [model]
        for position, item in enumerate(items, start=1):
            path_template, models_by_origin = _load_models(item, f"model {position}")
            candidates = {}
            for origin, candidate in models_by_origin.items():
                specs = list(self._make_specs(origin, candidate, collection, apply_to, build_variants))
                candidates[origin] = _LoadedModel(candidate, specs)
            self._choices.append(_ModelChoice(path_template, candidates))
        if not self._choices:
            raise ConfigError(f"there is no model to apply: model={model!r}.")
        self._validate_name_map()

    @classmethod
    def from_file(cls, path: StrPath | Sequence[StrPath], **options: Any) -> Self:
        """Create a corrector from model files.

        Args:
            path: a model file or a path with `{key}` placeholders, or a list of those.
            **options: the keyword arguments of the constructor.
        """
        return cls(path, **options)

    def for_dataset(self, metadata: Mapping[str, Any]) -> Self:
        """Return a corrector with only the models that a dataset's metadata selects.

        A call of the corrector does this itself, with the metadata of the events.

        Args:
            metadata: the value of each `{key}` in the model paths.

        Raises:
            ConfigError: if `metadata` lacks a key.
            ModelFileError: if no file matches its values.
        """
        corrector = copy.copy(self)
        corrector._choices = []
        for path_template, candidates in self._choices:
            if path_template is not None:
                path = model_paths.select_model_file(path_template, metadata, list(candidates))
                candidates = {path: candidates[path]}
            corrector._choices.append(_ModelChoice(None, candidates))
        return corrector

    def split_by_category(self) -> dict[str, Self]:
        """Return {category name: a corrector for only that category}, which is empty for a plain `Correction`."""
        model = self.model
        if not isinstance(model, Categories):
            return {}
        correctors = {}
        for name in model:
            specs = [spec for spec in self.specs if spec.category_name == name]
            correctors[name] = copy.copy(self)
            correctors[name]._choices = [_ModelChoice(None, {specs[0].origin: _LoadedModel(specs[0].model, specs)})]
        return correctors

    @property
    def models(self) -> list[Correction | Categories]:
        """All models, with one for each file that a path with `{key}` matches."""
        return [candidate.model for candidate in self._list_candidates()]

    @property
    def model(self) -> Correction | Categories:
        """The only model. A corrector with several raises `FlowmorphError`."""
        if len(self.models) > 1:
            raise FlowmorphError(f"this corrector has {len(self.models)} models: use `models` instead of `model`.")
        return self.models[0]

    @property
    def specs(self) -> list[ModelSpec]:
        """One `ModelSpec` for each model, category and collection."""
        return [spec for candidate in self._list_candidates() for spec in candidate.specs]

    @property
    def collection(self) -> str | tuple[str | None, ...] | None:
        """The collection that is corrected, a tuple if there are several, or None for top-level columns."""
        first, *others = dict.fromkeys(spec.collection for spec in self.specs)
        return (first, *others) if others else first

    @property
    def features(self) -> list[str]:
        """The names of the corrected fields, after `name_map`."""
        names = (name for spec in self.specs for name in spec.model.header.feature_names)
        return list(dict.fromkeys(map(self._get_field_name, names)))

    @property
    def inputs(self) -> list[str]:
        """The names of the features and then of the conditions, after `name_map`."""
        names = (name for spec in self.specs for name in spec.model.header.condition_names)
        conditions = [self.name_map.get(name, name) for name in names]
        return list(dict.fromkeys([*self.features, *conditions]))

    @property
    def settings(self) -> dict[str, Any]:
        """All settings that determine the corrected values, in JSON types. Output files store them."""
        first_spec = self.specs[0]
        cuts = [spec.cut.text if spec.cut else None for spec in self.specs]
        _, *variations = first_spec.variants.values()
        return {
            "digest": " ".join(model.digest for model in self.models),
            "collection": self.collection,
            "name_map": self.name_map,
            "apply_to": cuts if len(cuts) > 1 else cuts[0],
            "variants": [variation.digest.removeprefix(first_spec.model.digest) for variation in variations],
            "is_data": self.is_data,
        }

    def __call__(self, events: Any, *, summary: Summary | None = None, is_data: bool | None = None) -> Any:
        """Return a copy of `events` with a field `<field>_corr` for each feature.

        Args:
            events: NanoEvents or one of their collections, awkward or dask-awkward records, a dict or a data frame.
            summary: receives the object counts of this call. Without it they are logged.
            is_data: overrides the corrector's `is_data` for this call.

        Raises:
            MissingColumnError: if `events` lack a required column.
            SampleTypeError: if nothing determines whether `events` are real data or simulation.
            FlowmorphError: if an object would be corrected twice.
        """
        unfiltered = nanoevents.get_unfiltered_events(events)
        is_filtered = unfiltered is not None and unfiltered is not events
        columns = Columns(allow_unread_collections(events))
        corrected = columns.events
        if is_filtered:
            unfiltered = allow_unread_collections(unfiltered)
        correct = partial(_compute_new_columns, device=self.device, threads=self.threads, replace_fields=self.replace)
        for binding in self._attach_previous_results(self.bind(events, is_data=is_data), events):
            results, counts = run_binding(binding, columns.__getitem__, self.device, self.threads)
            report_counts(nanoevents.get_dataset_name(events), counts, summary)
            new_columns = _make_new_columns(binding, columns.__getitem__, results, replace_fields=self.replace)
            varied_columns = systematics.correct_variations(binding, columns, new_columns, correct)
            corrected = systematics.add_results(corrected, binding, new_columns | varied_columns)
            if self.systematic:
                corrected = systematics.add_model_systematic(
                    corrected, binding, self.systematic, replace_fields=self.replace
                )
            corrected = systematics.add_callback(corrected, binding, new_columns, correct, replace_fields=self.replace)
            if is_filtered:
                unfiltered = self._correct_unfiltered_lazily(unfiltered, binding, results)
        if unfiltered is None:
            return corrected
        return nanoevents.attach_unfiltered_events(corrected, unfiltered if is_filtered else corrected)

    def correct(self, arrays: Any, *, summary: Summary | None = None, is_data: bool | None = None) -> Any:
        """Return only the corrected values of the features in `arrays`.

        Args:
            arrays: a dict of arrays, or a data frame. Unused keys are ignored. The rows are simulation unless
                `is_data` or a flag column such as `isData` marks them as real data. Flat torch tensors on the
                corrector's GPU stay there.
            summary: receives the object counts of this call. Without it they are logged.
            is_data: overrides the corrector's `is_data` for this call.

        Returns:
            {feature: corrected values in the shape of the input}, or a data frame for a data frame. Variations and
            replicas have their suffix, as in `r9_corrUp`. With several collections the keys are full branch names,
            such as `K_PIDK`.

        Raises:
            MissingColumnError: if `arrays` lacks a required column.
        """
        bindings = self.bind(arrays, is_data=is_data, detect=detect_in_arrays)
        has_several_collections = isinstance(self.collection, tuple)
        corrected: dict[str, Any] = {}
        for binding in bindings:
            results, counts = run_binding(binding, Columns(arrays).__getitem__, self.device, self.threads)
            report_counts(nanoevents.get_dataset_name(arrays), counts, summary)
            output_names = {}
            for member in binding.members:
                for name, path in member.fields_by_local_name.items():
                    output_names[path] = "_".join(path) if has_several_collections else name
            for (path, suffix), values in results.items():
                key = output_names[path] if suffix == CORRECTED else output_names[path] + suffix
                corrected[key] = values
        return make_table_like(arrays, corrected)

    def define(self, frame: Any, *, is_data: bool | None = None) -> Any:
        """Define a column `<branch>_corr` for each feature in a ROOT RDataFrame. Real data stay unchanged.

        The columns are computed in C++ on the CPU. They support implicit multithreading, and propagate any `Vary` of
        their inputs. The corrector's `systematic` becomes a `Vary` with the tags `down` and `up`.

        Args:
            frame: an RDataFrame or one of its nodes.
            is_data: overrides the corrector's `is_data` for this call.

        Returns:
            The node with the new columns.

        Raises:
            MissingColumnError: if `frame` lacks a required column.
            SampleTypeError: if nothing determines whether `frame` is real data or simulation.
        """
        from flowmorph.correction.apply.rdataframe import define_columns

        specs = self.for_dataset({}).specs
        is_data = validate_is_data(is_data)
        return define_columns(specs, frame, is_data=is_data, replace=self.replace, systematic=self.systematic)

    def bind(
        self, events: Any, *, is_data: bool | None = None, detect: Detector = detect_from_branches
    ) -> list[Binding]:
        """Select the models for `events` by their metadata, and call `bind_models` with the same arguments."""
        metadata: dict[str, Any] = {}
        for layer in reversed(nanoevents.list_metadata(events)):
            metadata.update(layer)
        return bind_models(self.for_dataset(metadata).specs, events, is_data=validate_is_data(is_data), detect=detect)

    def _list_candidates(self) -> list[_LoadedModel]:
        return [candidate for choice in self._choices for candidate in choice.candidates.values()]

    def _make_specs(
        self,
        origin: str,
        model: Correction | Categories,
        collection: str | Sequence[str] | None,
        apply_to: str | None,
        build_variants: Callable[[Correction], dict[str, Correction]],
    ) -> Iterator[ModelSpec]:
        """Yield a spec for each category of `model` and each collection."""
        categories: list[tuple[str | None, str | None, Correction]]
        if isinstance(model, Categories):
            categories = [(category.name, category.cut, model[category.name]) for category in model.header.categories]
        else:
            categories = [(None, None, model)]
        for category_name, category_cut, correction in categories:
            cut_text = correction.header.apply_to if apply_to is None else join_cuts(apply_to, category_cut)
            cut = Expression(cut_text) if cut_text else None
            variants = build_variants(correction)  # `bind_models` relies on all collections sharing this object
            for collection_name in _list_collections(collection or correction.header.collection):
                yield ModelSpec(
                    model=correction,
                    origin=origin,
                    category_name=category_name,
                    collection=collection_name,
                    name_map=self.name_map,
                    cut=cut,
                    category=category_cut,
                    variants=variants,
                    is_data=self.is_data,
                )

    def _validate_name_map(self) -> None:
        valid_names = {EVENT_COLUMN, *DIRECTION_COLUMNS}
        for spec in self.specs:
            header = spec.model.header
            cut_names = spec.cut.names if spec.cut else ()
            for text in (*header.inputs, *header.id, *cut_names):
                valid_names |= {text, *list_column_names(text)}
            # The name map of a training sample is valid here too, with the names that only its cuts and weight used.
            for training_name_map in header.all_name_maps:
                valid_names.update(training_name_map)
            if len({self._get_field_name(name) for name in header.feature_names}) < len(header.features):
                raise ConfigError(f"name_map maps two features to one field: {self.name_map}.")
        if unknown_names := self.name_map.keys() - valid_names:
            name = min(unknown_names, key=str)
            raise ConfigError(f"name_map: the model has no input {name!r}.{format_suggestions(name, valid_names)}")

    def _get_field_name(self, feature: str) -> str:
        """Return the name of `feature` after `name_map`, without its unit factor."""
        text = self.name_map.get(feature, feature)
        with suppress(FlowmorphError):  # a field name need not be a valid expression
            expression = Expression(text)
            if expression.factor:
                return expression.names[0]
        return text

    def _attach_previous_results(self, bindings: Sequence[Binding], events: Any) -> list[Binding]:
        typetracer = Columns(lazy.get_typetracer(events))
        return [attach_previous_results(binding, typetracer, replace_fields=self.replace) for binding in bindings]

    def _correct_unfiltered_lazily(self, unfiltered: Any, filtered_binding: Binding, filtered_results: Results) -> Any:
        """Add corrected fields to the target of cross references. They are computed only if a reference reads them."""
        specs = [member.spec for member in filtered_binding.members]
        columns = Columns(unfiltered)
        try:
            bindings = bind_models(specs, unfiltered, sample_type=filtered_binding.sample_type)
            (binding,) = self._attach_previous_results(bindings, unfiltered)
        except FlowmorphError:  # the analysis has added the collection or field, so no cross reference leads to it
            return unfiltered

        @cache
        def compute_results() -> Results:
            return run_binding(binding, columns.__getitem__, self.device, self.threads)[0]

        def compute_result(path: ColumnPath, suffix: str) -> Any:
            return compute_results()[path, suffix]

        if lazy.is_lazy(unfiltered):
            results = compute_results()
        else:
            keys = [(path, suffix) for suffix in binding.suffixes for path in binding.originals]
            results = {}
            for (path, suffix), filtered_values in zip(keys, filtered_results.values(), strict=True):
                dtype = get_leaf_dtype(filtered_values)
                results[path, suffix] = make_virtual_array(columns[path], dtype, partial(compute_result, path, suffix))
        new_columns = _make_new_columns(binding, columns.__getitem__, results, replace_fields=self.replace)
        return systematics.add_results(unfiltered, binding, new_columns)


def _load_models(item: Any, default_origin: str) -> tuple[str | None, dict[str, Correction | Categories]]:
    """Return the path template of an item of the `model` argument, if it is one, and its models by origin."""
    if isinstance(item, Correction | Categories):
        return None, {default_origin: item}
    if not isinstance(item, str | os.PathLike):
        raise ConfigError(f"model: expected a correction, its file, or a list of those; got {type(item).__name__}.")
    path = os.fspath(item)
    if not model_paths.is_path_template(path):
        return None, {path: Correction.from_file(path)}
    return path, {match: Correction.from_file(match) for match in model_paths.glob_model_files(path)}


def _list_collections(collection: Any) -> Sequence[str | None]:
    if collection is None or isinstance(collection, str):
        return [collection]
    if not isinstance(collection, list | tuple) or not all(isinstance(name, str) for name in collection):
        raise ConfigError(f"collection must be a name or a list of names; got {collection!r}.")
    return list(dict.fromkeys(collection))


def _make_new_columns(
    binding: Binding, read_column: ColumnReader, results: Results, *, replace_fields: bool
) -> dict[ColumnPath, Any]:
    """Return `results` by their output paths. `replace_fields` adds the replaced features and their originals."""
    new_columns = {add_suffix(path, suffix): values for (path, suffix), values in results.items()}
    if replace_fields:
        for path, original_path in binding.originals.items():
            new_columns[add_suffix(path, ORIGINAL)] = read_column(original_path)
            new_columns[path] = results[path, CORRECTED]
    return new_columns


def _compute_new_columns(
    binding: Binding, read_column: ColumnReader, *, device: str, threads: int | None, replace_fields: bool
) -> dict[ColumnPath, Any]:
    results, _ = run_binding(binding, read_column, device, threads)
    return _make_new_columns(binding, read_column, results, replace_fields=replace_fields)
