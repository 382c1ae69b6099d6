"""Measure the speed, accuracy and memory use of correcting in memory, with the model of `closure.py toy`."""

from __future__ import annotations

import argparse
import os
import sys
import tracemalloc
from functools import partial

import numpy as np
import torch
from coffea.nanoevents import NanoAODSchema, NanoEventsFactory
from common import WORK_DIRECTORY, get_toy_model_path, make_toy_test_samples, measure_seconds, record_timing, run_cases
from recipe import Recipe

from flowmorph import FlowCorrector, toy
from flowmorph.correction.flow.engine import get_engine
from flowmorph.correction.flow.reference import ReferenceEngine
from flowmorph.demo import write_toy_nanoaod

ROW_COUNT = 1_000_000
BASELINE_ROW_COUNT = 32_768
# By default, glibc returns torch's large temporaries to the system immediately, which slows the baseline.
MALLOC_SETTINGS = {"MALLOC_TRIM_THRESHOLD_": "1000000000", "MALLOC_MMAP_THRESHOLD_": "1000000000"}


def run_recipe(_: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    corrector = FlowCorrector(get_toy_model_path(), threads=1)
    photons = toy.photons(ROW_COUNT, 0, seed=7)
    subsample = {name: values[:BASELINE_ROW_COUNT] for name, values in photons.items()}
    recipe = Recipe(subsample, toy.FEATURES, toy.CONDITIONS, toy.SPIKED)  # its speed does not depend on its training
    baseline_seconds = min(
        measure_seconds(partial(recipe.correct, subsample, batch_size), 2) / BASELINE_ROW_COUNT
        for batch_size in (256, 512, 1024, 4096)
    )
    one_core_seconds = measure_seconds(partial(corrector.correct, photons), 3) / ROW_COUNT
    two_core_corrector = FlowCorrector(corrector.model, threads=2)
    two_core_seconds = measure_seconds(partial(two_core_corrector.correct, photons), 3) / ROW_COUNT
    record_timing("Correcting, per photon", "Python", one_core_seconds, "Recipe", baseline_seconds)
    record_timing("Correcting on two cores", "Python", two_core_seconds, "One core", one_core_seconds, cores=2)

    small_batch = {name: values[:100] for name, values in photons.items()}
    seconds = measure_seconds(partial(corrector.correct, small_batch), 20)
    baseline_seconds = measure_seconds(partial(recipe.correct, small_batch, 100), 20)
    record_timing("One call on 100 photons", "Python", seconds, "Recipe", baseline_seconds)


def run_coffea(_: argparse.Namespace) -> None:
    name_map = {"rho": "Rho_fixedGridRhoFastjetAll"}
    corrector = FlowCorrector(get_toy_model_path(), collection="Photon", name_map=name_map, threads=1)
    write_toy_nanoaod(WORK_DIRECTORY / "chunk.root", 100_000, data=False, seed=8)
    NanoAODSchema.warn_missing_crossrefs = False
    events = NanoEventsFactory.from_root({str(WORK_DIRECTORY / "chunk.root"): "Events"}, mode="eager").events()
    row_count = len(events.Photon.layout.content)
    photons = toy.photons(row_count, 0, seed=8)
    inputs = np.stack([photons[name] for name in corrector.model.header.inputs])
    kernel_seconds = measure_seconds(partial(get_engine(corrector.model), inputs, inputs[:4], labels=1), 5) / row_count
    seconds = measure_seconds(partial(corrector, events), 5) / row_count
    record_timing("The step per photon, reading aside", "coffea", seconds, "Our bare kernel", kernel_seconds)


def run_scaling(_: argparse.Namespace) -> None:
    corrector = FlowCorrector(get_toy_model_path(), threads=1)
    durations = []
    for row_count in (ROW_COUNT, 10 * ROW_COUNT):
        photons = toy.photons(row_count, 0, seed=9)
        durations.append(measure_seconds(partial(corrector.correct, photons), 3))
        tracemalloc.start()  # it traces NumPy's allocations, and the kernel makes none
        output_bytes = sum(values.nbytes for values in corrector.correct(photons).values())
        overhead_bytes = tracemalloc.get_traced_memory()[1] - output_bytes
        tracemalloc.stop()
        print(f"{row_count:,} photons: {durations[-1]:.2f} s, {overhead_bytes / 1e6:.0f} MB beyond input and output")
    print(f"10x the rows take {durations[1] / durations[0]:.2f}x the time")


def run_agreement(_: argparse.Namespace) -> None:
    model = FlowCorrector(get_toy_model_path()).model
    photons = make_toy_test_samples()[0]
    inputs = np.stack([photons[name] for name in model.header.inputs])
    noise_shape = (len(model.header.coordinates), inputs.shape[1])
    noise = np.random.default_rng(0).uniform(1e-7, 1 - 1e-7, noise_shape).astype(np.float32)
    actual = get_engine(model)(inputs, noise)[:-1]
    expected = ReferenceEngine(model)(torch.tensor(inputs), torch.tensor(noise)).numpy()[:-1]
    errors = (np.abs(actual - expected) / inputs[: len(toy.FEATURES)].std(axis=1, keepdims=True)).max(axis=0)
    is_inaccurate = errors > 1e-4

    # A row is at an edge if only one result is on the point mass, or if it leaves it for the nearest 10% of the rest.
    is_at_edge = np.zeros(len(errors), bool)
    for index in map(toy.FEATURES.index, toy.SPIKED):
        is_positive = expected[index] > 0
        is_near_zero = is_positive & (expected[index] <= np.quantile(expected[index][is_positive], 0.1))
        is_at_edge |= is_near_zero & (inputs[index] == 0)
        is_at_edge |= (actual[index] == 0) != (expected[index] == 0)
    print(
        f"against the float64 reference, worst feature of each row: median {np.median(errors):.1e} sigma, "
        f"largest {errors.max():.1e}; over 1e-4 in {is_inaccurate.sum()} of {len(errors):,} rows, "
        f"{(is_at_edge & is_inaccurate).sum()} of them at the edge of a point mass"
    )


if __name__ == "__main__":
    if not MALLOC_SETTINGS.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | MALLOC_SETTINGS)
    run_cases(__doc__, {"recipe": run_recipe, "coffea": run_coffea, "scaling": run_scaling, "agreement": run_agreement})
