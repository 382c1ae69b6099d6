"""The stored description of each feature, and of the coordinate in which the flow transforms it.

The field names are keys in model files. `coordinates.py` evaluates these records. They refer to columns by name, and a
feature depends only on the conditions and on the coordinates that precede it in the autoregressive order.

A coordinate's distribution is a mixture. Its component 0 is the continuum, and its component k + 1 is point mass k.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from flowmorph.modelfile import limits
from flowmorph.modelfile.checks import Record, make_bounded_field

Interval = tuple[float | None, float | None]  # (low, high), with None for an unbounded side
# The normal scores at which quantiles are stored: the widest plot range, narrower ones for heavy tails, and the core.
QUANTILE_SCORES = (-3.1, -2.7, -2.3, -2.0, -1.65, -1.0, 0.0, 1.0, 1.65, 2.0, 2.3, 2.7, 3.1)


def _make_tuple_field(max_length: int = limits.MAX_TERMS) -> Any:
    return field(default=(), metadata={"max_length": max_length})


@dataclass(frozen=True)
class Term(Record):
    """factor * f(column), where f is the identity or a piecewise-linear function.

    Attributes:
        column: The name of the input column.
        factor: The coefficient.
        x: The sorted abscissae of the knots of f. Empty if f is the identity.
        y: The values of f at `x`. Beyond the knots, f is constant.
    """

    column: str
    factor: float = 1.0
    x: tuple[float, ...] = _make_tuple_field(limits.MAX_KNOTS)
    y: tuple[float, ...] = _make_tuple_field(limits.MAX_KNOTS)

    def __post_init__(self) -> None:
        if len(self.x) != len(self.y):
            raise ValueError(f"the term in {self.column!r} has {len(self.x)} knots in x and {len(self.y)} in y")
        if sorted(self.x) != list(self.x):
            raise ValueError(f"the knots x of the term in {self.column!r} are not in ascending order")


@dataclass(frozen=True)
class Sum(Record):
    """constant + the sum of `terms`.

    Attributes:
        terms: The summands that depend on columns.
        constant: The constant summand.
        codes: Pairs of a column name and a sentinel value, such as -999.
        otherwise: The value of the whole sum in rows where a column has its sentinel value.
    """

    terms: tuple[Term, ...] = _make_tuple_field()
    constant: float = 0.0
    codes: tuple[tuple[str, float], ...] = _make_tuple_field()
    otherwise: float = 0.0


@dataclass(frozen=True)
class Range(Record):
    """The rows with low < column <= high.

    Attributes:
        column: The name of the input column.
        low: The exclusive lower end, or None.
        high: The inclusive upper end, or None.
        absolute: Whether the range applies to |column|.
    """

    column: str
    low: float | None
    high: float | None
    absolute: bool = False


Region = tuple[Range, ...]  # the intersection of the ranges


@dataclass(frozen=True)
class Rule(Record):
    """A constraint on where a mixture component occurs.

    Attributes:
        category: The component's index: 0 for the continuum, and k + 1 for point mass k.
        never: The component has probability 0 in the union of these ranges.
        always: Whether it has probability 1 everywhere else, except in rows that an earlier such rule determines.
    """

    category: int = make_bounded_field(ge=0, le=limits.MAX_POINT_MASSES)
    never: tuple[Range, ...] = _make_tuple_field()
    always: bool = False


@dataclass(frozen=True, kw_only=True)
class Feature(Record):
    """A corrected column: its valid values, and its constraints with respect to other columns.

    Attributes:
        name: The column's name.
        masses: The point masses: values with a nonzero probability.
        step: Results are rounded to multiples of it. 0 means no rounding.
        bounds: Results are clamped to this interval.
        bounds_inferred: Whether training inferred `bounds`. An input beyond an inferred bound stays unchanged.
        domain: A further limit on the support of the continuum, such as a counter's minimum and maximum in training.
        at_least: The lower limits, from inequalities.
        at_most: The upper limits, from inequalities.
        equals: The sum that the feature equals, from a linear constraint.
        tolerance: (relative, absolute). An input satisfies a constraint if it violates it by at most
            relative * (|feature| + the sum of |term|) + absolute.
        sigma: The width of the continuum.
        quantiles: The continuum's quantiles at QUANTILE_SCORES, in simulation and in data.
    """

    name: str
    masses: tuple[float, ...] = _make_tuple_field(limits.MAX_POINT_MASSES)
    step: float = field(default=0.0, metadata={"ge": 0})
    bounds: Interval = (None, None)
    bounds_inferred: bool = True
    domain: Interval = (None, None)
    at_least: tuple[Sum, ...] = _make_tuple_field()
    at_most: tuple[Sum, ...] = _make_tuple_field()
    equals: Sum | None = None
    tolerance: tuple[float, float] = (0.0, 0.0)
    sigma: float = make_bounded_field(gt=0)
    quantiles: tuple[tuple[float, ...], tuple[float, ...]]

    @property
    def parents(self) -> set[str]:
        """The names of the columns in the feature's constraints."""
        return get_column_names(*self.at_least, *self.at_most, self.equals)

    @property
    def integer(self) -> bool:
        """Whether results are rounded to integers."""
        return self.step > 0 and self.step % 1 == 0


