"""Bootstrap replicas, whose spread about the nominal model is the correction's statistical uncertainty."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from flowmorph.correction.config import Config
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.header import Header
from flowmorph.correction.samples.reweighting import fit_reweighting_factors
from flowmorph.correction.samples.rows import Rows
from flowmorph.correction.train.differences import TAIL_SCORES, find_long_tails
from flowmorph.correction.train.model_builder import fit_model
from flowmorph.modelfile.limits import MAX_REGIONS
from flowmorph.nn.loop import use_one_torch_thread
from flowmorph.runtime.cluster import Cluster


@dataclass(frozen=True)
class _ReplicaInputs:
    """What all replicas share. It is sent to the workers once."""

    header: Header
    config: Config
    samples: Sequence[Rows]
    device: str


def train_replicas(
    header: Header, config: Config, samples: Sequence[Rows], device: str, cluster: Cluster, *, progress: bool
) -> list[Correction]:
    """Train `config.replicas` models on Poisson bootstraps of both samples.

    Args:
        header: The nominal model's header, whose feature descriptions and regions the replicas reuse.
        config: The training's settings.
        samples: The simulation, before reweighting, and the data.
        device: torch's name of the device.
        cluster: Where to run the replicas.
        progress: Whether to show a progress bar.

    Returns:
        The replicas. Each depends only on the inputs, `config.seed` and its index.
    """
    if not config.replicas:
        return []
    # A fit extrapolates the bulk's trend into a tail. Without regions there, all replicas would do so and agree.
    regions = list(header.regions)
    for tail_score in TAIL_SCORES:
        regions += find_long_tails(header, tail_score)
    header = replace(header, regions=tuple(dict.fromkeys(regions))[:MAX_REGIONS])
    # The workers need neither the files nor the user's functions, which they may be unable to import.
    inputs = _ReplicaInputs(header, config.model_copy(update={"mc": (), "data": (), "derived": {}}), samples, device)

    indices = range(config.replicas)
    if cluster.is_serial:
        return [_train_replica(inputs, index) for index in tqdm(indices, desc="replicas", disable=not progress)]
    with cluster.connect_client(config.replicas) as client:
        client.wait_for_workers(1)  # a batch system may not have started any yet
        scattered_inputs = client.scatter(inputs, hash=False)
        futures = [client.submit(_train_replica, scattered_inputs, index, pure=False) for index in indices]
        try:
            return [future.result() for future in tqdm(futures, desc="replicas", disable=not progress)]
        finally:
            client.cancel([*futures, scattered_inputs])


def _train_replica(inputs: _ReplicaInputs, index: int) -> Correction:
    """Train on one bootstrap. A row's multiplicity scales its weight, so no copy can leak into the validation rows."""
    rng = np.random.default_rng([inputs.config.seed, 1 + index])
    resampled = []
    for rows in inputs.samples:
        multiplicities = rng.poisson(1, len(rows))
        is_sampled = multiplicities > 0
        resampled.append(rows.take(is_sampled).scale_weights(multiplicities[is_sampled]))
    mc, data = resampled
    # The order of a sum depends on the thread count, and a fit amplifies a difference in the last bit.
    with use_one_torch_thread(), threadpool_limits(1):
        mc = mc.scale_weights(fit_reweighting_factors(mc, data, inputs.config.seed))
        replica, _ = fit_model(inputs.header, inputs.config, (mc, data), rng, inputs.device, is_replica=True)
    return replica
