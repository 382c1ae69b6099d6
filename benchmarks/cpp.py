"""Measure the exported C++ header's speed, and its agreement with Python."""

from __future__ import annotations

import argparse
import subprocess
from functools import partial

import numpy as np
import torch
import uproot
from common import WORK_DIRECTORY, get_toy_model_path, measure_seconds, record_timing, run_cases
from recipe import Recipe
from support import exported, hard_cases

import flowmorph
from flowmorph import FlowCorrector, toy
from flowmorph.correction.flow.engine import get_engine
from flowmorph.demo import write_toy_nanoaod

COMPILERS = ("g++", "clang++")
ROW_COUNT = 8192
BUILD_DIRECTORY = WORK_DIRECTORY / "cpp"
TIMING_PROGRAM = """
#include "photons.hpp"
#include <chrono>
#include <vector>
template <class Function> double measure(Function function) {
  double best = 1e9;
  for (int k = 0; k < 10; ++k) {
    const auto start = std::chrono::steady_clock::now();
    function();
    best = std::fmin(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}
int main() {
  using namespace photons;
  std::vector<float> x(ROW_COUNT * n_inputs), y(ROW_COUNT * n_features);
  if (std::fread(x.data(), 4, x.size(), stdin) != x.size()) return 1;
  const double batch = measure([&] { correct_many(ROW_COUNT, x.data(), 1, &x[0], &x[1], y.data()); });
  const double single = measure([&] {
    for (std::size_t i = 0; i < ROW_COUNT; ++i) correct(&x[i * n_inputs], i, x[i], x[i + 1], &y[i * n_features]);
  });
  const double pair = measure([&] {
    for (std::size_t i = 0; i < ROW_COUNT; i += 2)
      correct_many(2, &x[i * n_inputs], i, &x[i], &x[i + 1], &y[i * n_features]);
  });
  std::printf("%g %g %g", batch / ROW_COUNT, single / ROW_COUNT, pair / ROW_COUNT);
}
"""
# Prints the seconds until a first result, and then those that the correction adds to a loop over all events.
RDATAFRAME_SCRIPT = """
import sys, time, ROOT, flowmorph
corrector = flowmorph.FlowCorrector(sys.argv[1], collection="Photon", name_map={"rho": "Rho_fixedGridRhoFastjetAll"})
def measure_seconds(fields, *, correct, event_count=0):
    start = time.perf_counter()
    frame = ROOT.RDataFrame("Events", "events.root").Range(event_count)
    if correct:
        frame = corrector.define(frame)
    frame.Define("total", " + ".join(f"Sum(Photon_{name})" for name in fields)).Sum("total").GetValue()
    return time.perf_counter() - start
def measure_loop_seconds(fields, *, correct):
    return min(
        measure_seconds(fields, correct=correct) - measure_seconds(fields, correct=correct, event_count=1)
        for _ in range(3)
    )
input_fields = corrector.features
corrected_fields = [f"{name}_corr" for name in input_fields]
measure_seconds(input_fields, correct=False, event_count=1)
startup_seconds = measure_seconds(corrected_fields, correct=True, event_count=1)
corrected_seconds = measure_loop_seconds(corrected_fields, correct=True)
print(startup_seconds, corrected_seconds - measure_loop_seconds(input_fields, correct=False))
"""


def run_agreement(_: argparse.Namespace) -> None:
    """Run the toy and the hard cases in one program, with variations and edge values, under ASan and UBSan."""
    models = {"toy": (flowmorph.Correction.from_file(get_toy_model_path()), toy.photons(4000, 0, seed=5))}
    for name, case in hard_cases.CASES.items():
        model = flowmorph.train(**hard_cases.make_training_arguments(case, 0), progress=False)
        models[name] = model, hard_cases.draw_sample(case.draw, 4000, False, 99)
    for name, (model, _rows) in models.items():
        flowmorph.export(model, BUILD_DIRECTORY / f"{name}.hpp")
    for command in COMPILERS:
        headers = [BUILD_DIRECTORY / f"{name}.hpp" for name in models]
        program = exported.build_program(exported.find_compiler(command), headers, exported.SANITIZERS)
        for bits in (512, 256, 0):
            errors = []
            for name, (model, rows) in models.items():
                corrector = FlowCorrector(model, variations=True)
                rows = exported.add_edge_case_rows(rows, corrector.inputs)
                expected = exported.correct_in_python(corrector, rows)
                sigma = [[feature.sigma] for feature in model.header.features]
                for actual in exported.run_program(program, name, corrector, rows, bits):
                    with np.errstate(all="ignore"):
                        is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
                        errors.append(np.where(is_equal, 0, np.abs(actual - expected) / sigma).max(axis=1).ravel())
            error = np.concatenate(errors)
            print(
                f"  {command}, vectors of up to {bits} bits: of {len(error):,} results of {len(models)} models, "
                f"{np.count_nonzero(error):,} differ from Python's, and {np.sum(~(error <= 1e-4)):,} by over 1e-4 sigma"
            )


