"""Format numbers and regions for the report."""

from __future__ import annotations

import math

from flowmorph.correction.model.schema import Range, Region


def format_region(region: Region) -> str:
    """Return `region` as inequalities. A range with equal ends stands for that one value."""
    return " and ".join(map(_format_range, region))


def format_with_region(text: str, region: Region) -> str:
    """Return "`text` for `region`", or only `text` if the region has no range."""
    if not region:
        return text
    return f"{text} for {format_region(region)}"


def _format_range(interval: Range) -> str:
    name = f"|{interval.column}|" if interval.absolute else interval.column
    low, high = interval.low, interval.high
    if high is None:
        return f"{name} > {format_number(low or 0, 4)}"
    if low is None:
        return f"{name} <= {format_number(high, 4)}"
    if low == high:
        return f"{name} = {format_number(high, 7)}"
    # At least three digits, and enough to resolve a tenth of the interval.
    digits = max(3, math.ceil(math.log10(max(abs(low), abs(high)) / (high - low))) + 1)
    return f"{format_number(low, digits)} < {name} <= {format_number(high, digits)}"


def format_number(value: float, digits: int) -> str:
    """Format `value` with `digits` significant digits, or with all of its integer part, as a run number needs."""
    if 10**digits <= abs(value) < 1e9:
        return str(math.floor(value))
    return f"{value:.{digits}g}"


def format_percentage(fraction: float, digits: int = 2) -> str:
    """Format `fraction` as a percentage with `digits` significant digits."""
    rounded = float(f"{100 * fraction:.{digits}g}")
    return f"{rounded:g}%"


def format_percentage_pair(first: float, second: float) -> tuple[str, str]:
    """Format two fractions as percentages, with the two to five significant digits that distinguish them."""
    digits = 2
    while digits < 5 and not abs(first - second) > max(first, second) * 10.0 ** (1 - digits):
        digits += 1
    return format_percentage(first, digits), format_percentage(second, digits)


def format_p_value(p_value: float, equals_sign: str = "") -> str:
    """Return "< 0.0001", or `equals_sign` followed by `p_value` with two significant digits."""
    if p_value < 1e-4:
        return "< 0.0001"
    return f"{equals_sign}{p_value:.2g}"
