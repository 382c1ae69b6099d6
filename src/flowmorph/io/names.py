"""Resolve a model's input names to columns and expressions, and evaluate them as flat arrays."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from flowmorph.aliases import Array
from flowmorph.errors import ConfigError, MissingColumnError
from flowmorph.io.columns import ColumnPath, Columns
from flowmorph.io.expression import Expression, parse_expression
from flowmorph.io.flat import FlatColumns


@dataclass(frozen=True)
class Formula:
    """The `text` of an expression, and its `operands`: each name in it, with the source that it resolves to."""

    text: str
    operands: tuple[tuple[str, Source], ...] = ()


Source: TypeAlias = ColumnPath | Formula
ColumnReader: TypeAlias = Callable[[ColumnPath], Any]


class NameResolver:
    """A resolver that tries a name as a key of `name_map`, then as a column, then as an expression of such names.

    Args:
        columns: The available columns.
        name_map: The column or expression for a name. Its values are not mapped again, so `{"pt": "pt / 1000"}`
            converts a unit.
    """

    def __init__(self, columns: Columns, name_map: Mapping[str, str] | None = None) -> None:
        self.columns = columns
        self.name_map = name_map or {}

    def require(self, name: str, *, member_only: bool = False) -> Source:
        """Resolve a name.

        Args:
            name: A key of `name_map`, a column, a list element such as `weights[0]`, or an expression.
            member_only: Whether all columns must belong to the collection, if there is one.

        Returns:
            The path of the column, or the resolved expression.

        Raises:
            MissingColumnError: If a column does not exist.
            ConfigError: If an expression is invalid, or a name is ambiguous.
        """
        if name in self.name_map:
            return NameResolver(self.columns).require(self.name_map[name], member_only=member_only)
        path = self.columns.find(name, member_only=member_only)
        if path:
            return path
        match = re.fullmatch(r"(?P<column>[\w.:]+)(?P<indices>(?:\[-?\d+\])+)", name)
        if match:
            source = self.require(match["column"], member_only=member_only)
            if isinstance(source, Formula):
                raise ConfigError(f"{name!r} needs a column of lists, and {match['column']!r} is an expression.")
            # Each key of a path indexes the innermost lists, so the last index is applied first.
            return (*source, *reversed(re.findall(r"\[.*?\]", match["indices"])))
        expression = _parse_compound_expression(name)
        if expression:
            return self.resolve_expression(expression, member_only=member_only)
        return self.columns.require(name, member_only=member_only)

    def has(self, name: str, *, member_only: bool = False) -> bool:
        """Return whether `require` can resolve `name`."""
        if name not in self.name_map and name.isidentifier():  # avoids the slow search for similar names
            return self.columns.find(name, member_only=member_only) is not None
        try:
            self.require(name, member_only=member_only)
        except (MissingColumnError, ConfigError):
            return False
        return True

    def resolve_expression(self, expression: Expression, *, member_only: bool = False) -> Formula:
        """Resolve each name in `expression` with `require`."""
        operands = tuple((name, self.require(name, member_only=member_only)) for name in expression.names)
        return Formula(expression.text, operands)

    def resolve_feature(self, name: str) -> Source:
        """Resolve the name of a feature.

        Returns:
            A field of the collection, optionally times a constant. The corrected values are stored beside that field,
            in its unit.

        Raises:
            MissingColumnError: If the collection has no such field.
            ConfigError: If `name` resolves to any other expression, or to a list element.
        """
        source = self.require(name, member_only=True)
        if not get_unit_factor(source) or any(key.startswith("[") for key in get_field_path(source)[1:]):
            raise ConfigError(
                f"the feature {name!r} must be a column, or a column times or divided by a number, "
                f"not {self.name_map.get(name, name)!r}."
            )
        return source


def _parse_compound_expression(name: str) -> Expression | None:
    """Parse `name`, or return None if it is a single name, including an unparsable one such as `jet pt`."""
    try:
        expression = parse_expression(name)
    except ConfigError:
        if "(" in name:
            raise
        return None
    return None if expression.names == [name] else expression


def list_column_names(name: str) -> list[str]:
    """Return the column names in the name or expression `name`, without indices such as `[0]`."""
    try:
        expression = parse_expression(name)
    except ConfigError:
        return [name]
    return [operand.partition("[")[0] for operand in expression.names]


def get_unit_factor(source: Source) -> float | None:
    """Return the constant c if `source` equals c times one column, and otherwise None."""
    if not isinstance(source, Formula):
        return 1.0
    if any(isinstance(operand, Formula) for _, operand in source.operands):
        return None
    return parse_expression(source.text).factor


def get_field_path(feature: Source) -> ColumnPath:
    """Return the path of the column that `feature` reads."""
    _, path = next(iter_leaf_paths([("", feature)]))
    return path


def iter_leaf_paths(sources: Iterable[tuple[str, Source]]) -> Iterator[tuple[str, ColumnPath]]:
    """Yield the name and path of each column that the (name, source) pairs `sources` read, through all formulas."""
    for name, source in sources:
        if isinstance(source, Formula):
            yield from iter_leaf_paths(source.operands)
        else:
            yield name, source


def map_paths(source: Source, function: Callable[[ColumnPath], ColumnPath]) -> Source:
    """Return `source` with `function` applied to each of its column paths."""
    if not isinstance(source, Formula):
        return function(source)
    return Formula(source.text, tuple((name, map_paths(operand, function)) for name, operand in source.operands))


class ValueTable:
    """The values of sources as flat arrays of shape `(n_rows,)`, with one row per object. Index it with a source.

    Args:
        read_column: Returns the column at a path.
        sources: (name, source) pairs, whose columns are read at once. The names appear in error messages.
        features: The sources among them that define the objects.

    Attributes:
        rows: The number of rows.
        incomplete: The number of objects that were dropped because a column is None.
    """

    def __init__(
        self, read_column: ColumnReader, sources: Iterable[tuple[str, Source]], features: Iterable[Source]
    ) -> None:
        self._labels: dict[ColumnPath, str] = {}  # a unique name for each column
        for name, path in iter_leaf_paths(sources):
            if path not in self._labels:
                self._labels[path] = name if name not in self._labels.values() else f"{name} ({'.'.join(path)})"
        columns = {label: read_column(path) for path, label in self._labels.items()}
        self._flat = FlatColumns(columns, [self._labels[get_field_path(feature)] for feature in features])
        self.rows = self._flat.rows
        self.incomplete = self._flat.incomplete
        self._formula_cache: dict[Formula, Array] = {}

    def __getitem__(self, source: Source) -> Array:
        if not isinstance(source, Formula):
            return self._flat.columns[self._labels[source]]
        if source not in self._formula_cache:
            self._formula_cache[source] = parse_expression(source.text)(self._get_operands(source), self.rows)
        return self._formula_cache[source]

    def evaluate_cut(self, cut: Formula) -> Array:
        """Return the boolean mask of the rows that pass `cut`, of shape `(n_rows,)`."""
        expression = parse_expression(cut.text)
        if not cut.operands:  # a constant
            return np.full(self.rows, expression.evaluate_cut({}, 1)[0])
        return expression.evaluate_cut(self._get_operands(cut), self.rows)

    def get_named_columns(self, sources: Mapping[str, Source], features: Sequence[str]) -> FlatColumns:
        """Return the values of `sources` under their keys, of which `features` are those that define the rows."""
        return FlatColumns({name: self[source] for name, source in sources.items()}, features)

    def restore(self, path: ColumnPath, values: Array) -> Any:
        """Return `values`, of shape `(n_rows,)`, in the original structure of the feature at `path`."""
        return self._flat.restore(self._labels[path], values)

    def _get_operands(self, formula: Formula) -> dict[str, Array]:
        return {name: self[source] for name, source in formula.operands}
