"""Fit a model to described features: estimate each coordinate's marginal, encode the rows, and fit the networks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from flowmorph.aliases import DATA, MC, Array
from flowmorph.correction.config import Config
from flowmorph.correction.flow.encoding import EncodedCoordinate, encode_coordinate
from flowmorph.correction.flow.networks import Networks, make_context_channels
from flowmorph.correction.marginals.marginal import Marginal, fit_marginal
from flowmorph.correction.marginals.tables import build_condition_table
from flowmorph.correction.model import coordinates, transform
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.header import UNUSED_SLOT_LOGIT, Header, Tables
from flowmorph.correction.model.schema import Coordinate
from flowmorph.correction.samples.rows import Rows
from flowmorph.correction.train import architecture_search
from flowmorph.correction.train.differences import find_differences
from flowmorph.correction.train.ensemble import merge_ensemble
from flowmorph.correction.train.flow_fit import compute_trial_losses, compute_validation_losses, fit_networks
from flowmorph.correction.train.loss import Batch
from flowmorph.runtime.threads import map_in_threads


class _TransformedSample(NamedTuple):
    """A sample's rows in the flow's coordinates."""

    rows: Rows
    columns: dict[str, Array]  # the features, conditions and modes, by name
    values: list[Array]  # for each coordinate, of shape (n_rows,)
    forbidden: Array  # as in `Batch`


class _TrainingData(NamedTuple):
    """Everything that is estimated before the networks."""

    header: Header  # with its regions and trends
    marginals: list[Marginal]
    tables: Tables
    batches: list[Batch]  # all rows of simulation and of data


def fit_model(
    header: Header,
    config: Config,
    samples: Sequence[Rows],
    rng: np.random.Generator,
    device: str,
    *,
    is_replica: bool = False,
    progress: bool = False,
) -> tuple[Correction, dict[str, Any]]:
    """Fit the quantile tables and the flow.

    Args:
        header: The features' descriptions and the coordinates.
        config: The training's settings.
        samples: The reweighted simulation, and the data.
        rng: Provides the dequantisation noise and the seed of the initial weights.
        device: torch's name of the device.
        is_replica: Whether this is a bootstrap replica. It uses the header's regions and network size, and fits every
            difference between the samples: replicas that all rejected an insignificant one would have no spread.
        progress: Whether to show a progress bar.

    Returns:
        The model, and the entries of its provenance that describe the fit.
    """
    header, marginals, tables, batches = _prepare_training_data(header, samples, rng, is_replica=is_replica)
    batches = [Batch(*(tensor.to(device) for tensor in batch)) for batch in batches]
    seed = int(rng.integers(2**63))
    log_priors = np.full(header.weight_shapes["prior"], UNUSED_SLOT_LOGIT, np.float32)
    for index, marginal in enumerate(marginals):
        log_priors[:, index, : marginal.probabilities.shape[1]] = np.log(marginal.probabilities)

    def run_trial(candidate: Header) -> Array:
        return compute_trial_losses(_create_networks(candidate, log_priors, 1), batches, config, seed)

    ensemble_size = 1
    if not is_replica:
        header = architecture_search.choose_network_size(header, config, run_trial)
        ensemble_size = architecture_search.choose_ensemble_size(header, config)
    networks = _create_networks(header, log_priors, ensemble_size)
    differs = [marginal.differs for marginal in marginals]
    history, uses_switch = fit_networks(networks, batches, config, seed, differs=differs, progress=progress)

    def compute_losses(weights: Mapping[str, Array]) -> Array:
        return compute_validation_losses(Networks.from_model(_build_model(header, weights)), batches, config)

    weights = merge_ensemble(_split_ensemble(networks, ensemble_size), compute_losses)
    header = replace(header, coordinates=_mark_active_coordinates(header, marginals, uses_switch))
    differing_names = [
        coordinate.name
        for coordinate, has_switch in zip(header.coordinates, uses_switch, strict=True)
        if has_switch and coordinate.moves
    ]
    provenance = {"differing": differing_names, "hidden": header.hidden, "fits": [asdict(history)]}
    return _build_model(header, weights | tables.to_arrays()), provenance


def _prepare_training_data(
    header: Header, samples: Sequence[Rows], rng: np.random.Generator, *, is_replica: bool
) -> _TrainingData:
    """Fit the marginals, test where the samples differ, and encode the rows."""
    transformed = [_transform_sample(header, rows) for rows in samples]
    coordinate_rngs = rng.spawn(len(header.coordinates))

    def fit_coordinate(index: int, differs: bool = is_replica) -> tuple[Marginal, list[EncodedCoordinate]]:
        marginal = _fit_coordinate_marginal(header.coordinates[index], index, transformed, differs=differs)
        return marginal, _encode_samples(marginal, index, transformed, coordinate_rngs[index])

    results = map_in_threads(fit_coordinate, range(len(header.coordinates)))
    marginals = [marginal for marginal, _ in results]
    encoded = [pair for _, pair in results]

    if not is_replica:
        differences = find_differences(header, [sample.rows for sample in transformed], encoded)
        header = replace(header, regions=differences.regions, trends=differences.trends)
        # A local difference implies separate tables too. Once any coordinate differs, weaker evidence suffices.
        samples_differ = any(differences.differs) or any(marginal.differs for marginal in marginals)
        for index, marginal in enumerate(marginals):
            differs = differences.differs[index] or (samples_differ and marginal.is_weakly_significant)
            if differs and not marginal.differs:
                marginals[index], encoded[index] = fit_coordinate(index, differs=True)

    condition_pairs = zip(samples[MC].conditions, samples[DATA].conditions, strict=True)
    condition_tables = [build_condition_table(np.concatenate(pair)) for pair in condition_pairs]
    tables = Tables(condition_tables, [marginal.tables for marginal in marginals])
    batches = [
        _build_batch(header, tables, switch, transformed[switch], [pair[switch] for pair in encoded])
        for switch in (MC, DATA)
    ]
    return _TrainingData(header, marginals, tables, batches)


@np.errstate(all="ignore")
def _transform_sample(header: Header, rows: Rows) -> _TransformedSample:
    """Compute the coordinates, and drop the few rows that violate a constraint."""
    columns = dict(zip(header.inputs, [*rows.features, *rows.conditions], strict=True))
    coordinate_values = []
    is_violated = np.zeros(len(rows), bool)
    forbidden = np.zeros((len(header.coordinates), len(rows)), np.int16)
    for coordinate, forbidden_bits in zip(header.coordinates, forbidden, strict=True):
        feature = header.get_feature(coordinate.feature)
        values = coordinates.to_coordinate(feature, coordinate, columns)
        coordinate_values.append(values)
        columns.setdefault(coordinate.name, values)
        is_violated |= coordinates.violates_constraints(feature, coordinate, values, columns)
        for component, is_forbidden in enumerate(coordinates.find_forbidden_components(coordinate, columns)):
            forbidden_bits |= np.int16(is_forbidden) << component
    if is_violated.any():
        return _transform_sample(header, rows.take(~is_violated).scale_weights())
    return _TransformedSample(rows, columns, coordinate_values, forbidden)


def _fit_coordinate_marginal(
    coordinate: Coordinate, index: int, samples: Sequence[_TransformedSample], *, differs: bool
) -> Marginal:
    values = [sample.values[index] for sample in samples]
    weights = [sample.rows.weight for sample in samples]
    observed_components = np.unique(coordinates.get_component_index(np.concatenate(values), coordinate.masses))
    observed_bits = sum(1 << int(component) for component in observed_components)
    undetermined_masks = [np.bitwise_count(observed_bits & ~sample.forbidden[index]) > 1 for sample in samples]
    return fit_marginal(coordinate, values, weights, undetermined_masks, differs=differs)


def _encode_samples(
    marginal: Marginal, index: int, samples: Sequence[_TransformedSample], rng: np.random.Generator
) -> list[EncodedCoordinate]:
    """Encode the coordinate `index` of each sample with that sample's table.

    A row beyond the table gets a random score in the normal tail. Clipped to the table's end, such rows would form a
    spike that the flow would fit.
    """
    encoded_samples = []
    for table, sample in zip(marginal.tables, samples, strict=True):
        values = sample.values[index]
        noise = rng.uniform(1e-6, 1, len(sample.rows))
        encoded = encode_coordinate(table, marginal.coordinate.masses, values, noise)
        is_below, is_above = values < table.x[0], values > table.x[-1]
        encoded.score[is_below] = ndtri(noise[is_below] * ndtr(float(table.t[0])))
        encoded.score[is_above] = -ndtri(noise[is_above] * ndtr(-float(table.t[-1])))
        encoded_samples.append(encoded)
    return encoded_samples


def _build_batch(
    header: Header, tables: Tables, switch: int, sample: _TransformedSample, encoded: Sequence[EncodedCoordinate]
) -> Batch:
    """Convert one sample to tensors. `switch` is MC or DATA, and `encoded` has an entry for each coordinate."""
    context = [torch.full((len(sample.rows),), float(switch))]
    context += map(torch.from_numpy, transform.make_conditioning_inputs(header, tables, sample.columns))
    for coordinate, encoding in zip(header.coordinates, encoded, strict=True):
        context_scores = torch.from_numpy(encoding.context_score).float()
        context += make_context_channels(coordinate.masses, context_scores, torch.from_numpy(encoding.category))
    return Batch(
        score=torch.from_numpy(np.stack([encoding.score for encoding in encoded], dtype=np.float32)),
        component_index=torch.from_numpy(np.stack([encoding.category for encoding in encoded])),
        forbidden=torch.from_numpy(sample.forbidden),
        context=torch.stack(context),
        weight=torch.tensor(sample.rows.weight).float(),
    )


def _create_networks(header: Header, log_priors: Array, ensemble_size: int) -> Networks:
    networks = Networks(header, ensemble_size)
    networks.prior.copy_(torch.tensor(log_priors).repeat(1, ensemble_size, 1))
    return networks


def _split_ensemble(networks: Networks, ensemble_size: int) -> list[dict[str, Array]]:
    """Return each member's weights, by their names in a model file."""
    members: list[dict[str, Array]] = [{} for _ in range(ensemble_size)]
    for name, tensor in networks.cpu().get_weight_views().items():
        network_axis = 1 if name == "prior" else 0
        for member, array in zip(members, np.split(tensor.numpy(), ensemble_size, network_axis), strict=True):
            member[name] = array
    return members


def _mark_active_coordinates(
    header: Header, marginals: Sequence[Marginal], uses_switch: Sequence[bool]
) -> tuple[Coordinate, ...]:
    """Return the marginals' coordinates, with `moves` set to False where the flow is the identity."""
    marked_coordinates = []
    changed_names: set[str] = set()
    for marginal, has_switch in zip(marginals, uses_switch, strict=True):
        coordinate = marginal.coordinate
        if marginal.is_deterministic:  # it changes only through its rules
            is_active = bool(coordinate.rules and coordinate.parents & changed_names)
        else:  # even without a switch, its network depends on the preceding coordinates
            is_active = bool(has_switch or changed_names)
        marked_coordinates.append(replace(coordinate, moves=is_active))
        parents = coordinate.parents | header.get_feature(coordinate.feature).parents
        if is_active or parents & changed_names:
            changed_names.add(coordinate.name)
    return tuple(marked_coordinates)


def _build_model(header: Header, arrays: Mapping[str, Array]) -> Correction:
    """Build a model with the width of `arrays`, which exceeds `header.hidden` for a merged ensemble."""
    return Correction.build(replace(header, hidden=arrays["bias1"].shape[1]), arrays)
