"""Read the training rows, and check on them that `validate` can compute the config's `derived` quantities."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from flowmorph.correction.config import Config
from flowmorph.correction.samples.derived import DerivedFunction
from flowmorph.correction.samples.holdout import TrainingSplit
from flowmorph.correction.samples.loader import read_samples
from flowmorph.correction.samples.rows import Rows
from flowmorph.correction.samples.selection import Cutflow

_TRIAL_ROW_COUNT = 1000


def read_training_rows(config: Config, mc: Any, data: Any) -> tuple[list[Rows], dict[str, Cutflow], TrainingSplit]:
    """Read the training split of both samples. The result does not depend on `config.derived`.

    Args:
        config: the training config.
        mc: arrays that replace the config's simulation files, or None.
        data: arrays that replace the config's data files, or None.

    Returns:
        The rows of simulation and data, the row counts by sample, and the split with its record of the files.

    Raises:
        FlowmorphError: if a sample cannot be read, or a derived quantity cannot be computed from it.
    """
    functions = [DerivedFunction.from_config(name, settings) for name, settings in config.derived.items()]
    model_inputs = config.features + config.conditions
    derived_inputs = dict.fromkeys(name for function in functions for name in function.inputs)
    extra_names = [name for name in derived_inputs if name not in model_inputs]

    split = TrainingSplit(config.test_fraction)
    samples, cutflows = read_samples(config, mc, data, split, extra_names)
    for rows in samples:
        matrices = rows.features, rows.conditions, rows.extras
        # Copies, since a user's function may write to its arguments.
        arrays = [column[:_TRIAL_ROW_COUNT].copy() for matrix in matrices for column in matrix]
        for function in functions:
            function.evaluate(dict(zip([*model_inputs, *extra_names], arrays, strict=True)))

    if not extra_names:
        return samples, cutflows, split
    if any(cutflow.non_finite for cutflow in cutflows.values()):
        # Some of the dropped rows may lack only an input of a derived quantity, and those belong in the training.
        del samples
        return read_training_rows(config.model_copy(update={"derived": {}}), mc, data)
    return [replace(rows, extras=rows.extras[:0].copy()) for rows in samples], cutflows, split
