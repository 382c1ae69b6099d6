"""Time whole processes and jobs, and the stages that precede the flow.

Set OMP_NUM_THREADS=1 for one core. Each line has flowmorph's time and, where there is one, a baseline's.
"""

from __future__ import annotations

import argparse
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import awkward as ak
import numpy as np
import uproot
from coffea.nanoevents import NanoAODSchema
from coffea.processor import IterativeExecutor, ProcessorABC, Runner
from common import TOY_CONFIG, WORK_DIRECTORY, get_toy_model_path, measure_seconds, record_timing, run_cases
from writing import NAME_MAP

import flowmorph
from flowmorph import toy
from flowmorph.correction.samples.holdout import TrainingSplit
from flowmorph.correction.samples.loader import read_samples
from flowmorph.correction.samples.reweighting import fit_reweighting_factors
from flowmorph.correction.samples.rows import Rows
from flowmorph.demo import write_toy_nanoaod
from flowmorph.stats.two_sample import run_two_sample_test

RHO = "Rho_fixedGridRhoFastjetAll"
SMALL_EVENT_COUNT = 2_000  # with 1.5 photons per event
EVENT_COUNTS = (SMALL_EVENT_COUNT, 200_000)
OUTPUT_DIRECTORY = (WORK_DIRECTORY / "out").absolute()


def print_timing(task: str, seconds: float, baseline: str = "", baseline_seconds: float = 0) -> None:
    message = f"  {task}: {seconds:.3g} s"
    if baseline:
        message += f"; {baseline} {baseline_seconds:.3g} s, a ratio of {baseline_seconds / seconds:.1f}"
    print(message)


def time_python(*arguments: object, repeats: int = 3, **environment: str) -> float:
    """Return the shortest wall time of a new Python process."""

    def run_process() -> None:
        shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
        command = [sys.executable, *map(str, arguments)]
        subprocess.run(
            command, env=os.environ | environment, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL, check=True
        )

    return measure_seconds(run_process, repeats)


def time_flowmorph(*arguments: object, repeats: int = 3) -> float:
    return time_python("-m", "flowmorph", *arguments, repeats=repeats)


def write_toy_config(event_count: int, seed: int = 40) -> Path:
    """Write a config for all 16 toy features, and its NanoAOD files unless they exist."""
    suffix = f"{event_count}_{seed}"
    for index, name in enumerate(("mc", "data")):
        path = WORK_DIRECTORY / f"{name}_{suffix}.root"
        if not path.exists():
            write_toy_nanoaod(path, event_count, data=name == "data", seed=seed + index)
    config_path = WORK_DIRECTORY / f"toy_{suffix}.yaml"
    config_path.write_text(
        f"mc: {{files: mc_{suffix}.root, weight: genWeight}}\ndata: data_{suffix}.root\n"
        f"collection: Photon\nfeatures: {toy.FEATURES}\nconditions: [pt, eta, phi, {RHO}]\n"
    )
    return config_path.absolute()


def run_start(options: argparse.Namespace) -> None:
    print_timing("flowmorph --help", time_flowmorph("--help", repeats=10))
    model_path = get_toy_model_path().absolute()
    setup = "from flowmorph import toy; rows = toy.photons(100, 0, 1)\n"
    script = f"{setup}import flowmorph; flowmorph.FlowCorrector.from_file({str(model_path)!r}).correct(rows)"
    baseline_script = (
        f"{setup}import recipe; recipe.Recipe(rows, toy.FEATURES, toy.CONDITIONS, toy.SPIKED).correct(rows, 100)"
    )
    time_python("-c", script, repeats=1)  # fills the kernel cache
    baseline_seconds = time_python("-c", baseline_script)
    record_timing("A whole script for 100 photons", "Python", time_python("-c", script), "Recipe", baseline_seconds)
    with tempfile.TemporaryDirectory() as cache_directory:
        seconds = time_python("-c", script, repeats=1, NUMBA_CACHE_DIR=cache_directory)
    record_timing("Its first run on a machine, which compiles", "Python", seconds, "Recipe", baseline_seconds)

    input_path = (options.samples / "ntuples" / "nano_tt_v15.root").absolute()
    name_options = [f"--name-map={model_name}={name}" for model_name, name in (NAME_MAP | {"rho": RHO}).items()]
    seconds = time_flowmorph(
        "apply", model_path, input_path, "-o", OUTPUT_DIRECTORY, "-q", "--collection", "Electron", *name_options
    )
    with uproot.open(input_path) as file:
        print_timing(f"flowmorph apply on {file['Events'].num_entries} events", seconds)


def read_with_uproot(path: str) -> list[np.ndarray]:
    """Read the inputs as a minimal script would: without any check, and with the whole file in memory."""
    names = [*(f"Photon_{name}" for name in (*toy.FEATURES, "pt", "eta", "phi")), RHO, "event"]
    with uproot.open(path) as file:
        branches = file["Events"].arrays([*names, *file["Events"].keys(filter_name="genWeight")], how=tuple)
    return [ak.to_numpy(ak.flatten(column)) for column in ak.broadcast_arrays(*branches)]


def compare_reweighting(mc: Rows, data: Rows) -> None:
    from hep_ml.reweight import GBReweighter

    factors = {}

    def fit_with_flowmorph() -> None:
        factors["flowmorph"] = fit_reweighting_factors(mc, data, 0)

    def fit_with_hep_ml() -> None:
        reweighter = GBReweighter().fit(mc.conditions.T, data.conditions.T, mc.weight, data.weight)
        factors["hep_ml"] = reweighter.predict_weights(mc.conditions.T)

    seconds = measure_seconds(fit_with_flowmorph, 2)
    print_timing(f"reweighting {len(mc):,} rows", seconds, "hep_ml", measure_seconds(fit_with_hep_ml))
    for name, factor in factors.items():
        test = run_two_sample_test(mc.conditions, data.conditions, mc.weight * factor, data.weight)
        print(f"    the conditions' AUC after {name}: {test.auc:.3f}")


