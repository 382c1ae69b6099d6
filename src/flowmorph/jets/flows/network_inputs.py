"""The inputs of the sequential flow's networks, and the transforms of their outputs.

The formulas use only arithmetic that torch tensors and SIMD vectors share, so that training and the sampling kernel
have one implementation. They are part of the file format: a change alters what saved models compute.

A position (x, y) is (eta_rel, phi_rel) / `JetHeader.radius`, and r is its norm. The coordinates (along, across) refer
to the remainder frame. Its first axis points to where the remaining particles must lie for the pT-weighted centroid
to end on the jet's axis. Literal factors and offsets standardize each input to about zero mean and unit variance.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

Value = Any  # one number per jet: a torch tensor or a SIMD vector

# The standard deviations of the Gaussian noise on log(mass), log(pt_fraction) and the centroid during training.
MASS_NOISE, PT_FRACTION_NOISE, CENTROID_NOISE = 0.01, 0.002, 0.005
LEADING_PT_LIMIT = 1.1  # the upper bound on the leading particle's pT, over `Conditions.pt_fraction`
SHIFT_LIMIT, LOG_SCALE_LIMIT, LOGIT_LIMIT = 10.0, 4.0, 15.0  # the bounds of `soft_clip` on network outputs
RING_SHIFT_UNIT = 0.1  # of the mean of a ring's log radius
RING_MIN_SCALE, RING_SCALE_RANGE = 0.005, 0.2  # the scale of a ring's log radius lies in [min, min + range]


class Conditions(NamedTuple):
    """The properties of the complete jet, on which each step is conditioned."""

    mass: Value  # over the jet's pT, and in units of `radius`
    multiplicity: Value
    pt_fraction: Value  # the pT of the constituents' sum, over the jet's pT
    centroid_x: Value  # pT-weighted
    centroid_y: Value
    min_pt: Value  # the particles' pT threshold, over the jet's pT
    eta: Value  # of the jet
    squared_pion_mass: Value  # of the neutral pion, in the units of mass^2


class Particle(NamedTuple):
    """A particle's position and relative pT."""

    x: Value
    y: Value
    pt: Value
    warp_factor: Value  # warp(r) / r


class TypeFeatures(NamedTuple):
    """The encoding of a particle's type. The last three fields are 0 or 1."""

    charge: Value
    is_photon: Value
    is_neutral: Value  # and not a photon
    is_lepton: Value  # and charged


class Remainder(NamedTuple):
    """What the next particle and all later ones must still contribute. Sums run over the earlier particles."""

    cos: Value  # of the direction of the remainder frame's first axis
    sin: Value
    max_pt: Value  # the upper bound on the next particle's pT: that of the previous particle
    particle_count: Value
    pt: Value  # pt_fraction - Σ pT cos(phi), which the noise on the conditions can make negative
    positive_pt: Value  # the same with a positive lower bound, for logarithms and denominators
    imbalance: Value  # |Σ pT (position - centroid)|
    total_moment: Value  # mass^2 / pt_fraction, which at small angles is the complete jet's Σ pT r^2
    moment: Value  # total_moment - Σ pT r^2
    positive_moment: Value  # the same with a positive lower bound


# Each of the next four tuples holds either one particle's terms, or their sums over particles.
class JetSums(NamedTuple):
    """Kinematic sums over the earlier particles."""

    pt: Value
    projected_pt: Value  # pT cos(phi), to second order in phi
    pt_x: Value
    pt_y: Value
    moment: Value  # pT r^2
    quadrupole_cos: Value  # pT (x^2 - y^2)
    quadrupole_sin: Value  # 2 pT x y
    pt_r: Value
    squared_pt: Value
    r: Value


