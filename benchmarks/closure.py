"""Measure the closure of corrections with default settings, as a classifier's AUC on held-out samples."""

from __future__ import annotations

import argparse
import time
from typing import Any

import numpy as np
import uproot
from common import (
    TOY_CONFIG,
    WORK_DIRECTORY,
    make_opal_config,
    make_toy_test_samples,
    make_toy_training_samples,
    run_cases,
)
from support.closure_auc import compute_auc, fit_quadratic_odds
from support.jet_shapes import load_jet_shapes
from taus import TAU_FEATURES, find_unphysical_taus, make_tau_config, read_tau_events

import flowmorph
from flowmorph import toy
from flowmorph.aliases import Array

Columns = dict[str, Array]

TARGET_AUC = 0.505
STEP_COUNTS = (None, 4000, 2000)  # of flowmorph's trainings in the case "race". None is the default.
BASELINE_TIME_FACTORS = (15, 45)  # the baseline's training times, as multiples of flowmorph's


def train_corrector(config: dict[str, Any], **samples: Any) -> flowmorph.FlowCorrector:
    start = time.perf_counter()
    model = flowmorph.train(config, progress=False, **samples)
    print(f"  trained in {time.perf_counter() - start:.0f} s")
    return flowmorph.FlowCorrector(model)


def print_closure(corrector: flowmorph.FlowCorrector, mc: Columns, data: Columns, *, by_score: bool = False) -> None:
    features, conditions = corrector.features, corrector.model.header.condition_names
    before = compute_auc(mc, data, features, conditions, by_score=by_score)
    after = compute_auc(mc | corrector.correct(mc), data, features, conditions, by_score=by_score)
    print(f"  AUC {before:.4f} -> {after:.4f}")
    if conditions:
        print(f"  the conditions alone give {compute_auc(mc, data, [], conditions, by_score=by_score):.4f}")


def run_toy(_: argparse.Namespace) -> None:
    mc, data = make_toy_training_samples()
    corrector = train_corrector(TOY_CONFIG, mc=mc, data=data)
    corrector.model.save(WORK_DIRECTORY / "toy.safetensors")
    print_closure(corrector, *make_toy_test_samples())


def run_signed(_: argparse.Namespace) -> None:
    """Give a sixth of the rows a negative weight and another shape, to cancel as many with a positive weight."""
    components = toy.photons(200_000, 0, seed=1), toy.photons(50_000, -2, seed=5), toy.photons(50_000, -2, seed=6)
    mc = {name: np.concatenate([component[name] for component in components]) for name in components[0]}
    mc["weight"] = np.repeat([1.0, -1.0], [250_000, 50_000]) * 2e5
    _, data = make_toy_training_samples()
    corrector = train_corrector(TOY_CONFIG | {"mc": {"weight": "weight"}}, mc=mc, data=data)
    print_closure(corrector, *make_toy_test_samples())


def run_no_harm(_: argparse.Namespace) -> None:
    """Train on two samples of one distribution, for which the correction should be the identity."""
    test_mc = make_toy_test_samples()[0]
    seeds_by_row_count = {300_000: [1], 30_000: [11, 21, 31], 3_000: [11, 21, 31]}
    for row_count, seeds in seeds_by_row_count.items():
        for seed in seeds:
            mc, data = toy.photons(row_count, 0, seed), toy.photons(row_count, 0, seed + 1)
            corrected = train_corrector(TOY_CONFIG, mc=mc, data=data).correct(test_mc)
            shifts = [np.abs(values - test_mc[name]).mean() / test_mc[name].std() for name, values in corrected.items()]
            print(
                f"  {row_count:,} rows each: the mean |shift| is {np.mean(shifts):.1e} sigma on average over the "
                f"features, and at most {max(shifts):.1e}"
            )


def run_opal(options: argparse.Namespace) -> None:
    for particles in ("hadrons", "electrons"):
        print(f" {particles}")
        test_samples = []
        for name in ("mc", "data"):
            with uproot.open(options.samples / "opal" / f"{particles}_{name}_test.root") as file:
                test_samples.append(file["myTTree"].arrays(library="np"))
        print_closure(train_corrector(make_opal_config(options.samples, particles, "train")), *test_samples)


