"""The stages of training a correction: read, reweight, infer the constraints, fit the flow, and check the result."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import ndtr

from flowmorph.aliases import MC, Array, StrPath
from flowmorph.correction.config import DEFAULT_BINS, DEFAULT_HIDDEN, Config, Sample
from flowmorph.correction.constraints.inference import FeatureOverrides, infer_features
from flowmorph.correction.flow.engine import compute_check_noise
from flowmorph.correction.flow.reference import ReferenceEngine
from flowmorph.correction.model.correction import Categories, Correction
from flowmorph.correction.model.formatting import IDENTITY_MESSAGE
from flowmorph.correction.model.header import Header
from flowmorph.correction.model.object_keys import SeedColumns, are_keys_distinct
from flowmorph.correction.model.reweighting import MAX_FACTOR
from flowmorph.correction.model.schema import QUANTILE_SCORES
from flowmorph.correction.model.support import find_unchanged_values
from flowmorph.correction.samples.holdout import TrainingSplit
from flowmorph.correction.samples.loader import restrict_to_common_conditions
from flowmorph.correction.samples.reweighting import approximate_reweighting, fit_reweighting_factors
from flowmorph.correction.samples.rows import Rows, compute_effective_size
from flowmorph.correction.samples.selection import Cutflow
from flowmorph.correction.train.input_rows import read_training_rows
from flowmorph.correction.train.model_builder import fit_model
from flowmorph.correction.train.replicas import train_replicas
from flowmorph.correction.train.sanity_check import raise_if_auc_increases
from flowmorph.errors import prefix_errors
from flowmorph.modelfile.constants import MAX_ABS_VALUE
from flowmorph.modelfile.limits import CHECK_ROWS
from flowmorph.runtime.cluster import Cluster
from flowmorph.runtime.devices import get_torch_device_name, run_on_device

logger = logging.getLogger("flowmorph")


class _TrainingInputs(NamedTuple):
    """The checked inputs of one correction."""

    user_config: Config
    config: Config  # with sorted features, so that no row hash depends on their order in `user_config`
    mc: Rows
    data: Rows
    split: TrainingSplit
    cutflows: dict[str, Cutflow]


def train(
    config: Config | Mapping[str, Any] | StrPath,
    *,
    mc: Any = None,
    data: Any = None,
    device: str = "auto",
    progress: bool = True,
    workers: int | None = None,
    scheduler: str | None = None,
    client: Any = None,
) -> Correction | Categories:
    """Train a correction that maps simulation to data.

    Args:
        config: The path of a YAML file, a dict with the same keys, or a `Config`.
        mc: Simulation in memory, as a dict of arrays, awkward records or NanoEvents. It replaces the config's files,
            and the sample's `weight` and the cuts still apply. For a list of samples, give a list of the same length.
        data: The same for data.
        device: "cpu", "cuda", or "auto" for a GPU if there is one.
        progress: Whether to show progress bars.
        workers: The number of local processes on which to train the replicas.
        scheduler: The address of a dask scheduler on which to train the replicas.
        client: A dask client on which to train the replicas. They do not depend on where they are trained.

    Returns:
        The correction, or one for each category if the config has `categories`.

    Raises:
        FlowmorphError: If the config, the device or a sample is unusable, or if the correction increases the
            difference between simulation and data.
    """
    cluster = Cluster(workers, scheduler, client)
    get_torch_device_name(device)  # raises for a missing GPU before any file is read
    config = Config.load(config)
    config.check_cuts()
    config.check_name_maps()

    def train_on_device(inputs: _TrainingInputs) -> Correction:
        return run_on_device(
            device,
            lambda selected: _train_correction(inputs, selected.name, cluster, progress=progress),
            engine="torch",
        )

    if not config.categories:
        return train_on_device(_read_inputs(config, mc, data))

    # All categories are read before any is fitted, so that one with too few rows fails early.
    inputs_by_category = {}
    for name in config.categories:
        with prefix_errors(f"category {name!r}"):
            logger.info(f"reading the category {name!r}")
            inputs_by_category[name] = _read_inputs(config.select_category(name), mc, data)
    models = {}
    for name in config.categories:
        with prefix_errors(f"category {name!r}"):
            logger.info(f"training the category {name!r}")
            models[name] = train_on_device(inputs_by_category.pop(name))
    return Categories.from_models(config.categories, models)


def _read_inputs(user_config: Config, mc: Any, data: Any) -> _TrainingInputs:
    config = user_config.model_copy(update={"features": tuple(sorted(user_config.features))})
    samples, cutflows, split = read_training_rows(config, mc, data)
    mc_rows, data_rows = restrict_to_common_conditions(config, samples, cutflows)
    return _TrainingInputs(user_config, config, mc_rows, data_rows, split, cutflows)


def _train_correction(inputs: _TrainingInputs, device: str, cluster: Cluster, *, progress: bool) -> Correction:
    """Train the nominal model and its replicas."""
    user_config, config, mc, data, split, cutflows = inputs
    factors = fit_reweighting_factors(mc, data, config.seed)
    reweighted_mc = mc.scale_weights(factors)
    effective_rows = compute_effective_size(reweighted_mc.weight)
    logger.info(f"reweighted simulation: {effective_rows:,.0f} effective rows")

    initial_header = _build_initial_header(config, reweighted_mc, data)
    rng = np.random.default_rng(config.seed)
    model, fit_provenance = fit_model(initial_header, config, (reweighted_mc, data), rng, device, progress=progress)
    if model.header.is_identity:
        logger.warning(IDENTITY_MESSAGE)
    raise_if_auc_increases(model, reweighted_mc, data)
    model = _reorder_features(model, user_config.features)

    # Models are shared, so they do not store file paths, which can contain user and host names.
    excluded_keys: dict[str, Any] = {"mc": {"__all__": {"files"}}, "data": {"__all__": {"files"}}, "derived": True}
    provenance = {
        "versions": {name: version(name) for name in ("flowmorph", "normflows", "torch")},
        "config": user_config.model_dump(mode="json", exclude=excluded_keys),
        "device": device,
        "samples": {name: asdict(cutflow) for name, cutflow in cutflows.items()},
        "reweighting": {"effective_rows": effective_rows, "capped_rows": int((factors >= MAX_FACTOR).sum())},
        **fit_provenance,
    }
    header = replace(
        model.header,
        provenance=provenance,
        simulation_names=_collect_name_maps(config.mc),
        data_names=_collect_name_maps(config.data),
        needs_event_number=_needs_event_number(config, mc),
    )
    arrays = {
        **model.arrays,
        **_build_check_rows(model, mc),
        **approximate_reweighting(model.tables.conditions, factors, mc, data),
        **split.model_arrays,
    }

    replica_header = replace(
        initial_header, regions=header.regions, trends=header.trends, hidden=fit_provenance["hidden"], bins=header.bins
    )
    replicas = train_replicas(replica_header, config, (mc, data), device, cluster, progress=progress)
    replicas = [_reorder_features(replica, user_config.features) for replica in replicas]
    return Correction.build(header, arrays).with_replicas(replicas)


def _build_initial_header(config: Config, mc: Rows, data: Rows) -> Header:
    """Infer the fields of the header that do not depend on the fit."""
    overrides = FeatureOverrides(config.bounds, config.point_masses, config.grid, config.relations)
    with np.errstate(all="ignore"):
        features, coordinates = infer_features(config.features, config.conditions, (mc, data), overrides)

    conditions = []
    levels = [0, *ndtr(QUANTILE_SCORES), 1]
    for name, mc_values, data_values in zip(config.conditions, mc.conditions, data.conditions, strict=True):
        low, *quantiles, high = np.quantile(np.concatenate([mc_values, data_values]), levels, method="nearest").tolist()
        conditions.append({"name": name, "range": (low, high), "quantiles": quantiles})

    fields = {
        "tree": next((sample.tree for sample in config.mc if sample.tree), config.tree),
        "features": [asdict(features[name]) for name in config.features],
        "conditions": conditions,
        "coordinates": [asdict(coordinate) for coordinate in coordinates],
        "regions": (),
        "hash_order": config.features,
        "hidden": config.hidden or DEFAULT_HIDDEN,
        "bins": config.bins or DEFAULT_BINS,
        "effective_rows": min(compute_effective_size(mc.weight), compute_effective_size(data.weight)),
        **config.model_dump(include={"collection", "id", "apply_to", "cut", "within", "seed", "test_fraction"}),
    }
    return Header.from_json(fields, "cannot train this correction")


def _collect_name_maps(samples: Sequence[Sample]) -> tuple[dict[str, str], ...]:
    """Return the samples' distinct name maps, or none if all are empty."""
    name_maps: list[dict[str, str]] = []
    for sample in samples:
        if sample.name_map not in name_maps:
            name_maps.append(sample.name_map)
    return tuple(name_maps) if any(name_maps) else ()


