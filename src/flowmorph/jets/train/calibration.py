"""Correct the sequential flow's exposure bias by moment matching.

Training conditions the flow on real earlier particles (teacher forcing). On generated ones, its small errors
accumulate: prongs come out a few percent too wide, for example. So the biases b of its hidden layers are shifted until
the means of some observables f equal those of the training jets. With the score s = d log p / db, a shift db changes
the means by Cov(f, s) db, at a Kullback-Leibler divergence of db^T Cov(s, s) db / 2. Of the shifts that match the
means, the one with the smallest divergence is applied.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from flowmorph.aliases import Array
from flowmorph.engines.cpu import CpuEngine
from flowmorph.jets.data.sample import Jets
from flowmorph.jets.data.values import JetValues
from flowmorph.jets.flows.conditions.layout import make_flow_conditions, make_flow_particles
from flowmorph.jets.flows.program import build_program
from flowmorph.jets.flows.reference import JetFlow, load_flow
from flowmorph.jets.generate.constraint import constrain_jets
from flowmorph.jets.model.header import COUNT, JetHeader
from flowmorph.jets.model.model import JetModel
from flowmorph.jets.train.flow_fit import autocast_bfloat16
from flowmorph.jets.train.observables import compute_observables
from flowmorph.jets.train.store import JetStore
from flowmorph.runtime.threads import split_into_blocks

log = logging.getLogger(__name__)

MIN_JETS, MAX_JETS, MAX_RESPONSE_JETS = 5000, 120_000, 30_000  # per class
ROUND_FRACTIONS = (0.25, 0.5, 1.0)  # the fraction of a class's jets that each round uses
GENERATION_BLOCK_SIZE, SCORE_BLOCK_SIZE = 2048, 128  # jets
CLASS_LAYERS = ("pt1", "query1", "trunk", "type1")  # have the one-hot class as an input, and so a bias for each class
SHARED_LAYERS = ("pt2", "block0", "block1", "query2", "angle1")  # are shifted only in a model without classes
# Damps the matching of an observable if the scores explain less than this fraction of its variance.
OBSERVABLE_RIDGE = 0.08
# Regularizes the Fisher matrix. With less, large shifts that nearly cancel act non-linearly through the ReLUs.
FISHER_RIDGE = 0.3
MIN_TAIL_PARTICLES = 30  # beyond a knot of the radial warp, for that knot to be adjusted


class _GeneratedJets(NamedTuple):
    """One generation attempt for each of some stored jets. Particles have the shape (n_jets, n_slots, n_columns)."""

    values: JetValues
    reference_particles: Array  # of the stored jets
    unconstrained_particles: Array  # the flow's output
    particles: Array  # after the constraint
    distortion: Array  # the size of the constraint's change. Generation accepts up to 1.


def calibrate_model(model: JetModel, store: JetStore, indices: Array) -> JetModel:
    """Set a sequential model's `tolerance_factor`, and adjust its biases and its radial warp.

    The tolerance factor is the third quartile of the constraint's distortion, and at least 1. If it is larger, the
    flow is undertrained and is not adjusted. Nor is a class with fewer than MIN_JETS.

    Args:
        model: The trained model.
        store: The training jets.
        indices: The indices in `store` of the jets to use, in random order.

    Returns:
        The calibrated model.
    """
    rng = np.random.default_rng(0)
    attempts = _generate_attempts(model, store, indices[:GENERATION_BLOCK_SIZE], rng)
    distortion = np.nan_to_num(np.concatenate([attempt.distortion for attempt in attempts]), nan=np.inf)
    # Without the factor, generation would reject nearly all jets of an undertrained flow.
    tolerance_factor = float(np.clip(np.quantile(distortion, 0.75, method="lower"), 1, 1e6))
    model = JetModel.build(replace(model.header, tolerance_factor=tolerance_factor), model.arrays)
    if tolerance_factor > 1:
        log.warning("the training was too short for good jets: many need large factors to get their mass and pT")
        return model

    log.info("calibrating")
    labels = store.read_values(np.sort(indices)).label[indices.argsort().argsort()]
    class_indices, responses = {}, {}
    for label in range(model.header.classes):
        class_indices[label] = indices[labels == label][:MAX_JETS]
        if len(class_indices[label]) >= MIN_JETS:
            responses[label] = _estimate_response(model, store, class_indices[label][:MAX_RESPONSE_JETS], rng)
    if not responses:
        return model

    for fraction in ROUND_FRACTIONS:
        generated_radii, reference_radii = [], []
        for label, response in responses.items():
            round_indices = class_indices[label][: int(fraction * len(class_indices[label]))]
            residual_sum = np.zeros(response.shape[1])
            jet_count = 0
            for jets in _generate_accepted_jets(model, store, round_indices, rng):
                reference = compute_observables(model.header, jets.reference_particles, jets.values)
                generated = compute_observables(model.header, jets.particles, jets.values)
                residual_sum += (reference - generated).sum(axis=0, dtype=np.float64)
                jet_count += len(reference)
                generated_radii.append(Jets(jets.particles).radii)
                reference_radii.append(Jets(jets.reference_particles).radii)
            model = _shift_biases(model, label, response @ residual_sum / jet_count)
        model = _match_radial_tail(model, np.concatenate(generated_radii), np.concatenate(reference_radii))
    return model


def _generate_accepted_jets(
    model: JetModel, store: JetStore, indices: Array, rng: np.random.Generator
) -> Iterator[_GeneratedJets]:
    """Yield those of `_generate_attempts` that generation would accept."""
    for attempt in _generate_attempts(model, store, indices, rng):
        is_accepted = attempt.distortion <= 1
        if is_accepted.any():
            yield _GeneratedJets(attempt.values.take(is_accepted), *(array[is_accepted] for array in attempt[1:]))


def _generate_attempts(
    model: JetModel, store: JetStore, indices: Array, rng: np.random.Generator
) -> Iterator[_GeneratedJets]:
    """Yield jets generated at the conditions of the stored jets `indices`, in blocks of similar multiplicity."""
    header = model.header
    engine = CpuEngine(build_program(model))
    indices = np.sort(indices)
    for rows in split_into_blocks(len(indices), GENERATION_BLOCK_SIZE):
        jets, values = store.read_jets(indices[rows], header.particles)
        slot_count = int(values.count.max())
        noise = rng.random((header.noise_count, len(jets)), np.float32).clip(1e-7)
        outputs = engine(make_flow_conditions(header, values), noise)
        unconstrained = outputs[: slot_count * header.columns].T.reshape(len(jets), slot_count, -1)
        particles = unconstrained.copy()
        distortion = constrain_jets(particles, np.array(values), header)
        yield _GeneratedJets(
            values, make_flow_particles(header, jets)[:, :slot_count], unconstrained, particles, distortion
        )


def _estimate_response(model: JetModel, store: JetStore, indices: Array, rng: np.random.Generator) -> Array:
    """Return the matrix (n_biases, n_observables) that maps a change of the means to the bias shifts that cause it.

    It is F^-1 J^T (J F^-1 J^T + OBSERVABLE_RIDGE C)^-1, with F = Cov(s, s), J = Cov(f, s) and C = Cov(f, f), after the
    linear dependence of f on the conditions is regressed out.
    """
    flow = load_flow(model)
    condition_blocks, score_blocks, observable_blocks = [], [], []
    for jets in _generate_accepted_jets(model, store, indices, rng):
        conditions = make_flow_conditions(model.header, jets.values)
        condition_blocks.append(conditions.T)
        observable_blocks.append(compute_observables(model.header, jets.particles, jets.values))
        for rows in split_into_blocks(len(jets.particles), SCORE_BLOCK_SIZE):
            score_blocks.append(_compute_scores(flow, jets.unconstrained_particles[rows], conditions[:, rows]))
    scores = np.nan_to_num(np.concatenate(score_blocks, dtype=np.float64), posinf=0, neginf=0)
    observables = np.concatenate(observable_blocks, dtype=np.float64)
    regressors = np.column_stack([np.concatenate(condition_blocks, dtype=np.float64), np.ones(len(observables))])

    observables -= regressors @ np.linalg.lstsq(regressors, observables, rcond=1e-6)[0]
    scales = observables.std(axis=0) + 1e-4
    observables /= scales
    fisher = scores.T @ scores
    jacobian = scores.T @ observables
    ridge = FISHER_RIDGE * np.diag(fisher.diagonal() + 0.1 * fisher.diagonal().mean())
    natural_gradients = np.linalg.solve(fisher + ridge, jacobian)
    covariance = (jacobian.T @ natural_gradients + OBSERVABLE_RIDGE * observables.T @ observables) / len(observables)
    return np.asarray(natural_gradients @ np.linalg.inv(covariance + 1e-5 * np.eye(len(covariance))) / scales)


def _compute_scores(flow: JetFlow, particles: Array, conditions: Array) -> Array:
    """Return the gradient of each jet's log density with respect to the biases, of shape (n_jets, n_biases)."""
    jets = torch.tensor(particles[:, : int(conditions[COUNT].max())])
    shifts = []
    with ExitStack() as hooks, torch.enable_grad(), autocast_bfloat16(jets.device):
        # A separate zero shift for each jet gives per-jet gradients in one backward pass.
        for name in _get_calibrated_layers(flow.header):
            shift = torch.zeros(len(jets), flow.header.layers[name][0], requires_grad=True)
            shifts.append(shift)
            hook = flow.layers.get_submodule(name).register_forward_hook(
                lambda _module, _inputs, output, shift=shift: output + shift.to(output.dtype)
            )
            hooks.callback(hook.remove)
        log_prob = flow.log_prob(jets, torch.tensor(conditions)).sum()
    return torch.cat(torch.autograd.grad(log_prob, shifts), dim=1).numpy()