def measure_recipe_per_event() -> float:
    """Return the baseline's seconds per photon, if it is called once for each event with two photons."""
    torch.set_num_threads(1)
    photons = toy.photons(ROW_COUNT, 0, seed=7)
    recipe = Recipe(photons, toy.FEATURES, toy.CONDITIONS, toy.SPIKED)
    event = {name: values[:2] for name, values in photons.items()}
    return measure_seconds(partial(recipe.correct, event, 2), 20) / 2


def run_speed(_: argparse.Namespace) -> None:
    corrector = FlowCorrector(get_toy_model_path())
    photons = toy.photons(ROW_COUNT, 0, seed=7)
    inputs = np.stack([photons[name] for name in corrector.inputs])
    kernel_seconds = measure_seconds(partial(get_engine(corrector.model), inputs, inputs[:4], labels=1), 20) / ROW_COUNT
    baseline_seconds = measure_recipe_per_event()
    flowmorph.export(corrector.model, BUILD_DIRECTORY / "photons.hpp")
    (BUILD_DIRECTORY / "timed.cpp").write_text(TIMING_PROGRAM.replace("ROW_COUNT", str(ROW_COUNT)))
    for name in COMPILERS:
        command = [exported.find_compiler(name), *exported.WARNINGS, "-O2", "timed.cpp", "-o", "timed"]
        compile_seconds = measure_seconds(partial(subprocess.run, command, cwd=BUILD_DIRECTORY, check=True))
        stdout = subprocess.check_output(BUILD_DIRECTORY / "timed", input=inputs.T.tobytes())
        batch_seconds, single_seconds, pair_seconds = map(float, stdout.split())
        interface = f"C++, {name} -O2"
        record_timing("A photon in a batch", interface, batch_seconds, "Our numba kernel", kernel_seconds)
        record_timing(
            "One call for one photon", interface, single_seconds, "Our numba kernel, in a batch", kernel_seconds
        )
        record_timing(
            "A photon, in one call for each event of two",
            interface,
            pair_seconds,
            "Recipe, called alike",
            baseline_seconds,
        )
        record_timing("Compiling the header", interface, compile_seconds)


def run_rdataframe(_: argparse.Namespace) -> None:
    """Time `FlowCorrector.define` on one thread, with one or two photons in each event."""
    BUILD_DIRECTORY.mkdir(exist_ok=True)
    write_toy_nanoaod(BUILD_DIRECTORY / "events.root", 200_000, data=False, seed=0)
    with uproot.open(BUILD_DIRECTORY / "events.root") as file:
        photon_count = file["Events/nPhoton"].array(library="np").sum()
    for _run in range(2):  # the first may have to compile the kernel
        stdout = exported.run_pyroot(BUILD_DIRECTORY, "-c", RDATAFRAME_SCRIPT, get_toy_model_path())
    startup_seconds, loop_seconds = map(float, stdout.split())
    record_timing(
        "The step per photon, reading aside",
        "RDataFrame",
        loop_seconds / photon_count,
        "Recipe, called alike",
        measure_recipe_per_event(),
    )
    record_timing("The start of the step, with its kernel cached", "RDataFrame", startup_seconds)


if __name__ == "__main__":
    run_cases(__doc__, {"agreement": run_agreement, "speed": run_speed, "rdataframe": run_rdataframe})