def _reorder_features(model: Correction, feature_names: Sequence[str]) -> Correction:
    """Set the order of an engine's inputs and outputs. The flow's autoregressive order does not change."""
    features = tuple(model.header.get_feature(name) for name in feature_names)
    return Correction.build(replace(model.header, features=features), model.arrays)


def _needs_event_number(config: Config, mc: Rows) -> bool:
    """Return whether the features and conditions repeat too often to seed each row's random numbers."""
    seed_columns = SeedColumns.select(config.features, config.conditions, (), lambda _: False)
    columns = dict(zip(config.features + config.conditions, [*mc.features, *mc.conditions], strict=True))
    return not config.id and not are_keys_distinct(seed_columns.keys(columns))


def _build_check_rows(model: Correction, mc: Rows) -> dict[str, Array]:
    """Return simulated inputs and the reference engine's outputs, against which other engines test themselves.

    In a quarter of the rows, one input is moved beyond its training range, alternately below and above.
    """
    header = model.header
    rows = mc.take(np.arange(CHECK_ROWS))
    columns = dict(zip(header.hashed_inputs, [*rows.features, *rows.conditions], strict=True))
    inputs = np.stack([columns[name] for name in header.inputs])
    original_inputs = inputs.copy()

    input_quantiles = [feature.quantiles[MC] for feature in header.features]
    input_quantiles += [condition.quantiles for condition in header.conditions]
    input_stride = max(len(inputs) // 8, 1)
    for row in range(CHECK_ROWS // 4):
        input_index = row // 2 * input_stride % len(inputs)
        quantiles = input_quantiles[input_index]
        extreme = quantiles[-1] if row % 2 else quantiles[0]
        inputs[input_index, row] = np.clip(2 * extreme - np.median(quantiles), -MAX_ABS_VALUE, MAX_ABS_VALUE)

    # Release 0.2.0 reads this format and changes values outside the support, so no check row has one.
    is_unsupported = find_unchanged_values(header, model.support, inputs)[0].any(axis=0)
    inputs[:, is_unsupported] = original_inputs[:, is_unsupported]
    noise = compute_check_noise(header, inputs)
    outputs = ReferenceEngine(model)(torch.tensor(inputs), torch.tensor(noise))[:-1].numpy()
    return {"check_inputs": inputs, "check_noise": noise, "check_outputs": outputs}
