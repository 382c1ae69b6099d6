"""The classes of a trained correction. `docs/model-file.md` describes the stored fields and arrays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from flowmorph.aliases import Array, StrPath
from flowmorph.correction.model import migration
from flowmorph.correction.model.header import CategoriesHeader, Category, Header, Tables
from flowmorph.correction.model.support import Support, derive_support
from flowmorph.errors import ConfigError, format_suggestions
from flowmorph.modelfile import file, limits
from flowmorph.modelfile.base import Model, ModelContents
from flowmorph.modelfile.checks import ANY_SIZE, find_array_error
from flowmorph.modelfile.constants import MAX_ABS_VALUE

if TYPE_CHECKING:
    import normflows

_INTEGER_DTYPES = {"table_starts": np.int32, "row_hashes": np.int64}  # all other arrays are float32


@dataclass(frozen=True, eq=False, repr=False)
class Correction(Model[Header]):
    """A trained correction, as a header and arrays.

    `train` creates it, `FlowCorrector` applies it, and `inspect` describes it.

    Attributes:
        strength: 1 for the nominal correction, and otherwise the strength of a variation.
        nominal_support: In a bootstrap replica, the support of the nominal model.
    """

    TASK = "correction"
    strength: float = 1.0
    nominal_support: Support | None = None

    @classmethod
    def from_file(cls, path: StrPath) -> Self | Categories:
        """Load and validate a model file.

        Args:
            path: A safetensors file that this or an earlier release saved.

        Returns:
            The model. It is a `Categories` if it was trained with `categories`.

        Raises:
            ModelFileError: If the file is missing, damaged, for another task, or from a newer release.
        """
        if file.has_task(Path(path), Categories.TASK):
            return Categories._read(Path(path), CategoriesHeader)
        model = cls._read(Path(path), Header)
        if model.format == 1:
            check_outputs = migration.migrate_check_outputs(model.header, model.tables, model.support, model.arrays)
            model = replace(model, arrays={**model.arrays, "check_outputs": check_outputs})
        return model

    def to_normflows(self) -> normflows.ConditionalNormalizingFlow:
        """Convert the model to a normflows model of p(features | conditions, switch), in physical units.

        Returns:
            A flow with `log_prob(x, context)`, `sample(n_rows, context)` and `forward_kld(x, context)`. `x` has shape
            (n_rows, n_features), and `context` has shape (n_rows, n_conditions + 1). The last column of `context` is
            the switch: 0 for simulation and 1 for data.

        Raises:
            ModelFileError: If the model is of format 1 and has a feature with several modes.
        """
        # A dynamic import, because this package must not depend on torch or on `correction.flow`.
        return import_module("flowmorph.correction.flow.density").build_normflows_model(self)

    def scaled(self, strength: float) -> Self:
        """Create a systematic variation of the correction.

        Args:
            strength: The factor on each object's displacement: 0 for no correction, and 1 for the nominal one.

        Returns:
            A model that shares this one's weights and tables.
        """
        arrays = {name: self.arrays[name] for name in _get_flow_shapes(self.header)}
        return replace(self, arrays=arrays, digest=f"{self.digest}*{strength!r}", strength=strength)

    @property
    def replicas(self) -> list[Self]:
        """The corrections that were trained on bootstrap resamples of the same rows. They use this model's support."""
        return [replace(replica, nominal_support=self.support) for replica in self._split_replicas()]

    def with_replicas(self, replicas: Sequence[Correction]) -> Self:
        """Attach bootstrap replicas.

        Args:
            replicas: Corrections with the same inputs and coordinate names as this one.

        Returns:
            A new model, with a new digest, that stores the replicas' headers, weights and tables.
        """
        arrays = dict(self.arrays)
        for index, replica in enumerate(replicas):
            for name in _get_flow_shapes(replica.header):
                arrays[f"replica{index}.{name}"] = replica.arrays[name]
        return self.build(replace(self.header, replicas=tuple(replica.header for replica in replicas)), arrays)

    @cached_property
    def tables(self) -> Tables:
        """The quantile tables."""
        return Tables.from_arrays(self.arrays["knots"], self.arrays["table_starts"], len(self.header.conditions))

    @cached_property
    def support(self) -> Support:
        """The input values that the model corrects, by coordinate name."""
        return self.nominal_support or derive_support(self.header, self.tables, self.arrays["prior"])

    def compute_point_mass_scores(self, j: int, sample: int) -> Array:
        """Locate a coordinate's point masses within its continuum.

        Args:
            j: The coordinate's index.
            sample: MC or DATA.

        Returns:
            The normal score of each point mass. It is -inf at or below the start of the sample's quantile table, and
            otherwise +inf at or above its end.
        """
        x, t = self.tables.coordinates[j][sample]
        point_masses = np.array(self.header.coordinates[j].masses, np.float32)
        scores = np.where(point_masses >= x[-1], np.inf, np.interp(point_masses, x, t))
        return np.where(point_masses <= x[0], -np.inf, scores)

    def _split_replicas(self) -> list[Self]:
        """Return the replicas without deriving the support, which needs validated arrays."""
        replicas = []
        for index, header in enumerate(self.header.replicas):
            keys = {name: f"replica{index}.{name}" for name in _get_flow_shapes(header)}
            arrays = {name: self.arrays[key] for name, key in keys.items() if key in self.arrays}
            replicas.append(type(self)(header, arrays, f"{self.digest}/{index}"))
        return replicas

    @classmethod
    def _migrate_format_1(cls, fields: dict[str, Any], arrays: dict[str, Array]) -> ModelContents:
        return migration.migrate_format_1(fields, arrays)

    def _list_array_names(self) -> Iterable[str]:
        names = [*_get_flow_shapes(self.header), *_get_auxiliary_shapes(self.header)]
        for index, header in enumerate(self.header.replicas):
            names += [f"replica{index}.{name}" for name in _get_flow_shapes(header)]
        return names

    def _find_validation_error(self) -> str | None:
        message = _find_flow_error(self, _get_flow_shapes(self.header) | _get_auxiliary_shapes(self.header))
        if message:
            return message
        for index, replica in enumerate(self._split_replicas()):
            message = _find_replica_error(replica, self.header)
            if message:
                return f"in replica {index}, {message}"
        return None

    def __repr__(self) -> str:
        header = self.header
        return f"<Correction of {header.feature_names} given {header.condition_names}, {self.digest[:12]}>"


