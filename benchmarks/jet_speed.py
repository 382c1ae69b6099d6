"""Time jet generation and scoring against other implementations. Set OMP_NUM_THREADS=1 for one core.

sampling: against unmodified normflows with the same weights.
writing: the time and peak memory of `flowmorph jets generate`.
scoring: the time and value of each metric on 50,000 jets, against jetnet. It needs `jet_quality.py table`'s models.

To restrict both sides to AVX2 on a processor with AVX-512, set:
NUMBA_CPU_NAME=znver3 NUMBA_CPU_FEATURES=+avx2,+fma ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2
MKL_ENABLE_INSTRUCTIONS=AVX2 NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR"
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from functools import cache, partial

import awkward as ak
import numpy as np
import torch
from common import WORK_DIRECTORY, run_cases
from jet_quality import TEST_ROWS, get_model_path, load_jets
from support.jet_peers import AUTHORS_SIZES, NormflowsReference, import_jetnet_metrics

import flowmorph
from flowmorph import JetGenerator
from flowmorph.compiler.simd.target import WIDTH
from flowmorph.jets.score.metrics.evaluation import Observables, SamplePair

# Runs its arguments and prints their peak memory. A child's peak starts at its parent's, so the parent must be small.
MEMORY_LAUNCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def measure_microseconds_per_jet(
    generate: Callable[[int], object], jet_count: int, clock: Callable[[], float] = time.process_time
) -> float:
    """Time the fastest of four calls. On one thread, CPU time is wall time without the load of other processes."""
    return min(timeit.repeat(lambda: generate(jet_count), timer=clock, repeat=4, number=1)) / jet_count * 1e6


def measure_normflows(model: flowmorph.JetModel, conditions: np.ndarray) -> float:
    """Return microseconds per jet at the best of three batch sizes, without condition sampling or postprocessing."""
    flow = NormflowsReference(model)

    def generate_jets(jet_count: int) -> np.ndarray:
        return flow.draw(conditions[:, :jet_count])

    return min(measure_microseconds_per_jet(generate_jets, batch_size) for batch_size in (256, 1024, 4096))


def time_sampling(options: argparse.Namespace) -> None:
    """Each ratio compares the same weights. Their values do not affect the time, so a short training suffices."""
    torch.set_num_threads(1)
    jets = load_jets(options.samples, "t", slice(10_000))
    print(f"  flowmorph's kernels have {WIDTH} lanes, and torch uses {torch.backends.cpu.get_cpu_capability()}")
    for name, sizes in {"the default sizes": {}, "the authors' sizes": AUTHORS_SIZES}.items():
        model = flowmorph.train_jets(jets, variant="ccnf-mn", steps=10, sizes=sizes, device="cpu")
        normflows_time = measure_normflows(model, jets.conditions())
        flowmorph_time = measure_microseconds_per_jet(JetGenerator(model, device="cpu", threads=1).generate, 10_000)
        print(
            f"  ccnf-mn, {name}: {flowmorph_time:.1f} us per jet, stock normflows {normflows_time:.0f} us, "
            f"{normflows_time / flowmorph_time:.1f} times"
        )
    for name in ("top", "gluon", "quark"):
        generator = JetGenerator.from_file(name, device="cpu", threads=1)
        print(f"  sequential, {name}: {measure_microseconds_per_jet(generator.generate, 20_000):.1f} us per jet")

    ak8 = JetGenerator.from_file("ak8", device="cpu", threads=1)
    for label in ak8.labels:
        jet_time = measure_microseconds_per_jet(partial(ak8.generate, label=label), 8192)
        multiplicity = ak8.sample(8192, label=label).counts.mean()
        print(f"  ak8, {label}: {jet_time:.1f} us per jet, {jet_time / multiplicity:.2f} us per particle")

    generator = JetGenerator.from_file("top", device="cpu", threads=1)
    axes = ak.zip({"pt": np.linspace(900, 1100, 20_000), "eta": 0.5, "phi": 1.0})
    events = ak.Array({"event": np.arange(10_000), "FatJet": ak.unflatten(axes, np.full(10_000, 2))})
    jet_time = measure_microseconds_per_jet(lambda _: generator.for_events(events), 20_000)
    print(f"  for events: {jet_time:.1f} us per jet")
    jet_time = measure_microseconds_per_jet(generator.generate, 10)
    print(f"  one call for 10 jets: {10 * jet_time / 1000:.1f} ms")
    threaded_generator = JetGenerator(generator.model, device="cpu", threads=2)
    jet_time = measure_microseconds_per_jet(threaded_generator.generate, 50_000, time.perf_counter)
    print(f"  two threads: {jet_time:.1f} us per jet, in wall time")
    jet_time = measure_microseconds_per_jet(lambda jet_count: generator.log_likelihood(jets[:jet_count]), 5000)
    print(f"  log likelihood: {jet_time:.0f} us per jet")


def time_writing(_: argparse.Namespace) -> None:
    for jet_count in (10, 5_000_000):
        for path in (WORK_DIRECTORY / "jets.hdf5", WORK_DIRECTORY / "jets.root"):
            command = [sys.executable, "-m", "flowmorph", "jets", "generate", "top", "-n", str(jet_count), "-o", path]
            start = time.perf_counter()
            output = subprocess.check_output([sys.executable, "-c", MEMORY_LAUNCHER, *command])
            seconds = time.perf_counter() - start
            peak_kilobytes = int(output.split()[-1])
            print(
                f"  {jet_count:,} to {path.name}: {seconds:.1f} s, peak {peak_kilobytes / 1e3:.0f} MB, "
                f"{path.stat().st_size / 1e6:.0f} MB"
            )
            path.unlink()


def time_metric(metric: Callable[[], object]) -> tuple[np.ndarray, float]:
    """Return the metric's value, and its wall time in seconds."""
    start = time.perf_counter()
    value = np.array(metric())
    return value, time.perf_counter() - start


