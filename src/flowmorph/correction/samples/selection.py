"""Read the rows of one tree or set of arrays, and apply the config's cuts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, compress
from typing import Any, NamedTuple

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.config import Config, Sample
from flowmorph.correction.model.object_keys import EVENT_COLUMN, SeedColumns
from flowmorph.correction.samples.precision import loses_resolution
from flowmorph.correction.samples.rows import Rows
from flowmorph.errors import ConfigError, FlowmorphError
from flowmorph.io.columns import Columns
from flowmorph.io.expression import Expression
from flowmorph.io.names import Formula, NameResolver, Source, ValueTable, iter_leaf_paths, list_column_names
from flowmorph.io.ntuples import Ntuple

_NAN_FORMULA = Formula("1e999 - 1e999")


@dataclass
class Cutflow:
    """The row counts of a sample at each step of its selection. The field names are keys of the model's provenance.

    Attributes:
        files: The number of files.
        read: All rows.
        selected: Rows that pass the cuts and have a nonzero weight.
        non_finite: Selected rows that are dropped for a missing or non-finite input.
        over_max_rows: Rows that are dropped to respect the config's `max_rows`.
        other_part: In training, the held-out rows. In validation, the training rows.
        outside_common_range: Rows that are dropped because a sample is empty at their conditions.
        used: The remaining rows.
        negative_weights: Used rows with a negative weight.
        capped_weights: Used rows whose weight is capped.
        effective_rows: (Σw)² / Σw² of the used rows.
    """

    files: int = 0
    read: int = 0
    selected: int = 0
    non_finite: int = 0
    over_max_rows: int = 0
    other_part: int = 0
    outside_common_range: int = 0
    used: int = 0
    negative_weights: int = 0
    capped_weights: int = 0
    effective_rows: float = 0.0


class _ColumnBinding(NamedTuple):
    """The config's names and expressions, resolved against the columns of one collection."""

    sources: dict[str, Source]
    seed_columns: SeedColumns
    weight: Formula
    cuts: list[Formula]
    categories: dict[str, Formula]

    @property
    def required_sources(self) -> list[tuple[str, Source]]:
        """Everything to read, each with its name. Formulas have an empty name."""
        formulas = [self.weight, *self.cuts, *self.categories.values()]
        return [*self.sources.items(), *(("", formula) for formula in formulas)]


