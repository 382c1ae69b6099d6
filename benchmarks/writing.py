"""Measure the time and memory of writing a corrected NanoAOD, and its scaling on dask."""

from __future__ import annotations

import argparse
import logging
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import awkward as ak
import numpy as np
import uproot
from common import WORK_DIRECTORY, get_toy_model_path, measure_seconds, record_timing, run_cases

import flowmorph
from flowmorph import toy
from flowmorph.runtime.cluster import connect
from flowmorph.stats.two_sample import round_mantissa

BASKET_EVENTS = 10_000
ELECTRON_FIELDS = (
    "r9 sieie hoe deltaEtaSC dr03EcalRecHitSumEt dr03HcalDepth1TowerSumEt dr03TkSumPt dxy dxyErr dz dzErr "
    "eInvMinusPInv energyErr ip3d pfRelIso03_all pfRelIso03_chg"
)
# The 16-feature toy model runs on 16 real fields. The values mean nothing, but the work is the same.
NAME_MAP = dict(zip(toy.FEATURES, ELECTRON_FIELDS.split(), strict=True)) | {"rho": "fixedGridRhoFastjetAll"}
OUTPUT_DIRECTORY = WORK_DIRECTORY / "out"


def write_tree(path: Path, chunks: Iterable[dict[str, ak.Array]]) -> None:
    with uproot.recreate(path) as file:
        for chunk in chunks:
            if "Events" not in file:
                types = {name: values.type.content for name, values in chunk.items()}
                tree = file.mktree("Events", types, counter_name=lambda name: "n" + name.partition("_")[0])
            tree.extend(chunk)


def list_non_counter_branches(tree: uproot.TTree) -> list[str]:
    counters = {branch.count_branch.name for branch in tree.values() if branch.count_branch is not None}
    return [branch.name for branch in tree.values() if branch.name not in counters]


def get_nanoaod_path(source: Path, events: int) -> Path:
    """Resample the source's events once, and smear their floats so that they compress as real ones do."""
    path = WORK_DIRECTORY / f"nano_{events}.root"
    if not path.exists():
        rng, tree = np.random.default_rng(0), uproot.open(source)["Events"]
        resampled = tree.arrays(list_non_counter_branches(tree))[rng.integers(tree.num_entries, size=BASKET_EVENTS)]
        chunk = {name: ak.to_packed(resampled[name]) for name in resampled.fields}
        for name, values in chunk.items():
            if (flat := ak.to_numpy(ak.ravel(values))).dtype == np.float32:
                flat = round_mantissa(flat * rng.normal(1, 0.1, len(flat)))
                chunk[name] = ak.unflatten(flat, ak.num(values)) if values.ndim > 1 else ak.Array(flat)
        starts = range(0, events, BASKET_EVENTS)
        write_tree(path, (chunk | {"event": ak.Array(np.arange(BASKET_EVENTS) + start)} for start in starts))
    return path


def rewrite_with_uproot(corrector: flowmorph.FlowCorrector, path: Path) -> None:
    """The baseline: read every branch, add the new ones, write every branch."""
    with uproot.open(path) as file:
        chunks = file["Events"].iterate(list_non_counter_branches(file["Events"]), step_size=50_000, how=dict)
        write_tree(WORK_DIRECTORY / "rewritten.root", map(corrector, chunks))


def time_apply(corrector: flowmorph.FlowCorrector, inputs: Path, **options: object) -> float:
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    return measure_seconds(partial(flowmorph.apply, corrector, inputs, OUTPUT_DIRECTORY, progress=False, **options))


def measure_apply_command(inputs: Path, *options: str) -> tuple[float, float]:
    """Return the wall time and the peak memory in MB of `flowmorph apply`."""
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    arguments = [
        "apply",
        get_toy_model_path(),
        inputs,
        "-o",
        OUTPUT_DIRECTORY,
        "-q",
        "--collection",
        "Electron",
        *options,
    ]
    arguments += [f"--name-map={old}={new}" for old, new in NAME_MAP.items()]
    # The process reports its own peak: the figure that a parent gets includes the parent's size at the fork.
    code = "import sys, flowmorph.cli as c; assert c.main() == 0; print(open('/proc/self/status').read())"
    start = time.perf_counter()
    status = subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - start, int(status.partition("VmHWM:")[2].split()[0]) / 1000