def run_stages(_: argparse.Namespace) -> None:
    for event_count in EVENT_COUNTS:
        config = flowmorph.Config.from_file(write_toy_config(event_count))
        read = partial(read_samples, config, None, None, TrainingSplit(0))
        paths = [samples[0].files[0] for samples in (config.mc, config.data)]
        baseline_seconds = sum(measure_seconds(partial(read_with_uproot, path), 3) for path in paths)
        print_timing(f"reading 2 x {event_count:,} events", measure_seconds(read, 3), "uproot alone", baseline_seconds)
        (mc, data), _cutflows = read()
        compare_reweighting(mc.scale_weights(), data.scale_weights())


def run_commands(_: argparse.Namespace) -> None:
    for event_count in EVENT_COUNTS:
        model_path = (WORK_DIRECTORY / f"toy_{event_count}.safetensors").absolute()
        seconds = time_flowmorph("train", write_toy_config(event_count), "-o", model_path, "-q", repeats=1)
        print_timing(f"flowmorph train, 2 x {event_count:,} events", seconds)
        config_path = write_toy_config(event_count, seed=50)
        seconds = time_flowmorph("validate", model_path, config_path, "-o", OUTPUT_DIRECTORY, "-q", repeats=1)
        print_timing(f"flowmorph validate, 2 x {event_count:,} new events", seconds)
    row_count = 3 * SMALL_EVENT_COUNT // 2
    mc, data = toy.photons(row_count, 0, seed=60), toy.photons(row_count, 1, seed=61)
    train = partial(flowmorph.train, TOY_CONFIG, mc=mc, data=data, progress=False)
    print_timing(f"flowmorph.train, 2 x {row_count:,} rows", measure_seconds(train, 2))


class SumR9(ProcessorABC):
    def __init__(self, correct: Callable[[ak.Array], ak.Array]) -> None:
        self.correct = correct

    def process(self, events: ak.Array) -> dict[str, float]:
        return {"r9": ak.sum(self.correct(events))}

    def postprocess(self, accumulator: object) -> None:
        pass


def run_coffea(_: argparse.Namespace) -> None:
    """Time a whole job, including the reading."""
    from recipe import Recipe

    NanoAODSchema.warn_missing_crossrefs = False
    corrector = flowmorph.FlowCorrector.from_file(get_toy_model_path(), collection="Photon", name_map={"rho": RHO})
    recipe = Recipe(toy.photons(1000, 0, 1), toy.FEATURES, toy.CONDITIONS, toy.SPIKED)

    def correct_with_flowmorph(events: ak.Array) -> ak.Array:
        return corrector(events).Photon.r9_corr

    def correct_with_recipe(events: ak.Array) -> ak.Array:
        columns = {name: events.Photon[name] for name in (*toy.FEATURES, "pt", "eta", "phi")}
        columns["rho"] = ak.broadcast_arrays(events.Rho.fixedGridRhoFastjetAll, events.Photon.pt)[0]
        flat = {name: ak.to_numpy(ak.flatten(column)) for name, column in columns.items()}
        return ak.unflatten(recipe.correct(flat, 1024)["r9"], ak.num(events.Photon))

    runner = Runner(IterativeExecutor(status=False), schema=NanoAODSchema)
    for event_count in EVENT_COUNTS:
        path = flowmorph.Config.from_file(write_toy_config(event_count)).mc[0].files[0]
        run_job = partial(runner, {"mc": {"files": {path: "Events"}}})
        seconds = measure_seconds(partial(run_job, processor_instance=SumR9(correct_with_flowmorph)), 3)
        repeats = 2 if event_count == SMALL_EVENT_COUNT else 1
        baseline_seconds = measure_seconds(partial(run_job, processor_instance=SumR9(correct_with_recipe)), repeats)
        record_timing(f"A job on {event_count:,} events", "coffea", seconds, "Recipe", baseline_seconds)


def run_jets(options: argparse.Namespace) -> None:
    reference_path = (options.samples / "jets" / "t.hdf5").absolute()
    generated_path = (WORK_DIRECTORY / "generated.hdf5").absolute()
    time_flowmorph("jets", "generate", "top", "-n", 10, "-o", generated_path, "-q", repeats=1)  # fills the kernel cache
    for count in (10, 50_000):
        seconds = time_flowmorph("jets", "generate", "top", "-n", count, "-o", generated_path, "-q")
        print_timing(f"flowmorph jets generate, {count:,} jets", seconds)
    for count in (1000, 50_000):
        arguments = (generated_path, "--reference", reference_path, "--most", count, "-o", OUTPUT_DIRECTORY, "-q")
        print_timing(f"flowmorph jets score, {count:,} jets", time_flowmorph("jets", "score", *arguments, repeats=1))
    for count in (1000, 120_000):
        arguments = (reference_path, "--rows", f":{count}", "--steps", 500, "-o", OUTPUT_DIRECTORY / "jets", "-q")
        seconds = time_flowmorph("jets", "train", *arguments, repeats=1)
        print_timing(f"flowmorph jets train, 500 steps on {count:,} jets", seconds)


if __name__ == "__main__":
    logging.getLogger("flowmorph").setLevel(logging.ERROR)
    cases = run_start, run_stages, run_commands, run_coffea, run_jets
    run_cases(__doc__, {case.__name__.removeprefix("run_"): case for case in cases})
