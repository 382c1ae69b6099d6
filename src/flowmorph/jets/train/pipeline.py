"""The jet training pipeline: store the jets, build the tables, fit the flow and its conditions, and calibrate."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flowmorph.aliases import Array, StrPath
from flowmorph.errors import ConfigError, FlowmorphError, format_suggestions, prefix_errors
from flowmorph.jets.data.reader import iter_jet_chunks
from flowmorph.jets.data.sample import Jets
from flowmorph.jets.flows.conditions.layout import make_flow_conditions
from flowmorph.jets.flows.reference import TorchJetEngine, create_flow
from flowmorph.jets.generate.request import JetRequest
from flowmorph.jets.generate.sampling import JetSampler
from flowmorph.jets.model.header import VARIANTS, JetHeader
from flowmorph.jets.model.model import JetModel
from flowmorph.jets.model.quantile_tables import build_condition_tables
from flowmorph.jets.train.batches import Batches
from flowmorph.jets.train.calibration import calibrate_model
from flowmorph.jets.train.checkpoint import Checkpoint
from flowmorph.jets.train.density_fit import fit_density
from flowmorph.jets.train.flow_fit import fit_flow
from flowmorph.jets.train.preprocessing import COUPLING_SIZES, build_flow_tables, build_header, is_symmetric
from flowmorph.jets.train.store import JetStore
from flowmorph.jets.train.warm_start import check_warm_start, copy_weights
from flowmorph.modelfile import file, limits
from flowmorph.nn.loop import Progress, Schedule
from flowmorph.runtime import randomness
from flowmorph.runtime.devices import get_torch_device_name, run_on_device
from flowmorph.runtime.host import Device

log = logging.getLogger(__name__)

MIN_JETS_PER_CLASS = 200
LEARNING_RATE, WARM_START_LEARNING_RATE = 4e-3, 2e-3
WARMUP_STEPS = 50
DECAY_FRACTION = 0.7  # the final fraction of the training, over which the learning rate falls to 0
MAX_BATCH_SCALE = 64
MAX_SAMPLE_SLOTS = 3_000_000  # the size of the in-memory sample for the header and the flow's tables, in particle slots
MAX_SAMPLE_JETS = 400_000  # the size of the sample for the conditions' density and the calibration


def train_jets(
    jets: Any,
    output: StrPath | None = None,
    *,
    variant: str | None = None,
    start_from: JetModel | StrPath | None = None,
    minutes: float = 30.0,
    steps: int | None = None,
    batch_scale: int = 1,
    particles: int | None = None,
    rows: slice = slice(None),
    collection: str | None = None,
    tree: str | None = None,
    sizes: Mapping[str, float] | None = None,
    seed: int = 0,
    note: str | None = None,
    device: str = "auto",
    clock: Callable[[], float] = time.monotonic,
) -> JetModel:
    """Train a jet generator.

    Args:
        jets: Any input of `read_jets`, or a mapping from class names to such inputs.
        output: The path at which to save the model. A checkpoint is written beside it during the training, and the
            same call resumes from that.
        variant: The kind of flow. Defaults to that of `start_from`, or else to "sequential".
        start_from: A model, or its path or bundled name, that provides the initial weights and the sizes.
        minutes: The training time of the flow. It applies only if `steps` is None.
        steps: The exact number of steps, which makes a training on a CPU reproducible.
        batch_scale: A factor from 1 to 64 on the batch size, for a GPU that small batches leave idle.
        particles: As in `read_jets`.
        rows: As in `read_jets`.
        collection: As in `read_jets`.
        tree: As in `read_jets`.
        sizes: Overrides of "hidden", "blocks", "bins", "couplings" and "tail_bound".
        seed: Seeds all random numbers.
        note: Text to store in the model, such as the origin of the jets.
        device: "auto", "cpu" or "cuda".
        clock: Returns the time in seconds, against which `minutes` is measured.

    Returns:
        The trained model.

    Raises:
        ConfigError: If a setting is invalid.
        StorageError: If the checkpoint belongs to another training, or a file cannot be written.
        FlowmorphError: If the jets are invalid, a class has fewer than 200 jets, or the validation loss was never
            finite.
    """
    get_torch_device_name(device)  # reports a missing GPU before the jets are read
    source = start_from
    if source is not None and not isinstance(source, JetModel):
        source = JetModel.from_file(source)
    variant = variant or (source.header.variant if source else "sequential")
    sizes = sizes or {}
    _check_settings(variant, minutes, steps, batch_scale, seed, sizes)
    labels = _get_class_labels(jets, variant)
    if output is not None:
        file.check_replaceable(Path(output))

    with closing(JetStore(labels)) as store:
        read_chunks = partial(iter_jet_chunks, particles=particles, rows=rows, collection=collection, tree=tree)
        if labels:
            for label, name in enumerate(labels):
                with prefix_errors(f"class {name}"):
                    _store_class(store, read_chunks(jets[name]), label)
        else:
            _store_class(store, read_chunks(jets), 0)

        sample_indices = _sample_indices(store, MAX_SAMPLE_SLOTS // store.slot_count, seed)
        sample, _ = store.read_jets(sample_indices, store.slot_count)
        header = build_header(store, sample, variant, sizes, source.header if source else None)
        if source:
            check_warm_start(header, source.header)
        if not header.takes_pt:
            log.warning("%s does not see the jets' pT, and theirs varies widely: its jets will have no pT", variant)
        tables = build_flow_tables(sample, header, seed, source)
        batches = Batches(store, header, seed, batch_scale)
        reflect = is_symmetric(sample)
        schedule = Schedule(
            peak_learning_rate=WARM_START_LEARNING_RATE if source else LEARNING_RATE,
            warmup_steps=WARMUP_STEPS,
            decay_fraction=DECAY_FRACTION,
            steps=steps,
            seconds=60 * minutes,
            clock=clock,
        )
        origin = {"seed": seed, "started_from": source.digest if source else None}
        fingerprint = file.compute_digest(header.as_json() | origin | {"jets": store.digest.hexdigest()}, {})
        checkpoint = None if output is None else Checkpoint(Path(f"{output}.checkpoint"), fingerprint)

        def fit_on_device(resolved_device: Device) -> tuple[dict[str, Array], Progress, str]:
            """Fit the flow. If a GPU fails, this is called again for the CPU, which resumes from the checkpoint."""
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                flow = create_flow(header, tables)
            if source:
                copy_weights(source, flow)
            progress = fit_flow(
                flow.to(resolved_device.name), batches, schedule, checkpoint, reflect=reflect, seed=seed
            )
            weights = {name: weight.detach().cpu().numpy() for name, weight in flow.layers.named_parameters()}
            return weights, progress, resolved_device.name

        weights, progress, device_name = run_on_device(device, fit_on_device, engine="torch")
        arrays = weights | tables | _fit_condition_sampler(store, header, seed)
        provenance = {
            "note": note,
            "jets": len(store),
            "validation_jets": batches.validation_jet_count,
            **origin,
            "device": device_name,
            "steps": progress.steps,
            "batch": batches.mean_batch_size,
            "minutes": round(progress.seconds / 60, 2),
            "best_step": progress.best_step,
            "validation_loss": progress.best_loss,
            "reflected": reflect,
            "versions": {name: version(name) for name in ("flowmorph", "normflows", "torch")},
        }
        model = JetModel.build(replace(header, provenance=provenance), arrays)
        if header.is_sequential:
            model = calibrate_model(model, store, _sample_indices(store, MAX_SAMPLE_JETS, seed))

    model = add_check_jets(model)
    if output is not None and checkpoint is not None:
        model.save(output)
        checkpoint.path.unlink(missing_ok=True)
    return model


def _store_class(store: JetStore, chunks: Iterable[Jets], label: int) -> None:
    """Append the jets of the class `label` to `store`, and check that there are enough."""
    store.extend(chunks, label)
    jet_count = store.multiplicity_counts[label].sum()
    if jet_count < MIN_JETS_PER_CLASS:
        raise FlowmorphError(f"training needs at least {MIN_JETS_PER_CLASS} jets, and there are {jet_count}.")


def _sample_indices(store: JetStore, max_count: int, seed: int) -> Array:
    """Return the indices of at most `max_count` distinct jets, in random order."""
    return np.random.default_rng(seed).choice(len(store), min(len(store), max_count), replace=False)


def _fit_condition_sampler(store: JetStore, header: JetHeader, seed: int) -> dict[str, Array]:
    """Return the arrays of `header.sampler_shapes`."""
    values = store.read_values(_sample_indices(store, MAX_SAMPLE_JETS, seed))
    if header.sampler == "tables":
        permutation = np.random.default_rng(seed).permutation(len(values.pt))
        return build_condition_tables(values.take(permutation), header.particles)
    log.info("fitting the density of the jets' conditions")
    return fit_density(header, values, store.multiplicity_counts, seed)


def _get_class_labels(jets: Any, variant: str) -> list[str]:
    """Return the validated class names, or an empty list if `jets` is not a mapping."""
    if not isinstance(jets, Mapping):
        return []
    labels = list(jets)
    if not 1 <= len(labels) <= limits.MAX_LABELS or not all(isinstance(label, str) and label for label in labels):
        raise ConfigError(
            f"a model takes 1 to {limits.MAX_LABELS} classes, each with a name; the keys of jets are {labels!r}."
        )
    if variant != "sequential":
        raise ConfigError(f"the variant {variant} has no classes. Train one model for each, or the sequential flow.")
    return labels


def _check_settings(
    variant: str, minutes: float, steps: int | None, batch_scale: int, seed: int, sizes: Mapping[str, float]
) -> None:
    if variant not in VARIANTS:
        raise ConfigError(f"unknown variant {variant!r}.{format_suggestions(variant, VARIANTS)}")
    if not 0 < minutes < math.inf:
        raise ConfigError(f"minutes must be positive and finite, not {minutes}.")
    if steps is not None and steps < 1:
        raise ConfigError(f"steps must be positive, not {steps}.")
    if not 1 <= batch_scale <= MAX_BATCH_SCALE:
        raise ConfigError(f"batch_scale must be between 1 and {MAX_BATCH_SCALE}, not {batch_scale}.")
    if not 0 <= seed < 2**63:
        raise ConfigError(f"the seed must be between 0 and 2^63, not {seed}.")
    for name in sizes:
        if name not in COUPLING_SIZES:
            raise ConfigError(f"unknown size {name!r}.{format_suggestions(name, COUPLING_SIZES)}")
    if variant == "sequential" and sizes.keys() & {"couplings", "tail_bound"}:
        raise ConfigError(f"the sequential flow has no couplings and no tail_bound to set; sizes is {dict(sizes)}.")
    if sizes.get("couplings", 2) < 2:
        raise ConfigError(
            f"a coupling flow needs at least 2 couplings, not {sizes['couplings']}: each transforms half of the inputs."
        )


def add_check_jets(model: JetModel) -> JetModel:
    """Return `model` with a few jets from the float64 reference, against which any site can verify its engine."""
    header = model.header
    jet_indices = np.arange(limits.CHECK_ROWS)
    keys = randomness.compute_row_keys([jet_indices], [], len(jet_indices))
    salts = randomness.make_salts(0, [str(index) for index in range(header.noise_count)])
    noise = randomness.draw_uniforms(keys, salts)
    request = JetRequest(keys, jet_indices, {"label": (jet_indices % header.classes).astype(np.float32)})
    conditions = make_flow_conditions(header, JetSampler(model, 0).values(request, np.zeros_like(jet_indices)))
    outputs = TorchJetEngine(model)(torch.tensor(conditions), torch.tensor(noise))
    particles = outputs.T.unflatten(1, (-1, header.columns)).numpy()
    check_arrays = {"check_conditions": conditions, "check_noise": noise, "check_outputs": particles}
    return JetModel.build(header, {**model.arrays, **check_arrays})