def time_scoring(options: argparse.Namespace) -> None:
    """Compare jetnet's defaults with their equivalent, `jets score --w1-batch 50000 --jetnet t`, on equal batches."""
    jetnet = import_jetnet_metrics()
    reference = load_jets(options.samples, "t", TEST_ROWS)
    generated = flowmorph.read_jets(JetGenerator.from_file(get_model_path("t", "ccnf-mn")).generate(50_000, seed=1))
    pair = SamplePair(Observables(reference), Observables(generated), 42, w1_batch=50_000)
    arrays = (reference.particles, generated.particles)
    job_count = int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))

    @cache
    def get_jetnet_features() -> list[np.ndarray]:
        return [jetnet.get_fpd_kpd_jet_features(jets, efp_jobs=job_count) for jets in arrays]

    implementations = {
        "W1M": (lambda: pair.compute_w1m().value, lambda: jetnet.w1m(*arrays)[0]),
        "W1P": (lambda: pair.compute_w1p().value, lambda: jetnet.w1p(*arrays)[0].mean()),
        "W1EFP": (lambda: pair.compute_w1efp().value, lambda: jetnet.w1efp(*arrays, efp_jobs=job_count)[0].mean()),
        "COV, MMD": (
            lambda: [measurement.value for measurement in pair.compute_cov_and_mmd()],
            lambda: jetnet.cov_mmd(*arrays, use_tqdm=False),
        ),
        "FPD": (lambda: pair.compute_fpd().value, lambda: jetnet.fpd(*get_jetnet_features())[0]),
        "KPD": (lambda: pair.compute_kpd().value, lambda: jetnet.kpd(*get_jetnet_features())[0]),
        "FPND": (
            lambda: pair.compute_fpnd_jetnet("t").value,
            lambda: jetnet.fpnd(generated.particles, "t", use_tqdm=False),
        ),
    }
    print(f"  jetnet's energy mover's distance: {jetnet.emds.__name__}")
    total_seconds = 0.0
    jetnet_total_seconds = 0.0
    for name, (flowmorph_metric, jetnet_metric) in implementations.items():
        jetnet.rng = np.random.default_rng(pair.seed)
        value, seconds = time_metric(flowmorph_metric)
        jetnet_value, jetnet_seconds = time_metric(jetnet_metric)
        total_seconds += seconds
        jetnet_total_seconds += jetnet_seconds
        print(
            f"  {name}: {value} and {jetnet_value}, relative difference {np.abs(value / jetnet_value - 1).max():.0e}; "
            f"{seconds:.1f} and {jetnet_seconds:.1f} s",
            flush=True,
        )
    speedup = jetnet_total_seconds / total_seconds
    print(f"  all: {total_seconds:.0f} s, jetnet {jetnet_total_seconds:.0f} s, {speedup:.1f} times")


if __name__ == "__main__":
    run_cases(__doc__, {"sampling": time_sampling, "writing": time_writing, "scoring": time_scoring})