def _get_calibrated_layers(header: JetHeader) -> list[str]:
    names = CLASS_LAYERS if header.labels else CLASS_LAYERS + SHARED_LAYERS
    return [name for name in header.layers if name in names]


def _shift_biases(model: JetModel, label: int, shifts: Array) -> JetModel:
    """Add `shifts` (n_biases,) to the biases of the class `label`. With classes, those are the weights of its input."""
    header, arrays = model.header, dict(model.arrays)
    for name in _get_calibrated_layers(header):
        layer_shifts, shifts = np.split(shifts, [header.layers[name][0]])
        if header.labels:
            weight = arrays[f"{name}.weight"].copy()
            weight[:, header.inputs[name].index(f"label {header.labels[label]}")] += layer_shifts
            arrays[f"{name}.weight"] = weight
        else:
            bias = arrays[f"{name}.bias"].copy()
            bias += layer_shifts
            arrays[f"{name}.bias"] = bias
    return JetModel.build(header, arrays)


def _match_radial_tail(model: JetModel, generated_radii: Array, reference_radii: Array) -> JetModel:
    """Move the warp's outer knots, so that the same fraction of generated and reference radii lies beyond each."""
    knots, warped_knots = model.arrays["warp"].copy()
    generated_radii = generated_radii / model.header.radius
    reference_radii = reference_radii / model.header.radius
    tail_fractions = (reference_radii > knots[2:-1, None]).mean(axis=1)
    target_knots = warped_knots[2:-1]
    if len(generated_radii):
        target_knots = np.interp(np.quantile(generated_radii, 1 - tail_fractions), knots, warped_knots)

    old_intervals = np.diff(warped_knots[1:-1])
    last_interval = warped_knots[-1] - warped_knots[-2]
    new_intervals = np.diff(target_knots, prepend=warped_knots[1]).clip(old_intervals / 3, 3 * old_intervals)
    has_enough_particles = tail_fractions * len(reference_radii) >= MIN_TAIL_PARTICLES
    intervals = np.where(has_enough_particles, new_intervals, old_intervals)
    warped_knots[2:] = warped_knots[1] + np.cumsum([*intervals, last_interval])
    return JetModel.build(model.header, {**model.arrays, "warp": np.array([knots, warped_knots])})
