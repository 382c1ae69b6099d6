"""Convert jet models of earlier file formats to the current format."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowmorph.aliases import Array
from flowmorph.jets.model.header import CONTEXT_START, SLICE_COUNT, TABLE_QUANTILE_COUNT
from flowmorph.modelfile.base import ModelContents

FORMAT_1_CONDITION_COUNT = 3


def migrate_format_1(fields: dict[str, Any], arrays: dict[str, Array]) -> ModelContents:
    """Convert a model of format 1 to one of format 2 that generates the same jets.

    Args:
        fields: The file's header, as JSON.
        arrays: The file's arrays.

    Returns:
        The new header fields and arrays. The arguments are not modified.
    """
    fields = {"tolerance_factor" if key == "leeway" else key: value for key, value in fields.items()}
    fields |= {
        "sampler": "tables",
        "takes_pt": True,
        "eta_range": None,
        "labels": [],
        "types": [],
        "pt_unit": 1.0,
        "threshold": 0.0,
        "edge": None,
        "min_width": 0.02,
        "whole": False,
    }
    arrays = arrays | {"mass_ratio_by_mass": np.ones((SLICE_COUNT, TABLE_QUANTILE_COUNT), np.float32)}
    if fields["variant"] == "sequential":  # the centroid, the pT threshold and the jet's eta are 0
        new_condition_count = CONTEXT_START - FORMAT_1_CONDITION_COUNT
        arrays["check_conditions"] = np.pad(arrays["check_conditions"], ((0, new_condition_count), (0, 0)))
    return fields, arrays
