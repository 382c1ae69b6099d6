"""Check and time training, correcting and generating on a GPU, from host memory to host memory, in under 10 minutes.

    python benchmarks/gpu.py -o gpu.json

It needs no network, no ROOT and no sample files. Each part runs in a separate process, so a failure or a timeout does
not affect the others, and the file is written after each. A baseline whose library is missing is skipped.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import TOY_CONFIG, get_cpu_name, measure_seconds

import flowmorph
from flowmorph import toy
from flowmorph.runtime import devices

Results = dict[str, Any]
TIMEOUT_SECONDS_BY_PART = {
    "one core": 90,
    "training": 90,
    "photons fused": 120,
    "jets fused": 150,
    "photons torch": 60,
    "jets torch": 60,
}
MODEL_PATH = Path("toy.safetensors")  # the part "one core" writes it to the working directory


def measure_rate(function: Callable[[], object], item_count: int) -> float:
    """Return the items per second of `function`, after one warm-up call."""
    function()
    return item_count / measure_seconds(function, repeats=2)


def get_final_loss(model: flowmorph.Correction) -> float:
    return model.header.provenance["fits"][0]["validation_loss"][-1]


def measure_training(device: str, scale: float) -> Results:
    """Time a training. The first one saves its model, and the second must reach the same loss."""
    row_count = max(int(300_000 * scale), 2000)
    mc, data = toy.photons(row_count, 0, seed=1), toy.photons(row_count, 1, seed=2)
    train = partial(flowmorph.train, mc=mc, data=data, device=device, progress=False)
    train(TOY_CONFIG | {"steps": 5, "max_rows": 2000})  # compiles the kernels, and initialises the device
    config = TOY_CONFIG if scale == 1 else TOY_CONFIG | {"steps": 50}
    start = time.perf_counter()
    model = train(config)
    results = {"seconds": time.perf_counter() - start, "loss": get_final_loss(model)}
    if MODEL_PATH.exists():
        results["passed"] = abs(results["loss"] - get_final_loss(flowmorph.Correction.from_file(MODEL_PATH))) < 0.05
    else:
        model.save(MODEL_PATH)
    return results


def measure_correction(device: str, scale: float, engine: str) -> Results:
    """Compare the results of `engine` with the CPU's, and time it."""
    row_count = max(int(200_000 * scale), 2000)
    sample = toy.photons(row_count, 0, seed=7) | {"event": np.arange(row_count)}
    sample["r9"][:2] = np.nan, 9
    cpu_corrector = flowmorph.FlowCorrector(MODEL_PATH, device="cpu", variations=True)
    expected = cpu_corrector.correct(sample, summary=flowmorph.Summary())

    os.environ[devices.ENGINE_VARIABLE] = engine
    corrector = flowmorph.FlowCorrector(MODEL_PATH, device=device, variations=True)
    summary = flowmorph.Summary()
    start = time.perf_counter()
    actual = corrector.correct(sample, summary=summary)
    results: Results = {"first call, seconds": time.perf_counter() - start, "on the GPU": summary.counts.on_gpu}
    sigmas = {feature.name: feature.sigma for feature in corrector.model.header.features}
    is_close = [
        np.isclose(actual[name], values, rtol=0, atol=1e-4 * sigmas[name.partition("_")[0]], equal_nan=True)
        for name, values in expected.items()
    ]
    mismatch_fraction = 1 - np.all(is_close, axis=0).mean()
    expected_gpu_count = row_count - 1 if device == "cuda" else 0  # the row with a NaN is not corrected
    results["fraction of rows over 1e-4 sigma from the CPU's"] = mismatch_fraction
    results["passed"] = bool(mismatch_fraction < 5e-3 and summary.counts.on_gpu == expected_gpu_count)

    timed_count = row_count * (100 if engine == "fused" and scale == 1 else 2)
    timed_sample = {name: np.resize(values, timed_count) for name, values in sample.items()}
    correct = partial(flowmorph.FlowCorrector(MODEL_PATH, device=device).correct, summary=flowmorph.Summary())
    results["per second"] = measure_rate(partial(correct, timed_sample), timed_count)
    with suppress(ImportError):
        from recipe import Recipe

        recipe = Recipe(sample, toy.FEATURES, toy.CONDITIONS, toy.SPIKED)
        finite_sample = toy.photons(row_count, 0, seed=7)
        results["the recipe, per second"] = max(
            measure_rate(partial(recipe.correct, finite_sample, batch_size, device), row_count)
            for batch_size in (row_count // 20, row_count)
        )
    return results


def measure_generation(device: str, scale: float, engine: str) -> Results:
    """Compare the jets of `engine` with the CPU's, and time it.

    Rounding can assign a particle another parent, so individual jets may differ. Their masses must agree.
    """
    jet_count = max(int(20_000 * scale), 200)
    expected = flowmorph.read_jets(flowmorph.JetGenerator.from_file("top", device="cpu").generate(jet_count, seed=1))

    os.environ[devices.ENGINE_VARIABLE] = engine
    generator = flowmorph.JetGenerator.from_file("top", device=device)
    start = time.perf_counter()
    actual = flowmorph.read_jets(generator.generate(jet_count, seed=1))
    results: Results = {"first call, seconds": time.perf_counter() - start}
    equal_fraction = np.mean(np.abs(actual.particles - expected.particles).max(axis=(1, 2)) < 1e-3)
    have_equal_conditions = np.allclose(actual.conditions(), expected.conditions(), atol=1e-4)
    results["fraction of jets equal to the CPU's"] = equal_fraction
    results["passed"] = bool(equal_fraction > 0.9 and have_equal_conditions)

    timed_count = jet_count * (100 if engine == "fused" and scale == 1 else 1)
    results["per second"] = measure_rate(partial(generator.generate, timed_count), timed_count)
    with suppress(ImportError):
        from support.jet_peers import AUTHORS_SIZES, NormflowsReference

        model = flowmorph.train_jets(expected, variant="ccnf-mn", steps=2, sizes=AUTHORS_SIZES, device=device)
        generate = partial(NormflowsReference(model, device).draw, expected.conditions())
        results["the paper's flow on stock normflows, per second"] = measure_rate(generate, jet_count)
    return results


def run_part(part: str, *, rehearse: bool) -> Results:
    device = "cpu" if rehearse or part == "one core" else "cuda"
    scale = 0.001 if rehearse else 1
    match part.split():
        case ["photons", engine]:
            return measure_correction(device, scale, engine)
        case ["jets", engine]:
            return measure_generation(device, scale, engine)
        case _:
            return measure_training(device, scale)


def run_part_in_subprocess(part: str, directory: str, *, rehearse: bool) -> Results:
    command = [sys.executable, Path(__file__).absolute(), "--part", part]
    timeout = TIMEOUT_SECONDS_BY_PART[part]
    if rehearse:
        command.append("--rehearse")
        timeout = None
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    if part == "one core":
        environment["OMP_NUM_THREADS"] = "1"
    try:
        process = subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True, timeout=timeout, check=False
        )
    except subprocess.TimeoutExpired:
        return {"passed": False, "error": f"timed out after {timeout} s"}
    if process.returncode:
        return {"passed": False, "error": process.stderr[-3000:]}
    return json.loads(process.stdout.splitlines()[-1])


def main() -> int:
    """Return the exit code, which is 1 if any part failed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with small samples")
    parser.add_argument("--part", choices=TIMEOUT_SECONDS_BY_PART, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        print(json.dumps(run_part(options.part, rehearse=options.rehearse)))
        return 0

    gpu_name = "none: a rehearsal"
    if not options.rehearse:
        gpu_name = torch.cuda.get_device_name(devices.get_torch_device_name("cuda"))
    report: Results = {
        "gpu": gpu_name,
        "processor": get_cpu_name(),
        "cores": os.cpu_count(),
        "torch": torch.__version__,
    }
    with tempfile.TemporaryDirectory() as directory:
        for part in TIMEOUT_SECONDS_BY_PART:
            report[part] = results = run_part_in_subprocess(part, directory, rehearse=options.rehearse)
            if part == "training" and "seconds" in results and "seconds" in report["one core"]:
                results["times one core"] = report["one core"]["seconds"] / results["seconds"]
            print(part, json.dumps(results, indent=2), flush=True)
            options.output.write_text(json.dumps(report, indent=2))
    return 0 if all(report[part].get("passed", True) for part in TIMEOUT_SECONDS_BY_PART) else 1


if __name__ == "__main__":
    sys.exit(main())
