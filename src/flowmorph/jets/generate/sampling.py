"""Rejection sampling of jets.

A jet depends only on its key and its conditions, so it is bitwise identical for any batch size, thread or worker.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flowmorph.aliases import Array
from flowmorph.compiler.simd.target import WIDTH
from flowmorph.errors import FlowmorphError
from flowmorph.jets.data.kinematics import PT, compute_mass_and_pt
from flowmorph.jets.data.sample import Jets, sort_by_descending_pt
from flowmorph.jets.data.values import JetValues
from flowmorph.jets.flows.conditions import density
from flowmorph.jets.flows.conditions.layout import make_flow_conditions
from flowmorph.jets.flows.engine import get_engine
from flowmorph.jets.generate.constraint import constrain_jets
from flowmorph.jets.generate.request import JetRequest
from flowmorph.jets.model.header import COUNT
from flowmorph.jets.model.model import JetModel
from flowmorph.runtime import randomness
from flowmorph.runtime.arrays import AnyArray, get_array_namespace, make_contiguous
from flowmorph.runtime.host import Device
from flowmorph.runtime.threads import map_blocks

MAX_ATTEMPTS = 400
ATTEMPTS_PER_ROUND = 20  # each round resamples the conditions that the user did not specify
EARLY_ATTEMPT_COUNT = 4  # later attempts run on a few jets at a time, so that an impossible request fails quickly
LATE_BATCH_SIZE = 64
GPU_LANE_COUNT = 1 << 15  # a launch with fewer attempts is no faster. On a CPU, the same holds for the SIMD width.
POOLED_FRACTION = 1 / 8  # once at most this fraction of a block is pending, it is pooled with other blocks' jets
# The constraint processes a jet's slots up to a multiple of this, so its rounding does not depend on the other jets.
SLOT_GRANULARITY = 32

TYPE_COLUMN = PT + 1
# The density sampler's name for each field of `JetValues` before the label.
_DENSITY_VARIABLES = ("mass", "count", "kept", "pt", "eta", "jet_mass")


class SampledJets(NamedTuple):
    """The output of `JetSampler.sample_jets`."""

    # float32 `(n_jets, n_slots, 4)` in descending pT: (eta_rel, phi_rel, pt_rel, type index). The last column is
    # undefined for a model without types. A jet that failed is all zeros.
    particles: Array
    values: Array  # `(n_fields, n_jets)`, with the rows in the order of `JetValues`


class JetKinematics(NamedTuple):
    """The four-momenta of whole jets, as `(n_jets,)` arrays. If the model has no pT or eta, they are 1 and 0."""

    pt: Array
    eta: Array
    phi: Array
    mass: Array


class JetSampler:
    """Sample the conditions, run the flow, apply the constraint, and repeat for the rejected jets.

    Args:
        model: the jet model.
        seed: the seed of all random streams.
        allow_empty: whether a jet that is rejected `MAX_ATTEMPTS` times is left empty, instead of raising an error.
    """

    def __init__(self, model: JetModel, seed: int, *, allow_empty: bool = False) -> None:
        self.model = model
        self._allow_empty = allow_empty
        self._table_sampler = None
        condition_noise_count = density.DensitySampler.NOISE_LINES
        if model.header.sampler == "tables":
            from flowmorph.jets.model.quantile_tables import TableSampler  # scipy.interpolate is slow to import

            self._table_sampler = TableSampler(model.arrays)
            condition_noise_count = TableSampler.NOISE_LINES
        # The stream names are hashed, so changing one changes every generated jet.
        self._flow_salts = randomness.make_salts(seed, [f"flow {k}" for k in range(model.header.noise_count)])
        self._condition_salts = randomness.make_salts(seed, [f"condition {k}" for k in range(condition_noise_count)])
        self._kinematics_salts = randomness.make_salts(seed, ["pt", "eta", "mass ratio", "phi"])

    def sample_jets(self, request: JetRequest, device: Device, block_size: int, thread_count: int) -> SampledJets:
        """Generate the requested jets.

        Each block is one call of the engine. The few rejected jets of all blocks are then pooled and retried together.

        Args:
            request: the keys and conditions of the jets.
            device: the device that runs the flow.
            block_size: the number of jets in a block.
            thread_count: the number of blocks that run in parallel.

        Raises:
            FlowmorphError: if a jet is rejected `MAX_ATTEMPTS` times, unless `allow_empty` is set.
        """
        header = self.model.header
        jet_count = len(request.keys)
        particles = np.empty((jet_count, header.particles, 4), np.float32)
        values = np.empty((len(JetValues._fields), jet_count), np.float32)
        attempt_counts = np.zeros(jet_count, np.int64)
        lane_count = min(GPU_LANE_COUNT, block_size) if device.is_gpu else WIDTH
        late_batch_size = max(LATE_BATCH_SIZE, lane_count // EARLY_ATTEMPT_COUNT)

        def sample_batch(batch: Array) -> Array:
            """Call the engine once for the jets with the indices `batch`, and return the indices to retry."""
            # Lanes that would be idle run further attempts of the same jets.
            attempt_limit = MAX_ATTEMPTS if attempt_counts[batch].any() else ATTEMPTS_PER_ROUND
            attempts_per_jet = min(max(lane_count // len(batch), 1), attempt_limit)
            attempt_indices = np.minimum(attempt_counts[batch, None] + np.arange(attempts_per_jet), MAX_ATTEMPTS - 1)
            result, is_accepted = self._run_attempts(request[batch], attempt_indices, device)
            particles[batch, :, : header.columns] = result.particles
            values[:, batch] = result.values
            attempt_counts[batch] = attempt_indices[:, -1] + 1

            rejected = batch[~is_accepted]
            failed = rejected[attempt_counts[rejected] == MAX_ATTEMPTS]
            if len(failed) and not self._allow_empty:
                raise _make_failure_error(request.jet_indices[failed[0]], JetValues(*values[:, failed[0]]))
            particles[failed] = 0
            retries: Array = rejected[attempt_counts[rejected] < MAX_ATTEMPTS]
            return retries

        def sample_pending(pending: Array, max_remaining: float) -> Array:
            """Attempt every jet in `pending`, retry until at most `max_remaining` are left, and return those."""
            while len(pending) > max_remaining or not attempt_counts[pending].all():
                is_late = attempt_counts[pending[0]] >= EARLY_ATTEMPT_COUNT
                batch, waiting = np.split(pending, [late_batch_size if is_late else jet_count])
                pending = np.concatenate([sample_batch(batch), waiting])
            return pending

        def sample_block(rows: slice) -> Array:
            return sample_pending(np.arange(rows.start, rows.stop), POOLED_FRACTION * block_size)

        remainders = map_blocks(sample_block, jet_count, block_size, thread_count)
        pooled = np.concatenate([np.arange(0), *remainders])
        map_blocks(lambda rows: sample_pending(pooled[rows], 0), len(pooled), block_size, thread_count)
        return SampledJets(particles, values)

    def values(self, request: JetRequest, round_indices: Array) -> JetValues:
        """Sample the jet-level quantities that the flow is conditioned on.

        Args:
            request: the keys of the jets, and the conditions that are fixed.
            round_indices: `(n_jets,)`. Each round gives an independent sample of the other conditions.

        Returns:
            The values. If the training jets had no pT or eta, these are 1 and 0.
        """
        header = self.model.header
        conditions = dict(request.conditions)
        label = conditions.pop("label")
        noise = _draw_noise(request.keys, round_indices, self._condition_salts)
        ones = np.ones(len(label), np.float32)
        zeros = np.zeros(len(label), np.float32)
        if self._table_sampler:
            mass, count, pt_fraction = self._table_sampler.conditions(
                noise,
                by_count=header.conditions > COUNT,
                mass=conditions.get("mass"),
                count=conditions.get("count"),
                pt=conditions.get("pt"),
            )
            return JetValues(mass, count, pt_fraction, ones, zeros, mass, label)
        if header.pt_range is None:
            if "jet_mass" in conditions:
                conditions["jet_mass"] = conditions["jet_mass"] / conditions["pt"]
            conditions["pt"] = ones
        if header.eta_range is None:
            conditions["eta"] = zeros
        sampled = density.get_sampler(self.model).draw(conditions, label, noise)
        return JetValues._make([*(sampled[name] for name in _DENSITY_VARIABLES), label])

    def sample_kinematics(self, request: JetRequest, sampled: SampledJets) -> JetKinematics:
        """Return the four-momenta of the whole jets: as requested, or else distributed as in the training sample.

        Args:
            request: the request that was passed to `sample_jets`.
            sampled: its result.
        """
        noise = randomness.draw_uniforms(request.keys, self._kinematics_salts)
        values = JetValues(*sampled.values)
        pt, eta = values.pt, values.eta
        relative_mass = values.jet_mass / values.pt
        if self._table_sampler:
            constituent_mass, _ = compute_mass_and_pt(sampled.particles)
            table_pt, table_eta, mass_ratio = self._table_sampler.axes(constituent_mass, noise)
            relative_mass = constituent_mass * mass_ratio
            if self.model.header.takes_pt:
                pt, eta = table_pt, table_eta
        pt = request.conditions.get("pt", pt)
        return JetKinematics(
            pt=pt,
            eta=request.conditions.get("eta", eta),
            phi=(2 * noise[3] - 1) * np.float32(np.pi),
            mass=request.conditions.get("jet_mass", relative_mass * pt),
        )

    def to_jets(self, sampled: SampledJets) -> Jets:
        """Convert the result of `sample_jets` to `Jets`, with PDG ids if the model has types."""
        particles = sampled.particles
        pdg_id = None
        if self.model.header.types:
            types = np.array(self.model.header.types, np.int32)
            pdg_id = np.where(particles[..., PT] > 0, types[particles[..., TYPE_COLUMN].astype(np.intp)], 0)
        return Jets(particles[..., :TYPE_COLUMN], pdg_id=pdg_id)

    def _run_attempts(self, request: JetRequest, attempt_indices: Array, device: Device) -> tuple[SampledJets, Array]:
        """Run the attempts `attempt_indices`, with shape `(n_jets, n_attempts)`, in one call of the engine.

        Returns:
            The first accepted attempt of each jet, or else its last, and whether each jet has an accepted attempt.
        """
        header = self.model.header
        jet_count, attempts_per_jet = attempt_indices.shape
        jet_index = np.arange(jet_count).repeat(attempts_per_jet)
        round_index = attempt_indices.ravel() // ATTEMPTS_PER_ROUND
        # The conditions are sampled once for each jet and round, and repeated for its attempts.
        starts_round = (np.diff(jet_index, prepend=-1) > 0) | (np.diff(round_index, prepend=0) > 0)
        round_values = self.values(request[jet_index[starts_round]], round_index[starts_round])
        values = np.array(round_values)[:, starts_round.cumsum() - 1]
        # Sorted by multiplicity, because the lanes of a vector all take as many steps as its longest jet.
        order = np.argsort(values[COUNT], kind="stable")
        inverse_order = np.argsort(order)
        with device.use_stream():
            conditions = device.put(make_flow_conditions(header, JetValues(*values[:, order])))
            keys = device.put(request.keys[jet_index[order]])
            noise = _draw_noise(keys, device.put(attempt_indices.flat[order]), self._flow_salts)
            outputs = get_engine(self.model, device)(conditions, noise)
            particles = make_contiguous(outputs.T).reshape(len(order), header.particles, header.columns)
            is_accepted = self._apply_constraint(particles, values[:, order], device)
            is_accepted = is_accepted[inverse_order].reshape(jet_count, attempts_per_jet)
            has_accepted: Array = np.asarray(is_accepted.any(axis=1))
            selected_attempt = np.where(has_accepted, is_accepted.argmax(axis=1), attempts_per_jet - 1)
            selected = attempts_per_jet * np.arange(jet_count) + selected_attempt
            selected_particles = device.get(particles[device.put(inverse_order[selected])])
        if not header.is_sequential:
            sort_by_descending_pt(selected_particles)
        return SampledJets(selected_particles, values[:, selected]), has_accepted

    def _apply_constraint(self, particles: AnyArray, values: Array, device: Device) -> Array:
        """Constrain jets in place, and return which are accepted. The jets must be in ascending multiplicity.

        The jets of a coupling flow are not modified, and only checked to be finite and not empty.
        """
        header = self.model.header
        xp = get_array_namespace(particles)
        if not header.is_sequential:
            return device.get(xp.isfinite(particles).all(2).all(1) & (particles[..., PT] > 0).any(1))
        targets = device.put(values)
        slot_counts = range(SLOT_GRANULARITY, header.particles + SLOT_GRANULARITY, SLOT_GRANULARITY)
        group_edges = np.searchsorted(values[COUNT], [0, *slot_counts], "right").tolist()
        distortions = [
            constrain_jets(particles[start:stop, :slot_count], targets[:, start:stop], header)
            for slot_count, (start, stop) in zip(slot_counts, pairwise(group_edges), strict=True)
            if start < stop
        ]
        return device.get(xp.concatenate(distortions) <= header.tolerance_factor)


def _draw_noise(keys: AnyArray, counters: AnyArray, salts: Array) -> AnyArray:
    """Return uniform numbers `(n_salts, n_jets)` that depend only on each jet's key and counter."""
    return randomness.draw_uniforms(randomness.compute_row_keys([keys, counters], [], len(keys)), salts)


def _make_failure_error(jet_index: int, values: JetValues) -> FlowmorphError:
    return FlowmorphError(
        f"jet {jet_index} cannot be made: none of {MAX_ATTEMPTS} tries came close to a relative mass of "
        f"{values.mass:.4g} with {values.count:.0f} particles. The training had too few such jets, or was too short."
    )
