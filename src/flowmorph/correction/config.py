"""The training config: its schema, its short forms and its consistency checks. `docs/config.md` describes each key."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from flowmorph.aliases import Array, StrPath
from flowmorph.correction.model.header import MAX_CATEGORIES
from flowmorph.correction.model.object_keys import DIRECTION_COLUMNS, EVENT_COLUMN
from flowmorph.errors import ConfigError, format_suggestions, format_validation_error
from flowmorph.io.config_file import read_config_file
from flowmorph.io.expression import Expression, join_cuts
from flowmorph.io.filesets import normalise_fileset
from flowmorph.io.names import list_column_names
from flowmorph.modelfile.limits import (
    MAX_BINS,
    MAX_CONDITIONS,
    MAX_FEATURES,
    MAX_HIDDEN,
    MAX_POINT_MASSES,
    MAX_REPLICAS,
)

DEFAULT_HIDDEN, DEFAULT_BINS = 32, 8  # unless `train/architecture_search.py` chooses the sizes


def _wrap_in_list(value: Any) -> Any:
    """Convert None to an empty list, and a single item to a list of one."""
    if value is None:
        return []
    return [value] if isinstance(value, str | int | float | os.PathLike | Mapping) else value


def _parse_names(value: Any) -> Any:
    """Split a string at its commas, and rejoin an expression that was split at one, as YAML splits `[max(a, b)]`."""
    items = [name.strip() for name in value.split(",")] if isinstance(value, str) else _wrap_in_list(value)
    if not isinstance(items, list | tuple):
        return items
    names: list[Any] = []
    for item in items:
        if names and isinstance(names[-1], str) and names[-1].count("(") > names[-1].count(")"):
            names[-1] += f", {item}"
        else:
            names.append(item)
    return names


Names = Annotated[tuple[str, ...], BeforeValidator(_parse_names)]
Numbers = Annotated[tuple[FiniteFloat, ...], BeforeValidator(_wrap_in_list)]
Bound = Annotated[float | None, AfterValidator(lambda bound: None if bound in (math.inf, -math.inf) else bound)]
Formula = Annotated[str, AfterValidator(lambda text: Expression(text).text)]


def _resolve_path(path: StrPath, info: ValidationInfo) -> str:
    """Resolve a relative `path` against the config's directory, which is the validation context. A URL is unchanged."""
    if "://" in str(path):
        return str(path)
    return str(Path(info.context or "", Path(path).expanduser()))


def _resolve_fileset(fileset: Mapping[str, Any], info: ValidationInfo) -> dict[str, Any]:
    """Normalise a coffea fileset, or one dataset's `{path: tree}`, and resolve its paths."""
    if all(tree is None or isinstance(tree, str) for tree in fileset.values()):
        fileset = {"files": fileset}
    return normalise_fileset(fileset, Path(info.context or ""))