class NeighborSums(NamedTuple):
    """Sums over a parent's neighbors. One at the distance d has the weight w = (1 + k d^2)^-2, at three ranges k."""

    short_weight: Value  # k = 100
    medium_weight: Value  # k = 8
    long_weight: Value  # k = 0.7
    short_pt: Value  # w pT
    medium_pt: Value
    long_pt: Value
    medium_pt_dx: Value  # w pT (x - x_parent)
    medium_pt_dy: Value


class TypeSums(NamedTuple):
    """The sums of the earlier particles' `TypeFeatures`, unweighted and pT-weighted."""

    charge: Value
    photon_count: Value
    neutral_count: Value
    lepton_count: Value
    charge_pt: Value
    photon_pt: Value
    neutral_pt: Value
    lepton_pt: Value


class ProximitySums(NamedTuple):
    """Sums by type over the parents of a new particle, with a weight of about d^-4 so that the nearest dominates."""

    photon: Value
    neutral: Value
    positive: Value
    negative: Value
    lepton: Value
    photon_pt: Value
    neutral_pt: Value
    charged_pt: Value


JET_SUM_COUNT = len(JetSums._fields)
NEIGHBOR_SUM_COUNT = len(NeighborSums._fields)
TYPE_SUM_COUNT = len(TypeSums._fields)
PROXIMITY_SUM_COUNT = len(ProximitySums._fields)


class Formulas(NamedTuple):
    """The functions of `build_formulas`, which documents each of them."""

    soft_clip: Callable[..., Value]
    compute_jet_terms: Callable[..., JetSums]
    compute_neighbor_terms: Callable[..., NeighborSums]
    compute_type_terms: Callable[..., TypeSums]
    compute_proximity_terms: Callable[..., ProximitySums]
    compute_remainder: Callable[..., Remainder]
    compute_frame_position: Callable[..., tuple[Value, Value]]
    compute_jet_inputs: Callable[..., tuple[Value, ...]]
    compute_axis_inputs: Callable[..., tuple[Value, ...]]
    compute_type_inputs: Callable[..., tuple[Value, ...]]
    compute_pt_inputs: Callable[..., tuple[Value, ...]]
    compute_pair_inputs: Callable[..., tuple[Value, ...]]
    compute_radius_inputs: Callable[..., tuple[Value, ...]]
    compute_position_inputs: Callable[..., tuple[Value, ...]]
    compute_squared_pion_mass: Callable[..., Value]
    compute_pairing_term: Callable[..., Value]
    compute_pair_mass_terms: Callable[..., tuple[Value, ...]]
    decode_affine: Callable[..., tuple[Value, Value]]
    decode_component: Callable[..., tuple[Value, Value]]
    decode_ring: Callable[..., tuple[Value, Value, Value]]


