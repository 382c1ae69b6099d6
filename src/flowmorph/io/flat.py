"""Convert columns of any structure to flat NumPy arrays with one row per object, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import awkward as ak
import numpy as np

from flowmorph.aliases import Array
from flowmorph.errors import ConfigError


class FlatColumns:
    """Flattened columns, in which event-level values are repeated for each object.

    Args:
        columns: NumPy arrays, awkward arrays, lists or scalars, by name.
        features: The names of the columns that define the objects. They must have the same structure.

    Attributes:
        columns: Arrays of shape `(n_rows,)`. They may be views of the caller's buffers, and must not be modified.
        rows: The number of rows.
        incomplete: The number of objects that were dropped because a column is None.

    Raises:
        ConfigError: If a column is not numeric, or cannot be broadcast to the features.
    """

    def __init__(self, columns: Mapping[str, Any], features: Sequence[str]) -> None:
        self._originals = {name: _to_numeric_array(name, column) for name, column in columns.items()}
        # For each feature, the index of each row among its leaf values. It is empty if no column has an option type.
        self._leaf_indices: dict[str, Array] = {}
        self.incomplete = 0
        if all(type(column) is np.ndarray for column in self._originals.values()):
            self.columns = self._flatten_numpy(features)
        else:
            self.columns = self._flatten_awkward(features)
        self.rows = len(self.columns[features[0]])

    def to_matrix(self, names: Sequence[str], rows: slice = slice(None)) -> Array:
        """Stack the `rows` of the columns `names` as float32, of shape `(n_names, n_rows)`. Overflow gives infinity."""
        matrix = np.empty((len(names), len(range(self.rows)[rows])), np.float32)
        with np.errstate(over="ignore"):
            for index, name in enumerate(names):
                matrix[index] = self.columns[name][rows]
        return matrix

    def restore(self, name: str, values: Array) -> Any:
        """Undo the flattening.

        Args:
            name: The feature whose structure the result has.
            values: An array of shape `(n_rows,)`.

        Returns:
            A NumPy or awkward array, like the feature. Objects that were dropped keep the feature's original value.
        """
        original = self._originals[name]
        if type(original) is np.ndarray and not self._leaf_indices:
            return values.reshape(original.shape)
        layout = _to_packed_layout(original)
        leaf_values = values
        if name in self._leaf_indices:
            leaf_values = _get_leaf_values(layout).astype(values.dtype)
            leaf_values[self._leaf_indices[name]] = values
        restored = ak.Array(_replace_leaf(layout, ak.contents.NumpyArray(leaf_values)))
        return ak.to_numpy(restored) if isinstance(original, np.ndarray) else restored

    def _flatten_numpy(self, features: Sequence[str]) -> dict[str, Array]:
        shape = self._originals[features[0]].shape
        flat_columns = {}
        for name, column in self._originals.items():
            expected_shape = shape if name in features else shape[: column.ndim]
            if column.shape != expected_shape:
                raise ConfigError(f"{name!r} has shape {column.shape}, but {features[0]!r} has {shape}.")
            # The transposes align the leading axes, as awkward's broadcasting does.
            flat_columns[name] = np.broadcast_to(column.T, shape[::-1]).T.reshape(-1)
        return flat_columns

    def _flatten_awkward(self, features: Sequence[str]) -> dict[str, Array]:
        scalars = {name: column for name, column in self._originals.items() if column.ndim == 0}
        layouts = {name: _to_packed_layout(column) for name, column in self._originals.items() if name not in scalars}
        reference = layouts[features[0]]
        for name, layout in layouts.items():
            depth = layout.purelist_depth
            if depth > reference.purelist_depth or (name in features and depth < reference.purelist_depth):
                raise _make_broadcast_error(name, features[0])
            if layout.length != reference.length:
                raise ConfigError(f"{name!r} has {layout.length} entries, but {features[0]!r} has {reference.length}.")

        # Broadcasting drops the objects with a None, so broadcast each feature's leaf indices too.
        index_layouts = {}
        if any(node.is_option for layout in layouts.values() for node in _list_nodes(layout)):
            for name in features:
                indices = ak.contents.NumpyArray(np.arange(len(_get_leaf_values(layouts[name]))))
                index_layouts[name] = _replace_leaf(layouts[name], indices)
        try:
            arrays = _broadcast_and_flatten([*layouts.values(), *index_layouts.values()])
        except ValueError:
            mismatched_name = next(name for name, layout in layouts.items() if not _can_broadcast(layout, reference))
            raise _make_broadcast_error(mismatched_name, features[0]) from None
        row_count = len(arrays[0])
        self._leaf_indices = dict(zip(index_layouts, arrays[len(layouts) :], strict=True))
        if index_layouts:
            self.incomplete = max(int(ak.count(layouts[name])) for name in features) - row_count
        repeated_scalars = {name: np.broadcast_to(value, row_count) for name, value in scalars.items()}
        return dict(zip(layouts, arrays, strict=False)) | repeated_scalars


def make_virtual_array(template: ak.Array, dtype: np.dtype[Any], compute: Callable[[], ak.Array]) -> ak.Array:
    """Return an array whose values are computed when they are first read.

    Args:
        template: An array with the structure of the result.
        dtype: The type of the values.
        compute: Returns the values, in the structure of `template`.
    """
    layout = _to_packed_layout(template)
    form = ak.forms.NumpyForm(ak.types.numpytype.dtype_to_primitive(dtype), form_key="values")
    buffers = {"values-data": lambda: _get_leaf_values(_to_packed_layout(compute())).astype(dtype, copy=False)}
    leaf = ak.from_buffers(form, _list_nodes(layout)[-1].length, buffers, highlevel=False)
    return ak.Array(_replace_leaf(layout, leaf))


def get_leaf_dtype(column: ak.Array) -> np.dtype[Any]:
    """Return the dtype of the values of `column` without reading them, or float32 if their type is unknown."""
    leaf = _list_nodes(column.layout)[-1]
    return np.dtype(np.float32 if leaf.is_unknown else leaf.dtype)


def get_list_sizes(column: ak.Array) -> list[int | None]:
    """Return the length of the lists of `column` at each depth, with None for a variable length."""
    sizes = []
    item_type = column.type.content
    while hasattr(item_type, "content"):
        if not isinstance(item_type, ak.types.OptionType):
            sizes.append(getattr(item_type, "size", None))
        item_type = item_type.content
    return sizes


def _to_numeric_array(name: str, column: Any) -> Any:
    if not isinstance(column, ak.Array | np.ma.MaskedArray):
        try:
            column = np.asarray(column)
        except ValueError:  # jagged lists
            column = ak.Array(column)
        if isinstance(column, np.ndarray) and column.dtype == object and column.ndim:
            column = ak.from_iter(column)
    if isinstance(column, ak.Array):
        leaf = _list_nodes(column.layout)[-1]
        # The parameter `__array__` marks the characters of a string.
        has_numbers = leaf.is_numpy and leaf.dtype.kind in "biuf" and not leaf.parameter("__array__")
        is_numeric = leaf.is_unknown or has_numbers
    else:
        is_numeric = column.dtype.kind in "biuf"
    if not is_numeric:
        raise ConfigError(f"{name!r} does not hold plain numbers.")
    return column


def _to_packed_layout(column: Any) -> Any:
    return ak.to_packed(column, highlevel=False)


def _list_nodes(layout: Any) -> list[Any]:
    """Return the nodes of `layout` from the outermost to the leaf."""
    nodes = [layout]
    while nodes[-1].is_list or nodes[-1].is_option or nodes[-1].is_indexed:
        nodes.append(nodes[-1].content)
    return nodes


def _get_leaf_values(layout: Any) -> Array:
    leaf = _list_nodes(layout)[-1]
    return np.zeros(0, np.float32) if leaf.is_unknown else np.asarray(leaf.data).reshape(-1)


def _replace_leaf(layout: Any, leaf: Any) -> Any:
    if layout.is_numpy and layout.purelist_depth > 1:
        layout = layout.to_RegularArray()
    return leaf if layout.is_leaf else layout.copy(content=_replace_leaf(layout.content, leaf))


def _broadcast_and_flatten(layouts: list[Any]) -> list[Array]:
    arrays: list[Array] = []

    def collect_leaves(nodes: Any, **_: Any) -> Any:
        if len(layouts) == 1:  # `ak.transform` passes a single node without a list
            nodes = [nodes]
        if all(node.is_leaf for node in nodes):
            arrays.extend(_get_leaf_values(node) for node in nodes)
            return nodes[0]
        return None

    depth = max(layout.purelist_depth for layout in layouts)
    expanded_layouts = [_expand_to_depth(layout, depth) for layout in layouts]
    ak.transform(collect_leaves, *expanded_layouts, numpy_to_regular=True, return_value="none")
    return arrays


def _expand_to_depth(layout: Any, depth: int) -> Any:
    """Append axes of length 1, so that an event-level value also broadcasts to the objects in fixed-size lists."""
    while layout.purelist_depth < depth:
        layout = _replace_leaf(layout, ak.contents.RegularArray(ak.contents.NumpyArray(_get_leaf_values(layout)), 1))
    return layout


def _can_broadcast(*layouts: Any) -> bool:
    try:
        _broadcast_and_flatten(list(layouts))
    except ValueError:
        return False
    return True


def _make_broadcast_error(name: str, feature: str) -> ConfigError:
    return ConfigError(f"{name!r} has neither one value per event nor one for each value of {feature!r}.")
