"""Train the bundled model `ak8` on the first 50,000 fat jets of each class, and evaluate it.

bundled: retrain the model.
ranges: compare the multiplicity, the mass and the particle types in ranges of pT, for jets generated at the pT and
    eta of all 70,000 jets of each class. Also measure the error on requested masses.
classifier: the particle-level AUC against the test jets: with the momenta only, with the types and the jet pT and eta
    as well, and for a control with the latter inputs.
tagger: the AUC on the test jets of a W, top and QCD tagger, trained on generated jets or on as many simulated ones.
"""

from __future__ import annotations

import argparse
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from common import run_cases

import flowmorph
from flowmorph import JetGenerator, Jets
from flowmorph.jets.data.kinematics import compute_mass_and_pt
from flowmorph.jets.model.model import locate_model_file
from flowmorph.jets.score.metrics import particle_classifier
from flowmorph.jets.score.results import format_metric

TRAINING_ROWS = slice(50_000)
TEST_ROWS = slice(-20_000, None)
TAGGER_TRAINING_ROWS = slice(25_000)
TRAINING_STEPS = 33_000
PT_EDGES = (200, 400, 800, 2000)
LABELS = ("gluon", "quark", "w", "top")
TAG_BY_LABEL = {"gluon": "QCD", "quark": "QCD", "w": "W", "top": "top"}


def get_sample_path(sample_directory: Path, label: str) -> Path:
    return sample_directory / "fat_jets" / f"{label}.parquet"


def read_simulated_jets(sample_directory: Path, label: str, rows: slice) -> Jets:
    return flowmorph.read_jets(get_sample_path(sample_directory, label), rows=rows)


def generate_matching_jets(simulated: Jets, label: str) -> Jets:
    """Generate one jet at the pT and eta of each simulated jet."""
    return JetGenerator.from_file("ak8").sample(label=label, pt=simulated.pt, eta=simulated.eta, seed=1)


def train_bundled_model(options: argparse.Namespace) -> None:
    sources = {label: get_sample_path(options.samples, label) for label in LABELS}
    note = flowmorph.JetModel.from_file("ak8").header.provenance["note"]
    output = locate_model_file("ak8")
    flowmorph.train_jets(sources, output, rows=TRAINING_ROWS, start_from="top", steps=TRAINING_STEPS, note=note)


def compare_pt_ranges(options: argparse.Namespace) -> None:
    for label in LABELS:
        simulated = read_simulated_jets(options.samples, label, slice(None))
        generated = generate_matching_jets(simulated, label)
        scores = flowmorph.score_jets(generated, simulated, metrics=[], most=len(simulated), pt_edges=PT_EDGES)
        for pt_range in scores.by_pt[1:]:
            low, high = pt_range.pt
            multiplicity = pt_range.multiplicity.reference.value
            multiplicity_bias = pt_range.multiplicity.generated.value / multiplicity - 1
            max_fraction_difference = max(
                abs(fractions.generated.value - fractions.reference.value) for fractions in pt_range.shares.values()
            )
            print(
                f"  | {label} | {low:.0f} to {high:.0f} | {multiplicity:.1f} | {multiplicity_bias:+.1%} | "
                f"{pt_range.mass_distance.value:.3f} ({pt_range.mass_distance_floor:.3f}) | "
                f"{max_fraction_difference:.4f} |"
            )

        test = simulated[TEST_ROWS]
        conditioned = JetGenerator.from_file("ak8").sample(label=label, pt=test.pt, eta=test.eta, mass=test.mass)
        relative_mass, _ = compute_mass_and_pt(conditioned.particles.astype(np.float64))
        mass_error = np.abs(relative_mass * test.pt / test.mass - 1).max()
        print(
            f"  {label}: largest relative error on requested masses {mass_error:.1e}; particles beyond R = 0.8: "
            f"{(generated.radii > 0.8).mean():.2%} (simulated: {(simulated.radii > 0.8).mean():.2%})"
        )


def measure_particle_auc(options: argparse.Namespace) -> None:
    """The control uses training jets instead of generated ones."""
    for label in LABELS:
        test = read_simulated_jets(options.samples, label, TEST_ROWS)
        generated = generate_matching_jets(test, label)
        momenta_only = Jets(generated.particles)
        control = read_simulated_jets(options.samples, label, slice(len(test)))
        cells = [
            format_metric("particle_auc", particle_classifier.compute_two_sample_auc(test, sample, seed=42))
            for sample in (momenta_only, generated, control)
        ]
        print(f"  | {label} |", " | ".join(cells), "|", flush=True)


def compare_taggers(options: argparse.Namespace) -> None:
    tags = sorted(set(TAG_BY_LABEL.values()))
    tag_indices = [tags.index(TAG_BY_LABEL[label]) for label in LABELS]
    test = [read_simulated_jets(options.samples, label, TEST_ROWS) for label in LABELS]
    simulated = [read_simulated_jets(options.samples, label, TAGGER_TRAINING_ROWS) for label in LABELS]
    generated = list(map(generate_matching_jets, simulated, LABELS))
    for name, training in (("generated", generated), ("simulated", simulated)):
        samples = [*training, *test]
        dataset = particle_classifier.ParticleDataset(samples)
        labels = torch.tensor(np.repeat(tag_indices * 2, [len(sample) for sample in samples]))
        training_count = sum(map(len, training))
        order = torch.from_numpy(np.random.default_rng(0).permutation(training_count))
        validation_indices, training_indices = order.tensor_split([training_count // 20])
        network = particle_classifier.fit_classifier(dataset, labels, training_indices, validation_indices, seed=0)

        logits = network.predict_logits(dataset, torch.arange(training_count, len(labels))).numpy()
        test_labels = labels[training_count:].numpy()
        for background, signal in combinations(range(len(tags)), 2):
            is_selected = np.isin(test_labels, (background, signal))
            scores = logits[is_selected, signal] - logits[is_selected, background]
            auc = format_metric("auc", particle_classifier.compute_auc(scores, test_labels[is_selected] == signal))
            print(f"  trained on {name} jets, {tags[signal]} against {tags[background]}: {auc}", flush=True)


CASES = {
    "bundled": train_bundled_model,
    "ranges": compare_pt_ranges,
    "classifier": measure_particle_auc,
    "tagger": compare_taggers,
}

if __name__ == "__main__":
    run_cases(__doc__, CASES)