CoordinateKind = Literal["value", "above", "below", "ratio", "between", "scaled", "share", "fixed", "mode"]


@dataclass(frozen=True, kw_only=True)
class Coordinate(Record):
    """A reparametrisation u of a feature x, in which the feature's constraints are constant bounds.

    With L the feature's largest lower limit and U its smallest upper limit, each kind defines u as:

        value    x
        above    (x - L) / scale
        below    (x - U) / scale
        ratio    x / L
        between  (x - L) / (U - L)
        scaled   (x - centre) / scale
        share    x / total, with the inverse x = u * centre (stick-breaking)
        fixed    0, for a feature that `equals` a sum
        mode     the number of `gaps` below x

    Attributes:
        name: The feature's name, or a new column name for the kind "mode".
        feature: The feature's name.
        kind: The formula for u.
        centre: The origin for the kind "scaled". For "share", the remainder that the preceding fractions leave.
        scale: The factors of the scale. Their product is 1 if there are none.
        total: For the kind "share", the sum of this fraction and the following ones.
        gaps: For the kind "mode", the boundaries between the modes.
        rounding: A value x within rounding * |x| of L or U counts as equal to that limit.
        codes: Pairs of a sentinel value of x and the point mass of u that represents it.
        masses: The point masses of u.
        rules: The constraints on where each mixture component occurs.
        edges: The bounds of u. Results approach them asymptotically, and reach them only as a point mass.
        stretch: The width in data divided by that in simulation. It scales distances beyond the quantile table.
        tail_slopes: du/dt below and above the data's quantile table, with t the normal score.
        moves: Whether the flow transforms u. If not, the map is the identity in u, and the network is not evaluated.
    """

    name: str
    feature: str
    kind: CoordinateKind = "value"
    centre: Sum = field(default_factory=Sum)
    scale: tuple[Term, ...] = _make_tuple_field()
    total: Sum = field(default_factory=Sum)
    gaps: tuple[float, ...] = _make_tuple_field(limits.MAX_GAPS)
    rounding: float = 0.0
    codes: tuple[tuple[float, float], ...] = _make_tuple_field(limits.MAX_POINT_MASSES)
    masses: tuple[float, ...] = _make_tuple_field(limits.MAX_POINT_MASSES)
    rules: tuple[Rule, ...] = _make_tuple_field()
    edges: Interval = (None, None)
    stretch: float = field(default=1.0, metadata={"gt": 0, "le": 1e90})
    tail_slopes: tuple[float, float] = (0.0, 0.0)
    moves: bool = True

    @property
    def parents(self) -> set[str]:
        """The names of the columns in `rules`, `scale` and `centre`."""
        rule_columns = {interval.column for rule in self.rules for interval in rule.never}
        return rule_columns | {term.column for term in self.scale} | get_column_names(self.centre)


def get_column_names(*sums: Sum | None) -> set[str]:
    """Return the names of all columns that `sums` depend on."""
    names: set[str] = set()
    for total in sums:
        if total is not None:
            names.update(term.column for term in total.terms)
            names.update(column for column, _ in total.codes)
    return names
