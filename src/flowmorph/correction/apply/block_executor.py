"""Run an engine over flat columns in blocks of rows. This logic is common to all engines and devices."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from flowmorph.correction.apply.summary import Counts
from flowmorph.correction.flow.engine import get_engine
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.object_keys import SeedColumns
from flowmorph.correction.model.schema import Feature
from flowmorph.correction.model.support import find_unchanged_values
from flowmorph.correction.model.transform import CONDITION_OUT_OF_RANGE, FAR_TAIL, NON_FINITE, OUTSIDE_SUPPORT
from flowmorph.io.expression import parse_expression
from flowmorph.runtime.arrays import AnyArray, as_array_like, cast, get_array_namespace, is_tensor
from flowmorph.runtime.host import Device
from flowmorph.runtime.threads import map_blocks

BLOCK_ROWS = 8192  # a block's matrices fit in the CPU cache, and its Python overhead is a few percent
_BYTES_PER_INPUT_VALUE = 50  # an estimate of the device memory, with all temporaries

# Status bits that this module sets. They follow the engine's, of which NON_FINITE is the highest.
_OUTSIDE_WITHIN = 2 * NON_FINITE
_CROSSING_WITHIN = 4 * NON_FINITE

_COUNT_NAME_BY_STATUS = {
    FAR_TAIL: "far_tail",
    OUTSIDE_SUPPORT: "outside_support",
    CONDITION_OUT_OF_RANGE: "condition_out_of_range",
    NON_FINITE: "non_finite",
    _OUTSIDE_WITHIN: "outside_within",
    _CROSSING_WITHIN: "crossing_within",
}


class BlockExecutor:
    """Corrects flat NumPy arrays, or tensors that are already on the device.

    Args:
        model: the model to apply.
        device: the device whose engine runs it.
        count_by_feature: whether to fill `Counts.unchanged_by_feature` and `Counts.unphysical`.
    """

    def __init__(self, model: Correction, device: Device, *, count_by_feature: bool = True) -> None:
        self.model = model
        self.header = model.header
        self.device = device
        self._count_by_feature = count_by_feature
        self._streams = self.header.stream_salts
        self._within = parse_expression(self.header.within) if self.header.within else None

    def __call__(
        self, columns: Mapping[str, AnyArray], seed_columns: SeedColumns, selected: AnyArray, threads: int | None
    ) -> tuple[dict[str, AnyArray], Counts]:
        """Correct the selected rows whose inputs are finite.

        Args:
            columns: the features, conditions and seed columns by the model's names, each of shape `(n_rows,)`.
            seed_columns: the names of the columns that seed the random numbers.
            selected: a boolean mask of shape `(n_rows,)`. The other rows are copied unchanged.
            threads: the maximum number of threads, or None for the default.

        Returns:
            A new array of shape `(n_rows,)` for each feature, and the counts of the selected rows.
        """
        xp = get_array_namespace(selected)
        results = {feature.name: _allocate_result(feature, columns[feature.name]) for feature in self.header.features}
        status = xp.zeros_like(selected, dtype=xp.int8)

        @np.errstate(over="ignore", invalid="ignore")
        def correct_block(block: slice) -> None:
            block_mask = selected[block]
            if block_mask.all():
                rows = slice(None)
            else:
                rows = xp.where(block_mask)[0]
                for name, result in results.items():
                    result[block] = columns[name][block]
            if not block_mask.any():  # real data may lack the conditions
                return
            block_columns = {name: columns[name][block][rows] for name in {*self.header.inputs, *seed_columns.names}}
            inputs = xp.stack([cast(block_columns[name], "float32") for name in self.header.inputs])
            seeds, settings = seed_columns.seeds(block_columns, self._streams)
            corrected, block_status = self._run_engine(inputs, seeds, settings)
            status[block][rows] = block_status
            for (name, result), old, new in zip(results.items(), inputs, corrected, strict=False):
                if block_columns[name].dtype != new.dtype:  # an unchanged value keeps its full precision
                    is_unchanged = (new == old) | xp.isnan(old)
                    new = xp.where(is_unchanged, block_columns[name], _cast_saturating(new, result.dtype))
                result[block][rows] = new

        block_size, worker_count = self._plan_blocks(threads) if selected.any() else (BLOCK_ROWS, 1)
        if is_tensor(selected):
            worker_count = 1  # the work is queued on the caller's CUDA stream, which is local to its thread
        map_blocks(correct_block, len(selected), block_size, worker_count)
        return results, self._count_objects(columns, status, int(selected.sum()))

    def _count_objects(self, columns: Mapping[str, AnyArray], status: AnyArray, selected_count: int) -> Counts:
        """Count the status bits. The few rows outside the support are evaluated again, to count them by feature."""
        (flagged_rows,) = get_array_namespace(status).where(status != 0)
        flags = self._copy_to_host(status[flagged_rows])
        counts = {name: int(np.count_nonzero(flags & bit)) for bit, name in _COUNT_NAME_BY_STATUS.items()}
        counts["corrected"] = selected_count - int(np.count_nonzero(flags & ~(FAR_TAIL | CONDITION_OUT_OF_RANGE)))
        counts["on_gpu"] = counts["corrected"] if self.device.is_gpu else 0
        by_feature = {}
        if self._count_by_feature and counts["outside_support"]:
            rows = flagged_rows[(status[flagged_rows] & OUTSIDE_SUPPORT) > 0]
            inputs = np.stack([self._copy_to_host(cast(columns[name][rows], "float32")) for name in self.header.inputs])
            unchanged, unphysical = find_unchanged_values(self.header, self.model.support, inputs)
            by_feature = dict(zip(self.header.feature_names, unchanged.sum(axis=1).tolist(), strict=True))
            counts["unphysical"] = int(unphysical.sum())
        return Counts(**counts, unchanged_by_feature=by_feature, evidence=())

    def _copy_to_host(self, values: AnyArray) -> AnyArray:
        return self.device.get(values) if is_tensor(values) else values

    def _plan_blocks(self, threads: int | None) -> tuple[int, int]:
        """Return the number of rows in a block, and the number of worker threads."""
        engine = get_engine(self.model, self.device)
        row_bytes = _BYTES_PER_INPUT_VALUE * len(self.header.inputs)
        return self.device.schedule(engine, rows=BLOCK_ROWS, row_bytes=row_bytes, threads=threads)

    def _run_engine(self, inputs: AnyArray, seeds: AnyArray, settings: Mapping[str, int]) -> tuple[AnyArray, AnyArray]:
        """Map `(n_inputs, n_rows)` inputs to `(n_features, n_rows)` corrected values and an `(n_rows,)` status."""
        xp = get_array_namespace(inputs)
        device = self.device
        engine = get_engine(self.model, device)
        if is_tensor(inputs):
            outputs = engine(inputs, seeds, **settings)
        else:
            with device.use_stream():
                outputs = device.get(engine(device.put(inputs), device.put(seeds), **settings))
        corrected = outputs[:-1]
        status = cast(outputs[-1], "int8")
        if self._within:  # an object that fails the cut before or after the correction is reverted
            features, conditions = inputs[: len(corrected)], inputs[len(corrected) :]
            was_within = self._evaluate_within(inputs)
            stays_within = was_within & self._evaluate_within(xp.concatenate([corrected, conditions]))
            corrected = xp.where(stays_within, corrected, features)
            is_reverted = ~stays_within & (status != NON_FINITE)
            status[is_reverted & was_within] = _CROSSING_WITHIN
            status[is_reverted & ~was_within] = _OUTSIDE_WITHIN
        return corrected, status

    def _evaluate_within(self, inputs: AnyArray) -> AnyArray:
        """Return the mask of the rows that pass the model's `within`, for `(n_inputs, n_rows)` inputs."""
        assert self._within
        columns = {name: self._copy_to_host(inputs[self.header.inputs.index(name)]) for name in self._within.names}
        return as_array_like(inputs, self._within.evaluate_cut(columns, inputs.shape[1]))


def _allocate_result(feature: Feature, column: AnyArray) -> AnyArray:
    """Return an empty array with the dtype of `column`, promoted to floating point unless both are integers.

    A tensor is always promoted.
    """
    if is_tensor(column):
        torch = get_array_namespace(column)
        return torch.empty_like(column, dtype=torch.promote_types(column.dtype, torch.float32))
    if feature.integer and column.dtype.kind != "f":
        return np.empty(len(column), column.dtype.newbyteorder("="))
    return np.empty(len(column), np.promote_types(column.dtype, np.float32))


def _cast_saturating(values: AnyArray, dtype: Any) -> AnyArray:
    """Cast `values` to `dtype`, and clip them to the range of an integer type instead of overflowing."""
    if is_tensor(values):
        return values.to(dtype)
    if dtype.kind == "b":
        return values > 0
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        # The maximum of a 64-bit type would round up in float64, and overflow.
        values = np.clip(values.astype(np.float64), limits.min, min(limits.max, 2**62))
    return values.astype(dtype)
