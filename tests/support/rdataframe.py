"""Run `FlowCorrector.define` in a PyROOT process, and compare its snapshots with the output of `flowmorph.apply`."""

import json
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import uproot

import flowmorph
from support.exported import PYROOT, run_pyroot
from support.paths import ROOT_SCRIPTS

requires_pyroot = pytest.mark.skipif(not PYROOT, reason="there is no PyROOT for this Python")


def run_define_jobs(directory, jobs):
    """Return {job name: result}, as root_scripts/define.py describes them. Multithreaded jobs must come last."""
    (directory / "jobs.json").write_text(json.dumps(jobs, default=str))
    return json.loads(run_pyroot(directory, ROOT_SCRIPTS / "define.py", "jobs.json"))


def assert_equal_to_apply(directory, name, job, new_columns):
    """Assert that the snapshot of job `name` has the columns, types and values that `apply` writes, and return it."""
    flowmorph.apply(job["model"], job["files"], directory / name, progress=False, **job.get("options", {}))
    tree = job.get("tree", "Events")
    outputs = [f"{directory / name / Path(path).name}:{tree}" for path in job["files"]]
    assert sorted(set(uproot.open(outputs[0]).keys(filter_name="*_corr*"))) == new_columns

    sort_keys = job.get("keep", ["event"])
    expected = _read_sorted(outputs, sort_keys, new_columns)
    actual = _read_sorted(f"{directory / name}.root:Events", sort_keys, new_columns)
    for column in new_columns:
        assert actual[column].type == expected[column].type, column
        assert ak.almost_equal(actual[column], expected[column], rtol=1e-6, atol=1e-7), column
    return actual


def _read_sorted(trees, sort_keys, columns):
    """Read `columns` in the order of `sort_keys`, since threads write the events in any order."""
    events = uproot.concatenate(trees, [*sort_keys, *columns])
    return events[np.lexsort([events[key].to_numpy() for key in sort_keys])]
