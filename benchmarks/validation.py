"""Measure the classifier test's calibration and power, the replicas' coverage, and the time of a report."""

from __future__ import annotations

import argparse
from functools import partial

import numpy as np
from common import (
    WORK_DIRECTORY,
    get_toy_model_path,
    make_opal_config,
    make_toy_test_samples,
    measure_seconds,
    run_cases,
)

import flowmorph
from flowmorph import toy
from flowmorph.aliases import Array
from flowmorph.correction.samples.reweighting import fit_reweighting_factors
from flowmorph.correction.samples.rows import Rows
from flowmorph.report.histograms import replica_error
from flowmorph.stats.two_sample import TwoSampleTest, round_mantissa, run_two_sample_test

ROW_COUNT = 20_000
COVERAGE_ROWS, COVERAGE_TRAININGS, COVERAGE_REPLICAS = 10_000, 40, 6


def run_reweighted_test(mc: dict[str, Array], data: dict[str, Array]) -> TwoSampleTest:
    """Reweight `mc` to the conditions of `data`, and run the classifier test, as a report does."""
    samples = []
    for sample in (mc, data):
        row_count = len(sample["pt"])
        features = np.stack([sample[name] for name in toy.FEATURES])
        conditions = np.stack([sample[name] for name in toy.CONDITIONS])
        weights = sample.get("weight", np.ones(row_count))
        samples.append(
            Rows(features, conditions, np.empty((0, row_count)), weights, np.arange(row_count)).scale_weights()
        )
    samples[0] = samples[0].scale_weights(fit_reweighting_factors(*samples, seed=0))
    mc_inputs, data_inputs = (np.concatenate([rows.features, rows.conditions]) for rows in samples)
    return run_two_sample_test(mc_inputs, data_inputs, samples[0].weight, samples[1].weight)


def run_null(_: argparse.Namespace) -> None:
    p_values = []
    for pair in range(40):
        mc = toy.photons(ROW_COUNT, 0, seed=100 + pair)
        mc["weight"] = np.random.default_rng(pair).choice([-2e5, 2e5], ROW_COUNT, p=[1 / 6, 5 / 6])
        data = {name: round_mantissa(values) for name, values in toy.photons(ROW_COUNT, 0, seed=200 + pair).items()}
        p_values.append(run_reweighted_test(mc, data).p_value)
    print(f"  p < 0.05 in {np.sum(np.less(p_values, 0.05))} of 40 pairs; the lowest is {min(p_values):.3f}")


def run_damage(_: argparse.Namespace) -> None:
    mc, data = make_toy_test_samples()
    corrected = mc | flowmorph.FlowCorrector.from_file(get_toy_model_path()).correct(mc)
    corner = (mc["pt"] > 45) & (mc["eta"] > 1.5)
    undone = {name: np.where(corner, mc[name], values) for name, values in corrected.items()}
    # Swapping one feature among a tenth of the barrel's rows weakens its correlations and keeps every marginal.
    indices = np.flatnonzero((np.abs(mc["eta"]) < 1.5) & (np.arange(len(corner)) % 10 == 0))
    swapped = corrected | {"s4": corrected["s4"].copy()}
    swapped["s4"][indices] = corrected["s4"][np.random.default_rng(0).permutation(indices)]
    cases = {
        "as trained": corrected,
        f"undone in a corner with {corner.mean():.0%} of the rows": undone,
        "a weakened correlation": swapped,
    }
    for name, sample in cases.items():
        test = run_reweighted_test(sample, data)
        print(f"  {name}: AUC {test.auc:.4f} +- {test.auc_error:.4f}, p = {test.p_value:.1e}")


def generate_coverage_sample(row_count: int, is_data: int, seed: int) -> dict[str, Array]:
    """Generate unit normals, shifted in data by `compute_true_shifts`, over a falling pT with 1% above 116 GeV."""
    rng = np.random.default_rng([seed, is_data])
    pt = 25 * rng.random(row_count) ** (-1 / 3)
    return {"pt": pt} | {
        name: rng.normal(shift * is_data, 1, row_count) for name, shift in compute_true_shifts(pt).items()
    }


def compute_true_shifts(pt: Array) -> dict[str, Array | float]:
    """Return the true shifts. The last is not detectable, since the statistical error of a mean is 0.015."""
    return {"trend": 0.3 * np.log(pt / 25), "flat": np.full(len(pt), 0.2), "small": 0.03}


def run_coverage(_: argparse.Namespace) -> None:
    """Measure the coverage of the fraction above 0, in the top 1% of pT (overall for the last feature)."""
    simulation = generate_coverage_sample(1_000_000, 0, seed=0)
    is_in_tail = simulation["pt"] > np.quantile(simulation["pt"], 0.99)
    is_selected = is_in_tail | (np.arange(len(is_in_tail)) < 20_000)
    simulation, is_in_tail = {name: values[is_selected] for name, values in simulation.items()}, is_in_tail[is_selected]
    shifts = compute_true_shifts(simulation["pt"])
    masks = {name: is_in_tail if np.ndim(shift) else ~is_in_tail for name, shift in shifts.items()}
    # The same objects with the true shift, so that their own fluctuation cancels.
    true_fractions = {name: np.mean((simulation[name] + shift > 0)[masks[name]]) for name, shift in shifts.items()}
    results = {name: [] for name in shifts}
    for seed in range(100, 100 + COVERAGE_TRAININGS):
        config = {"features": list(shifts), "conditions": ["pt"], "seed": seed, "replicas": COVERAGE_REPLICAS}
        mc, data = (generate_coverage_sample(COVERAGE_ROWS, is_data, seed) for is_data in (0, 1))
        model = flowmorph.train(config, mc=mc, data=data, progress=False)
        corrected = flowmorph.FlowCorrector(model, replicas=True).correct(simulation, summary=flowmorph.Summary())
        for name, trials in results.items():
            nominal, *replicas = (
                np.mean(values[masks[name]] > 0) for key, values in corrected.items() if key.startswith(name)
            )
            trials.append((nominal - true_fractions[name], replica_error(nominal, replicas), np.std(replicas, ddof=1)))
    for name, trials in results.items():
        deviation, error, standard_deviation = np.transpose(trials)
        print(
            f"  {name}: {np.mean(abs(deviation) < error):.0%} of {len(deviation)} intervals cover the truth, and "
            f"{np.mean(abs(deviation) < standard_deviation):.0%} would with the replicas' standard deviation. "
            f"The bias is {deviation.mean():+.4f} +- {deviation.std():.4f}, and the mean error is {error.mean():.4f}"
        )


def run_toy(_: argparse.Namespace) -> None:
    mc, data = make_toy_test_samples()
    config = {"derived": {"isolation": {"expression": "ecalIso + hcalIso + trkSolid", "cuts": [2, 5]}}}
    report = partial(flowmorph.validate, get_toy_model_path(), config, WORK_DIRECTORY / "report_toy", mc=mc, data=data)
    print(f"  16 features, 100,000 + 100,000 rows: {measure_seconds(lambda: print(' ', report().verdict)):.0f} s")


def run_opal(options: argparse.Namespace) -> None:
    for particles in ("hadrons", "electrons"):
        model = flowmorph.train(make_opal_config(options.samples, particles, "train"), progress=False)
        report = flowmorph.validate(
            model, make_opal_config(options.samples, particles, "test"), WORK_DIRECTORY / f"report_{particles}"
        )
        print(f"  {particles}: {report.verdict}")


if __name__ == "__main__":
    cases = {"null": run_null, "damage": run_damage, "coverage": run_coverage, "toy": run_toy, "opal": run_opal}
    run_cases(__doc__, cases)
