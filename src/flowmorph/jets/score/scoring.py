"""`score_jets`: compare generated jets with a reference sample."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flowmorph import plot
from flowmorph.aliases import StrPath
from flowmorph.errors import ConfigError, FlowmorphError, format_suggestions
from flowmorph.jets.data.jetnet_files import JETNET_CLASSES
from flowmorph.jets.data.reader import read_jets
from flowmorph.jets.data.sample import Jets
from flowmorph.jets.score.breakdown import check_pt_edges, compare_by_pt
from flowmorph.jets.score.metrics.distances import Measurement
from flowmorph.jets.score.metrics.evaluation import W1_BATCH_SIZE, Observables, SamplePair
from flowmorph.jets.score.results import METRIC_FORMATS, JetScores
from flowmorph.report import page
from flowmorph.runtime.devices import get_torch_device_name

logger = logging.getLogger(__name__)

METRICS = ("w1m", "w1m_all", "w1p", "w1efp", "fpnd", "cov", "mmd", "fpd", "kpd", "auc", "particle_auc")
DEFAULT_MAX_JET_COUNT = 50_000
MIN_JET_COUNT = 200


def score_jets(
    jets: Any,
    reference: Any,
    output: StrPath | None = None,
    *,
    metrics: Iterable[str] = METRICS,
    jetnet: str | None = None,
    most: int = DEFAULT_MAX_JET_COUNT,
    w1_batch: int = W1_BATCH_SIZE,
    pt_edges: Sequence[float] | None = None,
    seed: int = 42,
    collection: str | None = None,
    tree: str | None = None,
    style: str | None = None,
    label: str | None = None,
    device: str = "auto",
) -> JetScores:
    """Compare generated jets with a reference sample, using the JetNet metrics and two classifiers.

    If the samples have different numbers of slots, both are truncated to the leading particles of the smaller.

    Args:
        jets: the generated jets, as any source that `read_jets` accepts.
        reference: the reference jets, likewise.
        output: a directory for the report of `JetScores.write`, or None to write nothing.
        metrics: the names of the metrics. The default is all.
        jetnet: "g", "q" or "t", to add the FPND against the statistics of that JetNet class.
        most: the maximum number of jets from each sample. The last ones are used.
        w1_batch: the number of jets in a batch of W1M, W1P and W1EFP. The papers use 10,000, and jetnet 50,000.
        pt_edges: the edges of the pT ranges in `JetScores.by_pt`. The default is the tertiles of the reference.
        seed: the random seed of the batches, the bootstrap and the particle classifier.
        collection: as in `read_jets`, for both samples.
        tree: as in `read_jets`, for both samples.
        style: an experiment's plot style, such as "CMS".
        label: the text beside the experiment's name, such as "Preliminary".
        device: "auto", "cpu" or "cuda", for ParticleNet.

    Returns:
        The metrics, their values under the null hypothesis, and the comparison by pT.

    Raises:
        ConfigError: if an argument is invalid.
        FlowmorphError: if a sample cannot be read, or has fewer than 200 jets that are not empty.
    """
    get_torch_device_name(device)  # raises for a missing GPU before the jets are read
    metrics = list(metrics)
    look = plot.Look(style, label)
    _check_arguments(metrics, jetnet, most, w1_batch, seed)
    check_pt_edges(pt_edges)
    if output is not None:
        page.check_output_directory(Path(output))

    reference_jets = read_jets(reference, rows=slice(-most, None), collection=collection, tree=tree)
    generated_jets = read_jets(jets, rows=slice(-most, None), collection=collection, tree=tree)
    _check_sample_size(reference_jets, "reference")
    _check_sample_size(generated_jets, "generated")
    slot_count = min(reference_jets.particles.shape[1], generated_jets.particles.shape[1])
    # `rows` selects entries of each file, so a glob or an association table can still give more than `most` jets.
    pair = SamplePair(
        reference=Observables(reference_jets[-most:].leading(slot_count), device),
        generated=Observables(generated_jets[-most:].leading(slot_count), device),
        seed=seed,
        w1_batch=w1_batch,
    )

    by_pt = compare_by_pt(pair.reference, pair.generated, pt_edges)
    values = compute_metrics(pair, metrics, jetnet)
    floors = compute_metrics(replace(pair, under_null=True), metrics, jetnet)
    scores = JetScores(values, floors, pair.reference, pair.generated, get_torch_device_name(device), by_pt)
    if output is not None:
        scores.write(output, look)
    return scores


def compute_metrics(
    pair: SamplePair, metrics: Sequence[str] = METRICS, jetnet: str | None = None
) -> dict[str, Measurement]:
    """Evaluate metrics on a pair of samples.

    Args:
        pair: the samples.
        metrics: names in `METRICS`.
        jetnet: a JetNet class, to add "fpnd_jetnet".

    Returns:
        The value and the error of each metric, in the order of `metrics`.
    """
    results: dict[str, Measurement] = {}
    for name in metrics:
        if not pair.under_null:
            logger.info("measuring %s", METRIC_FORMATS[name].heading)
        if name in results:
            continue
        if name in ("cov", "mmd"):
            results["cov"], results["mmd"] = pair.compute_cov_and_mmd()
        else:
            results[name] = getattr(pair, f"compute_{name}")()
    results = {name: results[name] for name in metrics}
    if jetnet is not None:
        results["fpnd_jetnet"] = pair.compute_fpnd_jetnet(JETNET_CLASSES[jetnet])
    return results


def _check_arguments(metrics: Sequence[str], jetnet: str | None, most: int, w1_batch: int, seed: int) -> None:
    for name in metrics:
        if name not in METRICS:
            raise ConfigError(f"unknown metric {name!r}.{format_suggestions(name, METRICS)}")
    if jetnet is not None and JETNET_CLASSES.get(jetnet) not in ("g", "q", "t"):
        raise ConfigError(f"jetnet has FPND statistics for 'g', 'q' and 't', not for {jetnet!r}.")
    if seed < 0:
        raise ConfigError(f"the seed must not be negative; got seed={seed}.")
    if most < MIN_JET_COUNT:
        raise ConfigError(f"at least {MIN_JET_COUNT} jets must be used; got most={most}.")
    if w1_batch < MIN_JET_COUNT:
        raise ConfigError(f"a W1 batch must have at least {MIN_JET_COUNT} jets; got w1_batch={w1_batch}.")


def _check_sample_size(sample: Jets, name: str) -> None:
    nonempty_count = int((sample.counts > 0).sum())
    if nonempty_count < MIN_JET_COUNT:
        raise FlowmorphError(
            f"scoring needs at least {MIN_JET_COUNT} {name} jets that are not empty, not {nonempty_count}."
        )
