"""Convert a correction of model format 1 to the current format, with the same results.

Format 1 differs in these ways:

- Each feature is a coordinate of the kind "value", and the features' order is the autoregressive order.
- `twin` names an earlier feature that a feature equals.
- For each gap between a feature's modes, the networks have an input that is -1 below the gap and +1 above it.
- The networks have no linear skip connection.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowmorph.aliases import UNKNOWN_SAMPLE, Array
from flowmorph.correction.model import transform
from flowmorph.correction.model.header import MAX_SCORE, Header, Tables
from flowmorph.correction.model.schema import QUANTILE_SCORES
from flowmorph.correction.model.support import Support
from flowmorph.modelfile.base import ModelContents

_QUANTILE_SCORES = np.array(QUANTILE_SCORES)


def migrate_format_1(fields: dict[str, Any], arrays: dict[str, Array]) -> ModelContents:
    """Convert the contents of a model file, except for the values in `check_outputs`.

    Args:
        fields: The header of format 1, as JSON. It has not been validated.
        arrays: The arrays of format 1. The dictionary is updated in place.

    Returns:
        The header and the arrays in the current format.
    """
    provenance = fields.get("provenance", {})
    sample_sizes = [sample["effective_rows"] for sample in provenance.get("samples", {}).values()]
    training_fields = {
        "cut": provenance.get("config", {}).get("cut"),
        "effective_rows": min(sample_sizes, default=1e6),
    }
    replicas = [
        _migrate_flow(replica_fields, arrays, f"replica{index}.") | training_fields
        for index, replica_fields in enumerate(fields.get("replicas", ()))
    ]
    hashes = arrays.pop("witnesses")
    arrays["row_hashes"] = np.stack([hashes, np.full_like(hashes, UNKNOWN_SAMPLE)])
    header = _migrate_flow(fields, arrays, "") | training_fields
    return header | {"replicas": replicas, "check_noise_is_hashed": False}, arrays


def _migrate_flow(fields: dict[str, Any], arrays: dict[str, Array], prefix: str) -> dict[str, Any]:
    """Return the new header of the model or replica whose array names start with `prefix`, and update its weights."""
    condition_count = len(fields["conditions"])
    tables = Tables.from_arrays(arrays[f"{prefix}knots"], arrays[f"{prefix}table_starts"], condition_count)
    features, coordinates, regions = [], [], []
    for stored_feature, table_pair in zip(fields["features"], tables.coordinates, strict=True):
        feature = dict(stored_feature)
        name = feature["name"]
        gaps = feature.pop("gaps")
        twin = feature.pop("twin", None)
        regions += [[{"column": name, "low": gap, "high": None}] for gap in gaps]
        tail_fields = {key: feature.pop(key) for key in ("stretch", "tail_slopes")}
        coordinates.append({"name": name, "feature": name, "masses": feature["masses"], **tail_fields})
        # A table concatenates the modes. Take the lower quantiles from the first, and the upper ones from the last.
        scores = (_QUANTILE_SCORES + np.sign(_QUANTILE_SCORES) * MAX_SCORE * len(gaps)) / (len(gaps) + 1)
        feature["quantiles"] = [np.interp(scores, t, x).tolist() for x, t in table_pair]
        feature["step"] = float(feature.pop("integer"))
        feature["equals"] = {"terms": [{"column": twin}]} if twin else None
        features.append(feature)
    conditions = [
        condition | {"quantiles": np.interp(_QUANTILE_SCORES, t, x).tolist()}
        for condition, (x, t) in zip(fields["conditions"], tables.conditions, strict=True)
    ]
    _migrate_weights(arrays, prefix, slice(condition_count, condition_count + len(regions)))
    return fields | {
        "features": features,
        "conditions": conditions,
        "coordinates": coordinates,
        "regions": regions,
        "hash_order": [feature["name"] for feature in features],
    }


def _migrate_weights(arrays: dict[str, Array], prefix: str, gap_channels: slice) -> None:
    """Rewrite the first layer for inputs of 0 or 1 in `gap_channels`, and add a skip connection of zeros."""
    # With sign = 2 indicator - 1: w sign + b = 2 w indicator + (b - w).
    weight = arrays[f"{prefix}weight1"].copy()
    arrays[f"{prefix}bias1"] = arrays[f"{prefix}bias1"] - weight[..., gap_channels].sum(axis=2, keepdims=True)
    weight[..., gap_channels] *= 2
    arrays[f"{prefix}weight1"] = weight
    component_count = arrays[f"{prefix}prior"].shape[2]
    skip_weight = np.zeros((len(weight), 1 + component_count, weight.shape[2]), np.float32)
    arrays[f"{prefix}direct"] = arrays[f"{prefix}switch_direct"] = skip_weight


@np.errstate(all="ignore")
def migrate_check_outputs(header: Header, tables: Tables, support: Support, arrays: Mapping[str, Array]) -> Array:
    """Apply the tails, bounds and equalities to the check rows, for which format 1 stored only the flow's output.

    Args:
        header: The migrated and validated header.
        tables: The model's quantile tables.
        support: The model's support.
        arrays: The migrated and validated arrays.

    Returns:
        The new `check_outputs`, of shape (n_features, n_check_rows).
    """
    flow = _PrecomputedFlow(arrays["check_outputs"])
    *features, _status = transform.correct_objects(header, tables, support, 1.0, list(arrays["check_inputs"]), flow)
    return np.stack(features)


class _PrecomputedFlow(transform.Flow):
    """A flow that returns stored quantiles of shape (n_coordinates, n_rows)."""

    def __init__(self, data_quantiles: Array) -> None:
        self._data_quantiles = data_quantiles

    def set_context(self, channels: Sequence[Array]) -> None:
        pass

    def transform_coordinate(
        self, j: int, u: Array, logit_offsets: Sequence[Array], corrected_logit_offsets: Sequence[Array]
    ) -> tuple[Array, Array]:
        return u, self._data_quantiles[j]

    def update_context(self, j: int, u: Array, corrected_u: Array) -> None:
        pass

    def get_noise(self, j: int) -> float:
        return 0.5