def run_order(_: argparse.Namespace) -> None:
    """Rename and permute the toy's features, and test on 500,000 new rows of each sample."""
    permuted_features = np.random.default_rng(1).permutation(toy.FEATURES)
    new_names = {name: f"f{index}" for index, name in enumerate(permuted_features)}

    def rename_features(sample: Columns) -> Columns:
        return {new_names.get(name, name): values for name, values in sample.items()}

    mc, data = map(rename_features, make_toy_training_samples())
    corrector = train_corrector(TOY_CONFIG | {"features": list(new_names.values())}, mc=mc, data=data)
    test_mc, test_data = toy.photons(500_000, 0, seed=7), toy.photons(500_000, 1, seed=8)
    print_closure(corrector, rename_features(test_mc), rename_features(test_data))


def run_tau(options: argparse.Namespace) -> None:
    for features in TAU_FEATURES:
        print(f" {' '.join(features)}")
        mc, data = (read_tau_events(options.samples, f"{name}_test") for name in ("mc", "data"))
        corrector = train_corrector(make_tau_config(options.samples, features))
        print_closure(corrector, mc, data, by_score=True)
        variations = flowmorph.FlowCorrector(corrector.model, variations=True).correct(mc)
        for suffix in ("", "_corrDown", "_corrUp"):
            corrected = mc | {name: variations[name + suffix] for name in features}
            print(f"  unphysical events{suffix}: {find_unphysical_taus(corrected).sum()}")


def run_shapes(options: argparse.Namespace) -> None:
    for row_count in (1500, 8000, 60_000):
        print(f" {row_count:,} rows each")
        (mc, data), test_samples = load_jet_shapes(options.samples, row_count)
        print_closure(train_corrector({"features": list(mc)}, mc=mc, data=data), *test_samples)


def run_race(_: argparse.Namespace) -> None:
    """Compare the training times to reach TARGET_AUC. Set OMP_NUM_THREADS=1.

    flowmorph's time includes the reweighting and the quantile tables. The baseline's includes only its steps.
    """
    from recipe import Recipe

    mc, data = make_toy_training_samples()
    test_mc, test_data = make_toy_test_samples()

    def measure_auc(name: str, seconds: float, corrected: Columns) -> float:
        auc = compute_auc(test_mc | corrected, test_data, toy.FEATURES, toy.CONDITIONS)
        print(f"  {name}: AUC {auc:.4f} after {seconds:.0f} s", flush=True)
        return auc

    train = flowmorph.train  # the first access imports torch, which is not timed
    seconds_to_target = None
    for steps in STEP_COUNTS:
        start = time.perf_counter()
        model = train(TOY_CONFIG | {"steps": steps}, mc=mc, data=data, progress=False)
        seconds = time.perf_counter() - start
        corrected = flowmorph.FlowCorrector(model).correct(test_mc)
        if measure_auc(f"flowmorph, {steps or 'default'} steps", seconds, corrected) <= TARGET_AUC:
            seconds_to_target = seconds
    if seconds_to_target is None:
        raise SystemExit(f"flowmorph does not reach an AUC of {TARGET_AUC}")

    conditions = np.stack([np.concatenate([mc[name], data[name]]) for name in toy.CONDITIONS], axis=0)
    is_data = np.arange(conditions.shape[1]) >= len(mc["pt"])
    mc_weights = fit_quadratic_odds(conditions, is_data)[~is_data]
    for factor in BASELINE_TIME_FACTORS:
        seconds = factor * seconds_to_target
        recipe = Recipe(mc, toy.FEATURES, toy.CONDITIONS, toy.SPIKED)
        recipe.train(mc, data, mc_weights, seconds)
        measure_auc(f"the recipe, with {factor} times the training time", seconds, recipe.correct(test_mc, 1024))


if __name__ == "__main__":
    cases = run_toy, run_signed, run_no_harm, run_order, run_opal, run_tau, run_shapes, run_race
    run_cases(__doc__, {case.__name__.removeprefix("run_").replace("_", "-"): case for case in cases})
