"""One model with its settings for one collection, and the lookup of its input columns in events."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.object_keys import EVENT_COLUMN, SeedColumns
from flowmorph.errors import ConfigError
from flowmorph.io.columns import Columns
from flowmorph.io.expression import Expression
from flowmorph.io.names import NameResolver, Source, list_column_names

# Takes a collection and the column names that locate it, and returns the columns relative to that collection.
ColumnViews: TypeAlias = Callable[..., Columns]


def make_column_views(events: Any) -> ColumnViews:
    """Return a cached factory of `Columns` for `events`, so that models of one collection share its lookup."""
    return cache(partial(Columns, events))


class ResolvedInputs(NamedTuple):
    """The columns that a model reads.

    Attributes:
        sources: the source of each feature, condition and seed column, by the model's name for it.
        seed_columns: the names of the columns that seed the random numbers.
    """

    sources: dict[str, Source]
    seed_columns: SeedColumns


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """One model or category for one collection. A `FlowCorrector` is a list of these.

    Attributes:
        model: the nominal model.
        origin: the model's file, or "model <position in the list>".
        category_name: the category's name, or None for a model without categories.
        collection: the collection to correct, or None for top-level columns.
        name_map: {the model's name: a name or expression in the events}.
        cut: selects the objects to correct, and includes the category's cut. None selects all.
        category: the category's cut.
        variants: {suffix of the output fields: model}, with the nominal model first.
        is_data: the user's setting of the sample type.
    """

    model: Correction
    origin: str
    category_name: str | None
    collection: str | None
    name_map: Mapping[str, str]
    cut: Expression | None
    category: str | None
    variants: Mapping[str, Correction]
    is_data: bool | None

    @property
    def label(self) -> str:
        """The name of this model in messages."""
        return self.origin if self.category is None else f"the category {self.category_name!r} of {self.origin}"

    def list_resolvers(self, views: ColumnViews) -> list[NameResolver]:
        """Return a resolver for each naming convention under which the events have the model's inputs.

        The conventions are, in order of precedence, the names and units of the training simulation, those of the
        model, and those of the training data. `name_map` overrides each.

        Args:
            views: the result of `make_column_views` for the events.

        Returns:
            At least one resolver. If no convention matches, it has only `name_map`, and raises for the missing column.

        Raises:
            ConfigError: if two name maps of the training simulation match and give different columns.
        """
        header = self.model.header
        name_maps = self._merge_name_maps([*header.simulation_names, {}, *header.data_names])
        first_feature = header.feature_names[0]
        anchor_names: list[str] = []
        for name_map in name_maps:
            text = name_map.get(first_feature, first_feature)
            anchor_names += [text, *list_column_names(text)]
        columns = views(self.collection, *dict.fromkeys(anchor_names))
        resolvers = [NameResolver(columns, name_map) for name_map in name_maps]
        if len(resolvers) == 1:
            return resolvers
        for required_names in (header.inputs, header.feature_names):  # real data may lack a condition
            matches = [resolver for resolver in resolvers if all(map(resolver.has, required_names))]
            if matches:
                simulation_maps = self._merge_name_maps(header.simulation_names)
                simulation_matches = [resolver for resolver in matches if resolver.name_map in simulation_maps]
                _raise_if_ambiguous(simulation_matches, required_names)
                return matches
        return [NameResolver(columns, self.name_map)]

    def resolve_features(self, resolver: NameResolver) -> dict[str, Source]:
        """Return the source of each feature in the events of `resolver`."""
        return {name: resolver.resolve_feature(name) for name in self.model.header.feature_names}

    def resolve_inputs(self, resolver: NameResolver) -> ResolvedInputs:
        """Return the sources of the features, conditions and seed columns in the events of `resolver`."""
        header = self.model.header
        features = self.resolve_features(resolver)
        seed_columns = SeedColumns.select(
            header.hash_order,
            header.condition_names,
            header.id,
            lambda name: resolver.has(name, member_only=name != EVENT_COLUMN),
        )
        other_names = [name for name in (*header.condition_names, *seed_columns.names) if name not in features]
        return ResolvedInputs(features | {name: resolver.require(name) for name in other_names}, seed_columns)

    def _merge_name_maps(self, stored_maps: Iterable[Mapping[str, str]]) -> list[dict[str, str]]:
        """Override each of `stored_maps` with the user's `name_map`, and remove duplicates."""
        merged_maps = ({**name_map, **self.name_map} for name_map in stored_maps)
        unique_items = dict.fromkeys(tuple(sorted(name_map.items())) for name_map in merged_maps)
        return [dict(items) for items in unique_items]


def _raise_if_ambiguous(resolvers: list[NameResolver], input_names: Iterable[str]) -> None:
    for name in input_names:
        if len({resolver.require(name) for resolver in resolvers}) > 1:
            candidates = dict.fromkeys(repr(resolver.name_map.get(name, name)) for resolver in resolvers)
            raise ConfigError(
                f"the training simulation had {name!r} as {' or '.join(candidates)}, and this input has several of "
                "those. Select one with `name_map`."
            )