class RowSelector:
    """The reader of one tree or set of arrays.

    Args:
        config: The training config.
        sample: The entry of `config.mc` or `config.data` that the input belongs to.
        cutflow: Is updated in place.
        extra_names: The columns to read into `Rows.extras`.
        contains_training_rows: Is called with each chunk before the cuts, until it returns True.
        is_data: Whether the input is real data.

    Attributes:
        is_training_file: Whether `contains_training_rows` has returned True.
        non_finite_names: The inputs that have a non-finite value in a selected row.
        low_resolution_names: The inputs whose distinct values the conversion to float32 merges.
    """

    def __init__(
        self,
        config: Config,
        sample: Sample,
        cutflow: Cutflow,
        extra_names: Sequence[str],
        contains_training_rows: Callable[[Rows], bool],
        *,
        is_data: bool,
    ) -> None:
        self.is_training_file = False
        self.non_finite_names: set[str] = set()
        self.low_resolution_names: set[str] = set()
        self._config = config
        self._sample = sample
        self._cutflow = cutflow
        self._extra_names = extra_names
        self._contains_training_rows = contains_training_rows
        self._is_data = is_data

    def read_chunks(self, source: Any) -> Iterator[Rows]:
        """Yield the selected rows of each chunk and collection of `source`, which is an `Ntuple` or arrays."""
        if not isinstance(source, Ntuple):
            for collection in self._config.collections:
                yield self._select_rows(Columns(source), self._bind_columns(source, collection))
            return
        if not source.branches:  # a job that selected no event may have written no branch
            return
        branches = dict.fromkeys(source.branches)
        bindings = [self._bind_columns(branches, collection) for collection in self._config.collections]
        branch_names = [path[0] for binding in bindings for _, path in iter_leaf_paths(binding.required_sources)]
        for chunk in source.chunks(branch_names):
            for binding in bindings:
                yield self._select_rows(Columns(chunk), binding)

    def _bind_columns(self, events: Any, collection: str | None) -> _ColumnBinding:
        config, sample = self._config, self._sample
        first_feature = sample.name_map.get(config.features[0], config.features[0])
        columns = Columns(events, collection, first_feature, *list_column_names(first_feature))
        resolver = NameResolver(columns, sample.name_map)
        sources = {name: resolver.resolve_feature(name) for name in config.features}
        seed_columns = SeedColumns.select(
            config.features,
            config.conditions,
            config.id,
            lambda name: resolver.has(name, member_only=name != EVENT_COLUMN),
        )
        categories = {name: self._bind_category(resolver, name) for name in config.categories}
        if config.apply_to:
            # Real data are never corrected, so they may lack the columns of `apply_to`, such as truth labels.
            for name in Expression(config.apply_to).names:
                if not self._is_data:
                    resolver.require(name)
                elif name in self._extra_names and not resolver.has(name):
                    sources[name] = _NAN_FORMULA
        for name in (*config.conditions, *seed_columns.names, *self._extra_names):
            if name not in sources:
                sources[name] = resolver.require(name)
        cuts = [resolver.resolve_expression(Expression(cut)) for cut in (config.cut, sample.cut, config.within) if cut]
        weight = resolver.resolve_expression(Expression(sample.weight or "1"))
        return _ColumnBinding(sources, seed_columns, weight, cuts, categories)

    def _bind_category(self, resolver: NameResolver, name: str) -> Formula:
        cut = Expression(self._config.categories[name])
        try:
            return resolver.resolve_expression(cut)
        except FlowmorphError as error:
            if self._is_data:
                hint = "If only simulation has that label, give each data sample its value in a `name_map`."
                error.args = (f"{error} {hint}",)
            raise

    def _select_rows(self, columns: Columns, binding: _ColumnBinding) -> Rows:
        feature_names = self._config.features
        feature_sources = [binding.sources[name] for name in feature_names]
        values = ValueTable(columns.__getitem__, binding.required_sources, feature_sources)
        table = values.get_named_columns(binding.sources, feature_names)
        weights = values[binding.weight].astype(np.float64)
        is_selected = weights != 0
        for cut in binding.cuts:
            is_selected &= values.evaluate_cut(cut)
        if invalid_count := np.count_nonzero(is_selected & ~np.isfinite(weights)):
            raise FlowmorphError(
                f"the weight {binding.weight.text!r} is not finite in {invalid_count:,} selected rows."
            )
        _raise_if_overlapping(
            {name: values.evaluate_cut(cut) & is_selected for name, cut in binding.categories.items()}
        )

        input_names = feature_names + self._config.conditions
        inputs = table.to_matrix(input_names)
        is_finite = np.isfinite(inputs)
        is_usable = is_selected & is_finite.all(axis=0)
        self.non_finite_names.update(compress(input_names, (is_selected & ~is_finite).any(axis=1)))
        for name in input_names:
            column = table.columns[name]
            if not np.can_cast(column.dtype, np.float32) and loses_resolution(column[is_usable]):
                self.low_resolution_names.add(name)
        self._cutflow.read += table.rows + values.incomplete
        self._cutflow.selected += int(is_selected.sum()) + values.incomplete
        self._cutflow.non_finite += int((is_selected & ~is_usable).sum()) + values.incomplete

        features, conditions = np.split(inputs, [len(feature_names)])
        keys = binding.seed_columns.keys(table.columns)
        rows = Rows(features, conditions, table.to_matrix(self._extra_names), weights, keys)
        self.is_training_file = self.is_training_file or self._contains_training_rows(rows)
        return rows.take(is_usable)


def _raise_if_overlapping(category_masks: Mapping[str, Array]) -> None:
    for first, second in combinations(category_masks, 2):
        if overlap_count := np.count_nonzero(category_masks[first] & category_masks[second]):
            raise ConfigError(f"the categories {first!r} and {second!r} overlap: {overlap_count:,} rows are in both.")
