"""The header of a correction, and its quantile tables. The field names are keys in model files."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.model.schema import QUANTILE_SCORES, Coordinate, Feature, Region, Term, get_column_names
from flowmorph.modelfile import limits
from flowmorph.modelfile.checks import Record, make_bounded_field
from flowmorph.runtime.randomness import make_salts

# These constants are part of the file format: a change alters the results of saved models.
MAX_SCORE = 5.0  # the largest absolute normal score in a coordinate's quantile table
ABSENT_COMPONENT_PROBABILITY = (
    1e-13  # the probability of a component that is absent from a sample; below the random numbers' resolution
)
UNUSED_SLOT_LOGIT = -1e4  # the prior logit of an unused point-mass slot
MAX_CATEGORIES = 64
SHIFT, LOG_SCALE, SPLINE = 0, 1, 2  # indices in a network's outputs; SPLINE is that of the spline's first parameter


@dataclass(frozen=True, kw_only=True)
class Condition(Record):
    """An input that the correction depends on and does not change.

    Attributes:
        name: A column name or an expression.
        range: The training range.
        quantiles: The quantiles at QUANTILE_SCORES.
    """

    name: str
    range: tuple[float, float]
    quantiles: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Header(Record):
    """All of a correction except its arrays.

    Attributes:
        tree: The tree's name in the config.
        collection: The collection or collections to correct, or None for a flat ntuple.
        features: The corrected columns, in the config's order.
        conditions: The inputs that are not corrected.
        coordinates: The variables that the flow transforms, in the autoregressive order.
        regions: Boxes of inputs, whose indicators are inputs of every network.
        trends: Piecewise-linear functions of one condition, which are inputs of every network.
        id: The columns that identify an object, and seed its random numbers. Empty for the default choice.
        hash_order: The feature names, in the order in which they are hashed for the random numbers.
        check_noise_is_hashed: Whether the check rows also test that hash. False for a model of format 1.
        needs_event_number: Whether the inputs have too many duplicates to seed the random numbers by themselves.
        apply_to: The expression that selects the objects to correct.
        cut: The expression that selected the training rows.
        effective_rows: The effective size of the smaller training sample.
        only_in_simulation: Branch names in files of release 0.2.0. They are part of the digest, and have no effect.
        only_in_data: Likewise.
        simulation_names: The maps from input names to branch names in the training simulation.
        data_names: The same for the training data.
        seed: The seed of the training and of the random numbers.
        hidden: The number of units in each hidden layer, summed over the ensemble members.
        bins: The number of spline bins.
        test_fraction: The fraction of the rows that training held out.
        replicas: The header of each bootstrap replica.
        within: An expression in the inputs that must be true both before and after the correction.
        provenance: Free-form information on the training. No result depends on it.
    """

    tree: str | None
    collection: str | tuple[str, ...] | None
    features: tuple[Feature, ...] = make_bounded_field(min_length=1, max_length=limits.MAX_FEATURES)
    conditions: tuple[Condition, ...] = make_bounded_field(max_length=limits.MAX_CONDITIONS)
    coordinates: tuple[Coordinate, ...] = make_bounded_field(max_length=2 * limits.MAX_FEATURES)
    regions: tuple[Region, ...] = make_bounded_field(max_length=limits.MAX_REGIONS)
    trends: tuple[Term, ...] = field(default=(), metadata={"max_length": limits.MAX_REGIONS})
    id: tuple[str, ...]
    hash_order: tuple[str, ...]
    check_noise_is_hashed: bool = True
    needs_event_number: bool = False
    apply_to: str | None
    cut: str | None
    effective_rows: float = make_bounded_field(ge=0)
    only_in_simulation: tuple[str, ...] = ()
    only_in_data: tuple[str, ...] = ()
    simulation_names: tuple[dict[str, str], ...] = ()
    data_names: tuple[dict[str, str], ...] = ()
    seed: int = make_bounded_field(ge=0)
    hidden: int = make_bounded_field(ge=1, le=limits.MAX_HIDDEN)
    bins: int = make_bounded_field(ge=2, le=limits.MAX_BINS)
    test_fraction: float = make_bounded_field(ge=0, le=1)
    replicas: tuple[Header, ...] = field(default=(), metadata={"max_length": limits.MAX_REPLICAS})
    within: str | None = None
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def feature_names(self) -> list[str]:
        """The names of the features, in the config's order."""
        return [feature.name for feature in self.features]

    @property
    def condition_names(self) -> list[str]:
        """The names of the conditions."""
        return [condition.name for condition in self.conditions]

    @property
    def inputs(self) -> list[str]:
        """The names along the first axis of an engine's input matrix: the features, and then the conditions."""
        return self.feature_names + self.condition_names

    @property
    def hashed_inputs(self) -> list[str]:
        """The input names, in the order in which training read and hashed them."""
        return [*self.hash_order, *self.condition_names]

    @property
    def stream_salts(self) -> Array:
        """The uint64 salts of shape (n_coordinates,), which give each coordinate an independent random stream."""
        return make_salts(self.seed, [coordinate.name for coordinate in self.coordinates])

    @property
    def all_name_maps(self) -> tuple[dict[str, str], ...]:
        """The name maps of both training samples."""
        return self.simulation_names + self.data_names

    @property
    def point_mass_slot_count(self) -> int:
        """The largest number of point masses in a coordinate. Every network has that many logit outputs."""
        return max(len(coordinate.masses) for coordinate in self.coordinates)

    @property
    def is_identity(self) -> bool:
        """Whether the model leaves all inputs unchanged."""
        return not any(coordinate.moves for coordinate in self.coordinates)

    @property
    def context_sizes(self) -> list[int]:
        """The number of context channels that each coordinate's network reads, and then the total number.

        The context starts with the conditions, regions and trends. Each coordinate then adds its normal score and an
        indicator for each of its point masses.
        """
        shared_count = len(self.conditions) + len(self.regions) + len(self.trends)
        return list(accumulate((1 + len(coordinate.masses) for coordinate in self.coordinates), initial=shared_count))

    @property
    def output_limits(self) -> list[float]:
        """The bound of each network output, which is limit * tanh(raw / limit). Unbounded outputs diverge to NaN."""
        shift_and_log_scale = [8.0, 5.0]
        bin_widths_and_heights = [3.0] * (2 * self.bins)
        inner_knot_slopes = [4.0] * (self.bins - 1)
        point_mass_logits = [20.0] * self.point_mass_slot_count
        return shift_and_log_scale + bin_widths_and_heights + inner_knot_slopes + point_mass_logits

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight array in a model file. There is one network for each coordinate."""
        network_count = len(self.coordinates)
        context_size = self.context_sizes[-1]
        output_count = len(self.output_limits)
        skip_output_count = 2 + self.point_mass_slot_count  # the shift, the log scale and the logits
        return {
            "weight1": (network_count, self.hidden, context_size),
            "bias1": (network_count, self.hidden, 1),
            "switch_bias1": (network_count, self.hidden, 1),
            "weight2": (network_count, self.hidden, self.hidden),
            "bias2": (network_count, self.hidden, 1),
            "weight3": (network_count, output_count, self.hidden),
            "bias3": (network_count, output_count, 1),
            "switch_bias3": (network_count, output_count, 1),
            "direct": (network_count, skip_output_count, context_size),
            "switch_direct": (network_count, skip_output_count, context_size),
            "prior": (2, network_count, 1 + self.point_mass_slot_count),
        }

    def get_feature(self, name: str) -> Feature:
        """Return the feature that is called `name`."""
        return self.features[self.feature_names.index(name)]

    def __post_init__(self) -> None:
        """Check that every name refers to a column that has been computed when it is needed."""
        inputs = set(self.inputs)
        if len(inputs) < len(self.inputs):
            raise ValueError(f"the features and conditions {self.inputs} contain a duplicate name")
        if sorted(self.hash_order) != sorted(self.feature_names):
            raise ValueError(f"hash_order={self.hash_order} is not a permutation of the features {self.feature_names}")

        preceding_names = set(self.condition_names)
        for coordinate in self.coordinates:
            self._validate_coordinate(coordinate, preceding_names)
            preceding_names.add(coordinate.name)
        if inputs - preceding_names:
            raise ValueError(f"the features {sorted(inputs - preceding_names)} have no coordinate")

        for region in self.regions:
            columns = {interval.column for interval in region}
            if not columns or columns - inputs:
                raise ValueError(f"a region must use one or more of the inputs; got the columns {sorted(columns)}")
        for trend in self.trends:
            if trend.column not in self.condition_names:
                raise ValueError(f"a trend must use one of the conditions; got the column {trend.column!r}")

        named_quantiles = [(feature.name, quantiles) for feature in self.features for quantiles in feature.quantiles]
        named_quantiles += [(condition.name, condition.quantiles) for condition in self.conditions]
        for name, quantiles in named_quantiles:
            if len(quantiles) != len(QUANTILE_SCORES):
                raise ValueError(f"{name!r} has {len(quantiles)} quantiles; expected {len(QUANTILE_SCORES)}")

    def _validate_coordinate(self, coordinate: Coordinate, preceding_names: set[str]) -> None:
        subject = f"the coordinate {coordinate.name!r}"
        if coordinate.name in preceding_names:
            raise ValueError(f"{subject} has the name of a condition or of a preceding coordinate")
        if coordinate.feature not in self.feature_names:
            raise ValueError(f"{subject} refers to the unknown feature {coordinate.feature!r}")
        feature = self.get_feature(coordinate.feature)
        if coordinate.kind == "mode" and coordinate.name in self.inputs:
            raise ValueError(f"{subject} has kind='mode', and must not have the name of an input")
        if coordinate.kind != "mode" and coordinate.name != feature.name:
            raise ValueError(f"{subject} must have the name of its feature {feature.name!r}")

        required_fields = {
            "above": {"at_least": feature.at_least},
            "ratio": {"at_least": feature.at_least},
            "below": {"at_most": feature.at_most},
            "between": {"at_least": feature.at_least, "at_most": feature.at_most},
        }.get(coordinate.kind, {})
        for field_name, value in required_fields.items():
            if not value:
                raise ValueError(f"{subject} has kind={coordinate.kind!r}, but its feature's {field_name} is empty")
        if coordinate.kind == "mode" and not coordinate.gaps:
            raise ValueError(f"{subject} has kind='mode', but no gaps")

        unavailable_names = (coordinate.parents | feature.parents) - preceding_names
        unavailable_names |= get_column_names(coordinate.total) - set(self.inputs)
        if unavailable_names:
            raise ValueError(f"{subject} depends on the columns {sorted(unavailable_names)}, which do not precede it")
        for rule in coordinate.rules:
            if rule.category > len(coordinate.masses):
                raise ValueError(
                    f"{subject} has a rule for component {rule.category}, but {len(coordinate.masses)} point masses"
                )


@dataclass(frozen=True, kw_only=True)
class Category(Record):
    """A subset of the objects, such as the barrel, with a separate correction.

    Attributes:
        name: The category's name.
        cut: The expression that selects its objects. `header.cut` and `header.apply_to` include it.
        header: The header of its correction.
    """

    name: str
    cut: str
    header: Header


@dataclass(frozen=True, kw_only=True)
class CategoriesHeader(Record):
    """The header of a model file with one correction for each category."""

    categories: tuple[Category, ...] = make_bounded_field(min_length=1, max_length=MAX_CATEGORIES)

    def __post_init__(self) -> None:
        names = [category.name for category in self.categories]
        if len(set(names)) < len(names):
            raise ValueError(f"the categories {names} contain a duplicate name")


class Table(NamedTuple):
    """A quantile table: a monotonic piecewise-linear map from values to normal scores.

    Two knots with equal `x` are a tie: a value that many rows have, and that spans an interval of `t`.

    Attributes:
        x: The non-decreasing values, of shape (n_knots,).
        t: The non-decreasing normal scores, of shape (n_knots,).
    """

    x: Array
    t: Array

    def compute_tail_slopes(self) -> tuple[float, float]:
        """Compute dx/dt over the first and the last unit of `t`. The outermost interval alone would be too noisy."""
        x = self.x.astype(np.float64)
        t = self.t.astype(np.float64)
        return float(np.interp(t[0] + 1, t, x) - x[0]), float(x[-1] - np.interp(t[-1] - 1, t, x))


class Tables(NamedTuple):
    """The quantile tables of a model.

    Attributes:
        conditions: One table for each condition.
        coordinates: For each coordinate, the table of simulation and that of data.
    """

    conditions: list[Table]
    coordinates: list[tuple[Table, Table]]

    @classmethod
    def from_arrays(cls, knots: Array, table_starts: Array, condition_count: int) -> Self:
        """Split the arrays of a model file into tables.

        Args:
            knots: The x and t of all tables, concatenated, of shape (2, n_knots).
            table_starts: The index of each table's first knot, and then n_knots.
            condition_count: The number of leading tables that belong to conditions.

        Returns:
            Tables that are views of `knots`.
        """
        tables = [Table(x, t) for x, t in np.split(knots, table_starts[1:-1], axis=1)]
        mc_tables = tables[condition_count::2]
        data_tables = tables[condition_count + 1 :: 2]
        return cls(tables[:condition_count], list(zip(mc_tables, data_tables, strict=True)))

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays `knots` and `table_starts` of a model file. This is the inverse of `from_arrays`."""
        tables = self.conditions + [table for pair in self.coordinates for table in pair]
        return {
            "knots": np.concatenate([np.stack(table) for table in tables], axis=1).astype(np.float32),
            "table_starts": np.cumsum([0] + [len(table.x) for table in tables]).astype(np.int32),
        }

    def get_range(self, j: int, sample: int) -> tuple[float, float]:
        """Return the first and the last value in the table of coordinate `j`, for `sample` MC or DATA."""
        x = self.coordinates[j][sample].x
        return float(x[0]), float(x[-1])