def run_copy(corrector: flowmorph.FlowCorrector, source: Path) -> None:
    path = get_nanoaod_path(source, 50_000)
    print(f"  {len(uproot.open(path)['Events'].keys())} branches, {path.stat().st_size / 1e6:.0f} MB")
    copy_seconds, friend = (
        min(time_apply(corrector, path, friend=choice) for _ in range(3)) for choice in (False, True)
    )
    rewrite_seconds = measure_seconds(partial(rewrite_with_uproot, corrector, path), 2)
    record_timing(
        "A checked copy of a NanoAOD of 50,000 events", "Python", copy_seconds, "An uproot rewrite", rewrite_seconds
    )
    print(f"  a friend takes {friend:.2f} s")


def run_memory(_: flowmorph.FlowCorrector, source: Path) -> None:
    for path in (source, get_nanoaod_path(source, 50_000), get_nanoaod_path(source, 500_000)):
        wall, peak = measure_apply_command(path)
        print(f"  {path.name}, {path.stat().st_size / 1e6:.0f} MB: the command takes {wall:.1f} s and {peak:.0f} MB")


def link_copies(path: Path, count: int) -> Path:
    directory = WORK_DIRECTORY / "copies"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    for i in range(count):
        (directory / f"{i}.root").hardlink_to(path)
    return directory / "*.root"


def run_workers(_: flowmorph.FlowCorrector, source: Path) -> None:
    """Writes 17 GB twice. Two workers that need more CPU time than one slow each other, as a core's two threads do."""
    measure_apply_command(source)  # compiles the kernel
    inputs, wall_times = link_copies(get_nanoaod_path(source, 500_000), 20), []
    for workers in "12":
        shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        wall_times.append(measure_apply_command(inputs, "--workers", workers)[0])
        cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        print(f"  --workers {workers}: {wall_times[-1]:.1f} s, with {cpu:.1f} s of CPU time", flush=True)
    record_timing(
        "`apply` on 20 files of 500,000 events, with start-up",
        "CLI, dask",
        wall_times[1],
        "One worker",
        wall_times[0],
        cores=2,
    )


def run_small_files(corrector: flowmorph.FlowCorrector, source: Path) -> None:
    one, two = (
        measure_apply_command(link_copies(get_nanoaod_path(source, 50_000), 20), "--workers", n)[0] for n in "12"
    )
    print(f"  20 files of 50,000, with start-up: {one:.1f} s and {two:.1f} s: {one / two:.2f}x")
    inputs, times = link_copies(get_nanoaod_path(source, 50_000), 20), []
    for workers in (1, 2):
        with connect(workers, None) as client:
            times.append(min(time_apply(corrector, inputs, client=client) for _ in range(2)))
    print(f"  20 files of 50,000, warm cluster: {times[0]:.1f} s and {times[1]:.1f} s: {times[0] / times[1]:.2f}x")


def run_scheduler(_: flowmorph.FlowCorrector, __: Path) -> None:
    """The scheduler and the client share this process, so its CPU time is their cost."""
    tiny, tasks = WORK_DIRECTORY / "tiny.root", 1000
    write_tree(tiny, [{name: ak.Array(values) for name, values in toy.photons(10, 0, 1).items()}])
    inputs, corrector = link_copies(tiny, tasks), flowmorph.FlowCorrector.from_file(get_toy_model_path())
    with connect(2, None) as client:
        start = time.process_time()
        time_apply(corrector, inputs, client=client, is_data=False)
        cost = (time.process_time() - start) / tasks
    print(f"  scheduler and client: {cost * 1e3:.1f} ms of CPU per task, so at most {1 / cost:.0f} files per second")


def run_with_inputs(case: Callable[[flowmorph.FlowCorrector, Path], None], options: argparse.Namespace) -> None:
    logging.getLogger("flowmorph").setLevel(logging.ERROR)  # real electrons are outside the toy model's support
    one_core = flowmorph.FlowCorrector.from_file(
        get_toy_model_path(), collection="Electron", name_map=NAME_MAP, threads=1
    )
    case(one_core, options.samples / "ntuples" / "nano_dy.root")
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)


if __name__ == "__main__":
    cases = {
        "copy": run_copy,
        "memory": run_memory,
        "workers": run_workers,
        "small-files": run_small_files,
        "scheduler": run_scheduler,
    }
    run_cases(__doc__, {name: partial(run_with_inputs, case) for name, case in cases.items()})