class _Section(BaseModel):
    """A mapping in the config. An unknown key is an error that suggests similar keys."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, section: Any) -> Any:
        if isinstance(section, Mapping):
            for key in section:
                if key not in cls.model_fields:
                    raise ConfigError(f"unknown key {key!r}.{format_suggestions(str(key), cls.model_fields)}")
        return section


class Sample(_Section):
    """An entry of `mc` or `data`: files that have the same weight, cut and column names.

    Attributes:
        files: Paths, globs, URLs and normalised filesets.
        weight: The expression of each row's signed weight.
        tree: Overrides the config's `tree`.
        cut: Applies in addition to the config's `cut`.
        name_map: For a name of the config, the name or expression in these files.
    """

    files: tuple[str | dict[str, Any], ...] = ()
    weight: Formula | None = None
    tree: str | None = None
    cut: Formula | None = None
    name_map: dict[str, str] = {}

    @field_validator("files", mode="before")
    @classmethod
    def _resolve_files(cls, value: Any, info: ValidationInfo) -> Any:
        items = _wrap_in_list(value)
        item_types = (str, os.PathLike, Mapping)
        if not isinstance(items, list | tuple) or not all(isinstance(item, item_types) for item in items):
            raise ConfigError("give a path, a list of paths, or a coffea fileset.")
        return [
            _resolve_fileset(item, info) if isinstance(item, Mapping) else _resolve_path(item, info) for item in items
        ]


def _is_fileset(item: Any) -> bool:
    return (
        isinstance(item, Mapping)
        and not item.keys() & Sample.model_fields.keys()
        and any(isinstance(dataset, Mapping | BaseModel) for dataset in item.values())
    )


def _parse_samples(value: Any) -> Any:
    """Accept `mc: dy.root`, `mc: [a.root, b.root]` and `mc: fileset` as short forms of `mc: {files: ...}`."""
    items = _wrap_in_list(value)
    if not isinstance(items, list | tuple):
        return items
    return [{"files": item} if isinstance(item, str | os.PathLike) or _is_fileset(item) else item for item in items]


Samples = Annotated[tuple[Sample, ...], BeforeValidator(_parse_samples)]


class Derived(_Section):
    """A quantity that validation computes before and after the correction. It has exactly one of three definitions.

    Attributes:
        expression: An expression over columns.
        classifier: The path of an xgboost model whose feature names are columns.
        function: A function from columns by name to one value for each row.
        inputs: The columns that `function` reads besides the features and conditions, or the classifier's inputs.
        cuts: The thresholds at which efficiencies are reported.
    """

    expression: Formula | None = None
    classifier: str | None = None
    function: Callable[[Mapping[str, Array]], Array] | None = None
    inputs: Names = ()
    cuts: Numbers = ()

    @field_validator("classifier", mode="before")
    @classmethod
    def _resolve_classifier(cls, path: Any, info: ValidationInfo) -> Any:
        return _resolve_path(path, info) if isinstance(path, str | os.PathLike) else path

    @model_validator(mode="after")
    def _check_definition(self) -> Self:
        definition_count = sum(value is not None for value in (self.expression, self.classifier, self.function))
        if definition_count != 1:
            raise ConfigError(
                f"give exactly one of `expression`, `classifier` and, in Python, `function`; got {definition_count}."
            )
        return self


class Config(_Section):
    """A training config. `docs/config.md` describes each key."""

    mc: Samples = ()
    data: Samples = ()
    tree: str | None = None
    collection: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    features: Names = Field(min_length=1, max_length=MAX_FEATURES)
    conditions: Names = Field((), max_length=MAX_CONDITIONS)
    cut: Formula | None = None
    apply_to: Formula | None = None
    categories: dict[str, Formula] = Field({}, max_length=MAX_CATEGORIES)
    within: Formula | None = None
    bounds: dict[str, tuple[Bound, Bound]] = {}
    point_masses: dict[str, Annotated[Numbers, Field(max_length=MAX_POINT_MASSES)]] = {}
    grid: dict[str, Annotated[FiniteFloat, Field(ge=0)]] = {}
    relations: dict[str, Names] = {}
    id: Names = ()
    seed: int = Field(0, ge=0, lt=2**32)
    replicas: int = Field(0, ge=0, le=MAX_REPLICAS)
    derived: dict[str, Derived] = {}

    hidden: int | None = Field(None, ge=1, le=MAX_HIDDEN)
    bins: int | None = Field(None, ge=2, le=MAX_BINS)
    fits: int | None = Field(None, ge=1)
    steps: int | None = Field(None, ge=1)
    batch_size: int | None = Field(None, ge=16, le=1 << 16)
    learning_rate: float = Field(0.01, gt=0, le=1)
    validation_fraction: float = Field(0.1, gt=0, le=0.5)
    test_fraction: float = Field(0.1, ge=0, le=0.5)
    max_rows: int | None = Field(None, ge=1000)

    @classmethod
    def load(cls, config: Self | Mapping[str, Any] | StrPath) -> Self:
        """Return the config for a `Config`, a dict or the path of a YAML file."""
        if isinstance(config, Mapping):
            return cls.from_dict(config)
        if isinstance(config, str | os.PathLike):
            return cls.from_file(config)
        return config

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any], *, path: Path | None = None) -> Self:
        """Validate a dict of settings.

        Args:
            settings: The same keys as in a YAML config.
            path: The file that the settings are from. Relative paths are resolved against its directory.

        Returns:
            The config.

        Raises:
            ConfigError: If a key is unknown, or a value is invalid.
        """
        directory = path.absolute().parent if path else None
        try:
            return cls.model_validate(settings, context=directory)
        except ValidationError as error:
            raise ConfigError(f"{path or 'config'}: {format_validation_error(error)}") from None

    @classmethod
    def from_file(cls, path: StrPath) -> Self:
        """Read and validate a YAML config.

        Args:
            path: The file. Relative paths in it are resolved against its directory.

        Returns:
            The config.

        Raises:
            ConfigError: If the file is missing or is not valid YAML, a key is unknown, or a value is invalid.
        """
        path = Path(path)
        return cls.from_dict(read_config_file(path), path=path)

    @property
    def row_limit(self) -> int:
        """The maximum number of rows of each sample: `max_rows`, or by default 10⁸ / max(n_inputs, 20)."""
        return self.max_rows or 100_000_000 // max(len(self.features) + len(self.conditions), 20)

    @property
    def collections(self) -> tuple[str | None, ...]:
        """The distinct collections, or `(None,)` for a flat ntuple."""
        return tuple(dict.fromkeys(self.collection)) if isinstance(self.collection, tuple) else (self.collection,)

    def select_category(self, name: str) -> Self:
        """Return the config of the category `name`. It keeps `categories`, so that the loader can detect overlaps."""
        cut = self.categories[name]
        return self.model_copy(update={"cut": join_cuts(self.cut, cut), "apply_to": join_cuts(self.apply_to, cut)})

    def check_cuts(self) -> None:
        """Raise `ConfigError` if a cut or a category reads a feature. Such a cut has two possible meanings."""
        for sample in self.mc + self.data or (Sample(),):
            for cut in (self.cut, sample.cut):
                if cut and (name := self._find_feature_in_cut(cut, sample)):
                    raise ConfigError(
                        f"the cut {cut!r} names the feature {name!r}, so its efficiency would stay uncorrected. If the "
                        "data that fail it are valid, remove the feature from the cut. If they are background, or were "
                        "never recorded, move it to `within`: objects outside stay unchanged, and none crosses."
                    )
            for category, cut in self.categories.items():
                if name := self._find_feature_in_cut(cut, sample):
                    raise ConfigError(
                        f"the category {category!r} names the feature {name!r}, so the fraction of objects in it would "
                        "stay uncorrected. Remove the feature from its cut: one model can correct both sides."
                    )

    def check_name_maps(self) -> None:
        """Raise `ConfigError` for an unused key of a `name_map`. If misspelt, it leaves a column in the wrong unit."""
        if any(quantity.classifier and not quantity.inputs for quantity in self.derived.values()):
            return  # the classifier's inputs are listed only in its file
        expressions = [*self.features, *self.conditions, *self.id, self.cut, self.apply_to, *self.categories.values()]
        for sample in self.mc + self.data:
            expressions += [sample.cut, sample.weight]
        for quantity in self.derived.values():
            expressions += [quantity.expression, *quantity.inputs]
        used_names = {EVENT_COLUMN, *DIRECTION_COLUMNS}
        for expression in filter(None, expressions):
            used_names.update([expression, *list_column_names(expression)])

        for sample in self.mc + self.data:
            for name in sample.name_map:
                if name not in used_names:
                    raise ConfigError(
                        f"name_map: the config does not use {name!r}.{format_suggestions(name, used_names)}"
                    )

    def _find_feature_in_cut(self, cut: str, sample: Sample) -> str | None:
        """Return the first name in `cut` that reads a feature's column in `sample`, if there is one."""
        prefixes = [""]
        for collection in filter(None, self.collections):
            prefixes += [f"{collection}_", f"{collection}."]

        def resolve_columns(name: str) -> set[str]:
            """Return the columns that `name` reads, each with and without its collection's prefix."""
            columns = list_column_names(sample.name_map.get(name, name))
            return {column.removeprefix(prefix) for column in columns for prefix in prefixes}

        feature_columns = {column for name in self.features for column in resolve_columns(name)}
        return next((name for name in list_column_names(cut) if resolve_columns(name) & feature_columns), None)

    @model_validator(mode="after")
    def _check_network_size(self) -> Self:
        fits, hidden = self.fits or 1, self.hidden or DEFAULT_HIDDEN
        if fits * hidden > MAX_HIDDEN:
            raise ConfigError(f"fits times hidden may be at most {MAX_HIDDEN}; got fits={fits}, hidden={hidden}.")
        return self

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        inputs = self.features + self.conditions
        for name in inputs:
            if inputs.count(name) > 1:
                raise ConfigError(f"{name!r} is listed twice among the features and conditions.")
        for condition in self.conditions:
            for name in list_column_names(condition):
                if name in self.features:
                    raise ConfigError(f"the condition {condition!r} would change with the feature {name!r}.")
        return self

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for key in ("bounds", "point_masses", "grid", "relations"):
            for name in getattr(self, key):
                if name not in self.features:
                    raise ConfigError(f"{key}: {name!r} is not a feature.{format_suggestions(name, self.features)}")

        inputs = self.features + self.conditions
        references = [("relations", name) for names in self.relations.values() for name in names]
        if self.within:
            references += [("within", name) for name in Expression(self.within).names]
        for key, name in references:
            if name not in inputs:
                raise ConfigError(
                    f"{key}: {name!r} is neither a feature nor a condition.{format_suggestions(name, inputs)}"
                )
        return self

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        for name, (low, high) in self.bounds.items():
            low_value = -math.inf if low is None else low
            high_value = math.inf if high is None else high
            if not low_value < high_value:  # also true for NaN
                raise ConfigError(f"bounds: {name!r} needs [low, high] with low below high; got [{low}, {high}].")
        return self
