"""Convert the boxes of the region search to the regions that a model stores."""

from __future__ import annotations

import math
from collections.abc import Sequence

from flowmorph.correction.model.schema import Range, Region
from flowmorph.stats.boxes import Box


def convert_box_to_region(box: Box, condition_names: Sequence[str]) -> Region:
    """Convert a box, which refers to conditions by index, to a region, which refers to them by name.

    Args:
        box: An interval on each of some condition axes.
        condition_names: The name of each condition.

    Returns:
        One range for each interval, with None for an infinite end.
    """
    ranges = []
    for axis, low, high in box:
        finite_low = low if math.isfinite(low) else None
        finite_high = high if math.isfinite(high) else None
        ranges.append(Range(condition_names[axis.condition], finite_low, finite_high, axis.absolute))
    return tuple(ranges)
