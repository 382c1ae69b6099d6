"""Find well-separated modes, such as those of a shower width in the barrel and in the endcaps.

A quantile table maps the gap between two modes to a single score, so the smallest error of the flow would move a value
across it. Instead, the mode becomes a discrete coordinate, and the feature is standardised within each mode.
"""

from __future__ import annotations

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.constraints.columns import MIN_EVIDENCE_ROWS, Column
from flowmorph.correction.model.schema import Sum, Term
from flowmorph.modelfile.limits import MAX_GAPS

BLOCK_COUNTS = (1000, 300, 100)  # the sorted rows are divided into equal blocks, and a gap may contain one block


def find_gaps(column: Column) -> tuple[float, ...]:
    """Find the gaps between the modes of a column.

    A gap is a block of n sorted rows whose range is over twice the summed ranges of the 4n rows on either side.

    Args:
        column: The column.

    Returns:
        The midpoints of the MAX_GAPS widest gaps at most, in ascending order.
    """
    sorted_values = column.continuum.astype(np.float64)
    gap_widths: dict[int, float] = {}  # by the index of the last value below the gap
    for block_count in BLOCK_COUNTS:
        block_size = max(len(sorted_values) // block_count, MIN_EVIDENCE_ROWS // 2)
        edges = sorted_values[::block_size]
        if len(edges) < 10:
            continue
        left_ranges = edges[4:-5] - edges[:-9]
        right_ranges = edges[9:] - edges[5:-4]
        is_gap = (np.diff(edges)[4:-4] > 2 * (left_ranges + right_ranges)) & (left_ranges > 0) & (right_ranges > 0)
        for start in block_size * (4 + np.flatnonzero(is_gap)):
            index = int(start + np.diff(sorted_values[start : start + block_size + 1]).argmax())
            if all(abs(index - other_index) > 4 * block_size for other_index in gap_widths):
                gap_widths[index] = sorted_values[index + 1] - sorted_values[index]
    widest_indices = sorted(gap_widths, key=gap_widths.__getitem__)[-MAX_GAPS:]
    return tuple(float(np.float32(sorted_values[index : index + 2].mean())) for index in sorted(widest_indices))


def standardize_modes(column: Column, mode_name: str, mode_indices: Array) -> tuple[Sum, tuple[Term, ...]]:
    """Compute the centre and scale with which the modes of (x - centre) / scale coincide.

    Args:
        column: The feature x.
        mode_name: The name of the coordinate that holds the mode.
        mode_indices: Each row's mode, of shape (n_rows,).

    Returns:
        The centre and the factors of the scale, as functions of the mode. A feature with a lower bound is centred on
        it, so that all modes keep the same bound.
    """
    modes = np.unique(mode_indices[column.is_regular]).tolist()
    values_by_mode = [column.values[column.is_regular & (mode_indices == mode)] for mode in modes]
    low, median, high = np.transpose([np.quantile(values, [0.1, 0.5, 0.9]) for values in values_by_mode])

    def build_terms(y: Array) -> tuple[Term]:
        return (Term(mode_name, x=tuple(modes), y=tuple(y.tolist())),)

    lower_bound = column.bounds[0]
    if lower_bound is not None and median[0] > lower_bound:
        return Sum(constant=lower_bound), build_terms(median - lower_bound)
    return Sum(build_terms(median)), build_terms(np.where(high > low, high - low, 1))