@dataclass(frozen=True, eq=False, repr=False)
class Categories(Model[CategoriesHeader]):
    """One `Correction` for each category of objects, in one file.

    Iteration yields the category names, and `model["barrel"]` returns the correction of a category.
    """

    TASK = "correction in categories"

    @classmethod
    def from_models(cls, cuts: Mapping[str, str], models: Mapping[str, Correction]) -> Self:
        """Combine the corrections of several categories.

        Args:
            cuts: The expression that selects each category, by name. The result has this order.
            models: The correction of each category, by name.

        Returns:
            The combined model.
        """
        categories = []
        arrays: dict[str, Array] = {}
        for index, (name, cut) in enumerate(cuts.items()):
            categories.append(Category(name=name, cut=cut, header=models[name].header))
            arrays |= {f"category{index}.{key}": array for key, array in models[name].arrays.items()}
        return cls.build(CategoriesHeader(categories=tuple(categories)), arrays)

    def __iter__(self) -> Iterator[str]:
        return (category.name for category in self.header.categories)

    def __getitem__(self, name: str) -> Correction:
        names = list(self)
        if name not in names:
            raise ConfigError(f"the model has no category {name!r}.{format_suggestions(str(name), names)}")
        index = names.index(name)
        prefix = f"category{index}."
        arrays = {key.removeprefix(prefix): array for key, array in self.arrays.items() if key.startswith(prefix)}
        return Correction(self.header.categories[index].header, arrays, f"{self.digest}:{index}")

    @classmethod
    def _migrate_format_1(cls, fields: dict[str, Any], arrays: dict[str, Array]) -> ModelContents:
        raise ValueError("format 1 has no categories")

    def _list_array_names(self) -> Iterable[str]:
        return [f"category{index}.{key}" for index, name in enumerate(self) for key in self[name]._list_array_names()]

    def _find_validation_error(self) -> str | None:
        for name in self:
            message = self[name]._find_validation_error()
            if message:
                return f"in {name!r}, {message}"
        return None

    def __repr__(self) -> str:
        return f"<Correction in the categories {list(self)}, {self.digest[:12]}>"


def _get_flow_shapes(header: Header) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the arrays that an engine needs: the weights and the quantile tables."""
    table_count = len(header.conditions) + 2 * len(header.coordinates)
    return header.weight_shapes | {"knots": (2, ANY_SIZE), "table_starts": (table_count + 1,)}


def _get_auxiliary_shapes(header: Header) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the arrays that the nominal model has, and its replicas and variations do not."""
    feature_count = len(header.features)
    condition_count = len(header.conditions)
    return {
        "check_inputs": (feature_count + condition_count, limits.CHECK_ROWS),
        "check_noise": (len(header.coordinates), limits.CHECK_ROWS),
        "check_outputs": (feature_count, limits.CHECK_ROWS),
        "row_hashes": (2, ANY_SIZE),
        "reweighting_terms": ((condition_count + 1) * (condition_count + 2) // 2,),
        "reweighting_slices": (2, condition_count, ANY_SIZE),
    }


def _find_flow_error(model: Correction, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """Return a message for the first array, table or tail slope that is invalid, or None."""
    message = find_array_error(model.arrays, shapes, _INTEGER_DTYPES)
    if message:
        return message
    knots = model.arrays["knots"]
    starts = model.arrays["table_starts"].astype(np.int64)
    sizes = np.diff(starts)
    if starts[0] != 0 or starts[-1] != knots.shape[1] or sizes.min() < 1 or sizes.max() > limits.MAX_KNOTS:
        return f"'table_starts' does not divide the {knots.shape[1]} 'knots' into tables of 1 to {limits.MAX_KNOTS}"
    for index, table in enumerate(np.split(knots, starts[1:-1], axis=1)):
        if (table[:, 1:] < table[:, :-1]).any():
            return f"the 'knots' of table {index} are not in ascending order"
    for coordinate in model.header.coordinates:
        if not all(0 <= slope <= MAX_ABS_VALUE for slope in coordinate.tail_slopes):
            return f"the tail_slopes {coordinate.tail_slopes} of {coordinate.name!r} are negative or overflow float32"
    return None


def _find_replica_error(replica: Correction, nominal_header: Header) -> str | None:
    """Return a message if `replica` is invalid or does not match the nominal model, or None."""
    header = replica.header
    message = _find_flow_error(replica, _get_flow_shapes(header))
    if message:
        return message
    if header.inputs != nominal_header.inputs:
        return f"the inputs are {header.inputs}; expected {nominal_header.inputs}"
    names = sorted(coordinate.name for coordinate in header.coordinates)
    expected_names = sorted(coordinate.name for coordinate in nominal_header.coordinates)
    if names != expected_names:
        return f"the coordinates are {names}; expected {expected_names}"
    return None
