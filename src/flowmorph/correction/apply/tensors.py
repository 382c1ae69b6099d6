"""Input columns that are torch tensors, which are corrected on their device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from flowmorph.errors import ConfigError, DeviceError
from flowmorph.io.columns import ColumnPath
from flowmorph.io.names import Formula, Source, ValueTable, iter_leaf_paths
from flowmorph.runtime.arrays import AnyArray, is_tensor
from flowmorph.runtime.host import HOST, Device


def are_tensors_on_device(device: Device, columns: Iterable[Any]) -> bool:
    """Return whether all `columns` are tensors on the torch device `device`.

    Raises:
        DeviceError: if some column is on a GPU, and not all are on `device`.
    """
    device_names = {str(column.device) if is_tensor(column) else None for column in columns}
    if device is not HOST and device_names == {device.name}:
        return True
    if device_names - {None, "cpu"}:
        actual = ", ".join(sorted(name or "not a tensor" for name in device_names))
        raise DeviceError(f"tensors on a GPU must all be on the corrector's device, {device.name}; got: {actual}.")
    return False


class TensorTable:
    """The interface of `ValueTable` for flat tensors. Only the operands of an expression are copied to the host.

    Args:
        columns: {path: tensor of shape `(n_rows,)`}.
        device: the device of the tensors.

    Raises:
        ConfigError: if a tensor has another shape.
    """

    incomplete = 0  # the number of objects with a missing input; tensors have no missing values

    def __init__(self, columns: Mapping[ColumnPath, AnyArray], device: Device) -> None:
        self._columns = {path: column.detach() for path, column in columns.items()}
        self._device = device
        self._shape = next(iter(columns.values())).shape
        for path, column in columns.items():
            if column.ndim != 1 or column.shape != self._shape:
                raise ConfigError(
                    f"tensors must be flat and equally long, but {'_'.join(path)!r} has shape {tuple(column.shape)}."
                )

    def __getitem__(self, source: Source) -> AnyArray:
        if isinstance(source, Formula):
            return self._evaluate_on_host(source, ValueTable.__getitem__)
        return self._columns[source]

    def evaluate_cut(self, cut: Formula) -> AnyArray:
        """Return the boolean mask of the rows that pass `cut`."""
        return self._evaluate_on_host(cut, ValueTable.evaluate_cut)

    def restore(self, path: ColumnPath, values: AnyArray) -> AnyArray:
        """Return `values`, since the column at `path` has no list structure to restore."""
        return values

    def _evaluate_on_host(self, formula: Formula, evaluate: Callable[[ValueTable, Formula], Any]) -> AnyArray:
        """Evaluate `formula` with NumPy. A constant is evaluated for one dummy row, and broadcast."""

        def read_column(path: ColumnPath) -> AnyArray:
            return self._device.get(self._columns[path]) if path else np.zeros(1)

        operands = list(iter_leaf_paths([("", formula)])) or [("", ())]
        _, first_path = operands[0]
        table = ValueTable(read_column, operands, [first_path])
        return self._device.put(np.array(evaluate(table, formula))).expand(self._shape[0])
