"""The header of a jet model: its sizes, the ranges of its training jets, and the shapes of its arrays."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from flowmorph.modelfile import limits
from flowmorph.modelfile.checks import Record, make_bounded_field

Variant = Literal["sequential", "vnf", "cnf-m", "cnf-mn", "ccnf-m", "ccnf-mn"]
VARIANTS: tuple[Variant, ...] = get_args(Variant)

# All constants below are part of the file format: a change alters what saved models compute.

# Indices into the first axis of a flow's conditions: the relative mass, the multiplicity, and the pT of the
# constituents' sum over the jet's pT.
MASS, COUNT, CONSTITUENT_PT_FRACTION = range(3)
# The further conditions of the sequential flow. `JetHeader.context` names those from CONTEXT_START on.
CENTROID, MIN_PT, JET_ETA, CONTEXT_START = range(3, 7)

# The sequential flow.
WARP_KNOT_COUNT = 8
COMPONENT_COUNT = 2  # Student-t components of the position's mixture, per parent
RING_OUTPUT_COUNT = 3  # a ring's logit, shift and log scale
TYPE_FEATURE_COUNT = 4
# The sizes of the input groups in `jets/flows/network_inputs.py`.
JET_INPUT_COUNT = 32
PT_INPUT_COUNT = 8
PAIR_INPUT_COUNT = 16
RADIUS_INPUT_COUNT = 4
AXIS_INPUT_COUNT = 4
TYPE_INPUT_COUNT = 12
POSITION_INPUT_COUNT = 12
PAIR_MASS_INPUT_COUNT = 4

# The condition sampler "tables".
TABLE_QUANTILE_COUNT = 129
SLICE_COUNT = 24  # bins of the mass or the jet's pT, on which another variable is conditioned

# The condition sampler "density", which has a network for each sampled variable.
SAMPLED_VARIABLES = ("pt", "eta", "mass", "kept", "mass_ratio", "count")
DENSITY_INPUT_COUNT = 20  # without the one-hot class
DENSITY_HIDDEN_SIZE = 48
DENSITY_BIN_COUNT = 12
DENSITY_QUANTILE_COUNT = 257


@dataclass(frozen=True, kw_only=True)
class JetHeader(Record):
    """The sizes of a jet model, and the ranges of its training jets. The field names are keys of the model file.

    Attributes:
        variant: The kind of flow.
        particles: The number of particle slots in a jet.
        hidden: The number of units in a hidden layer.
        blocks: The number of residual blocks in a network.
        bins: The number of bins in a spline.
        couplings: The number of coupling layers; 0 for the sequential flow.
        tail_bound: The coupling splines are the identity outside [-tail_bound, tail_bound].
        radius: The unit of angle: the median distance of a training particle from its jet's axis.
        widest: The maximum of that distance.
        softest: The minimum relative pT of a training particle.
        mass_range: The range of the training jets' relative mass.
        pt_range: The range of their pT, or None if they had none.
        eta_range: The range of their eta, or None if they had none.
        takes_pt: Whether jets can be requested at a specified pT.
        sampler: The sampler of the conditions. With "density", the flow is also conditioned on the jet's pT and eta.
        labels: The names of the classes; empty for a single unnamed class.
        types: The sorted PDG IDs of the particle types; empty for a model without types.
        pt_unit: The unit of jet pT: the training jets' median.
        threshold: The minimum pT of a generated particle, in the same units as the jets' pT.
        edge: The distance from the axis beyond which the mass constraint does not move particles, if any.
        min_width: The minimum width of a mixture component, in units of `radius`.
        whole: Whether the particles sum to their jet's four-momentum.
        parents: The number of leading particles that carry mixture components for later particles.
        pion_mass: The neutral pion's mass in the same units as the jets' pT; 0 for a flow without photon pairs.
        tolerance_factor: The maximum distortion by the mass constraint at which a generated jet is accepted.
        provenance: Free-form information on the training.
    """

    variant: Variant
    particles: int = make_bounded_field(ge=1, le=limits.MAX_PARTICLES)
    hidden: int = make_bounded_field(ge=4, le=limits.MAX_JET_HIDDEN)
    blocks: int = make_bounded_field(ge=1, le=limits.MAX_BLOCKS)
    bins: int = make_bounded_field(ge=2, le=limits.MAX_BINS)
    couplings: int = make_bounded_field(ge=0, le=limits.MAX_COUPLINGS)
    tail_bound: float = make_bounded_field(ge=1, le=100)
    radius: float = make_bounded_field(gt=0)
    widest: float = make_bounded_field(gt=0)
    softest: float = make_bounded_field(gt=0)
    mass_range: tuple[float, float]
    pt_range: tuple[float, float] | None
    eta_range: tuple[float, float] | None
    takes_pt: bool
    sampler: Literal["density", "tables"]
    labels: tuple[str, ...] = make_bounded_field(max_length=limits.MAX_LABELS)
    types: tuple[int, ...] = make_bounded_field(max_length=limits.MAX_TYPES)
    pt_unit: float = make_bounded_field(gt=0)
    threshold: float = make_bounded_field(ge=0)
    edge: float | None = make_bounded_field(gt=0, le=100)
    min_width: float = make_bounded_field(gt=0)
    whole: bool
    parents: int = field(default=40, metadata={"ge": 1})
    pion_mass: float = field(default=0.0, metadata={"ge": 0})
    tolerance_factor: float = field(default=1.0, metadata={"ge": 1})
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def is_sequential(self) -> bool:
        """Whether the flow is autoregressive, as opposed to a coupling flow."""
        return self.variant == "sequential"

    @property
    def conditions(self) -> int:
        """How many of MASS, COUNT and CONSTITUENT_PT_FRACTION, in this order, the flow is conditioned on."""
        if self.is_sequential:
            return 3
        _, _, condition_letters = self.variant.partition("-")  # "", "m" or "mn"
        return len(condition_letters)

    @property
    def condition_count(self) -> int:
        """The length of the first axis of the conditions that an engine takes."""
        return CONTEXT_START + len(self.context) if self.is_sequential else 3

    @property
    def columns(self) -> int:
        """The number of values per particle: eta, phi, pT and, if there are types, the index into `types`."""
        return 4 if self.types else 3

    @property
    def noise_count(self) -> int:
        """The number of uniform random numbers per jet. The sequential flow also selects a mixture component."""
        count_per_particle = self.columns + 1 if self.is_sequential else self.columns
        return count_per_particle * self.particles

    @property
    def classes(self) -> int:
        """The number of classes, which is at least 1."""
        return max(len(self.labels), 1)

    @property
    def pion_angle(self) -> float:
        """`pion_mass` over `pt_unit`, in units of `radius`."""
        return self.pion_mass / (self.pt_unit * self.radius)

    @property
    def pair_heads(self) -> tuple[str, ...]:
        """The names of the output layers of the sequential flow's pair network."""
        return ("pair3", "ring") if self.pion_mass else ("pair3",)

    @property
    def context(self) -> list[str]:
        """The names of the network inputs that are constant within a jet."""
        if self.sampler == "tables":
            return []
        return ["jet pt", "jet eta", "jet mass", "count", *(f"label {name}" for name in self.labels)]

    @property
    def inputs(self) -> dict[str, list[str]]:
        """The input names of each layer of the sequential flow whose inputs depend on the training jets."""
        jet_inputs = _make_input_names("jet", JET_INPUT_COUNT)
        position_inputs = _make_input_names("position", POSITION_INPUT_COUNT)
        pair_inputs = _make_input_names("pair", PAIR_INPUT_COUNT)
        if self.context:
            jet_inputs += _make_input_names("axis", AXIS_INPUT_COUNT) + self.context
        if self.types:
            jet_inputs += _make_input_names("types", TYPE_INPUT_COUNT)
            pair_inputs += _make_input_names("pair types", TYPE_FEATURE_COUNT)
        if self.pion_mass:
            position_inputs += _make_input_names("pair masses", PAIR_MASS_INPUT_COUNT)
            pair_inputs.append("paired")
        step_inputs = jet_inputs + _make_input_names("pt", PT_INPUT_COUNT)
        return {
            "pt1": jet_inputs,
            "type1": step_inputs + position_inputs,
            "query1": step_inputs,
            "pair1": pair_inputs,
            "trunk": step_inputs + _make_input_names("pooled", self.hidden // 4),
        }

    @property
    def layers(self) -> dict[str, tuple[int, int]]:
        """The shape (n_outputs, n_inputs) of each dense layer, in the order of evaluation."""
        return self._get_sequential_layers() if self.is_sequential else self._get_coupling_layers()

    def _get_sequential_layers(self) -> dict[str, tuple[int, int]]:
        head_size = self.hidden // 2
        pair_size = self.hidden // 4
        spline_size = 3 * self.bins - 1
        input_counts = {name: len(input_names) for name, input_names in self.inputs.items()}
        layers = {
            "pt1": (head_size, input_counts["pt1"]),
            "pt2": (head_size, head_size),
            "pt3": (2 + spline_size, head_size),  # a shift, a log scale and a spline
            "query1": (pair_size, input_counts["query1"]),
            "pair1": (pair_size, input_counts["pair1"]),
            "trunk": (self.hidden, input_counts["trunk"]),
        }
        for block in range(self.blocks):
            layers[f"block{block}"] = (self.hidden, self.hidden)
        layers["query2"] = (pair_size, self.hidden)
        layers["pair2"] = (pair_size, pair_size)
        layers["pair3"] = (4 * COMPONENT_COUNT, pair_size)  # a logit, a log width and two offsets per component
        if self.pion_mass:
            layers["ring"] = (RING_OUTPUT_COUNT, pair_size)
        layers["radius"] = (3 + spline_size, self.hidden)  # a logit, a shift, a log scale and a spline
        layers["angle1"] = (head_size, self.hidden + RADIUS_INPUT_COUNT)
        layers["angle2"] = (spline_size, head_size)
        if self.types:
            layers["type1"] = (head_size, input_counts["type1"])
            layers["type2"] = (len(self.types), head_size)
        return layers

    def _get_coupling_layers(self) -> dict[str, tuple[int, int]]:
        """Return the layers of normflows' `ResidualNet` in each coupling, under normflows' names."""
        identity_count = 3 * self.particles // 2
        transformed_count = 3 * self.particles - identity_count
        layers = {}
        for coupling in range(self.couplings):
            prefix = f"{coupling}.transform_net"
            layers[f"{prefix}.initial_layer"] = (self.hidden, identity_count + self.conditions)
            for block in range(self.blocks):
                layers[f"{prefix}.blocks.{block}.linear_layers.0"] = (self.hidden, self.hidden)
                layers[f"{prefix}.blocks.{block}.linear_layers.1"] = (self.hidden, self.hidden)
                if self.conditions:
                    layers[f"{prefix}.blocks.{block}.context_layer"] = (self.hidden, self.conditions)
            layers[f"{prefix}.final_layer"] = (transformed_count * (3 * self.bins - 1), self.hidden)
        return layers

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the flow's trained arrays."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, (output_count, input_count) in self.layers.items():
            shapes[f"{name}.weight"] = (output_count, input_count)
            shapes[f"{name}.bias"] = (output_count,)
        return shapes

    @property
    def table_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the flow's arrays that are not trained."""
        if self.is_sequential:
            return {"warp": (2, WARP_KNOT_COUNT)}
        feature_count = 3 * self.particles
        return {
            "masks": (self.couplings, feature_count),
            "slot_moments": (2, feature_count),
            "condition_moments": (2, 2),
        }

    @property
    def sampler_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the condition sampler's arrays. `a_by_b` has quantiles of a for each value or slice of b."""
        if self.sampler == "tables":
            return {
                "mass": (1, TABLE_QUANTILE_COUNT),
                "mass_edges": (SLICE_COUNT - 1,),
                "counts": (SLICE_COUNT, self.particles),
                "mass_by_count": (self.particles, TABLE_QUANTILE_COUNT),
                "kept_by_mass": (2 * SLICE_COUNT, TABLE_QUANTILE_COUNT),
                "pt_edges": (SLICE_COUNT - 1,),
                "mass_by_pt": (SLICE_COUNT, TABLE_QUANTILE_COUNT),
                "pt_by_mass": (SLICE_COUNT, TABLE_QUANTILE_COUNT),
                "eta": (1, TABLE_QUANTILE_COUNT),
                "mass_ratio_by_mass": (SLICE_COUNT, TABLE_QUANTILE_COUNT),
            }
        network_count = len(SAMPLED_VARIABLES)
        output_count = 3 * DENSITY_BIN_COUNT + 1
        return {
            "counts": (self.classes, self.particles),
            "density.quantiles": (network_count - 1, self.classes, DENSITY_QUANTILE_COUNT),  # for all but "count"
            "density.moments": (2, DENSITY_INPUT_COUNT // 2),
            "density.weight1": (network_count, DENSITY_HIDDEN_SIZE, DENSITY_INPUT_COUNT + self.classes),
            "density.weight2": (network_count, DENSITY_HIDDEN_SIZE, DENSITY_HIDDEN_SIZE),
            "density.weight3": (network_count, output_count, DENSITY_HIDDEN_SIZE),
            "density.bias1": (network_count, DENSITY_HIDDEN_SIZE, 1),
            "density.bias2": (network_count, DENSITY_HIDDEN_SIZE, 1),
            "density.bias3": (network_count, output_count, 1),
        }


def _make_input_names(group: str, input_count: int) -> list[str]:
    return [f"{group}[{index}]" for index in range(input_count)]
