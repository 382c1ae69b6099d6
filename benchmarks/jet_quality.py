"""Train the 30-particle models on the JetNet-like Pythia sample, and score them against its last 50,000 jets.

bundled: retrain the bundled models `top`, `gluon` and `quark`.
sequential: their FPND and particle-level AUC, their particles beyond the jet radius, and their dependence on the pT.
table: Table 1 of Käch et al. It trains their five flows on each class, unless work/jets has the models.
guarantees: the bundled models' error on requested masses, and their distance from the training jets.
"""

from __future__ import annotations

import argparse
import json
import logging
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import torch
from common import WORK_DIRECTORY, run_cases

import flowmorph
from flowmorph import JetGenerator, Jets
from flowmorph.jets.data.kinematics import MASK, compute_mass_and_pt
from flowmorph.jets.model.header import VARIANTS
from flowmorph.jets.model.model import locate_model_file
from flowmorph.jets.score import figures
from flowmorph.jets.score.breakdown import compare_by_pt
from flowmorph.jets.score.metrics.distances import Measurement
from flowmorph.jets.score.metrics.evaluation import Observables, SamplePair
from flowmorph.jets.score.metrics.particle_classifier import compute_auc
from flowmorph.jets.score.results import format_metric
from flowmorph.jets.score.scoring import METRICS, compute_metrics

MODEL_NAMES = {"t": "top", "g": "gluon", "q": "quark"}  # by JetNet's jet type
TRAINING_ROWS = slice(120_000)
TEST_ROWS = slice(-50_000, None)
COUPLING_FLOW_MINUTES = 10
BUNDLED_MODEL_STEPS = 49_000
SEED = 42
CACHE_DIRECTORY = WORK_DIRECTORY / "jets"
NOTE = (
    "Trained on {} jets from Pythia 8.312 with a simple detector (13 TeV, 1 TeV partons, anti-kT R = 0.4), "
    "not on JetNet."
)


def load_jets(sample_directory: Path, jet_type: str, rows: slice) -> Jets:
    return flowmorph.read_jets(sample_directory / "jets" / f"{jet_type}.hdf5", rows=rows)


def get_model_path(jet_type: str, variant: str) -> Path:
    if variant == "sequential":
        return locate_model_file(MODEL_NAMES[jet_type])
    return CACHE_DIRECTORY / f"{jet_type}-{variant}.safetensors"


def train_model(sample_directory: Path, jet_type: str, variant: str) -> None:
    """Train on one core with a budget in CPU time, so that other processes do not shorten the training."""
    torch.set_num_threads(1)
    budget = {"steps": BUNDLED_MODEL_STEPS} if variant == "sequential" else {"minutes": COUPLING_FLOW_MINUTES}
    flowmorph.train_jets(
        load_jets(sample_directory, jet_type, TRAINING_ROWS),
        get_model_path(jet_type, variant),
        variant=variant,
        note=NOTE.format(MODEL_NAMES[jet_type]),
        clock=time.process_time,
        **budget,
    )


def train_bundled_models(options: argparse.Namespace) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    for jet_type in MODEL_NAMES:
        train_model(options.samples, jet_type, "sequential")


def generate_sample(jet_type: str, variant: str) -> Observables:
    return Observables(JetGenerator.from_file(get_model_path(jet_type, variant)).sample(50_000, seed=1))


def load_test_sample(sample_directory: Path, jet_type: str) -> Observables:
    """Load the test jets, with their ParticleNet activations cached on disk."""
    test = Observables(load_jets(sample_directory, jet_type, TEST_ROWS))
    cache_path = CACHE_DIRECTORY / f"{jet_type}-activations.npy"
    if not cache_path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.save(cache_path, test.activations)
    test.activations = np.load(cache_path)
    return test


def get_table_row(sample_directory: Path, jet_type: str, row_name: str) -> dict[str, Measurement]:
    """Return the metrics of a variant, of the "training jets" or of the "floor". They are cached on disk."""
    cache_key = row_name
    if row_name in VARIANTS:
        cache_key = flowmorph.JetModel.from_file(get_model_path(jet_type, row_name)).digest[:16]
    cache_path = CACHE_DIRECTORY / f"{jet_type}-{cache_key}.json"
    if not cache_path.exists():
        test = load_test_sample(sample_directory, jet_type)
        if row_name == "floor":
            pair = SamplePair(test, test, SEED, under_null=True)
        elif row_name == "training jets":
            pair = SamplePair(test, Observables(load_jets(sample_directory, jet_type, slice(50_000))), SEED)
        else:
            pair = SamplePair(test, generate_sample(jet_type, row_name), SEED)
        cache_path.write_text(json.dumps(compute_metrics(pair)))
    return {metric: Measurement(*values) for metric, values in json.loads(cache_path.read_text()).items()}