def build_formulas(
    *,
    decorator: Callable[[Any], Any],
    log: Callable[[Value], Value],
    exp: Callable[[Value], Value],
    sqrt: Callable[[Value], Value],
    absolute: Callable[[Value], Value],
    maximum: Callable[[Value, float], Value],
) -> Formulas:
    """Instantiate the formulas for one array type.

    Args:
        decorator: Applied to each formula: the identity for torch, and a compiler for SIMD vectors.
        log: The elementwise natural logarithm.
        exp: The elementwise exponential.
        sqrt: The elementwise square root.
        absolute: The elementwise absolute value.
        maximum: The elementwise maximum of an array and a scalar.

    Returns:
        The decorated functions.
    """

    @decorator
    def softsign(x: Value) -> Value:
        """Return x / (1 + |x| / 2), which lies in (-2, 2)."""
        return x / (1.0 + 0.5 * absolute(x))

    @decorator
    def soft_clip(x: Value, limit: float) -> Value:
        """Return x / sqrt(1 + (x / limit)^2), which lies in (-limit, limit)."""
        return x / sqrt(1.0 + x * x * (1.0 / limit**2))

    @decorator
    def compute_lorentzian_weight(squared_distance: Value, k: float) -> Value:
        """Return (1 + k squared_distance)^-2."""
        base = 1.0 + squared_distance * k
        return 1.0 / (base * base)

    @decorator
    def compute_jet_terms(particle: Particle, radius: float) -> JetSums:
        """Return a particle's contribution to the `JetSums`. `radius` is the unit of its position."""
        x, y, pt, _ = particle
        xx, yy = x * x, y * y
        r = sqrt(xx + yy)
        return JetSums(
            pt=pt,
            projected_pt=pt - pt * yy * (0.5 * radius * radius),
            pt_x=pt * x,
            pt_y=pt * y,
            moment=pt * (xx + yy),
            quadrupole_cos=pt * (xx - yy),
            quadrupole_sin=pt * x * y * 2.0,
            pt_r=pt * r,
            squared_pt=pt * pt,
            r=r,
        )

    @decorator
    def compute_neighbor_terms(parent: Particle, neighbor: Particle) -> NeighborSums:
        """Return the contribution of `neighbor` to the `NeighborSums` of `parent`."""
        dx, dy = neighbor.x - parent.x, neighbor.y - parent.y
        squared_distance = dx * dx + dy * dy
        short_weight = compute_lorentzian_weight(squared_distance, 100.0)
        medium_weight = compute_lorentzian_weight(squared_distance, 8.0)
        long_weight = compute_lorentzian_weight(squared_distance, 0.7)
        medium_pt = medium_weight * neighbor.pt
        return NeighborSums(
            short_weight=short_weight,
            medium_weight=medium_weight,
            long_weight=long_weight,
            short_pt=short_weight * neighbor.pt,
            medium_pt=medium_pt,
            long_pt=long_weight * neighbor.pt,
            medium_pt_dx=medium_pt * dx,
            medium_pt_dy=medium_pt * dy,
        )

    @decorator
    def compute_type_terms(pt: Value, features: TypeFeatures) -> TypeSums:
        """Return a particle's contribution to the `TypeSums`."""
        return TypeSums(
            charge=features.charge,
            photon_count=features.is_photon,
            neutral_count=features.is_neutral,
            lepton_count=features.is_lepton,
            charge_pt=pt * features.charge,
            photon_pt=pt * features.is_photon,
            neutral_pt=pt * features.is_neutral,
            lepton_pt=pt * features.is_lepton,
        )

    @decorator
    def compute_proximity_terms(particle: Particle, parent: Particle, parent_features: TypeFeatures) -> ProximitySums:
        """Return the contribution of `parent` to the `ProximitySums` of the new `particle`."""
        dx, dy = particle.x - parent.x, particle.y - parent.y
        inverse_squared_distance = 1.0 / (dx * dx + dy * dy + 1e-4)
        weight = inverse_squared_distance * inverse_squared_distance
        photon = weight * parent_features.is_photon
        neutral = weight * parent_features.is_neutral
        positive = weight * maximum(parent_features.charge, 0.0)
        negative = weight * maximum(0.0 - parent_features.charge, 0.0)
        return ProximitySums(
            photon=photon,
            neutral=neutral,
            positive=positive,
            negative=negative,
            lepton=weight * parent_features.is_lepton,
            photon_pt=photon * parent.pt,
            neutral_pt=neutral * parent.pt,
            charged_pt=(positive + negative) * parent.pt,
        )

    @decorator
    def compute_remainder(conditions: Conditions, step: Value, sums: JetSums, max_pt: Value) -> Remainder:
        """Return the remainder after the first `step` particles, whose terms add up to `sums`."""
        imbalance_x = conditions.centroid_x * sums.pt - sums.pt_x + 1e-9
        imbalance_y = conditions.centroid_y * sums.pt - sums.pt_y
        imbalance = sqrt(imbalance_x * imbalance_x + imbalance_y * imbalance_y + 1e-30)
        pt = conditions.pt_fraction - sums.projected_pt
        total_moment = conditions.mass * conditions.mass / conditions.pt_fraction + 1e-5
        moment = total_moment - sums.moment
        return Remainder(
            cos=imbalance_x / imbalance,
            sin=imbalance_y / imbalance,
            max_pt=maximum(max_pt, 1e-12),
            particle_count=maximum(conditions.multiplicity - step, 1.0),
            pt=pt,
            positive_pt=maximum(pt, 0.0) + 0.003,
            imbalance=imbalance,
            total_moment=total_moment,
            moment=moment,
            positive_moment=maximum(moment, 0.0) + 0.02 * total_moment,
        )

    @decorator
    def rotate_into_frame(x: Value, y: Value, remainder: Remainder) -> tuple[Value, Value]:
        """Return the vector (x, y) as (along, across)."""
        return x * remainder.cos + y * remainder.sin, y * remainder.cos - x * remainder.sin

    @decorator
    def compute_frame_position(particle: Particle, remainder: Remainder) -> tuple[Value, Value]:
        """Return a particle's warped position as (along, across)."""
        x, y = particle.x * particle.warp_factor, particle.y * particle.warp_factor
        along, across = rotate_into_frame(x, y, remainder)
        return along, across

    @decorator
    def compute_jet_inputs(
        conditions: Conditions, step: Value, slot_count: float, sums: JetSums, previous: Particle, remainder: Remainder
    ) -> tuple[Value, ...]:
        """Return the JET_INPUT_COUNT inputs for the conditions, the remainder and the earlier particles."""
        centroid_distance = remainder.imbalance / remainder.positive_pt
        mean_squared_radius = remainder.positive_moment / remainder.positive_pt
        # A quadrupole rotates by twice the frame's angle.
        cos2 = (remainder.cos * remainder.cos - remainder.sin * remainder.sin) / remainder.total_moment
        sin2 = 2.0 * remainder.cos * remainder.sin / remainder.total_moment
        previous_along, previous_across = rotate_into_frame(previous.x, previous.y, remainder)
        pt_sum = sums.pt + 1e-3
        return (
            # the conditions
            0.5 * log(remainder.total_moment),
            2.0 * conditions.mass - 2.0,
            10.0 * conditions.pt_fraction - 9.5,
            0.7 * log(maximum(1.0 - conditions.pt_fraction, -0.005) + 0.015) + 2.0,
            conditions.multiplicity * (3.0 / slot_count) - 2.5,
            maximum(conditions.multiplicity - (slot_count - 1.0), 0.0),
            # the numbers of generated and of remaining particles
            log(step + 1.0) - 2.5,
            2.0 / (step + 1.0),
            log(remainder.particle_count) - 2.5,
            2.0 / remainder.particle_count,
            # the remaining pT
            0.7 * log(remainder.max_pt) + 2.8,
            0.7 * log(remainder.positive_pt) + 1.4,
            3.0 * remainder.pt - 1.0,
            softsign(remainder.pt * 100.0) - 1.0,
            4.0 * softsign(remainder.pt / (remainder.particle_count * remainder.max_pt)) - 1.6,
            softsign(0.5 * remainder.pt / remainder.max_pt) - 1.0,
            # the remaining squared mass
            3.0 * softsign(remainder.moment / remainder.total_moment) - 1.0,
            softsign(20.0 * remainder.moment / remainder.total_moment) - 1.0,
            0.5 * log(mean_squared_radius),
            # the centroid of the remaining particles
            0.7 * log(centroid_distance + 0.02) + 0.7,
            2.0 * softsign(centroid_distance * centroid_distance / mean_squared_radius) - 0.5,
            softsign(remainder.imbalance * 20.0) - 1.0,
            # the quadrupole and the previous particle in the remainder frame, and the frame's direction
            2.0 * softsign(sums.quadrupole_cos * cos2 + sums.quadrupole_sin * sin2),
            2.0 * softsign(sums.quadrupole_sin * cos2 - sums.quadrupole_cos * sin2),
            softsign(previous_along),
            softsign(previous_across),
            0.3 * remainder.cos,
            0.3 * remainder.sin,
            # the girth, Σ pT^2, the mean radius, and the girth over the root mean square radius
            log(sums.pt_r / pt_sum + 0.02) + 0.5,
            log(sums.squared_pt + 1e-3) + 3.0,
            log(sums.r / (step + 0.1) + 0.02) + 0.3,
            2.0 * sums.pt_r / sqrt(pt_sum * sums.moment + 1e-6) - 1.5,
        )

    @decorator
    def compute_axis_inputs(conditions: Conditions, remainder: Remainder) -> tuple[Value, ...]:
        """Return the AXIS_INPUT_COUNT inputs for the allowed pT interval and for the beam's direction in the frame."""
        pt_interval = maximum(remainder.max_pt - conditions.min_pt, 1e-12)
        mean_pt = remainder.pt / remainder.particle_count
        signed_squared_eta = 0.3 * conditions.eta * absolute(conditions.eta)
        return (
            0.7 * log(pt_interval / remainder.max_pt + 0.01) + 0.5,
            4.0 * softsign((mean_pt - conditions.min_pt) / (pt_interval + 1e-4)) - 1.6,
            signed_squared_eta * remainder.cos,
            signed_squared_eta * remainder.sin,
        )

    @decorator
    def compute_type_inputs(step: Value, sums: TypeSums, previous: TypeFeatures) -> tuple[Value, ...]:
        """Return the TYPE_INPUT_COUNT inputs for the charge and the composition of the earlier particles."""
        inverse_count = 1.0 / (step + 2.0)
        return (
            softsign(0.5 * sums.charge),
            5.0 * sums.photon_count * inverse_count - 1.2,
            5.0 * sums.neutral_count * inverse_count - 0.8,
            softsign(sums.lepton_count),
            4.0 * sums.charge_pt,
            5.0 * sums.photon_pt - 1.0,
            4.0 * sums.neutral_pt - 1.0,
            8.0 * sums.lepton_pt,
            previous.charge,
            previous.is_photon,
            previous.is_neutral,
            previous.is_lepton,
        )

    @decorator
    def compute_pt_inputs(remainder: Remainder, pt: Value) -> tuple[Value, ...]:
        """Return the PT_INPUT_COUNT inputs for the new particle's `pt` and its ratios to the remainder."""
        pt = maximum(pt, 1e-12)
        next_remaining_pt = maximum(remainder.pt - pt, 0.0) + 0.003
        return (
            0.7 * log(pt) + 3.0,
            4.0 * pt / remainder.max_pt - 3.3,
            3.0 * softsign(pt / remainder.positive_pt) - 0.5,
            3.0 * softsign((remainder.pt - pt) / (remainder.particle_count * pt)) - 1.2,
            0.7 * log(next_remaining_pt) + 1.5,
            0.5 * log(remainder.positive_moment / pt) - 1.2,
            0.6 * log(remainder.imbalance / pt + 0.02) - 0.3,
            2.0 * sqrt(pt) - 0.3,
        )

    @decorator
    def compute_pair_inputs(
        remainder: Remainder, pt: Value, previous: Particle, parent: Particle, neighbors: NeighborSums
    ) -> tuple[Value, ...]:
        """Return the PAIR_INPUT_COUNT inputs for a new particle of this `pt` in the vicinity of `parent`."""
        along, across = rotate_into_frame(parent.x, parent.y, remainder)
        squared_radius = along * along + across * across
        mean_squared_radius = remainder.positive_moment / remainder.positive_pt
        inverse_rms_radius = 1.0 / sqrt(mean_squared_radius)
        centroid_offset = along - remainder.imbalance / remainder.positive_pt
        dx, dy = previous.x - parent.x, previous.y - parent.y
        pull_along, pull_across = rotate_into_frame(neighbors.medium_pt_dx, neighbors.medium_pt_dy, remainder)
        pull_scale = 10.0 / (neighbors.medium_pt + 1e-12)
        return (
            # the parent's position and pT
            softsign(along * inverse_rms_radius),
            softsign(across * inverse_rms_radius),
            0.4 * log(squared_radius + 1e-3),
            sqrt(squared_radius) * 0.7 - 0.7,
            0.8 * log(parent.pt + 1e-6) + 2.4,
            # its relation to the remaining mass, the remaining centroid and the previous particle
            softsign(4.0 * pt * (squared_radius - mean_squared_radius) / remainder.positive_moment),
            0.6 * log((centroid_offset * centroid_offset + across * across) / mean_squared_radius + 0.01),
            0.4 * log(dx * dx + dy * dy + 1e-3),
            # the number density, the pT density and the mean offset of its neighbors
            log(neighbors.short_weight + 1e-6) * 1.5 - 0.7,
            log(neighbors.medium_weight + 1e-6) * 1.2 - 1.4,
            log(neighbors.long_weight + 1e-6) * 1.2 - 2.2,
            log(neighbors.short_pt + 1e-6) * 0.8 + 2.0,
            log(neighbors.medium_pt + 1e-6) + 1.8,
            log(neighbors.long_pt + 1e-6) * 1.3 + 1.4,
            pull_along * pull_scale,
            pull_across * pull_scale,
        )

    @decorator
    def compute_radius_inputs(remainder: Remainder, pt: Value, r: Value) -> tuple[Value, ...]:
        """Return the RADIUS_INPUT_COUNT inputs for the new particle's warped radius `r`."""
        moment_ratio = 2.0 * pt * r * r / remainder.positive_moment
        imbalance_ratio = pt * r / (remainder.imbalance + 0.005)
        return (
            log(r + 0.01),
            2.0 * softsign(r) - 1.5,
            2.0 * softsign(moment_ratio) - 0.5,
            2.0 * softsign(imbalance_ratio) - 1.0,
        )

    @decorator
    def compute_position_inputs(particle: Particle, eta: Value, sums: ProximitySums) -> tuple[Value, ...]:
        """Return the POSITION_INPUT_COUNT inputs for the type of the new `particle`, whose `eta` is the detector's.

        They describe two detector effects: a calorimeter merges nearby neutral particles, and a tracker has an
        acceptance in eta.
        """
        return (
            0.25 * log(sums.photon + 0.01) - 1.0,
            0.25 * log(sums.neutral + 0.01) - 0.5,
            0.25 * log(sums.positive + 0.01) - 1.0,
            0.25 * log(sums.negative + 0.01) - 1.0,
            0.25 * log(sums.lepton + 0.01) + 1.0,
            0.25 * log(sums.photon_pt + 1e-4),
            0.25 * log(sums.neutral_pt + 1e-4),
            0.25 * log(sums.charged_pt + 1e-4) - 0.5,
            absolute(eta) - 1.0,
            0.1 * eta * eta * eta * eta - 0.3,
            softsign(10.0 * (absolute(eta) - 2.5)) + 1.5,
            0.4 * log(particle.x * particle.x + particle.y * particle.y + 1e-3),
        )

    @decorator
    def compute_squared_pion_mass(pion_angle: float, jet_pt_input: Value) -> Value:
        """Return (pion_angle pt_unit / jet pT)^2, from the first context input, 1.5 log(jet pT / pt_unit)."""
        return pion_angle * pion_angle * exp(jet_pt_input * (-2.0 / 1.5))

    @decorator
    def compute_squared_mass_ratio(a: Particle, b: Particle, squared_pion_mass: Value) -> Value:
        """Return the squared invariant mass of a pair, pT_a pT_b d^2, over `squared_pion_mass`."""
        dx, dy = a.x - b.x, a.y - b.y
        return a.pt * b.pt * (dx * dx + dy * dy) / squared_pion_mass

    @decorator
    def compute_pairing_term(a: Particle, b: Particle, both_photons: Value, squared_pion_mass: Value) -> Value:
        """Return 2 for two photons with the pion's mass, falling to 0 away from it.

        Its sum tells the pair network whether a photon already has its partner.
        """
        deviation = compute_squared_mass_ratio(a, b, squared_pion_mass) - 1.0
        base = 1.0 + 20.0 * deviation * deviation
        return 2.0 * both_photons / (base * base)

    @decorator
    def compute_pair_mass_terms(
        particle: Particle, parent: Particle, parent_features: TypeFeatures, squared_pion_mass: Value
    ) -> tuple[Value, ...]:
        """Return the contribution of `parent` to the PAIR_MASS_INPUT_COUNT inputs, which indicate hadron decays.

        They are its charge and whether it is a photon, each weighted to select a low invariant mass with `particle`.
        """
        squared_mass_ratio = compute_squared_mass_ratio(particle, parent, squared_pion_mass)
        low_mass_weight = compute_lorentzian_weight(squared_mass_ratio, 0.7)  # up to about 0.13 GeV
        medium_mass_weight = compute_lorentzian_weight(squared_mass_ratio, 0.1)  # 0.3 GeV
        high_mass_weight = compute_lorentzian_weight(squared_mass_ratio, 0.012)  # 0.85 GeV
        return (
            2.0 * parent_features.charge * medium_mass_weight,
            parent_features.charge * high_mass_weight,
            2.0 * parent_features.is_photon * low_mass_weight,
            parent_features.is_photon * medium_mass_weight,
        )

    @decorator
    def decode_affine(shift: Value, log_scale: Value) -> tuple[Value, Value]:
        """Convert network outputs to the bounded shift and log scale that precede a spline."""
        return soft_clip(shift, SHIFT_LIMIT), soft_clip(log_scale, LOG_SCALE_LIMIT)

    @decorator
    def decode_component(logit: Value, log_width: Value, min_width: float) -> tuple[Value, Value]:
        """Convert network outputs to the unnormalized weight and the width of a mixture component."""
        return exp(soft_clip(logit, LOGIT_LIMIT)), min_width + exp(soft_clip(log_width, LOGIT_LIMIT))

    @decorator
    def decode_ring(
        logit: Value, shift: Value, log_scale: Value, pt_product: Value, squared_pion_mass: Value
    ) -> tuple[Value, Value, Value]:
        """Convert network outputs to a ring's unnormalized weight, and the mean and scale of its logistic log radius.

        The two photons of a neutral pion are separated by the angle mass / sqrt(pT_a pT_b).
        """
        mean = 0.5 * log(squared_pion_mass / maximum(pt_product, 1e-12)) + RING_SHIFT_UNIT * softsign(shift)
        scale = RING_MIN_SCALE + RING_SCALE_RANGE / (1.0 + exp(soft_clip(log_scale, LOGIT_LIMIT)))
        return exp(soft_clip(logit, LOGIT_LIMIT)), mean, scale

    return Formulas(
        soft_clip=soft_clip,
        compute_jet_terms=compute_jet_terms,
        compute_neighbor_terms=compute_neighbor_terms,
        compute_type_terms=compute_type_terms,
        compute_proximity_terms=compute_proximity_terms,
        compute_remainder=compute_remainder,
        compute_frame_position=compute_frame_position,
        compute_jet_inputs=compute_jet_inputs,
        compute_axis_inputs=compute_axis_inputs,
        compute_type_inputs=compute_type_inputs,
        compute_pt_inputs=compute_pt_inputs,
        compute_pair_inputs=compute_pair_inputs,
        compute_radius_inputs=compute_radius_inputs,
        compute_position_inputs=compute_position_inputs,
        compute_squared_pion_mass=compute_squared_pion_mass,
        compute_pairing_term=compute_pairing_term,
        compute_pair_mass_terms=compute_pair_mass_terms,
        decode_affine=decode_affine,
        decode_component=decode_component,
        decode_ring=decode_ring,
    )
