"""The samples, timers and command line that the benchmarks share."""

from __future__ import annotations

import argparse
import json
import os
import platform
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import flowmorph
from flowmorph import toy
from flowmorph.aliases import Array

TOY_CONFIG = {"features": toy.FEATURES, "conditions": toy.CONDITIONS}
WORK_DIRECTORY = Path(__file__).parent / "work"  # for the models and files that several benchmarks use
WORK_DIRECTORY.mkdir(exist_ok=True)
TIMINGS_PATH = WORK_DIRECTORY / "timings.jsonl"
_running_case: list[str] = []  # its name, or empty outside `run_cases`


def make_toy_training_samples(mismodelling: float = 1) -> tuple[dict[str, Array], dict[str, Array]]:
    return toy.photons(300_000, 0, seed=1), toy.photons(300_000, mismodelling, seed=2)


def make_toy_test_samples() -> tuple[dict[str, Array], dict[str, Array]]:
    return toy.photons(100_000, 0, seed=3), toy.photons(100_000, 1, seed=4)


def make_opal_config(sample_directory: Path, particles: str, split: str) -> dict[str, object]:
    files = {name: sample_directory / "opal" / f"{particles}_{name}_{split}.root" for name in ("mc", "data")}
    return {**files, "features": ["Pcharged", "E_ecal", "E_hcal"], "conditions": ["cos_thru", "Ncharged"]}


def get_toy_model_path() -> Path:
    """Return the path of the model that `closure.py toy` saved. If there is none, train it in the same way."""
    path = WORK_DIRECTORY / "toy.safetensors"
    if not path.exists():
        mc, data = make_toy_training_samples()
        flowmorph.train(TOY_CONFIG, mc=mc, data=data).save(path)
    return path


def run_cases(description: str | None, cases: Mapping[str, Callable[[argparse.Namespace], None]]) -> None:
    """Run the cases that the command line names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument(
        "--samples", type=Path, default=Path("../shared/data"), help="the directory with opal/ and ntuples/"
    )
    options = parser.parse_args()
    print_machine()
    for case in options.cases:
        print(case, flush=True)
        _running_case[:] = [case]
        cases[case](options)


def measure_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the shortest wall time of `repeats` calls of `function`."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def record_timing(
    task: str, interface: str, seconds: float, baseline: str = "", baseline_seconds: float | None = None, cores: int = 1
) -> None:
    """Print a timing, and append it to TIMINGS_PATH. `table.py` uses the latest one of each task."""
    record = {
        "what": task,
        "through": interface,
        "ours": seconds,
        "peer": baseline,
        "theirs": baseline_seconds,
        "cores": cores,
        "command": " ".join([Path(sys.argv[0]).name, *_running_case]),
        "vectors": get_instruction_set(),
        "processor": get_cpu_name(),
    }
    with TIMINGS_PATH.open("a") as file:
        print(json.dumps(record), file=file)
    message = f"  {task} ({interface}): {format_duration(seconds)}"
    if baseline_seconds:
        message += f"; {baseline}: {format_duration(baseline_seconds)}, a ratio of {baseline_seconds / seconds:.3g}"
    print(message, flush=True)


def format_duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def get_instruction_set() -> str:
    from flowmorph.compiler.simd.target import WIDTH

    return "AVX-512" if WIDTH == 32 else "AVX2"


def get_cpu_name() -> str:
    from llvmlite.binding import get_host_cpu_name

    return str(get_host_cpu_name())


def print_machine() -> None:
    print(f"{get_cpu_name()}, {os.cpu_count()} cores, Python {platform.python_version()}")