def evaluate_bundled_models(options: argparse.Namespace) -> None:
    for jet_type, name in MODEL_NAMES.items():
        test = load_test_sample(options.samples, jet_type)
        generated = generate_sample(jet_type, "sequential")
        results = compute_metrics(SamplePair(test, generated, SEED), ["w1m", "w1p", "w1efp", "fpnd", "particle_auc"])
        print(f"  {name}:", ", ".join(f"{metric} {format_metric(metric, value)}" for metric, value in results.items()))
        print(
            f"    beyond R = 0.4: {(generated.jets.radii > 0.4).mean():.1e}, "
            f"and {(test.jets.radii > 0.4).mean():.1e} in the test jets"
        )
        for pt_range in compare_by_pt(test, generated)[1:]:
            multiplicity = pt_range.multiplicity
            print(
                f"    from {pt_range.pt[0]:.0f}: {multiplicity.generated.value:.2f} particles "
                f"({multiplicity.reference.value:.2f}), KS {pt_range.mass_distance.value:.3f}"
            )

    jets = Jets.joined([load_jets(options.samples, jet_type, slice(-5000, None)) for jet_type in ("g", "t")])
    is_top = np.arange(10_000) >= 5000
    for joint in (False, True):
        gluon_log_likelihood = JetGenerator.from_file("gluon").log_likelihood(jets, joint=joint)
        top_log_likelihood = JetGenerator.from_file("top").log_likelihood(jets, joint=joint)
        auc = compute_auc(top_log_likelihood - gluon_log_likelihood, is_top)
        print(f"  top against gluon by the likelihood ratio, joint={joint}:", format_metric("auc", auc))


def print_paper_table(options: argparse.Namespace) -> None:
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(train_model, options.samples, jet_type, variant)
            for jet_type, variant in product(MODEL_NAMES, VARIANTS)
            if not get_model_path(jet_type, variant).exists()
        ]
        for future in futures:
            future.result()

    print("| class | model |", " | ".join(METRICS), "|")
    for jet_type, name in MODEL_NAMES.items():
        baselines = ("training jets", "floor") if jet_type == "t" else ("floor",)
        for row_name in (*VARIANTS[1:], "sequential", *baselines):
            row = get_table_row(options.samples, jet_type, row_name)
            cells = [format_metric(metric, measurement) for metric, measurement in row.items()]
            print(f"| {name} | {row_name} |", " | ".join(cells), "|", flush=True)

    panel_order = ("vnf", "cnf-m", "ccnf-m", "cnf-mn", "ccnf-mn", "sequential")
    generated = {variant: generate_sample("t", variant) for variant in panel_order}
    figure = figures.draw_mass_panels(Observables(load_jets(options.samples, "t", TEST_ROWS)), generated)
    figure.savefig(CACHE_DIRECTORY / "top_masses.png", dpi=70)


def compute_nearest_distances(jets: np.ndarray, training_jets: np.ndarray) -> np.ndarray:
    """Return the Euclidean distance in 90 dimensions to the nearest training jet, ignoring the signs of the angles."""
    queries = np.abs(jets[..., :MASK]).reshape(len(jets), -1)
    candidates = np.abs(training_jets[..., :MASK]).reshape(len(training_jets), -1)
    # |q - c|^2 is smallest where 2 q · c - |c|^2 is largest, which is the product of (q, 1) and (2 c, -|c|^2).
    extended_queries = np.column_stack([queries, np.ones(len(queries), np.float32)])
    extended_candidates = np.column_stack([2 * candidates, -np.square(candidates).sum(axis=1)]).T.copy()
    blocks = np.array_split(extended_queries, len(queries) // 200)
    nearest_indices = np.concatenate([(block @ extended_candidates).argmax(axis=1) for block in blocks])
    return np.linalg.norm(queries - candidates[nearest_indices], axis=1)


def check_guarantees(options: argparse.Namespace) -> None:
    for jet_type, name in MODEL_NAMES.items():
        training = load_jets(options.samples, jet_type, TRAINING_ROWS)
        test = load_jets(options.samples, jet_type, TEST_ROWS)
        mass, multiplicity, _ = test.conditions()
        jets = JetGenerator.from_file(name).generate(seed=1, relative_constituent_mass=mass, multiplicity=multiplicity)
        generated_mass, _ = compute_mass_and_pt(jets.astype(np.float64))
        is_massive = multiplicity > 1
        mass_error = np.abs(generated_mass[is_massive] / mass[is_massive] - 1).max()
        mismatch_count = (jets[..., MASK].sum(axis=1) != multiplicity).sum()
        print(
            f"  {name}: {len(jets):,} jets at the test jets' masses and multiplicities; "
            f"largest relative error {mass_error:.1e}; {mismatch_count} wrong multiplicities"
        )
        for label, sample in (("generated", jets), ("test", test.particles)):
            distances = compute_nearest_distances(sample[multiplicity > 3], training.particles)
            print(f"    {label} to the nearest training jet: {distances.min():.4f}, median {np.median(distances):.4f}")


CASES = {
    "bundled": train_bundled_models,
    "sequential": evaluate_bundled_models,
    "table": print_paper_table,
    "guarantees": check_guarantees,
}

if __name__ == "__main__":
    run_cases(__doc__, CASES)
