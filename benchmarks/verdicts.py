"""Measure the power and the false positive rate of the verdict.

wrong   Each hard case's model in `--models` (`<case>.safetensors`, trained with seed 0 by any release) is validated on
        its training samples. The verdict is printed with the model's true defects.
right   Models that pass `hard_cases.evaluate_case` are validated on 20,000 and on 500,000 new rows. `--models` caches
        the models.
"""

import argparse
from collections import Counter
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
from support import hard_cases
from support.hard_cases import CASES, TEST_ROWS, compute_mean_and_error, draw_sample

import flowmorph

CORRECT_MODEL_COUNT = 40


def load_correct_function(path):
    return partial(flowmorph.FlowCorrector.from_file(path, variations=True).correct, summary=flowmorph.Summary())


def list_true_defects(case, correct):
    """List the violated constraints, and the test statistics that are more than 5 standard errors off."""
    mc, data = (draw_sample(case.truth or case.draw, TEST_ROWS, is_data, 100 + is_data) for is_data in (0, 1))
    corrected = mc | correct(mc)
    weighted_data = draw_sample(case.draw, TEST_ROWS, 1, 102)
    defects = []
    for name, find_violations in case.rules.items():
        fraction = find_violations(corrected).mean()
        if fraction > 5 / sum(case.rows):
            defects.append(f"{name}: {fraction:.3%} violate it")
    for name, statistic in case.statistics.items():
        _, mc_error = compute_mean_and_error(statistic, mc, case.rows[0])
        _, data_error = compute_mean_and_error(statistic, weighted_data, case.rows[1])
        difference = compute_mean_and_error(statistic, corrected, 1)[0] - compute_mean_and_error(statistic, data, 1)[0]
        pull = difference / np.hypot(mc_error, data_error)
        if abs(pull) > 5:
            defects.append(f"{name}: {pull:+.1f} standard errors")
    return defects


def measure_power(model_directory):
    verdict_counts = Counter()
    for name, case in CASES.items():
        path = model_directory / f"{name}.safetensors"
        if not path.exists():
            continue
        defects = list_true_defects(case, load_correct_function(path))
        metrics = flowmorph.validate(path, **hard_cases.make_training_arguments(case, 0)).metrics
        print(f"{name}: {metrics['verdict']}. True defects: {'; '.join(defects) or 'none'}", flush=True)
        for finding in metrics["worst_places"]:
            print(f"    {finding['text']}", flush=True)
        if defects:
            verdict_counts[metrics["verdict"]] += 1
    print("Of the models with a true defect:", dict(verdict_counts))


def generate_correct_models(model_directory):
    """Yield (path, case, seed) of the models that pass `hard_cases.evaluate_case`, training them as needed."""
    small_cases = {name: case for name, case in CASES.items() if min(case.rows) >= 2000 and max(case.rows) <= 20_000}
    for seed in count(1):
        for name, case in small_cases.items():
            model_path = model_directory / f"{name}_{seed}.safetensors"
            if not model_path.exists():
                flowmorph.train(**hard_cases.make_training_arguments(case, seed), progress=False).save(model_path)
            failures_path = model_path.with_suffix(".txt")
            if not failures_path.exists():
                failures_path.write_text("; ".join(hard_cases.evaluate_case(case, load_correct_function(model_path))))
            if not failures_path.read_text():
                yield model_path, case, seed


def measure_false_positives(model_directory):
    model_directory.mkdir(parents=True, exist_ok=True)
    verdict_counts = {20_000: Counter(), 500_000: Counter()}
    for path, case, seed in islice(generate_correct_models(model_directory), CORRECT_MODEL_COUNT):
        for row_count, counter in verdict_counts.items():
            mc, data = (draw_sample(case.draw, row_count, is_data, 50 + seed) for is_data in (0, 1))
            metrics = flowmorph.validate(path, case.config, mc=mc, data=data).metrics
            counter[metrics["verdict"]] += 1
            summary = f"{path.stem}, {row_count:,} rows: {metrics['verdict']}, p = {metrics['p_value']:.2g}"
            print(summary, *(finding["text"] for finding in metrics["worst_places"]), flush=True)
    for row_count, counter in verdict_counts.items():
        print(f"{row_count:,} rows: {dict(counter)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=("wrong", "right"))
    parser.add_argument("--models", type=Path, default=Path(__file__).parent / "work" / "verdicts")
    options = parser.parse_args()
    {"wrong": measure_power, "right": measure_false_positives}[options.case](options.models)
