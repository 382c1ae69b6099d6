"""Disable one training mechanism at a time, and run the hard cases, the toy, OPAL and the taus.

./dev bench ablation.py [MECHANISM ...]

To keep it short, the hard cases are evaluated on 100,000 rows, the toy trains on 30,000, and OPAL is its electrons.
"""

import argparse
import logging
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import uproot
from common import TOY_CONFIG, make_opal_config
from support import hard_cases
from support.closure_auc import compute_auc
from taus import TAU_FEATURES, find_unphysical_taus, make_tau_config, read_tau_events

import flowmorph
from flowmorph import toy
from flowmorph.correction.marginals.tables import build_quantile_table

MECHANISMS = {  # for each mechanism, {a name in flowmorph.correction: its replacement}
    "nothing": {},
    "identities": {"constraints.inference.find_linear_constraints": lambda *_: []},
    "orders": {"constraints.inequalities.find_limits": lambda *_: []},
    "rules": {"constraints.rules.RuleFinder.find_rules": lambda *_: ()},
    "modes": {"constraints.modes.find_gaps": lambda *_: ()},
    "regression": {"constraints.coordinate_selection.fit_standardization": lambda *_: None},
    "regions": {"train.differences.MAX_NOMINAL_REGIONS": 0},
    "map": {"marginals.marginal.fit_paired_tables": lambda *samples: tuple(map(build_quantile_table, samples))},
    "linear": {"train.flow_fit.MIN_STEPS_FOR_FINE_TUNING": float("inf")},
    "fits": {"train.architecture_search.choose_ensemble_size": lambda *_: 1},
}


def measure_closure(config, test_mc, test_data, by_score=False, **training):
    """Train a model, and return the AUC after the correction and the corrected rows."""
    corrector = flowmorph.FlowCorrector(flowmorph.train(config, progress=False, **training))
    corrected = test_mc | corrector.correct(test_mc)
    auc = compute_auc(corrected, test_data, config["features"], config["conditions"], splits=1, by_score=by_score)
    return auc, corrected


def compute_table_row(samples):
    """Return the failing hard cases, the three AUCs and the number of unphysical taus, as Markdown cells."""
    failing = [name for name, case in hard_cases.CASES.items() if hard_cases.train_and_evaluate(case, 0)]
    mc, data = toy.photons(30_000, 0, 0), toy.photons(30_000, 1, 1)
    test_mc, test_data = toy.photons(100_000, 0, 2), toy.photons(100_000, 1, 3)
    toy_auc, _ = measure_closure(TOY_CONFIG, test_mc, test_data, mc=mc, data=data)
    files = (uproot.open(samples / "opal" / f"electrons_{name}_test.root")["myTTree"] for name in ("mc", "data"))
    opal_auc, _ = measure_closure(
        make_opal_config(samples, "electrons", "train"), *(tree.arrays(library="np") for tree in files)
    )
    tests = (read_tau_events(samples, f"{name}_test") for name in ("mc", "data"))
    tau_auc, corrected = measure_closure(make_tau_config(samples, TAU_FEATURES[1]), *tests, by_score=True)
    unphysical_count = find_unphysical_taus(corrected).sum()
    return f"{', '.join(failing) or 'none'} | {toy_auc:.3f} | {opal_auc:.3f} | {tau_auc:.3f} | {unphysical_count}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("mechanisms", nargs="*", default=MECHANISMS)
    parser.add_argument("--samples", type=Path, default=Path("../shared/data"), help="has opal/ and cms_tau/")
    options = parser.parse_args()
    hard_cases.TEST_ROWS = 100_000
    logging.getLogger("flowmorph").setLevel(logging.ERROR)
    for mechanism in options.mechanisms:
        with ExitStack() as stack:
            # The sanity check would reject some of these models, whose results must still be measured.
            replacements = {"train.pipeline.raise_if_auc_increases": lambda *_: None, **MECHANISMS[mechanism]}
            for name, value in replacements.items():
                stack.enter_context(patch(f"flowmorph.correction.{name}", value))
            print(f"| {mechanism} | {compute_table_row(options.samples)} |", flush=True)
