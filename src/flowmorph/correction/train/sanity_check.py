"""The last check of a training: the correction must not increase the difference between simulation and data."""

from __future__ import annotations

import numpy as np
import torch

from flowmorph.aliases import Array
from flowmorph.correction.flow.reference import ReferenceEngine
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.samples.rows import Rows
from flowmorph.errors import FlowmorphError
from flowmorph.stats.two_sample import TwoSampleTest, run_two_sample_test

MAX_ROWS = 10_000  # of each sample
MIN_SIGMA = 3.0  # of an increase of the AUC


def raise_if_auc_increases(model: Correction, mc: Rows, data: Rows) -> None:
    """Run the classifier two-sample test before and after the correction, and raise if the AUC has increased.

    The test uses the first MAX_ROWS rows of each sample, which start with the held-out ones. Training rows among them
    can mask a difference, but cannot cause one.

    Args:
        model: The trained correction.
        mc: Simulation, reweighted to the data's conditions.
        data: Data.

    Raises:
        FlowmorphError: If the AUC after the correction exceeds both 0.5 and the AUC before by MIN_SIGMA errors.
    """
    if model.header.is_identity:
        return
    feature_count = len(mc.features)
    mc_inputs = np.concatenate([mc.features[:, :MAX_ROWS], mc.conditions[:, :MAX_ROWS]])
    data_inputs = np.concatenate([data.features[:, :MAX_ROWS], data.conditions[:, :MAX_ROWS]])
    noise = np.random.default_rng(0).uniform(1e-7, 1 - 1e-7, (len(model.header.coordinates), mc_inputs.shape[1]))
    corrected_inputs = mc_inputs.copy()
    corrected_inputs[:feature_count] = ReferenceEngine(model)(torch.tensor(mc_inputs), torch.tensor(noise))[:-1].numpy()

    def compare_with_data(inputs: Array) -> TwoSampleTest:
        return run_two_sample_test(inputs, data_inputs, mc.weight[:MAX_ROWS], data.weight[:MAX_ROWS], splits=1)

    after = compare_with_data(corrected_inputs)
    if after.auc - 0.5 < MIN_SIGMA * after.auc_error:
        return
    before = compare_with_data(mc_inputs)
    if after.auc - max(before.auc, 0.5) > MIN_SIGMA * np.hypot(after.auc_error, before.auc_error):
        increases = (after.feature_significance - before.feature_significance)[:feature_count]
        name = model.header.inputs[int(np.argmax(increases))]
        raise FlowmorphError(
            f"the correction is worse than none, so there is no model: it increases a classifier's AUC from "
            f"{before.auc:.3f} to {after.auc:.3f}, mainly through the feature {name!r}. Add the variables that "
            "determine this feature to `conditions`, remove it from `features` and recompute it, or train with more "
            "rows or more `steps`."
        )
